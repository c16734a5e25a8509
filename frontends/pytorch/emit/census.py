"""One graph's figures for the report, before and after."""

from collections.abc import Iterable

from torch import fx

from rewrite_engine.ir.terms import OPAQUE, Graph
from rewrite_engine.language.evaluate import Context
from rewrite_engine.report.blockers import Causes
from rewrite_engine.report.summary import RemainingPermute, Report

from ..lower.lowering import Lowered
from .emitting import Emitted
from .moved import Meter, permutes

_LEAVES = ("placeholder", "get_attr")


def count(lowered: Lowered, graph: Graph, emitted: Emitted, report: Report) -> None:
    """`graph` is what was extracted from `lowered`, and `emitted` what was written for it."""
    old, left = lowered.annotated, permutes(graph)
    for census, sizes in ((report.before, permutes(lowered.graph)), (report.after, left)):
        census.permutes += len(sizes)
        census.permuted_bytes += sum(sizes.values())
    report.before.nodes += len(old.nodes)
    report.after.nodes += len(emitted.graph.nodes)
    inputs = _inputs(lowered, lowered.graph, enumerate(lowered.sources))
    report.before.moved_bytes += Meter(old, lowered).total(old.nodes, inputs)
    inputs = _inputs(lowered, graph, emitted.nodes.items())
    report.after.moved_bytes += Meter(emitted, lowered).total(emitted.graph.nodes, inputs)
    causes = Causes(graph, Context(lowered.dialect.rules, lowered.dialect), "permute")
    for index, size in left.items():
        node = graph.nodes[index]
        source = lowered.sources[node.origin]
        report.remaining.append(
            RemainingPermute(
                emitted.nodes[index].name,
                size,
                causes.producer(index),
                causes.consumers(index),
                lowered.source_line(node.origin),
                _obstacle(source, lowered) if node.op.variant == OPAQUE else "",
            )
        )


def _inputs(lowered: Lowered, graph: Graph, nodes: Iterable[tuple[int, fx.Node]]) -> list[fx.Node]:
    """Where the caller's data comes in: at the inputs, and in memory that is written."""
    written = lowered.effects.written
    return [
        fx_node
        for index, fx_node in nodes
        if fx_node.op in _LEAVES
        or (written and lowered.sources[graph.nodes[index].origin] in written)
        if not graph.nodes[index].type.constant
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
