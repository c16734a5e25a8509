"""Writes. A tensor that is read after its memory was written is a function of that write."""

import functools
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import fx
from torch._ops import HigherOrderOperator, OpOverload

from ..ops import natures, schemas
from ..ops.calls import Annotated, attribute, nodes_in

Derive = Callable[[Hashable, Sequence[Any], Any], Any]
"""From a name, some values and one to copy the type of, to a value that depends on just those."""
_FRESH = re.compile(
    r"log_sigmoid|fix|negative|absolute|multiply|divide|subtract|isclose|(greater|less)(_equal)?"
    r"|not_equal|__(and|or)__|arc(cos|sin|tan)[h2]?|special_(expit|erf)|(nan|var_|std_)mean|argsort"
)
"""Composite ops that never return their operand, which their schemas do not rule out."""


class _Storage:
    def __init__(self) -> None:
        self.writes: list[Any] = []
        """A value for the last write, which depends on those before. Empty if there was none."""
        self.writer: fx.Node | None = None


class _Held(NamedTuple):
    storages: Sequence[_Storage]
    writes: list[Any]
    """Those that had been done when the node ran."""
    place: Hashable
    """The calls that lead to it from where its memory was made."""


class Memory:
    def __init__(self, graph: Annotated, values: dict[fx.Node, Any], derive: Derive) -> None:
        self.graph, self.values, self.derive = graph, values, derive
        self.outer: dict[Hashable, _Storage] = {}
        """Of the inputs and the weights, by what each is to the caller."""
        self._held: dict[fx.Node, _Held] = {}

    def read(self, node: fx.Node) -> Any:
        value, held = self.values[node], self._held.get(node)
        if held is None or (writes := _writes(held.storages)) == held.writes:
            return value
        return self.derive(("after writes", held.place), [value, *writes], value)

    def add_leaf(self, node: fx.Node, key: Hashable) -> None:
        self._held[node] = _Held([self.outer.setdefault(key, _Storage())], [], None)

    def add_call(self, node: fx.Node, written_as: Hashable, value: Any) -> None:
        written, aliased = ([self._held[n] for n in own] for own in _behaviour(node, self.graph))
        if all(type(size) is int for size in (value if type(value) is list else [value])):
            aliased = []  # A size stays what it is when its tensor is written.
        for number, held in enumerate(written):
            for storage in held.storages:
                name = "write", number, held.place
                storage.writes = [self.derive(name, [value, *storage.writes], None)]
                storage.writer = node
        storages = [*dict.fromkeys(storage for held in aliased for storage in held.storages)]
        place = hash((written_as, *[held.place for held in aliased])) if aliased else None
        self._held[node] = _Held(storages or [_Storage()], _writes(storages), place)


def _writes(storages: Iterable[_Storage]) -> list[Any]:
    return [write for storage in storages for write in storage.writes]


@functools.cache
def may_write(op: OpOverload) -> bool:
    return op._schema.is_mutable or "running_mean" in schemas.kinds(op)


def has_writes(graph: Annotated) -> bool:
    others = [n for n in graph.nodes if n not in graph.calls and n.op.startswith("call")]
    return any(_behaviour(node, graph)[0] for node in (*graph.calls_of(may_write), *others))


def _behaviour(node: fx.Node, graph: Annotated) -> tuple[Sequence[fx.Node], Sequence[fx.Node]]:
    """The operands that a call writes, and those whose memory its result may share."""
    if call := graph.calls.get(node):
        is_fresh = _FRESH.fullmatch(schemas.name_of(call.op)) and not may_write(call.op)
        aliased = [call.arguments[n] for n in natures.aliased_arguments(call.op) if not is_fresh]
        return nodes_in(natures.written_by(call.op, call.arguments)), nodes_in(aliased)
    if seen := graph.observed.get(node):
        return seen.aliases if seen.is_foreign else seen.writes, seen.aliases
    inputs = node.all_input_nodes
    if not isinstance(node.target, HigherOrderOperator):
        return [], inputs
    bodies = [attribute(graph.module, n.target) for n in inputs if n.op == "get_attr"]
    inner: Any = [m for b in bodies if isinstance(b, fx.GraphModule) for m in b.modules()]
    ops = [schemas.unwrap(n.target) for m in inner if hasattr(m, "graph") for n in m.graph.nodes]
    return (inputs, inputs) if any(op and op._schema.is_mutable for op in ops) else ([], [])
