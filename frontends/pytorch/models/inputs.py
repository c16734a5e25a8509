"""A model's example inputs, checked against its placeholders, and those that are freed."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.graph import _PyTreeCodeGen
from torch.utils import _pytree as pytree

from rewrite_engine.errors import ModelError, OptionError

T = TypeVar("T")


class Inputs(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def as_inputs(example_inputs: Any) -> Inputs | None:
    """A tuple or list is the positional arguments, a mapping the keyword ones; else the one."""
    if example_inputs is None or isinstance(example_inputs, Inputs):
        return example_inputs
    if isinstance(example_inputs, Mapping):
        return Inputs((), dict(example_inputs))
    is_several = type(example_inputs) in (tuple, list)
    return Inputs(tuple(example_inputs) if is_several else (example_inputs,), {})


def chosen(items: Sequence[T], positions: Sequence[int], what: str) -> dict[int, T]:
    for position in positions:
        if type(position) is not int or not 0 <= position < len(items):
            count = len(items)
            raise OptionError(f"free_{what}s has {position!r}, but the model has {count} {what}s")
    return {position: items[position] for position in positions}


def check_program_inputs(program: ExportedProgram, examples: Inputs) -> None:
    placeholders = program.graph.find_nodes(op="placeholder")
    specs = zip(placeholders, program.graph_signature.input_specs, strict=True)
    keywords = program.call_spec.in_spec.child(1).context if program.call_spec.in_spec else []
    if set(keywords) != set(examples.kwargs):
        given = sorted(examples.kwargs)
        raise ModelError(
            f"the model takes the keyword inputs {keywords}, but the examples have {given}"
        )
    values = pytree.tree_leaves((examples.args, [examples.kwargs[key] for key in keywords]))
    _check_inputs([node for node, spec in specs if spec.kind == InputKind.USER_INPUT], values)


def flat_inputs(module: fx.GraphModule, examples: Inputs) -> list[Any]:
    """One value for each placeholder, checked against what the graph knows of it."""
    placeholders = module.graph.find_nodes(op="placeholder")
    try:
        bound = inspect.signature(module.forward).bind(*examples.args, **examples.kwargs)
        bound.apply_defaults()
        values = list(bound.arguments.values())
        if isinstance(codegen := module.graph._codegen, _PyTreeCodeGen):
            values = _flatten(values, codegen.pytree_info.in_spec)
    except (TypeError, ValueError, RuntimeError, KeyError, IndexError) as error:
        raise ModelError(f"the example inputs do not fit the model's signature: {error}") from None
    _check_inputs(placeholders, values)
    return values


def _flatten(values: list[Any], spec: pytree.TreeSpec) -> list[Any]:
    children = spec.children()
    if spec.type is tuple and [child.type for child in children] == [tuple, dict]:
        count = children[0].num_children
        keywords = dict(zip(children[1].context, values[count:], strict=True))
        return list(spec.flatten_up_to((tuple(values[:count]), keywords)))
    return list(spec.flatten_up_to((spec.type or tuple)(values)))


def _check_inputs(placeholders: list[fx.Node], values: list[Any]) -> None:
    if len(values) != len(placeholders):
        raise ModelError(
            f"the model takes {len(placeholders)} inputs, but has {len(values)} examples"
        )
    for node, value in zip(placeholders, values, strict=True):
        known = node.meta.get("val")
        if isinstance(known, torch.Tensor) and not (
            isinstance(value, torch.Tensor)
            and (value.dtype, value.dim()) == (known.dtype, known.dim())
            and all(a == b for a, b in zip(known.shape, value.shape, strict=True) if type(a) is int)
        ):
            found = _described(value) if isinstance(value, torch.Tensor) else repr(value)
            raise ModelError(
                f"input `{node.name}` is {_described(known)}, but its example is {found}"
            )


def _described(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
