"""Finding the first value at which two graphs part, and the rules that led to it."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import fx

from rewrite_engine.report.summary import Report

from ..models.part import FxPart
from .running import copied, isolated
from .values import difference


def blame(
    part: FxPart, old_inputs: list[Any], new_inputs: list[Any], tolerance: float, report: Report
) -> list[str]:
    """The lines of an error message, for inputs on which the two models are known to differ."""
    lowered, emitted = part.lowered, part.emitted
    stored = lowered.annotated.stored
    new_stored = {new: stored[old] for old, new in emitted.inputs.items() if old in stored}
    new_stored |= {constant.node: constant.tensor for constant in emitted.constants}
    olds = _values(lowered.annotated.module, stored, old_inputs)
    news = _values(emitted.graph.owning_module, new_stored, new_inputs)

    lines: list[str] = []
    suspects: list[str] = []
    agreed: set[int] = set()
    for origin, index in sorted(set(_equalities(part))):
        old, new = lowered.sources[origin], emitted.nodes.get(index)
        if old not in olds or new is None or new.graph is not emitted.graph or new._erased:
            continue
        how = difference(olds[old], news[new], tolerance) if new in news else "cannot be computed"
        if how is None:
            agreed.add(index)
            continue
        now = "" if new.name == old.name else f" (now `{new.name}`)"
        lines.append(f"  first value that differs: `{old.name}`{now} {how}")
        if source := lowered.source_line(origin):
            lines.append(f"  from {source}")
        suspects = _builders(part, index, agreed)
        break
    # A rule may have had an effect that no node shows: it removed an op, or worked in a branch.
    built = Counter(name for node in part.graph.nodes for name in node.rules)
    suspects = suspects or [name for name, rule in report.rules.items() if rule.kept > built[name]]
    suspects = suspects or [name for name, rule in report.rules.items() if rule.kept]
    if suspects:
        lines.append(f"  rules behind it: {', '.join(suspects)}")
    # A false step may be several steps before the one that built a node.
    matched = [name for name, rule in report.rules.items() if rule.matches]
    if others := [name for name in matched if name not in suspects]:
        lines.append(f"  other rules that matched: {', '.join(others)}")
    return lines


class _Recorder(fx.Interpreter):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.seen: dict[fx.Node, Any] = {}

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        self.seen[n] = copied(value)  # A later node may write to it.
        return value


def _values(module: Any, stored: dict[fx.Node, Any], inputs: list[Any]) -> dict[fx.Node, Any]:
    """The value of each node, as far as the graph runs."""
    recorder = _Recorder(module)
    placeholders = module.graph.find_nodes(op="placeholder")
    weights = placeholders[: len(placeholders) - len(inputs)]
    with isolated(module) as copy_of, contextlib.suppress(Exception):
        given = [copy_of(stored[node]) if node in stored else None for node in weights]
        start = dict(zip(placeholders, given + copied(inputs), strict=True))
        recorder.seen.update({node: copied(value) for node, value in start.items()})
        recorder.run(initial_env=start, enable_io_processing=False)
    return recorder.seen


def _equalities(part: FxPart) -> Iterator[tuple[int, int]]:
    """Pairs of an old and a new node that the rules hold to have one value.

    An op that was removed has no new node, but whatever read it now reads its supposed equal.
    """
    old, new = part.lowered.graph, part.graph
    pairs = list(zip(old.outputs, new.outputs, strict=True))
    for index, node in enumerate(new.nodes):
        if node.equals is not None:
            pairs.append((node.equals, index))
        if not node.rules:
            pairs += zip(old.nodes[node.origin].inputs, node.inputs, strict=False)
    for origin, index in pairs:
        name = old.nodes[origin].op.name
        # A freed output changes layout by design, and `empty` holds anything.
        if name != "free_output" and "empty" not in name:
            yield origin, index


def _builders(part: FxPart, index: int, agreed: set[int]) -> list[str]:
    """The rules that built a node, and those before it back to values that are right."""
    nodes = part.graph.nodes
    names: list[str] = []
    pending, seen = [index], {*agreed, index}
    for position in pending if index not in agreed else ():
        names += nodes[position].rules
        pending += [operand for operand in nodes[position].inputs if operand not in seen]
        seen.update(nodes[position].inputs)
    return list(dict.fromkeys(filter(None, names)))
