"""What the engine rewrites: typed operators over values, and graphs of them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from rewrite_engine.ir.sizes import Shape, Size, hint, product


class DType(str):
    """An element type: its name, such as "float32", which also knows its width."""

    itemsize: int

    def __new__(cls, name: str, itemsize: int = 0) -> DType:
        dtype = super().__new__(cls, name)
        dtype.itemsize = itemsize
        return dtype


NOT_A_TENSOR = DType("")

record = tuple.__new__
"""Makes a named tuple of all its fields, in half the time that calling its class takes."""
INTEGERS = frozenset([int])
"""`INTEGERS.issuperset(map(type, items))` is the quickest test for a list of sizes or axes."""
_TYPE = operator.attrgetter("type")


class Ahead(IntEnum):
    """How much of the work on a constant is done before run time."""

    NOTHING = 0
    LAYOUTS = 1
    """It trains, and so is stored in any one layout but not computed with."""
    ALL = 2


class Type(NamedTuple):
    """What is known of a value: a tensor, a tuple of `items`, or (by default) nothing."""

    shape: Shape = ()
    dtype: DType = NOT_A_TENSOR
    device: str = ""
    constant: bool = False
    items: tuple[Type, ...] = ()
    number: float | None = None  # The content of a constant that is one number.
    stored: bool = False  # A constant that is kept in the model, not computed.
    sealed: bool = False  # It lies inside a quantised group, which a delegate runs as one kernel.
    ahead: Ahead = Ahead.ALL

    @property
    def is_free(self) -> bool:
        """Whether it is a constant that takes no work at run time."""
        return self.constant and self.ahead is not Ahead.NOTHING

    @property
    def nbytes(self) -> int:
        if self.items:
            return sum([item.nbytes for item in self.items])
        return hint(product(self.shape)) * self.dtype.itemsize

    def with_shape(self, shape: Shape) -> Type:
        fields = shape, self[1], self[2], self[3], (), None, False, self.sealed, self.ahead
        return record(Type, fields)

    def agrees_with(self, other: Type) -> bool:
        """Whether one value could have both types."""
        return (
            self[:3] == other[:3]
            and len(self.items) == len(other.items)
            and all(map(Type.agrees_with, self.items, other.items))
        )

    def __str__(self) -> str:
        if self.items:
            return f"({', '.join(map(str, self.items))})"
        return f"{self.dtype}{list(self.shape)}" if self.dtype else "opaque"


class _Operand:
    def __repr__(self) -> str:
        return "_"


OPERAND = _Operand()
"""Stands among an op's parameters wherever a tensor goes."""


MOVED = "moved"
"""The note on an op that a rule has derived and need not derive from again."""
RESHAPED = "reshaped"
"""A second note, on such an op that has had its shape changed too."""
ABSORBED = "absorbed"
"""A second note, on such an op whose weights have reordered its result."""
SEARCH_NOTES = (MOVED, RESHAPED, ABSORBED)


class AxisNote(NamedTuple):
    """A note that something about the op, such as a list of scales, runs along an axis."""

    tensor: int
    """An operand's position, or -1 for the result."""
    axis: int
    """From the end, so that it holds when the tensor is broadcast."""


class Written(NamedTuple):
    """The note on an op that is to be emitted as this call, which means the same."""

    call: Op


class Replaced(NamedTuple):
    """The note on an op that a replacement has had its turn with."""

    rule: str


class Op:
    """An operator with every argument that is no tensor, in its schema's order.

    `variant` tells overloads apart. `notes` keep otherwise equal ops apart, unseen by patterns.
    """

    __slots__ = ("_hash", "_key", "name", "notes", "params", "variant")

    def __init__(
        self,
        name: str,
        params: Mapping[str, Any],
        variant: str = "",
        notes: tuple[Hashable, ...] = (),
    ) -> None:
        self.name = name
        self.params = params
        self.variant = variant
        self.notes = notes
        # Unlike `==`, `repr` parts 1, 1.0 and True, parts 0.0 and -0.0, and equates NaNs.
        self._key = (name, variant, repr(params), notes)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and self._key == other._key

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{k}={v!r}' for k, v in self.params.items())})"

    def same_call(self, other: Op) -> bool:
        """Equality, notes aside."""
        return self._key[:3] == other._key[:3]

    @property
    def is_plain(self) -> bool:
        """Whether it means no more than its name and its parameters say."""
        return all(note in SEARCH_NOTES or type(note) is Replaced for note in self.notes)

    def identity(self) -> Hashable:
        """Equal for ops that are one and the same outside the search."""
        if MOVED not in self.notes:
            return self._key
        return *self._key[:3], tuple([note for note in self.notes if note not in SEARCH_NOTES])

    def arguments(self, operands: Sequence[Any]) -> dict[str, Any]:
        """The parameters, with `operands` in the places of the tensors."""
        if len(operands) == 1 and self.params.get("self") is OPERAND:
            return {**self.params, "self": operands[0]}
        supply = iter(operands)
        return {name: _fill(value, supply) for name, value in self.params.items()}


@functools.lru_cache(maxsize=1 << 14)
def unary_op(name: str, parameter: str, sizes: Shape, notes: tuple[Hashable, ...] = ()) -> Op:
    """An op of one tensor and one list of sizes or axes. Rules build the same few very often."""
    return Op(name, {"self": OPERAND, parameter: sizes}, "default", notes)


def _fill(value: Any, operands: Iterator[Any]) -> Any:
    if value is OPERAND:
        return next(operands)
    if type(value) is tuple and OPERAND in value:
        return tuple([_fill(item, operands) for item in value])
    return value


class Value:
    """A tensor, or a tuple of tensors, as a rule sees it."""

    __slots__ = ("type",)

    def __init__(self, type: Type) -> None:
        self.type = type

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def constant(self) -> bool:
        return self.type.constant

    def __repr__(self) -> str:
        return str(self.type)


class Term(Value):
    """An operator applied to values. `term["dim"]` reads an argument."""

    __slots__ = ("_arguments", "op", "operands")

    def __init__(self, op: Op, operands: tuple[Value, ...], type: Type) -> None:
        self.type = type
        self.op = op
        self.operands = operands
        self._arguments: dict[str, Any] | None = None

    @property
    def name(self) -> str:
        return self.op.name

    @property
    def arguments(self) -> dict[str, Any]:
        if self._arguments is None:
            self._arguments = self.op.arguments(self.operands)
        return self._arguments

    def signature(self) -> Signature:
        operands = self.operands
        types = (operands[0].type,) if len(operands) == 1 else tuple(map(_TYPE, operands))
        return record(Signature, (self.op, types, self.type))

    def __getitem__(self, name: str) -> Any:
        return (self._arguments or self.arguments)[name]

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{k}={v!r}' for k, v in self.arguments.items())})"


def split_operands(
    arguments: Mapping[str, Any], kind: type[Any] = Value
) -> tuple[dict[str, Any], tuple[Any, ...]]:
    """Parts arguments into an op's parameters and its operands, which are of class `kind`."""
    operands: list[Any] = []
    params = dict(arguments)
    for name, value in params.items():
        if isinstance(value, (kind, list, tuple)):
            params[name] = _split(value, kind, operands)
    return params, tuple(operands)


def _split(value: Any, kind: type[Any], operands: list[Any]) -> Any:
    if isinstance(value, kind):
        operands.append(value)
        return OPERAND
    if not isinstance(value, (list, tuple)):
        return value
    if INTEGERS.issuperset(map(type, value)):
        return tuple(value)
    return tuple([_split(item, kind, operands) for item in value])


def is_symbolic(value: Any) -> bool:
    if type(value) is not tuple:
        return isinstance(value, Size)
    return not INTEGERS.issuperset(map(type, value)) and any(map(is_symbolic, value))


class Signature(NamedTuple):
    """An op with its operands' types: all that a rule or a cost can know of one node."""

    op: Op
    operands: tuple[Type, ...]
    type: Type

    def term(self) -> Term:
        return Term(self.op, tuple(map(Value, self.operands)), self.type)


OPAQUE = "opaque"
"""The variant of an op that no rule may match."""


@dataclass(slots=True)
class Node:
    op: Op
    inputs: tuple[int, ...]
    type: Type
    origin: int
    """The node of the lowered graph that this one is, or stands in for."""
    rules: tuple[str, ...] = ()
    """The rules that built it; none for a node of the lowered graph."""
    equals: int | None = None
    """A node of the lowered graph that has this very value, if any has."""


@dataclass
class Graph:
    """Nodes in an order of execution. They refer to each other by position."""

    nodes: list[Node]
    outputs: tuple[int, ...]

    def signature(self, node: Node) -> Signature:
        operands = tuple([self.nodes[index].type for index in node.inputs]) if node.inputs else ()
        return record(Signature, (node.op, operands, node.type))

    def users(self) -> list[list[int]]:
        users: list[list[int]] = [[] for _ in self.nodes]
        for index, node in enumerate(self.nodes):
            for operand in dict.fromkeys(node.inputs):
                users[operand].append(index)
        return users


def in_order(values: Sequence[Value], enters: Callable[[Term], bool] = bool) -> list[Value]:
    """These and all that they are made of, each after its operands."""
    found: dict[Value, None] = {}
    pending = [(value, False) for value in reversed(values)]
    while pending:
        value, is_ready = pending.pop()
        if is_ready or not isinstance(value, Term) or not enters(value):
            found[value] = None
        elif value not in found:
            pending += [(value, True), *[(operand, False) for operand in reversed(value.operands)]]
    return list(found)


def graph_of(outputs: Sequence[Value]) -> tuple[Graph, list[Value]]:
    """Also the value that each node is."""
    positions = {value: position for position, value in enumerate(in_order(outputs))}
    nodes = [
        Node(x.op, tuple(map(positions.__getitem__, x.operands)), x.type, position)
        if isinstance(x, Term)
        else Node(Op("input", {}, OPAQUE, (position,)), (), x.type, position)
        for x, position in positions.items()
    ]
    return Graph(nodes, tuple(map(positions.__getitem__, outputs))), list(positions)


def written_as(op: Op) -> Op | None:
    """Unless a rule has since moved it, and so changed its parameters."""
    calls = [note.call for note in op.notes if type(note) is Written]
    return calls[-1] if calls and MOVED not in op.notes else None
