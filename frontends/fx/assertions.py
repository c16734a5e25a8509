"""A graph that took any input says, once rewritten, what its rewrites have counted on."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from rewrite_engine.frontends.fx import schemas
from rewrite_engine.frontends.fx.builder import Builder
from rewrite_engine.frontends.fx.calls import Annotated

_RELATIONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow)
_CASTS = ("to", "_to_copy", "type_as")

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
    has_cast = any(schemas.name_of(call.op) in _CASTS for call in old.calls.values())
    for source, new in builder.inputs.items():
        value, name = builder.values[new], f"input {source.name}"
        if isinstance(value, torch.Tensor) and source.users:
            # An axis that was counted from the end may now be counted from the start.
            found: tuple[Any, ...] = ("call_method", "dim", (new,))
            yield f"{name} must have {value.dim()} axes", _equal(found, value.dim())
            for axis, size in enumerate(builder.type_of(new).shape):
                if not builder.is_read_from(size, new, axis):
                    found = ("call_method", "size", (new, axis))
                    yield (
                        f"axis {axis} of {name} must be {symbols.in_words(size)}",
                        _equal(found, size),
                    )
            if has_cast:
                found = ("call_function", getattr, (new, "dtype"))
                yield f"{name} must be {value.dtype}", _equal(found, value.dtype)
        elif isinstance(value, int | float | str) and _may_set_shape(source, old):
            yield f"{name} must be {value!r}", _equal(new, value)


def _may_set_shape(source: fx.Node, old: Annotated) -> bool:
    return not all(
        user.target in _ARITHMETIC and torch.is_tensor(old.values[user]) for user in source.users
    )


def _equal(found: Any, wanted: Any) -> Callable[[Builder], fx.Node]:
    """`found` is a node, or the kind, target and arguments of one."""

    def write(builder: Builder) -> fx.Node:
        node = found if isinstance(found, fx.Node) else builder.graph.create_node(*found)
        return builder.graph.call_function(operator.eq, (node, builder.sized(wanted)))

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
