"""What a `target` line says of a device."""

import math
import sys
from dataclasses import dataclass, field
from typing import Any

ON_DEVICE = "on_device"
"""The family of the ops that a device takes. Where none is declared, it takes all."""

GROUPS = "groups"
"""The trait of a graph whose quantised ops stand between dequantises and quantises."""
ARM_GROUPS = "arm_groups"
"""That of such a graph from Arm's quantizer."""


def _option(default: Any, least: float = 0, most: float = sys.float_info.max) -> Any:
    return field(default=default, metadata={"range": (least, most)})


@dataclass(frozen=True)
class Target:
    title: str = ""
    unit: str = "cost"
    """What its costs count."""
    rank: int = _option(64, 1, 64)
    """Any op of a higher rank is forbidden."""
    new_rank: int = _option(64, 1, 64)
    """Rules take no value to a higher rank, but the model's own ops may have one."""
    permutes: int = _option(1, 1, 4)
    """So many in a row may spell one conversion."""
    slowdown: float = _option(1.0, 1)
    """An op that falls off the device costs so many times as much,"""
    boundary: float = _option(0.0)
    """and so much more for leaving the device and coming back."""
    growth: float = _option(0.1, most=math.inf)
    """Work on constants is done ahead while the weights grow by this share at most.

    With 0, only their conversions are: the back end's compiler does the rest.
    """
    stores_expands: bool = False
    """Whether the copies that an `expand` makes of a constant are stored too."""
    plain_views: bool = False
    """Whether each view of an edge graph is written as `view_copy`, however it was spelled."""
    partitioner: str = ""
    """The name of the class of ExecuTorch's partitioner for it."""
    flags: str = ""
    """Those of the device's compiler, for a cost that asks it."""
    judge: str = ""
    """A registered function that measures a whole model. What it finds worse is undone."""
