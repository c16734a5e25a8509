"""Whose memory a node has: for the traced inputs, and for inputs of any strides."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import fx

from rewrite_engine.ir.sizes import merged_axes
from rewrite_engine.ir.terms import is_symbolic

from ..lower.strides import Strides
from ..ops import fakes, natures, schemas, spelling
from ..ops.calls import is_item, nodes_in, tensors_in


class Link(NamedTuple):
    """The operands whose memory a node may have."""

    operands: list[fx.Node]
    is_sure: bool = True
    """Whether it has that memory for any strides."""
    is_traced: bool = True
    """Whether it has, or may have, for the traced ones."""


class Trail(NamedTuple):
    """The way from a node through its views, back to where the memory is made."""

    nodes: list[fx.Node]
    owners: frozenset[fx.Node]
    """The inputs, weights and calls that may make it."""
    forks: dict[fx.Node, Hashable]
    """The nodes on the way that copy for some strides, each with what decides that."""
    home: fx.Node
    """The node that makes it for the traced inputs."""


_FRESH = Link([])
_RESHAPES = ("reshape", "reshape_as", "flatten")


class Memory:
    def __init__(self, strides: Strides, run: Callable[[fx.Node], Any], is_guessed: bool) -> None:
        """`run` calls a node on its operands' fakes. A guessed graph has no traced strides."""
        self.strides, self.graph = strides, strides.graph
        self._symbols, self._run, self._is_guessed = strides.symbols, run, is_guessed
        self._links: dict[fx.Node, Link] = {}

    def link(self, node: fx.Node) -> Link:
        if node not in self._links:
            self._links[node] = self._link(node)
        return self._links[node]

    def trail(self, node: fx.Node) -> Trail:
        nodes, forks = [node], {}
        for step in nodes:
            operands, is_sure, _ = self.link(step)
            nodes += [operand for operand in operands if operand not in nodes]
            if not is_sure:
                forks[step] = self._decided_by(step, operands)
        while (link := self.link(node)).operands and link.is_traced:
            node = link.operands[0]
        owners = frozenset([step for step in nodes if not self.link(step).operands])
        return Trail(nodes, owners, forks, node)

    def copies_when_traced(self, node: fx.Node) -> bool:
        """As far as the fake values tell."""
        link = self.link(node)
        return not (link.operands if link.is_sure else self._sharing(node, link.operands))

    def _decided_by(self, node: fx.Node, operands: list[fx.Node]) -> Hashable:
        call = self.graph.calls.get(node)
        name = schemas.name_of(call.op) if call else node.target
        kind = spelling.RESPELLED.get(name, name) if isinstance(name, str) else name
        types = [self._symbols.type(self.graph.values.get(n)) for n in (node, *operands)]
        return kind, *types, *[self.strides[operand].exact for operand in operands]

    def _link(self, node: fx.Node) -> Link:
        values = self.graph.values
        if not node.op.startswith("call") or not tensors_in(values.get(node)):
            return _FRESH
        inputs = [source for source in node.all_input_nodes if tensors_in(values.get(source))]
        if is_item(node, values):
            is_own = not inputs or (inputs[0].op != "placeholder" and not self.link(inputs[0])[0])
            return _FRESH if is_own else Link(inputs)
        if (observed := self.graph.observed.get(node)) and not observed.aliases:
            return _FRESH
        if (call := self.graph.calls.get(node)) is None:
            if observed is None:
                return _FRESH
            return Link(inputs, is_sure=False) if inputs else _FRESH
        operands = nodes_in([call.arguments.get(n) for n in natures.aliased_arguments(call.op)])
        if not operands:
            return _FRESH
        if schemas.name_of(call.op) in natures.COPY_IF_NEEDED:
            return self._fork(node, schemas.name_of(call.op), operands[0])
        if natures.is_view(call.op) or call.op._schema.is_mutable:
            return Link(operands[:1])
        # A composite op may hand back its operand without saying so.
        return Link(self._sharing(node, operands))

    def _fork(self, node: fx.Node, name: str, operand: fx.Node) -> Link:
        before, after = (self._symbols.type(self.graph.values[n]) for n in (operand, node))
        if name in _RESHAPES and before.dtype and not merged_axes(before.shape, after.shape):
            return Link([operand])
        facts, sharing = self.strides[operand], self._sharing(node, [operand])
        has_format = self.graph.calls[node].arguments.get("memory_format") is not None
        # A dynamic size may be 1, and then a permute of its axis needs no copy.
        is_decided = facts.is_fixed and (bool(sharing) or not is_symbolic(before.shape))
        if is_decided or (name == "to" and not has_format):
            return Link(sharing)
        return Link([operand], False, bool(sharing) or self._is_guessed or not facts.is_known)

    def _sharing(self, node: fx.Node, operands: list[fx.Node]) -> list[fx.Node]:
        """The recorded fakes cannot tell: a program that was loaded has them all apart."""
        call = self.graph.calls.get(node)
        if (
            call
            and schemas.name_of(call.op) in _RESHAPES
            and self._symbols.type(self.graph.values[node]).dtype
        ):
            return operands if self.strides.can_view(node) else []
        try:
            own = _storages(self._run(node))
        except Exception:
            return operands
        return [operand for operand in operands if own & _storages(self.graph.values[operand])]


def _storages(value: Any) -> set[int | None]:
    return set(map(fakes.storage_of, tensors_in(value))) - {None}
