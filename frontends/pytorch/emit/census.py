"""One graph's figures for the report, before and after."""

from collections.abc import Mapping

from torch import fx

from rewrite_engine.ir.terms import OPAQUE, Graph
from rewrite_engine.language.evaluate import Context
from rewrite_engine.report.blockers import Causes
from rewrite_engine.report.summary import RemainingPermute, Report

from ..lower.lowering import Lowered
from .emitting import Emitted
from .moved import Meter

_LEAVES = ("placeholder", "get_attr")


def _permutes(graph: Graph) -> list[int]:
    return [i for i, n in enumerate(graph.nodes) if n.op.name == "permute" and not n.type.constant]


def count(lowered: Lowered, graph: Graph, emitted: Emitted, report: Report) -> None:
    """`graph` is what was extracted from `lowered`, and `emitted` what was written for it."""
    rules = lowered.dialect.rules
    report.before.nodes += len(lowered.annotated.nodes)
    report.after.nodes += len(emitted.graph.nodes)
    for census, counted in ((report.before, lowered.graph), (report.after, graph)):
        sizes = [counted.nodes[index].type.nbytes for index in _permutes(counted)]
        census.permutes += len(sizes)
        census.permuted_bytes += sum(sizes)
    old = lowered.annotated
    meter = Meter(rules, old.hints)
    inputs = _inputs(lowered, lowered.graph, dict(enumerate(lowered.sources)))
    report.before.moved_bytes += meter.moved_bytes(old.nodes, inputs, old.values, old.calls)
    inputs = _inputs(lowered, graph, emitted.nodes)
    report.after.moved_bytes += meter.moved_bytes(
        emitted.graph.nodes, inputs, emitted.values, emitted.calls
    )
    causes = Causes(graph, Context(rules, lowered.dialect), "permute")
    for index in _permutes(graph):
        node = graph.nodes[index]
        source = lowered.sources[node.origin]
        report.remaining.append(
            RemainingPermute(
                emitted.nodes[index].name,
                node.type.nbytes,
                causes.producer(index),
                causes.consumers(index),
                lowered.source_line(node.origin),
                _obstacle(source, lowered) if node.op.variant == OPAQUE else "",
            )
        )


def _inputs(lowered: Lowered, graph: Graph, nodes: Mapping[int, fx.Node]) -> list[fx.Node]:
    """Where the caller's data comes in: at the inputs, and in memory that is written."""
    return [
        fx_node
        for index, fx_node in nodes.items()
        if not (node := graph.nodes[index]).type.constant
        and (fx_node.op in _LEAVES or lowered.sources[node.origin] in lowered.effects.written)
    ]


def _obstacle(permute: fx.Node, lowered: Lowered) -> str:
    if permute in lowered.held:
        return lowered.held[permute]
    if permute in lowered.effects.written:
        return "its memory is written in place, which `run_decompositions()` would undo"
    if permute in lowered.effects.exposed:
        return "an op sees its strides"
    if permute in lowered.effects.pinned:
        return "it must keep its place among ops with effects"
    return "it is of a type that rules do not take"
