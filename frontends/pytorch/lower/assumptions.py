"""What running a graph on symbolic sizes took for granted, if the graph was made for any size."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ..ops import schemas

# These look at sizes only to check them or to choose a kernel.
_CHOOSES_KERNEL = re.compile(r"conv.*|.*(batch|layer|group)_norm.*|linear|upsample.*|scaled_dot.*")
_CUTS = re.compile(
    r"(unsafe_|tensor_|[hvd])?(slice|narrow|squeeze|split|chunk|unbind|unfold|diag(onal|$)).*"
)
_END = 2**63 - 1


def without_needless_guards(
    op: OpOverload, shapes: ShapeEnv
) -> contextlib.AbstractContextManager[Any]:
    is_needless = _CHOOSES_KERNEL.fullmatch(schemas.name_of(op))
    return shapes.suppress_guards() if is_needless else contextlib.nullcontext()


def takes_all(arguments: Mapping[str, Any]) -> bool:
    """Whether these are the arguments of a slice that is whole at any size."""
    start, end, step = (arguments.get(name) for name in ("start", "end", "step"))
    if not all(bound is None or type(bound) is int for bound in (start, end, step)):
        return False
    return start in (None, 0) and end in (None, _END) and step == 1


def is_piecewise(op: OpOverload, arguments: Mapping[str, Any]) -> bool:
    """Whether no one formula gives the shape of the result. Other ops' guards are on strides."""
    is_cut = bool(_CUTS.fullmatch(schemas.name_of(op))) and not takes_all(arguments)
    return is_cut or arguments.get("ceil_mode") is True


def of_cut(arguments: Mapping[str, Any]) -> list[Any]:
    """Torch makes no guard of what it takes to be known, such as that a size is 2 or more."""
    if "ceil_mode" in arguments:
        return []
    sizes, axis = next(iter(arguments.values())).shape, arguments.get("dim")
    bounds = [abs(b) for b in map(arguments.get, ("start", "end")) if type(b) is int and b != _END]
    found = []
    for size in [sizes[axis]] if sizes and isinstance(axis, int) else sizes:
        if isinstance(size, torch.SymInt) and isinstance(hint := size.node.hint, int):
            expression = size.node.expr
            found.append(expression >= max(n for n in (0, 2, *bounds) if n <= hint))
            found += [expression <= n for n in bounds if n > hint]
    return found


def simplified(conditions: list[Any], shapes: ShapeEnv) -> list[Any]:
    """Less those that the inputs' shapes already say."""
    found = dict.fromkeys(map(shapes.replace, filter(_is_open, conditions)))
    return list(filter(_is_open, found))


def _is_open(condition: Any) -> bool:
    return condition is not sympy.true
