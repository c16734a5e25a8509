"""What each op needs of its operands' strides, which the engine's values do not have."""

import functools
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from rewrite_engine.frontends.fx import fakes, schemas, spelling
from rewrite_engine.frontends.fx.effects import aliased_arguments

_BATCH_NORMS = {"batch_norm", "native_batch_norm", "_native_batch_norm_legit_no_training"}
_NEEDS_CONTIGUOUS = {
    *_BATCH_NORMS,
    *("native_group_norm", "native_group_norm_backward", "_cdist_forward", "_pdist_forward"),
    "native_layer_norm_backward",
}
_REINTERPRETS = ("view_as_complex", "view_as_real")
_ALWAYS_LEGAL_VIEWS = {
    "reshape",
    "reshape_as",
    "flatten",
    "ravel",
    "squeeze",
    "unsqueeze",
    "unflatten",
}


class Need(Enum):
    ANY = auto()
    CONTIGUOUS = auto()
    """Contiguous, or else as they were: an unknown kernel may count on that."""
    ALIGNED = auto()
    """A copy, or else with the strides and the offset that they had: the op regroups bytes."""
    SAME_LAYOUT = auto()
    """The strides that they had, but for those of unit axes."""
    EXACT = auto()


@functools.cache
def need_of(op: OpOverload) -> Need:
    name = schemas.name_of(op)
    plain = spelling.plain_name(name)
    if plain in _REINTERPRETS or (plain, schemas.variant_of(op)) == ("view", "dtype"):
        return Need.ALIGNED
    if spelling.RESPELLED.get(name, name) == "view" and may_refuse(op):
        return Need.CONTIGUOUS
    if op.namespace == "quantized_decomposed" or torch.Tag.view_copy in op.tags:
        return Need.ANY
    if op.namespace != "aten" or name in _NEEDS_CONTIGUOUS:
        return Need.CONTIGUOUS
    is_general = torch.Tag.core in op.tags or torch.Tag.pointwise in op.tags
    is_known = is_general or schemas.is_composite(op) or aliased_arguments(op)
    return Need.ANY if is_known or name in ("stack", "roll", "hardswish") else Need.CONTIGUOUS


def is_misjudged(name: str, operands: Sequence[fx.Node], values: Mapping[fx.Node, Any]) -> bool:
    """Whether an op's fake strides may differ from the real ones.

    A batch norm's kernel gives a contiguous result unless its input is channels-last. Its fake
    result follows the input, whatever strides that has.
    """
    if name not in _BATCH_NORMS or not operands:
        return False
    value = values[operands[0]]
    is_channels_last = fakes.memory_order(value) in ([0, 2, 3, 1], [0, 2, 3, 4, 1])
    return not is_channels_last and not fakes.is_contiguous(value)


def may_refuse(op: OpOverload) -> bool:
    """Whether this spelling of a view depends on its operand's strides."""
    name = schemas.name_of(op)
    return name not in _ALWAYS_LEGAL_VIEWS and (
        spelling.plain_name(name) == name or "strided" in name
    )


def need_of_pinned(op: OpOverload, arguments: Mapping[str, Any]) -> Need:
    if op.namespace != "aten" or schemas.name_of(op) == "sym_stride":
        return Need.EXACT
    if op._schema.returns:
        return Need.SAME_LAYOUT
    # An assertion or a print.
    return Need.ANY if arguments.get("stride") is None else Need.EXACT


def can_view(value: torch.Tensor, shape: tuple[Any, ...]) -> bool:
    if fakes.is_contiguous(value):
        return True
    if not all(type(n) is int for n in (*value.shape, *value.stride(), *shape)):
        return False
    try:
        with fakes.for_real():
            torch.empty_strided(value.shape, value.stride(), device="meta").view(shape)
    except (RuntimeError, ValueError):
        return False
    return True
