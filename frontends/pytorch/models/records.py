"""What the checker is told of how a graph was written. It believes none of it."""

import functools
import operator
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from rewrite_engine.checker.tensors import Source, whole
from rewrite_engine.frontend import Claiming
from rewrite_engine.ir.terms import Node, Type

from ..certify import Record
from ..certify.calls import Kind
from ..certify.weights import Recipes
from ..ops import schemas
from ..ops.calls import Annotated
from ..ops.dialect import target_of
from .part import FxPart

_Lines = dict[str, tuple[Any, Any, Any]]


class Written:
    """A model as the engine wrote it. An edit gives a node new arguments, so these stay."""

    def __init__(self, part: FxPart, model: Any, returned: Any) -> None:
        """`returned` is what the caller gets of `model`."""
        self.part, module = part, _module(returned)
        self.lines = _lines(module.graph)
        targets = _targets(model) if part.emitted.constants else {}
        names = {own.node: own.node.name for own in part.emitted.constants}
        self.folded = {
            index: targets.get(node.name, str(node.target))
            for index, node in (part.emitted.nodes.items() if names else ())
            if node in names
        }
        """By position in the engine's graph, the name under which a constant is stored."""
        self.bodies = {
            name: Written(body, None, module.get_submodule(name))
            for name, body in part.bodies.items()
        }

    def record(self, old: Any, returned: Any, claiming: Claiming) -> Record:
        part, module = self.part, _module(returned)
        claims = claiming(part, {index: node.name for index, node in part.emitted.nodes.items()})
        claims.edited = functools.partial(self._edited, module)
        bodies = {
            name: body.record(None, inner, claiming)
            for name, body in self.bodies.items()
            if isinstance(inner := getattr(module, name, None), fx.GraphModule)
        }
        return Record(claims, self._recipes(_targets(old)) if self.folded else None, bodies)

    def _edited(self, module: fx.GraphModule) -> list[str]:
        now = _lines(module.graph).items()
        return [name for name, line in now if repr(line) != repr(self.lines.get(name))]

    def _recipes(self, targets: Mapping[str, str]) -> Recipes:
        nodes, graph = self.part.graph.nodes, fx.Graph()
        needed = set(pending := list(self.folded))
        for index in pending:
            pending += set(nodes[index].inputs) - needed
            needed.update(nodes[index].inputs)
        steps: dict[int, fx.Node] = {}
        types: dict[fx.Node, Any] = {}
        for index in sorted(needed):
            if (node := nodes[index]).op.name == "free_output":
                steps[index] = steps[node.inputs[0]]
                continue
            name = f"folded_{index}"
            if node.type.stored:
                source = self.part.lowered.sources[node.origin]
                target = targets.get(source.name, source.target)
                steps[index] = graph.create_node("placeholder", target, name=name)
            else:
                op, args, kwargs = _call(node, [steps[i] for i in node.inputs])
                steps[index] = graph.create_node("call_function", op, args, kwargs, name)
            types[steps[index]] = _recorded(node.type)
        module: Any = SimpleNamespace(graph=graph)
        return Recipes(Annotated(module, types), {n: steps[i] for i, n in self.folded.items()})


def _module(model: Any) -> Any:
    return model if isinstance(model, fx.GraphModule) else model.graph_module


def _lines(graph: fx.Graph) -> _Lines:
    return {n.name: (n.target, n._args, n._kwargs) for n in graph.nodes if n.op.startswith("call")}


def _targets(model: Any) -> dict[str, str]:
    """A program names its weights in its signature."""
    specs = model.graph_signature.input_specs if isinstance(model, ExportedProgram) else []
    return {spec.arg.name: spec.target for spec in specs if spec.target}


def _call(node: Node, operands: list[fx.Node]) -> tuple[Any, Any, Any]:
    if node.op.name == "view":
        return torch.ops.aten.reshape.default, (operands[0], node.type.shape), {}
    if node.op.name == "getitem":
        return operator.getitem, (operands[0], node.op.params["index"]), {}
    return (op := target_of(node.op)), *schemas.unbind(op, node.op.arguments(operands))


def _recorded(type: Type) -> Any:
    if type.items:
        return [*map(_recorded, type.items)]
    shape: Any = type.shape
    return whole(
        Source("", Kind(schemas.TORCH_DTYPES[type.dtype], torch.device(type.device))), shape
    )
