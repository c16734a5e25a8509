"""A graph that took any input says, once rewritten, what its rewrites have counted on."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from ..lower.held import CASTS
from ..ops.calls import Annotated
from .builder import Builder

_RELATIONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow)

_Assertion = tuple[str, Callable[[Builder], fx.Node]]
"""A message, and what writes the condition."""


def assert_assumptions(builder: Builder) -> None:
    old = builder.lowered.annotated
    # A graph that has been through here before has some of them.
    present = {node.args[-1] for node in old.nodes if node.target is torch._assert and node.args}
    for what, write in (*_on_inputs(builder), *_on_sizes(builder)):
        message = f"{what}: the model was optimized for that"
        if message not in present:
            present.add(message)
            builder.graph.call_function(torch._assert, (write(builder), message))
    # Sizes of their own keep the assertions apart from what a later run may rewrite.
    builder.forget_sizes()


def _on_inputs(builder: Builder) -> Iterator[_Assertion]:
    old, symbols = builder.lowered.annotated, builder.dialect.symbols
    has_cast = bool(old.calls_named(*CASTS))
    for source, new in builder.inputs.items():
        leaves = pytree.tree_flatten_with_path(builder.values[new])[0] if source.users else []
        for path, value in leaves:
            name = f"input {source.name}{pytree.keystr(path)}"
            equal = functools.partial(_equal, new, path)
            if isinstance(value, torch.Tensor):
                # An axis that was counted from the end may now be counted from the start.
                yield f"{name} must have {value.dim()} axes", equal(value.dim(), "dim")
                for axis, size in enumerate(symbols.type(value).shape):
                    if not builder.is_read_from(size, new, axis):
                        what = f"axis {axis} of {name} must be {symbols.in_words(size)}"
                        yield what, equal(size, "size", axis)
                if has_cast:
                    yield f"{name} must be {value.dtype}", equal(value.dtype, "dtype")
            elif isinstance(value, int | float | str) and _may_set_shape(source, old):
                yield f"{name} must be {value!r}", equal(value)


def _may_set_shape(source: fx.Node, old: Annotated) -> bool:
    return not all(
        user.target in _ARITHMETIC and torch.is_tensor(old.values[user]) for user in source.users
    )


def _equal(
    node: fx.Node, path: Any, wanted: Any, query: str = "", *args: int
) -> Callable[[Builder], fx.Node]:
    """Compares the leaf at `path` within an input, or its answer to `query`."""

    def write(builder: Builder) -> fx.Node:
        graph, found = builder.graph, node
        for key in path:
            if isinstance(key, pytree.GetAttrKey):
                found = graph.call_function(getattr, (found, key.name))
            else:
                index = key.idx if isinstance(key, pytree.SequenceKey) else key.key
                found = graph.call_function(operator.getitem, (found, index))
        if query == "dtype":
            found = graph.call_function(getattr, (found, query))
        elif query:
            found = graph.call_method(query, (found, *args))
        return graph.call_function(operator.eq, (found, builder.sized(wanted)))

    return write


def _on_sizes(builder: Builder) -> Iterator[_Assertion]:
    old, symbols = builder.lowered.annotated, builder.dialect.symbols
    for condition in old.assumptions:
        if condition.is_Relational and all(map(symbols.is_computable, condition.args)):
            comparisons = [(condition.lhs, condition.rel_op, condition.rhs)]
        else:
            known = sorted(condition.free_symbols & old.hints.keys(), key=str)
            comparisons = [(symbol, "==", old.hints[symbol]) for symbol in known]
        for left, relation, right in comparisons:
            text = f"{symbols.in_words(left)} {relation} {symbols.in_words(right)}"
            yield f"the sizes must have {text}", _related(left, relation, right)


def _related(left: Any, relation: str, right: Any) -> Callable[[Builder], fx.Node]:
    def write(builder: Builder) -> fx.Node:
        sides = builder.worked_out(left), builder.worked_out(right)
        return builder.graph.call_function(_RELATIONS[relation], sides)

    return write
