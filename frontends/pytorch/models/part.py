"""One FX graph of a model, as the pipeline lowers and emits it."""

import math
from collections.abc import Mapping

from torch import fx
from torch._ops import HigherOrderOperator

from rewrite_engine.frontend import Orders
from rewrite_engine.ir.terms import Graph
from rewrite_engine.language.rule import RuleSet
from rewrite_engine.report.summary import Report

from ..emit.builder import Objection
from ..emit.census import count
from ..emit.delegates import with_respelled_marked
from ..emit.emitting import Emitted, emit
from ..emit.folding import Folding, fold
from ..emit.modules import assemble, with_attributes
from ..lower.boundary import Boundary
from ..lower.effects import CONTROL_FLOW
from ..lower.lowering import Lowered, lower
from ..lower.propagate import needs_running
from ..ops.calls import Annotated, attribute

_HAS_BODIES = CONTROL_FLOW | {"wrap_with_set_grad_enabled"}
_ATTEMPTS = 6
"""The last one holds every node."""


class FxPart:
    lowered: Lowered
    graph: Graph
    emitted: Emitted

    def __init__(self, annotated: Annotated, boundary: Boundary) -> None:
        self.annotated, self.boundary = annotated, boundary
        # Branches must agree in strides, and so must a loop's carried values.
        inner = Boundary(exact_strides=True, is_guarded=boundary.is_guarded)
        self.bodies = {target: FxPart(body, inner) for target, body in _bodies(annotated).items()}
        """The sub-graphs of its control flow, by the attribute that holds each."""
        self._held: dict[fx.Node, str] = {}
        self._attempts = 0

    def with_bodies(self) -> list["FxPart"]:
        return [self, *(part for body in self.bodies.values() for part in body.with_bodies())]

    def lower(self, rules: RuleSet) -> Lowered:
        self.lowered = lower(self.annotated, self.boundary, rules, self._held)
        return self.lowered

    def emit(self, graph: Graph, cost_before: float, cost_after: float) -> bool:
        lowered, boundary, nodes = self.lowered, self.boundary, self.annotated.nodes
        is_all_held = nodes[-1] in self._held
        if not is_all_held:
            graph = with_respelled_marked(graph, lowered)
            folding = fold(graph, lowered) if boundary.folds_constants else Folding()
            self.graph = graph
            self.emitted = emit(graph, lowered, boundary, folding, cost_before - cost_after)
        if is_all_held or (math.isclose(cost_after, cost_before) and self._is_no_gain()):
            self.graph = lowered.graph
            self.emitted = emit(lowered.graph, lowered, boundary, Folding(), 0)
        if is_all_held or not (objections := self.emitted.objections):
            return True
        self._attempts += 1
        if self._attempts == _ATTEMPTS - 2:
            # Each search may make the same fault elsewhere, so the last one has the widest cure.
            objections = [Objection(reason, remedies[-1:]) for reason, remedies in objections]
        more = _to_hold(objections, lowered.held) if self._attempts < _ATTEMPTS - 1 else {}
        self._held = (more or dict.fromkeys(nodes, objections[0].reason)) | self._held
        return False

    def hold(self, reason: str) -> None:
        self._held = dict.fromkeys(self.annotated.nodes, reason)

    def _is_no_gain(self) -> bool:
        """Whether rules only took out copies, and as many had to be put back."""
        return (
            self.graph is not self.lowered.graph
            and len(self.emitted.graph.nodes) >= len(self.annotated.nodes)
            and not self.emitted.constants
            and not any(node.rules for node in self.graph.nodes)
            and not any(rule.replace for rule in self.lowered.dialect.rules.rules)
        )

    def count(self, report: Report) -> None:
        count(self.lowered, self.graph, self.emitted, report)

    def assembled_bodies(self) -> dict[str, fx.GraphModule]:
        return {
            target: assemble(body.annotated.module, body.emitted, body.assembled_bodies())
            for target, body in self.bodies.items()
        }

    def input_orders(self, freed: Mapping[int, fx.Node]) -> Orders:
        orders, values = self.emitted.input_orders, self.annotated.values
        return {i: orders.get(node, tuple(range(values[node].dim()))) for i, node in freed.items()}

    @property
    def is_changed(self) -> bool:
        """Whether the new graph differs in more than names."""
        if self.emitted.constants or self.graph is self.lowered.graph:
            return bool(self.emitted.constants)
        return _outline(self.annotated.nodes) != _outline(list(self.emitted.graph.nodes))


def _outline(nodes: list[fx.Node]) -> list[object]:
    position = {node: f"%{index}" for index, node in enumerate(nodes)}
    return [(n.target, repr(fx.node.map_arg((n.args, n.kwargs), position.get))) for n in nodes]


def _to_hold(objections: list[Objection], held: dict[fx.Node, str]) -> dict[fx.Node, str]:
    """Of each objection, the first remedy that has not been tried."""
    found: dict[fx.Node, str] = {}
    for reason, remedies in objections:
        untried = (nodes for nodes in remedies if not nodes <= held.keys())
        found |= dict.fromkeys(next(untried, ()), reason)
    return found


def _bodies(annotated: Annotated) -> dict[str, Annotated]:
    found = {}
    for node in annotated.module.graph.find_nodes(op="get_attr"):
        body = attribute(annotated.module, node.target) if node.users else None
        if isinstance(body, fx.GraphModule) and all(map(_takes_bodies, node.users)):
            inner = Annotated.as_recorded(body)
            if not needs_running(inner):
                found[str(node.target)] = with_attributes(inner)
    return found


def _takes_bodies(node: fx.Node) -> bool:
    return isinstance(node.target, HigherOrderOperator) and node.target.name() in _HAS_BODIES
