"""What each op needs of its operands' strides, which the engine's values do not have."""

import functools
from enum import Enum, auto

import torch
from torch._ops import OpOverload

from rewrite_engine.frontends.fx import fakes, schemas, spelling
from rewrite_engine.frontends.fx.effects import aliased_arguments

_NEEDS_CONTIGUOUS = {
    *("native_group_norm", "native_group_norm_backward", "_cdist_forward", "_pdist_forward"),
    *("view", "view_as_complex", "view_as_real", "native_layer_norm_backward"),
}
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
    EXACT = auto()


@functools.cache
def need_of(op: OpOverload) -> Need:
    name = schemas.name_of(op)
    if op.namespace == "quantized_decomposed" or torch.Tag.view_copy in op.tags:
        return Need.ANY
    if op.namespace != "aten" or name in _NEEDS_CONTIGUOUS:
        return Need.CONTIGUOUS
    is_general = torch.Tag.core in op.tags or torch.Tag.pointwise in op.tags
    is_known = is_general or schemas.is_composite(op) or aliased_arguments(op)
    return Need.ANY if is_known or name in ("stack", "roll", "hardswish") else Need.CONTIGUOUS


def may_refuse(op: OpOverload) -> bool:
    """Whether this spelling of a view depends on its operand's strides."""
    name = schemas.name_of(op)
    return name not in _ALWAYS_LEGAL_VIEWS and (
        spelling.plain_name(name) == name or "strided" in name
    )


def can_view(value: torch.Tensor, shape: tuple[object, ...]) -> bool:
    if fakes.is_contiguous(value):
        return True
    if not all(type(n) is int for n in (*value.shape, *value.stride(), *shape)):
        return False
    try:
        torch.empty_strided(value.shape, value.stride(), device="meta").view(shape)  # type: ignore[call-overload]
    except RuntimeError:
        return False
    return True
