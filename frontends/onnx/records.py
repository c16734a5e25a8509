"""What the checker is told of how a model was written. It believes none of it."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir

from rewrite_engine.checker.certificate import Claims
from rewrite_engine.frontend import Claiming
from rewrite_engine.layouts.spelling import PERMUTE

from .certify import Record
from .certify.weights import Recipe
from .graphs import bodies, graphs_of
from .part import OnnxPart


class Written:
    """A model as the engine wrote it. The caller may go on to edit it."""

    def __init__(self, model: ir.Model, parts: Sequence[OnnxPart]) -> None:
        self.lines = set(_lines(model))
        self.names = {
            part: {i: v.name for i, v in enumerate(part.emitted) if isinstance(v, ir.Value)}
            for part in parts
        }
        self.former_names = {
            (part.source.name, value.name): name
            for part in parts
            for value, name in zip(part.lowered.sources, part.lowered.names, strict=True)
            if value.name != name and isinstance(value, ir.Value) and value.graph is part.source
        }

    def record(self, model: ir.Model, claiming: Claiming) -> Record:
        each = [
            claiming(part, {i: n or "" for i, n in own.items()}) for part, own in self.names.items()
        ]
        claims = Claims(
            {name: old for own in each for name, old in own.equals.items()},
            # Nodes that only work out a size are built by no rule.
            {name: ("",) for line in self.lines for name in line[0]}
            | {name: rules for own in each for name, rules in own.built.items()},
            {name: rules for own in each for name, rules in own.trusted.items()},
            {name: rules for own in each for name, rules in own.gone.items()},
            functools.partial(self._edited, model),
        )
        recipes = [
            _recipe(part, index, name or "")
            for part, own in self.names.items()
            for index, name in own.items()
            if index in part.folding.folded
        ]
        return Record(claims, recipes, self.former_names)

    def _edited(self, model: ir.Model) -> list[str]:
        return [name for line in set(_lines(model)) - self.lines for name in line[0]]


def _lines(model: ir.Model) -> Iterator[tuple[Any, ...]]:
    for node in [node for graph in graphs_of(model) for node in graph]:
        names = [tuple([v.name if v else "" for v in own]) for own in (node.outputs, node.inputs)]
        attributes = () if bodies(node) or node.op_type == "Constant" else node.attributes.values()
        yield *names, node.op_type, repr([(a.name, _listed(a.value)) for a in attributes])


def _listed(value: Any) -> Any:
    return [*value] if isinstance(value, tuple) else value


def _recipe(part: OnnxPart, index: int, name: str) -> Recipe:
    steps = []
    while (node := part.graph.nodes[index]).inputs:
        is_permute = node.op.name == PERMUTE
        steps.append((is_permute, node.op.params["dims" if is_permute else "size"]))
        index = node.inputs[0]
    return Recipe(name, part.lowered.name(node.origin), steps[::-1])
