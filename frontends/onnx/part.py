"""One graph of a model, as the pipeline lowers and emits it."""

import onnx
import onnx_ir as ir

from rewrite_engine.frontend import Orders
from rewrite_engine.ir.terms import OPAQUE, Graph
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.rule import RuleSet
from rewrite_engine.report.blockers import Causes
from rewrite_engine.report.summary import Census, RemainingPermute, Report

from .building import Builder, Names
from .emitting import Emitter
from .folding import Folding
from .lowering import Freed, Lowered, Lowering
from .ops import schemas
from .shapes.analysis import Analysis

_INITIALIZERS_APART = 4
"""The IR version from which an initializer need not be an input."""


class OnnxPart:
    lowered: Lowered
    graph: Graph
    folding: Folding

    def __init__(
        self, source: ir.Graph, analysis: Analysis, names: Names, freed: Freed, folds: bool
    ) -> None:
        self.source, self.analysis, self.names = source, analysis, names
        self.freed, self.folds = freed, folds
        self.is_changed = False
        self.input_orders: Orders = {i: _unmoved(source.inputs[i], analysis) for i in freed.inputs}
        self.output_orders = {i: _unmoved(source.outputs[i], analysis) for i in freed.outputs}
        self._nodes_before = len(source)
        self.emitted: list[object] = []
        """For each node of the graph, its value, or the list of them."""
        self._reason = ""
        if not schemas.OLDEST <= (opset := analysis.opsets[source]) <= schemas.NEWEST:
            known = f"{schemas.OLDEST} to {schemas.NEWEST} with onnx {onnx.__version__}"
            self.hold(f"its opset is {opset}, and rules take {known}")
        if analysis.model.device_configurations:
            self.hold("the model says how its tensors are spread over devices")

    def lower(self, rules: RuleSet) -> Lowered:
        freed = Freed() if self._reason else self.freed
        self.lowered = Lowering(self.source, self.analysis, rules, freed, bool(self._reason)).run()
        self.lowered.dialect.stores_weights = self.folds
        return self.lowered

    def hold(self, reason: str) -> None:
        self._reason = reason

    def emit(self, graph: Graph, cost_before: float, cost_after: float) -> bool:
        self.graph = self.lowered.graph if self._reason else graph
        folding = self.folding = Folding(self.graph, self.lowered, self.folds and not self._reason)
        if self.graph is self.lowered.graph and not folding.folded:
            return True
        model = self.analysis.model
        has_initializers = model.ir_version >= _INITIALIZERS_APART and any(
            self.source is graph for graph in model.graphs()
        )
        builder = Builder(
            self.lowered.dialect.opset, self.analysis.symbols, self.names, has_initializers
        )
        emitter = Emitter(self.source, self.lowered, folding, builder, self.analysis.facts)
        emitter.run()
        self.is_changed, self.emitted = True, emitter.values
        self.output_orders |= emitter.output_orders
        for position in self.input_orders:
            order = emitter.input_orders.get(self.source.inputs[position])
            self.input_orders[position] = order or self.input_orders[position]
        return True

    def count(self, report: Report) -> None:
        context = Context(self.lowered.dialect.rules, self.lowered.dialect)
        _count(self.lowered.graph, context, report.before)
        report.before.nodes += self._nodes_before
        report.after.nodes += len(self.source)
        causes = Causes(self.graph, context, "permute")
        for index in _count(self.graph, context, report.after):
            node = self.graph.nodes[index]
            name = self.lowered.name(node.origin)
            obstacle = (
                self._reason or "its shape is not known, or is of a type that rules do not take"
            )
            report.remaining.append(
                RemainingPermute(
                    getattr(self.emitted[index], "name", name) if self.emitted else name,
                    node.type.nbytes,
                    causes.producer(index),
                    causes.consumers(index),
                    "",
                    obstacle if node.op.variant == OPAQUE else "",
                )
            )
        report.needs |= causes.needs


def _unmoved(value: ir.Value, analysis: Analysis) -> tuple[int, ...]:
    return tuple(range(len(analysis.facts[value].shape or ())))


def _count(graph: Graph, context: Context, census: Census) -> list[int]:
    """Gives the positions of the permutes that depend on an input."""
    permutes = []
    for index, node in enumerate(graph.nodes):
        if node.type.constant or not node.inputs:
            continue
        if node.op.name == "permute":
            permutes.append(index)
            census.permutes += 1
            census.permuted_bytes += node.type.nbytes
        is_idle = node.type.nbytes == graph.nodes[node.inputs[0]].type.nbytes
        if context.is_member(node.op, "moves_data") and not (
            is_idle and context.is_member(node.op, "moves_unless_idle")
        ):
            census.moved_bytes += node.type.nbytes
    return permutes
