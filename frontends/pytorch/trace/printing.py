"""A traced function as text."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from ..ops.schemas import name_of
from .arguments import Arguments
from .tensors import TensorType
from .trees import Immediate, Outline

_INDENT = "    "


def format_function(
    name: str, arguments: Arguments, result: Outline, module: fx.GraphModule, types: bool
) -> str:
    placeholders = module.graph.find_nodes(op="placeholder")
    inputs = iter([_declare(node, types) for node in placeholders])
    parameters = []
    for parameter, outline in arguments.outlines.items():
        text = _format_tree(outline, inputs)
        parameters.append(text if isinstance(outline, TensorType) else f"{parameter}={text}")
    captures = ", ".join(inputs)
    header = f"def {name}({', '.join(parameters)})"
    header += f" captures ({captures}):" if captures else ":"
    outputs = map(repr, module.graph.output_node().args[0])  # type: ignore[arg-type]
    body = [*_statements(module, types), f"return {_format_tree(result, outputs)}"]
    return "\n".join([header, *(_INDENT + line for line in body)])


def _statements(module: fx.GraphModule, types: bool) -> Iterator[str]:
    for node in module.graph.nodes:
        if node.op == "get_attr":
            value = operator.attrgetter(node.target)(module)
            if isinstance(value, fx.GraphModule):
                yield from _subgraph(node.name, value, types)
            else:
                yield f"{_declare(node, types)} = {_format_constant(value)}"
        elif node.op not in ("placeholder", "output"):
            operands = [*map(repr, node.args), *(f"{k}={v!r}" for k, v in node.kwargs.items())]
            yield f"{_declare(node, types)} = {_op_name(node.target)}({', '.join(operands)})"


def _subgraph(name: str, module: fx.GraphModule, types: bool) -> Iterator[str]:
    inputs = (_declare(node, types) for node in module.graph.find_nodes(op="placeholder"))
    yield f"def {name}({', '.join(inputs)}):"
    yield from (_INDENT + line for line in _statements(module, types))
    yield f"{_INDENT}return {module.graph.output_node().args[0]!r}"


def _format_constant(value: Any) -> str:
    if isinstance(value, torch.Tensor) and value.numel() <= 8 and not value.is_meta:
        return f"constant({value.tolist()})"
    return "constant(...)"


def _op_name(target: Any) -> str:
    is_op = isinstance(target, OpOverload)
    return name_of(target) if is_op else str(getattr(target, "__name__", target))


def _declare(node: fx.Node, types: bool) -> str:
    return f"{node.name}: {_type_name(node.meta.get('val'))}" if types else node.name


def _type_name(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return str(TensorType.of(value))
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_type_name, value))})"
    return "None" if value is None else type(value).__name__


def _format_tree(outline: Outline, tensors: Iterator[str]) -> str:
    if isinstance(outline, TensorType):
        return next(tensors)
    if isinstance(outline, Immediate):
        return " ".join(line.strip() for line in repr(outline.value).splitlines())
    parts = [_format_tree(child, tensors) for child in outline.children]
    kind = outline.spec.type
    if kind is list:
        return f"[{', '.join(parts)}]"
    if kind is tuple:
        return f"({', '.join(parts)}{',' if len(parts) == 1 else ''})"
    labelled = zip(outline.labels, parts, strict=True)
    if kind is dict:
        return f"{{{', '.join(f'{label[1:-1]}: {part}' for label, part in labelled)}}}"
    # Every named tuple has one pytree type, and keeps its own class as the context.
    name = outline.spec.context.__name__ if kind.__name__ == "namedtuple" else kind.__name__
    return f"{name}({', '.join(label.removeprefix('.') + '=' + part for label, part in labelled)})"
