"""What each call needs of its operands' strides."""

from enum import Enum, auto

from torch import fx
from torch._ops import OpOverload

from rewrite_engine.frontends.fx import schemas, spelling
from rewrite_engine.frontends.fx.calls import Annotated, tensors_in
from rewrite_engine.frontends.fx.effects import Effects
from rewrite_engine.frontends.fx.natures import may_refuse
from rewrite_engine.language.rule import RuleSet

_REINTERPRETS = ("view_as_complex", "view_as_real")


class Need(Enum):
    ANY = auto()
    CONTIGUOUS = auto()
    """Contiguous, or else as they were."""
    UNKNOWN = auto()
    """The same, for a custom kernel. But one that was given any strides can take any."""
    ALIGNED = auto()
    """A copy, or else with the strides and the offset that they had, those of unit axes too."""
    EXACT = auto()
    """As they were, whatever strides the inputs have: the values may depend on them."""


def need_of(op: OpOverload, rules: RuleSet) -> Need:
    name = schemas.name_of(op)
    plain = spelling.plain_name(name)
    if plain in _REINTERPRETS or (plain, schemas.variant_of(op)) == ("view", "dtype"):
        return Need.ALIGNED
    if name in rules.families["needs_contiguous"]:
        return Need.ALIGNED
    if may_refuse(op):
        return Need.CONTIGUOUS
    return Need.ANY if op.namespace in ("aten", "quantized_decomposed") else Need.UNKNOWN


def need_of_node(node: fx.Node, graph: Annotated, effects: Effects, rules: RuleSet) -> Need:
    """For a call of the old graph that no rule can touch."""
    if node in effects.sees_strides:
        return Need.EXACT
    if call := graph.calls.get(node):
        return need_of(call.op, rules)
    observed = graph.observed.get(node)
    if observed is None or not tensors_in(graph.values.get(node)):
        return Need.ANY
    return need_of(observed.op, rules) if observed.op else Need.CONTIGUOUS
