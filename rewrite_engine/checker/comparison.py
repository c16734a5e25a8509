"""The verdict: each output is the input's, or a step is trusted, or a node is at fault."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from rewrite_engine.checker.certificate import Certificate, Claims, Placement, TrustedStep
from rewrite_engine.checker.ledger import Ledger
from rewrite_engine.checker.pieces import same
from rewrite_engine.checker.tensors import Tensor
from rewrite_engine.errors import VerificationError

_NAMED = 8
_SQUARE = "it follows a product of a tensor with itself, whose symmetry the checker does not know"
Node = Any
"""Of any IR. It has a `name`."""


class Side(NamedTuple):
    values: Mapping[Node, Any]
    """In the graph's order: a `Tensor`, a size, or a list of those."""
    reads: Callable[[Node], Iterable[Node]]


def alike(a: Any, b: Any) -> bool:
    if type(a) is Tensor and type(b) is Tensor:
        return same(a, b)
    if (
        isinstance(a, list | tuple)
        and isinstance(b, list | tuple)
        and Tensor not in map(type, (a, b))
    ):
        return len(a) == len(b) and all(map(alike, a, b))
    return type(a) is type(b) and repr(a) == repr(b)


def placements(values: Mapping[Node, Any]) -> dict[str, Placement]:
    tensors = [(node, x) for node, x in values.items() if type(x) is Tensor]
    return {node.name: Placement(x.source.name, *x[1:]) for node, x in tensors}


class Comparison:
    def __init__(
        self, old: Side, new: Side, claims: Claims, certificate: Certificate, ledger: Ledger
    ) -> None:
        """`new` fills as its graph is read."""
        self._squares = ledger.squares
        self.old, self.new, self.claims, self.certificate = old, new, claims, certificate
        self.unmatched: dict[Node, str] = {}
        """New calls that are no old one, each with why that may be no fault; or else with ""."""
        self._has_excuse = bool(claims.trusted or claims.gone)
        self._merged: dict[str, TrustedStep] = {}
        """Old nodes that a trusted step has taken for another's equal."""

    @property
    def may_trust(self) -> bool:
        return self._has_excuse or bool(self._squares)

    def note_unmatched(self, node: Node, excuse: str = "") -> None:
        self.unmatched[node] = excuse
        self._has_excuse |= bool(excuse) and node.name in self.claims.built

    def settled(self, node: Node) -> Any:
        """The value of a node that was just read, or the one that it is trusted to have."""
        value = self.new.values[node]
        if (old := self._equal(node)) is None or alike(value, expected := self.old.values[old]):
            return value
        return expected if self._trusts(node, old) else value

    def require(self, what: str, node: Node, value: Any, old: Node, expected: Any) -> None:
        """Raises unless `value`, which comes of `node`, is as `expected`."""
        if not alike(value, expected) and not (node and old and self._trusts(node, old)):
            raise VerificationError(f"{what} is not shown to be the input's{self._blame(node)}")

    @cached_property
    def _old_by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.old.values}

    @cached_property
    def _kept(self) -> set[str]:
        return set(self.claims.equals.values())

    @cached_property
    def _edited(self) -> set[str]:
        return set(self.claims.edited())

    def _equal(self, node: Node) -> Node:
        return self._old_by_name.get(self.claims.equals.get(node.name, ""))

    def _is_settled(self, node: Node) -> bool:
        old = self._equal(node)
        return old is not None and alike(self.new.values[node], self.old.values[old])

    def _trusts(self, node: Node, old: Node) -> bool:
        """Whether a step that cannot be checked lies between these and the last that agreed."""
        region = _upstream(node, self.new, self._is_settled)
        if any(n.name in self._edited for n in region) or any(map(self._equal, region[1:])):
            return False
        reason = "the checker does not know the laws of these rules"
        rules = [rule for n in region for rule in self.claims.trusted.get(n.name, ())]
        if not rules:
            before = _upstream(old, self.old, lambda n: n.name in self._kept)
            rules = [rule for n in before for rule in self.claims.gone.get(n.name, ())]
            for earlier in [self._merged[n.name] for n in before if n.name in self._merged]:
                reason, rules = reason if rules else earlier.reason, [*rules, *earlier.rules]
        for n in () if rules else region:
            if self.unmatched.get(n) and n.name in self.claims.built:
                reason, rules = self.unmatched[n], list(self.claims.built[n.name])
        if not rules and self._follows_square(old):
            reason, rules = _SQUARE, [r for n in region for r in self.claims.built.get(n.name, ())]
        elif not rules:
            return False
        names = tuple([n.name for n in region[::-1] if n is node or [*self.new.reads(n)]])
        step = TrustedStep(names, tuple(dict.fromkeys(filter(None, rules))), reason)
        self.certificate.trusted.append(step)
        if type(value := self.new.values[node]) is Tensor:
            # If it was another old node, then that one's readers now read this value too.
            self._merged.setdefault(value.source.name, step)
        return True

    def _follows_square(self, old: Node) -> bool:
        before = _upstream(old, self.old, lambda _: False) if self._squares else []
        values = [self.old.values[node] for node in before]
        return any(type(x) is Tensor and x.source in self._squares for x in values)

    def _blame(self, last: Node) -> str:
        if last is None:
            return ""
        unsettled = set(_upstream(last, self.new, self._is_settled))
        ordered = [node for node in self.new.values if node in unsettled]
        first = next((n for n in ordered if n in self.unmatched or self._equal(n)), last)
        if first in self.unmatched:
            text = f": node `{first.name}` is no call of the input in any layout"
        else:
            text = f": node `{first.name}` has other elements, or has them in other places"
        if feeding := _upstream(first, self.new, self._is_settled)[1:]:
            text += f"; it reads through {_listed(feeding)}"
        if edited := [node for node in ordered if node.name in self._edited]:
            text += f"; {_listed(edited)} changed after `optimize`"
        return text


def _upstream(last: Node, side: Side, is_end: Callable[[Node], bool]) -> list[Node]:
    """The node and what it comes from, the nearest first, short of the ends."""
    found, seen = [last], {last}
    for node in found:
        for source in side.reads(node):
            if source not in seen and source in side.values:
                seen.add(source)
                found += [source] * (not is_end(source))
    return found


def _listed(nodes: list[Node]) -> str:
    more = f" and {len(nodes) - _NAMED} more" if len(nodes) > _NAMED else ""
    return ", ".join(f"`{node.name}`" for node in nodes[:_NAMED]) + more
