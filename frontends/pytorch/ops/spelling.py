"""One operator for all the spellings of it, with its arguments in one normal form."""

import functools
import operator
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch._ops import OpOverload

from rewrite_engine.ir.terms import Op, Term, Type, Value, is_symbolic, split_operands, unary_op

from . import schemas

_PERMUTES = ["transpose", "swapaxes", "swapdims", "t", "mT", "numpy_T", "movedim", "moveaxis"]
_VIEWS = ["_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "ravel"]
RESPELLED = (
    dict.fromkeys(_PERMUTES, "permute")
    | dict.fromkeys([*_VIEWS, "view_as", "reshape_as"], "view")
    | dict.fromkeys(["expand_as", "broadcast_to"], "expand")
    | dict.fromkeys(["contiguous", "alias", "lift_fresh_copy"], "clone")
    | {"dim_order_ops::_clone_dim_order": "clone"}
    | dict.fromkeys(["to", "dim_order_ops::_to_dim_order_copy"], "_to_copy")
)
"""Ops that become another op, with other parameters."""

_SYNONYMS = {"channels_last::permute_copy": "permute", "concat": "cat", "concatenate": "cat"}
_IS_CONSTANT = operator.attrgetter("type.constant")


@functools.cache
def plain_name(name: str) -> str:
    """`slice` for `slice_copy`, and so on: the same parameters and the same values."""
    if name.endswith("_copy") and name != "lift_fresh_copy":
        ops = schemas.overloads(name)
        if ops and torch.Tag.view_copy in ops[0].tags and schemas.packet(name[:-5]):
            return name[:-5]
    return _SYNONYMS.get(name, name)


@functools.cache
def term_name(op: OpOverload) -> str:
    """What rules call the op."""
    name = plain_name(schemas.name_of(op))
    return RESPELLED.get(name, name)


def make_term(
    name: str, variant: str, arguments: dict[str, Any], type: Type, notes: tuple[Hashable, ...] = ()
) -> Term:
    """A term is constant if its operands are, and no size of it is left to run time."""
    params, operands = split_operands(arguments)
    if all(map(_IS_CONSTANT, operands)) and not is_symbolic((*params.values(),)):
        items = tuple([item._replace(constant=True) for item in type.items])
        type = type._replace(constant=True, items=items, number=_number(name, arguments, type))
    return Term(Op(name, params, variant, notes), operands, type)


def _number(name: str, arguments: dict[str, Any], type: Type) -> float | None:
    if type.shape or "float" not in type.dtype:
        return None
    if name in ("clone", "detach", "_to_copy"):
        operand: Value = arguments["self"]
        return operand.type.number
    return arguments.get({"full": "fill_value", "scalar_tensor": "s"}.get(name, ""))


def normal_term(
    op: OpOverload, arguments: dict[str, Any], type: Type, notes: tuple[Hashable, ...] = ()
) -> Term:
    """`arguments` hold `Value`s for tensors, and tuples for lists."""
    name, variant = _plain_spelling(op)
    target = RESPELLED.get(name, name)
    x: Any = arguments.get("self", arguments.get("input"))
    if target == "permute":
        dims = permutation(name, x.rank, arguments)
        return _conversion(unary_op(target, "dims", dims, notes), x, type)
    if target == "view" and variant != "dtype":
        return _conversion(unary_op(target, "size", type.shape, notes), x, type)
    if target == "view":
        return make_term("view.dtype", variant, arguments, type, notes)
    if target in ("clone", "_to_copy") and isinstance(x, Value) and x.type.device == type.device:
        name, arguments = (
            ("clone", {}) if x.dtype == type.dtype else (target, {"dtype": type.dtype})
        )
        return _with_defaults(name, "default", {"self": x, **arguments}, type, notes)
    if target == "expand":
        return _with_defaults(target, "default", {"self": x, "size": type.shape}, type, notes)
    if name == "pad" and arguments["mode"] == "constant":
        value = 0 if arguments["value"] is None else arguments["value"]
        arguments = {"self": x, "pad": arguments["pad"], "value": value}
        return make_term("constant_pad_nd", "default", arguments, type, notes)
    if name in ("sum", "mean") and variant == "default":
        variant = "dim_IntList" if name == "sum" else "dim"
        arguments = {"self": x, "dim": None, "keepdim": False, "dtype": arguments["dtype"]}
    name, variant = _plain_overload(op, name, variant)
    return make_term(name, variant, arguments, type, notes)


def _conversion(op: Op, x: Any, type: Type) -> Term:
    if x.type.constant and not is_symbolic(type.shape):
        type = type._replace(constant=True)
    return Term(op, (x,), type)


@functools.cache
def _plain_spelling(op: OpOverload) -> tuple[str, str]:
    return plain_name(schemas.name_of(op)), schemas.variant_of(op)


@functools.cache
def _plain_overload(op: OpOverload, name: str, variant: str) -> tuple[str, str]:
    """The name and variant of the op that is so called, or else those of `op`."""
    op = getattr(schemas.packet(name), variant, op)
    return schemas.name_of(op), schemas.variant_of(op)


def _with_defaults(
    name: str, variant: str, given: dict[str, Any], type: Type, notes: tuple[Hashable, ...]
) -> Term:
    arguments = schemas.bind(schemas.parameters(schemas.overload(name, variant)), (), given)
    assert arguments is not None
    return make_term(name, variant, arguments, type, notes)


def permutation(name: str, rank: int, arguments: Mapping[str, Any]) -> tuple[int, ...]:
    """The order of axes that any spelling of a permute makes."""
    if rank < 2:
        return tuple(range(rank))
    if name == "permute":
        return tuple([axis % rank for axis in arguments["dims"]])
    dims, axes = list(range(rank)), list(arguments.values())[1:]
    if name in ("t", "numpy_T"):
        return tuple(dims[::-1])
    if name in ("movedim", "moveaxis"):
        sources, places = ([a % rank for a in ((v,) if isinstance(v, int) else v)] for v in axes)
        placed = dict(zip(places, sources, strict=True))
        rest = iter([axis for axis in dims if axis not in sources])
        return tuple([placed[place] if place in placed else next(rest) for place in dims])
    a, b = axes or (-2, -1)
    dims[a], dims[b] = dims[b], dims[a]
    return tuple(dims)
