"""What each call needs of its operands' strides."""

from enum import Enum, auto

import torch
from torch import fx
from torch._ops import OpOverload

from rewrite_engine.ir.terms import Op
from rewrite_engine.language.evaluate import DESCRIBED, Context

from ..lower.lowering import Lowered
from ..ops import natures, schemas, spelling
from ..ops.calls import tensors_in

_REINTERPRETS = ("view_as_complex", "view_as_real")


class Need(Enum):
    ANY = auto()
    UNEXPANDED = auto()
    """Not expanded by the graph, unless it was."""
    UNKNOWN = auto()
    """Contiguous, or else as they were. But a kernel that was given any strides takes any."""
    CONTIGUOUS = auto()
    """Contiguous, or else as they were."""
    ALIGNED = auto()
    """A copy, or else with the strides and the offset that they had, those of unit axes too."""
    EXACT = auto()
    """As they were, whatever strides the inputs have: the values may depend on them."""


def need_of(op: OpOverload, context: Context) -> Need:
    key = "need", op
    if key not in context.rules.memo:
        context.rules.memo[key] = _need_of(op, context)
    need: Need = context.rules.memo[key]
    return need


def _need_of(op: OpOverload, context: Context) -> Need:
    name, variant = schemas.name_of(op), schemas.variant_of(op)
    plain = spelling.plain_name(name)
    if plain in _REINTERPRETS or (plain, variant) == ("view", "dtype"):
        return Need.ALIGNED
    if natures.may_refuse(op):
        return Need.CONTIGUOUS
    if op.namespace not in ("aten", "quantized_decomposed"):
        return Need.UNKNOWN
    only_looks = natures.is_view(op) or torch.Tag.view_copy in op.tags or not op._schema.returns
    if only_looks or plain in spelling.RESPELLED or name == "copy_" or natures.functional_form(op):
        return Need.ANY
    names = context.names_of(Op(name, {}, variant))
    if "needs_contiguous" in names:
        return Need.CONTIGUOUS
    if "needs_unexpanded" in names:
        return Need.UNEXPANDED
    return Need.UNKNOWN if names.isdisjoint([DESCRIBED, "takes_any_strides"]) else Need.ANY


def need_of_node(node: fx.Node, lowered: Lowered, context: Context) -> Need:
    """For a call of the old graph that no rule can touch."""
    graph = lowered.annotated
    if node in lowered.effects.sees_strides:
        return Need.EXACT
    if call := graph.calls.get(node):
        return need_of(call.op, context)
    observed = graph.observed.get(node)
    if observed is None or not tensors_in(graph.values.get(node)):
        return Need.ANY
    return need_of(observed.op, context) if observed.op else Need.CONTIGUOUS
