"""What an op does besides giving a value: what it writes, draws, aliases and sees."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.effects import has_effects
from torch._ops import OpOverload

from . import schemas

COPY_IF_NEEDED = {"reshape", "reshape_as", "flatten", "ravel", "contiguous", "to"}
"""These give a view for some strides and a copy for others."""

_SWITCHED_OFF_BY = ("train", "training", "dropout_p")
_UPDATES_STATISTICS = {"training", "use_input_stats"}
_SEES_STORAGE = re.compile(
    r"as_strided.*|_reshape_alias.*|set_?|resize.*|is_set_to"
    r"|(sym_)?(stride|storage_offset|is_contiguous)"
)
_SILENT_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift", "lift_fresh"}
# A composite op may return its operand without saying so in its schema. These never do.
_FRESH_COMPOSITES = re.compile(
    r"conv.*|linear|matmul|.*_norm|.*_pool\dd.*|(log_)?softmax|scaled_dot_product_attention"
    r"|upsample.*|pad|concat.*|prelu|var|std|.*_like"
)
_UNTAGGED_POINTWISE = {
    *("hardswish", "hardsigmoid", "hardtanh", "relu6", "leaky_relu", "elu", "celu", "selu"),
    *("gelu", "silu", "mish", "threshold", "masked_fill", "detach"),
}


def is_pure(op: OpOverload, arguments: Mapping[str, Any]) -> bool:
    if not _is_function(op) or _updates_statistics(arguments) or draws(op, arguments):
        return False
    has_effect = op.namespace != "aten" and has_effects(op)
    return not has_effect and op not in fx.node._side_effectful_functions


def is_always_pure(op: OpOverload) -> bool:
    return is_pure(op, dict.fromkeys(schemas.kinds(op), True))


@functools.cache
def _is_function(op: OpOverload) -> bool:
    takes_object = any("__torch__" in kind for kind in schemas.kinds(op).values())
    return not op._schema.is_mutable and bool(op._schema.returns) and not takes_object


def draws(op: OpOverload, arguments: Mapping[str, Any]) -> bool:
    return _is_random(op) and not any(arguments.get(n) in (False, 0) for n in _SWITCHED_OFF_BY)


@functools.cache
def _is_random(op: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def _updates_statistics(arguments: Mapping[str, Any]) -> bool:
    return "running_mean" in arguments and any(map(arguments.get, _UPDATES_STATISTICS))


def written_by(op: OpOverload, arguments: Mapping[str, Any]) -> list[Any]:
    names = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    if _updates_statistics(arguments):
        names += ["running_mean", "running_var"]
    return [arguments[name] for name in names]


@functools.cache
def aliased_arguments(op: OpOverload) -> list[str]:
    """The arguments whose memory the result may share."""
    name = schemas.name_of(op)
    is_silent = name in _SILENT_VIEWS or (
        schemas.is_composite(op)
        and not _FRESH_COMPOSITES.fullmatch(name)
        and (torch.Tag.pointwise not in op.tags or torch.Tag.maybe_aliasing_or_mutating in op.tags)
    )
    if not any(result.alias_info for result in op._schema.returns):
        return [p.name for p in schemas.parameters(op) if p.is_tensor and is_silent]
    return [a.name for a in op._schema.arguments if a.alias_info]


@functools.cache
def is_view(op: OpOverload) -> bool:
    """Whether the result's strides are worked out from those of the first operand alone."""
    name = schemas.name_of(op)
    return op.namespace == "aten" and name != "to" and (op.is_view or name in _SILENT_VIEWS)


@functools.cache
def may_refuse(op: OpOverload) -> bool:
    """Whether it is a spelling of a view that raises for some strides."""
    name, variant = schemas.name_of(op), schemas.variant_of(op)
    return name in ("view", "_unsafe_view", "view_as") and variant != "dtype"


@functools.cache
def has_dynamic_shape(op: OpOverload) -> bool:
    return torch.Tag.dynamic_output_shape in op.tags


@functools.cache
def sees_storage(op: OpOverload) -> bool:
    return bool(_SEES_STORAGE.fullmatch(schemas.name_of(op)))


@functools.cache
def functional_form(op: OpOverload) -> OpOverload | None:
    """For an elementwise op in place, the overload that takes the very same arguments."""
    name = schemas.name_of(op)
    is_elementwise = torch.Tag.pointwise in op.tags or name[:-1] in _UNTAGGED_POINTWISE
    if op.namespace != "aten" or not name.endswith("_") or not is_elementwise:
        return None
    wanted = [*schemas.kinds(op).items()]
    return next(
        (f for f in schemas.overloads(name[:-1]) if [*schemas.kinds(f).items()] == wanted), None
    )
