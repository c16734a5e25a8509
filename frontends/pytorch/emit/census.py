"""One graph's figures for the report, before and after."""

from torch import fx

from rewrite_engine.ir.terms import OPAQUE, Graph
from rewrite_engine.language.evaluate import Context
from rewrite_engine.report.blockers import Causes
from rewrite_engine.report.summary import RemainingPermute, Report

from ..lower.lowering import Lowered
from .emitting import Emitted
from .moved import Meter, permutes


def count(lowered: Lowered, graph: Graph, emitted: Emitted, report: Report) -> None:
    """`graph` is what was extracted from `lowered`, and `emitted` what was written for it."""
    old, left = lowered.annotated, permutes(graph)
    for census, sizes in ((report.before, permutes(lowered.graph)), (report.after, left)):
        census.permutes += len(sizes)
        census.permuted_bytes += sum(sizes.values())
    report.before.nodes += len(old.nodes)
    report.after.nodes += len(emitted.graph.nodes)
    places = enumerate(lowered.sources)
    report.before.moved_bytes += Meter(old, lowered).total(old.nodes, lowered.graph, places)
    report.after.moved_bytes += emitted.moved_bytes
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
    report.needs |= causes.needs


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
