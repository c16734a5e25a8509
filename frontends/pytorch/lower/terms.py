"""From one call of an FX graph to a term. Calls that are written alike are worked out once."""

from collections import defaultdict
from collections.abc import Container, Hashable, Mapping
from math import prod
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from rewrite_engine.errors import ModelError
from rewrite_engine.ir.sizes import Shape
from rewrite_engine.ir.terms import INTEGERS, Op, Term, Type, Value, unary_op

from ..ops import qparams, schemas, spelling
from ..ops.calls import Annotated, Call, map_arg
from ..ops.dialect import TorchDialect, plain
from ..ops.symbols import UNKNOWN

_READ_TYPES = ("view", "clone", "_to_copy", "expand")
_LITERALS = (bool, int, float, complex, str, type(None))
_LITERALS_OF_TORCH = (torch.device, torch.layout, torch.memory_format, torch.dtype)
_STRIDELESS_FORMATS = (None, torch.contiguous_format, torch.preserve_format)
_KNOWN_NAMESPACES = ("aten", "channels_last", "dim_order_ops", "quantized_decomposed")


class NoTerm(Exception):
    """Something about a node is beyond the engine, so it becomes opaque."""


class _Operand(Value):
    __slots__ = ("node",)

    def __init__(self, type: Type, node: fx.Node) -> None:
        self.type = type
        self.node = node


class Terms:
    def __init__(
        self,
        graph: Annotated,
        dialect: TorchDialect,
        sizes: Mapping[fx.Node, Any],
        reformatted: Container[fx.Node],
    ) -> None:
        self.reformatted = reformatted
        self.values, self.dialect, self.sizes = graph.values, dialect, sizes
        self.types: dict[fx.Node, Type] = {}
        """Those of the nodes that have been lowered."""
        self.outlines: dict[fx.Node, bytes] = defaultdict(bytes)
        """All that most ops' terms take from those types, as something that no literal is."""
        self._views = graph.calls_of(_is_view)
        self._apart = graph.calls_of(_is_apart)
        self._known: dict[Hashable, tuple[Op, Type | None]] = {}
        """A call's op, and its type unless that is its value's own."""

    def of(self, node: fx.Node, call: Call | None, type: Type) -> tuple[Op, list[fx.Node], Type]:
        """A node's op, operands and type. Without a call, it takes one of several results."""
        meta = node.meta
        notes: tuple[Hashable, ...] | None = ()
        if call and (qparams.INPUT in meta or qparams.OUTPUT in meta):
            notes = qparams.notes(node, spelling.term_name(call.op) in ("permute", "view"))
        if notes is None:
            raise NoTerm
        if node in self._apart:
            notes += (node.name,)
        if node in self._views and len(operands := [*node._input_nodes]) == 1:
            before = self.types.get(operands[0], UNKNOWN)
            if before.dtype and not before.constant and prod(before.shape) == prod(type.shape):
                return unary_op("view", "size", type.shape, notes), operands, type
        written = (call.args, call.kwargs) if call and call.kwargs else (call or node).args
        operands = []
        map_arg(written, operands.append)
        # Unlike `==`, `repr` parts 1, 1.0 and True.
        text = repr(map_arg(written, self.outlines.__getitem__))
        by_rank = (
            call and id(call.op),
            text,
            len(type.shape),
            not type.items,
            node in self.reformatted,
        )
        if known := self._known.get(by_rank):
            if known[0].name == "permute":
                _check_conversion(known[0], self.types[operands[0]].shape, type.shape, node)
        elif not (known := self._known.get(key := (by_rank, type, *map(self.types.get, operands)))):
            term: Any = self._term(node, call, type) if call else self._item(node, type)
            is_general = call and term.type is type and _needs_only_ranks(call, term)
            known = term.op, None if is_general else term.type
            given, operands = operands, [operand.node for operand in term.operands]
            # Only then are another call's operands sure to be its nodes, in their order.
            if operands == given and len(set(given)) == len(given):
                self._known[by_rank if is_general else key] = known
        op, known_type = known
        if notes:
            op = Op(op.name, op.params, op.variant, notes)
        return op, operands, known_type or type

    def _item(self, node: fx.Node, type: Type) -> Term:
        whole, index = map(self._argument, node.args)
        if not isinstance(node.args[1], int):
            raise NoTerm
        arguments = {"self": whole, "index": index % len(whole.type.items)}
        return spelling.make_term("getitem", "", arguments, type)

    def _term(self, node: fx.Node, call: Call, type: Type) -> Term:
        given = call.arguments
        if given.get("memory_format") not in _STRIDELESS_FORMATS:
            if node not in self.reformatted:
                raise NoTerm
            given = {**given, "memory_format": torch.contiguous_format}
        if given.get("pin_memory"):
            raise NoTerm
        arguments = {
            name: value if isinstance(value, _LITERALS) else self._argument(value)
            for name, value in given.items()
        }
        term = spelling.normal_term(call.op, arguments, type)
        if term.op.name in ("permute", "view"):
            _check_conversion(term.op, term.operands[0].shape, term.shape, node)
        return self.dialect.normalised(term)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, fx.Node):
            if value in self.sizes:
                return self.sizes[value]
            if (known := self.types[value]) != UNKNOWN:
                return _Operand(known, value)
            if isinstance(size := self.values.get(value), torch.SymInt):
                return self._argument(size)
        elif isinstance(value, (list, tuple)):
            is_plain = INTEGERS.issuperset(map(type, value))
            return tuple(value if is_plain else map(self._argument, value))
        elif isinstance(value, torch.SymInt):
            if (dim := self.dialect.symbols.dim(value)) is not None:
                return dim
        elif isinstance(value, _LITERALS + _LITERALS_OF_TORCH):
            return plain(value)
        raise NoTerm


def _needs_only_ranks(call: Call, term: Term) -> bool:
    # Whether a conversion of a constant is one depends on its shape.
    is_plain = all(value.dtype for value in (term, *term.operands)) and not (
        term.name == "permute" and term.operands[0].constant
    )
    return is_plain and spelling.term_name(call.op) not in _READ_TYPES


def _is_view(op: OpOverload) -> bool:
    return spelling.term_name(op) == "view" and schemas.variant_of(op) != "dtype"


def _is_apart(op: OpOverload) -> bool:
    """A dequantise belongs to its reader's group; a custom op may be random without saying so."""
    return op.namespace not in _KNOWN_NAMESPACES or "quantize" in schemas.name_of(op)


def _check_conversion(op: Op, before: Shape, after: Shape, node: fx.Node) -> None:
    """Stale metadata would make sound rules unsound."""
    if (dims := op.params.get("dims")) is None:
        if prod(before) == prod(after):
            return
    elif sorted(dims) != [*range(len(before))]:
        raise ModelError(f"node `{node.name}` permutes a tensor of shape {before} wrongly")
    elif tuple([before[axis] for axis in dims]) == after:
        return
    if all(isinstance(size, int) for size in before + after):
        raise ModelError(
            f'the meta["val"] of node `{node.name}` is out of date: it cannot make {after} '
            f"of {before}. Pass example inputs to have it worked out again."
        )
    raise NoTerm
