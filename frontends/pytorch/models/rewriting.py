"""One FX graph through the pipeline, with the bodies of its control flow."""

import math
from dataclasses import dataclass, field

from torch import fx
from torch._ops import HigherOrderOperator

from rewrite_engine.ir.terms import Graph
from rewrite_engine.pipeline import Pipeline

from ..emit.builder import Objection
from ..emit.census import count
from ..emit.emitting import Emitted, emit
from ..emit.folding import Folding, fold
from ..emit.modules import assemble, with_attributes
from ..lower.boundary import Boundary
from ..lower.effects import CONTROL_FLOW
from ..lower.lowering import Lowered, lower
from ..lower.propagate import needs_running
from ..ops import fakes
from ..ops.calls import Annotated, attribute

_HAS_BODIES = CONTROL_FLOW | {"wrap_with_set_grad_enabled"}
_ATTEMPTS = 5
"""The last one holds every node."""


@dataclass
class Rewritten:
    """One graph at each stage."""

    lowered: Lowered
    graph: Graph
    emitted: Emitted
    bodies: dict[str, fx.GraphModule] = field(default_factory=dict)
    """The rewritten sub-graphs, by the attribute that holds each."""
    children: list["Rewritten"] = field(default_factory=list)

    @property
    def is_changed(self) -> bool:
        """Whether the new graph differs in more than names."""
        if self.emitted.constants or any(child.is_changed for child in self.children):
            return True
        if self.graph is self.lowered.graph:
            return False
        return _outline(self.lowered.annotated.nodes) != _outline(list(self.emitted.graph.nodes))


def _outline(nodes: list[fx.Node]) -> list[object]:
    position = {node: f"%{index}" for index, node in enumerate(nodes)}
    return [(n.target, repr(fx.node.map_arg((n.args, n.kwargs), position.get))) for n in nodes]


def rewrite(annotated: Annotated, boundary: Boundary, pipeline: Pipeline) -> Rewritten:
    """Where equal values are not enough, the nodes at fault are held and the search runs again."""
    held: dict[fx.Node, str] = {}
    mark = pipeline.checkpoint()
    for attempts_left in reversed(range(_ATTEMPTS)):
        with fakes.for_real():
            result = _attempt(annotated, boundary, pipeline, held)
        if not (objections := result.emitted.objections) or annotated.nodes[-1] in held:
            break
        more = _to_hold(objections, result.lowered.held) if attempts_left > 1 else {}
        held = (more or dict.fromkeys(annotated.nodes, objections[0].reason)) | held
        pipeline.roll_back(mark)
    with pipeline.phase("emit"):
        count(result.lowered, result.graph, result.emitted, pipeline)
    for target, body in _bodies(annotated).items():
        values = {node: node.meta.get("val") for node in body.graph.nodes}
        inner = with_attributes(Annotated(body, values))
        # Branches must agree in strides, and so must a loop's carried values.
        child = rewrite(
            inner, Boundary(exact_strides=True, is_guarded=boundary.is_guarded), pipeline
        )
        with pipeline.phase("emit"):
            result.bodies[target] = assemble(body, child.emitted, child.bodies)
        result.children.append(child)
    return result


def _attempt(
    annotated: Annotated, boundary: Boundary, pipeline: Pipeline, held: dict[fx.Node, str]
) -> Rewritten:
    with pipeline.phase("lower"):
        lowered = lower(annotated, boundary, pipeline.rules, held)
    report = pipeline.report
    before, after = report.before.cost, report.after.cost
    graph = pipeline.rewrite(lowered.graph, lowered.dialect, lowered.describe)
    before, after = report.before.cost - before, report.after.cost - after
    with pipeline.phase("emit"):
        folding = fold(graph, lowered) if boundary.folds_constants else Folding()
        result = Rewritten(lowered, graph, emit(graph, lowered, boundary, folding, before - after))
        is_all_held = annotated.nodes[-1] in held
        if is_all_held or (math.isclose(after, before) and _is_no_gain(result, pipeline)):
            emitted = emit(lowered.graph, lowered, boundary, Folding(), 0)
            result = Rewritten(lowered, lowered.graph, emitted)
    return result


def _to_hold(objections: list[Objection], held: dict[fx.Node, str]) -> dict[fx.Node, str]:
    """Of each objection, the first remedy that has not been tried."""
    found: dict[fx.Node, str] = {}
    for reason, remedies in objections:
        untried = (nodes for nodes in remedies if not nodes <= held.keys())
        found |= dict.fromkeys(next(untried, ()), reason)
    return found


def _is_no_gain(result: Rewritten, pipeline: Pipeline) -> bool:
    """Whether rules only took out copies, and as many had to be put back."""
    lowered, emitted = result.lowered, result.emitted
    return (
        result.graph is not lowered.graph
        and len(emitted.graph.nodes) >= len(lowered.annotated.nodes)
        and not emitted.constants
        and not any(node.rules for node in result.graph.nodes)
        and not any(rule.replace for rule in pipeline.rules.rules)
    )


def _bodies(annotated: Annotated) -> dict[str, fx.GraphModule]:
    found = {}
    for node in annotated.nodes:
        if node.op == "get_attr" and node.users and all(map(_takes_bodies, node.users)):
            body = attribute(annotated.module, node.target)
            if isinstance(body, fx.GraphModule) and not needs_running(body):
                found[str(node.target)] = body
    return found


def _takes_bodies(node: fx.Node) -> bool:
    return isinstance(node.target, HigherOrderOperator) and node.target.name() in _HAS_BODIES
