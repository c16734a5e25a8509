"""Which ops of which patterns each signature fits. This is all that matching asks of Python."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rewrite_engine.errors import OptionError
from rewrite_engine.ir.terms import Value
from rewrite_engine.language.applying import failure
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.matching import (
    Hole,
    Link,
    Links,
    Matched,
    Matcher,
    exported,
    holds_tensor,
    join,
    match_pnode,
    matcher,
)
from rewrite_engine.language.query import PatternNode, Query
from rewrite_engine.language.unify import Bindings, identity
from rewrite_engine.layouts.spelling import VIEW, rearranges
from rewrite_engine.search.egraph import EGraph, inserting, numbered
from rewrite_engine.search.rearrangements import Rearrangements
from rewrite_engine.search.signatures import Signatures

Wiring = tuple[Link, ...]
"""Which of a p-node's linked variables hold tensors in a fit. The others hold parameters."""


@dataclass(eq=False)
class Kind:
    """P-nodes that match alike, and so are matched once. `pnode` and `query` are of the first."""

    pnode: PatternNode
    query: Query
    is_wanted: bool = False
    tables: dict[Wiring, str] = field(default_factory=dict)
    """Of the e-nodes that fit: a key, tags, the value, its operands, and the linked ones."""
    feeds: dict[Hashable, tuple[list[int], list[int]]] = field(default_factory=dict)
    """By how a fit is linked: the rows that it adds to, and the places of its linked operands."""
    unfilled: dict[str, list[tuple[str, str]]] = field(default_factory=lambda: defaultdict(list))
    """By table: the egglog rules that are to fill it, once a query reads it."""


class Index:
    """A key is the number of a fit. A tag is that of a shape or a parameter."""

    def __init__(
        self,
        egraph: EGraph,
        signatures: Signatures,
        rearrangements: Rearrangements | None,
        context: Context,
        place: Callable[[int], str],
    ) -> None:
        self.egraph = egraph
        self.signatures = signatures
        self.rearrangements = rearrangements
        self.context = context
        self.place = place
        self.has_news = True
        """Whether there is a table that queries have not been told of."""
        self.keys: list[tuple[int, int, Bindings, PatternNode]] = []
        """A signature, which of its fits, and what that binds at the first p-node of its kind."""
        self._kinds: dict[Hashable, Kind] = {}
        self._wanted: list[Kind] = []
        self._names: set[str] = set()
        self._read: set[str] = set()
        self._by_op: dict[tuple[str, str], tuple[list[int], list[tuple[Kind, Matcher]]]] = {}
        self._memos: dict[int, dict[Any, Any]] = {}
        self._bindings: dict[PatternNode, dict[int, Bindings]] = defaultdict(dict)

    def kind(self, query: Query, pnode: PatternNode) -> Kind:
        return self._kinds.get(pnode.kind) or self._kinds.setdefault(pnode.kind, Kind(pnode, query))

    def has_ops(self, query: Query) -> bool:
        """Whether each p-node has some signature so far with an op of a name that it takes."""
        return not any(map(self._names.isdisjoint, query.op_names))

    def want(self, kind: Kind) -> None:
        """No signature is tried at a p-node until a query has a use for the outcome."""
        kind.is_wanted = True
        self._wanted.append(kind)
        for numbers, matchers in self._by_op.values():
            if added := self._matchers([kind], numbers[0]):
                matchers += added
                for number in numbers:
                    # Most are known not to fit, and this is the quickest way past those.
                    if number not in self._memos or self._memos[number].get(kind.pnode, True):
                        self._try(number, added)

    def add(self, number: int) -> None:
        op = self.signatures[number].op
        if (entry := self._by_op.get((op.name, op.variant))) is None:
            entry = self._by_op[op.name, op.variant] = [], self._matchers(self._wanted, number)
            self._names |= self.context.names_of(op)
            self.has_news = True
        entry[0].append(number)
        if entry[1]:
            self._try(number, entry[1])

    def _matchers(self, kinds: list[Kind], number: int) -> list[tuple[Kind, Matcher]]:
        op, context = self.signatures[number].op, self.context
        return [(kind, match) for kind in kinds if (match := matcher(kind.pnode, op, context))]

    def _try(self, number: int, matchers: list[tuple[Kind, Matcher]]) -> None:
        op, operands, type = self.signatures[number]
        layouts, tags, keys = self.rearrangements, self.signatures.tags, self.keys
        is_view = op.name == VIEW and layouts is not None and rearranges(op)
        known = self._known(number)
        for kind, match in matchers:
            pnode = kind.pnode
            if pnode.pattern.takes_any_shape and not (layouts and number in layouts.maps):
                continue
            if (found := known.get(pnode)) is None:
                try:
                    found = known[pnode] = match(self.term(number, pnode.owner), self.context)
                except OptionError:
                    raise
                except Exception as error:
                    raise failure(error).at(kind.query.rule, self.place(number)) from error
            for ordinal, (bindings, links) in enumerate(found):
                how = links, len(operands), is_view
                row, places = kind.feeds.get(how) or kind.feeds.setdefault(
                    how, self._feed(kind, *how)
                )
                row += (number, len(keys), tags[type.shape])
                keys.append((number, ordinal, bindings, pnode))
                for name in pnode.linked:
                    value = bindings[name]
                    row.append(tags[value.type.shape if value.__class__ is Hole else _tag(value)])
                row += places

    def _feed(
        self, kind: Kind, links: Links, arity: int, is_view: bool
    ) -> tuple[list[int], list[int]]:
        pnode, wiring = kind.pnode, tuple([link for link, _ in links])
        places = [] if arity == 1 else [arity + index for _, index in links]
        name, width = (
            (pnode.kind, wiring, bool(places), is_view),
            3 + len(pnode.linked) + len(places),
        )
        is_new = not self.egraph.has_relation(name)
        relation = self.egraph.relation(name, width)
        if is_new:
            self.has_news |= wiring not in kind.tables
            table = kind.tables.setdefault(wiring, f"fitting{self.egraph.number(name[:2])}_")
            tags, paths = numbered("i", 1 + len(pnode.linked)), numbered("place", len(places))
            body = relation("s", "k", *tags, *paths)
            body += " (view v s a)" if is_view else " (= v (Node s a))"
            body += " (given s a)" * pnode.is_repeated + " (single i0_ v)" * pnode.needs_single_user
            linked = [f"(At a {path})" for path in paths] or ["a"] * len(links)
            row = " ".join([*mark(pnode), "k", *tags, "v", "a", *linked])
            kind.unfilled[table].append((body, inserting(f"({table} {row})")))
            if table in self._read:
                self.table(kind, wiring)
        return relation.rows, places

    def table(self, kind: Kind, wiring: Wiring) -> str:
        """Declares it, and from now on keeps it filled."""
        table = kind.tables[wiring]
        if table not in self._read:
            self._read.add(table)
            sorts = ["i64"] * (len(mark(kind.pnode)) + 2 + len(kind.pnode.linked)) + ["E"] * (
                2 + len(wiring)
            )
            self.egraph.declare_table(table, sorts)
        for body, action in kind.unfilled.pop(table, ()):
            self.egraph.add_rule(0, body, action)
        return table

    def _known(self, number: int) -> dict[Any, Any]:
        """Of a signature: its term for each name, and its matches at each p-node."""
        if (known := self._memos.get(number)) is None:
            known = self._memos[number] = self.context.memo.setdefault(self.signatures[number], {})
        return known

    def term(self, number: int, owner: str) -> Matched:
        """One for each name, so that what functions remember of it serves every rule."""
        known = self._known(number)
        term: Matched = known.get(owner) or known.setdefault(
            owner, Matched(self.signatures[number], owner)
        )
        return term

    def fit(self, pnode: PatternNode, key: int) -> Bindings:
        """P-nodes of one kind share their keys, but each has its own names."""
        number, ordinal, _, _ = self.keys[key]
        if pnode not in (known := self._known(number)):
            known[pnode] = match_pnode(pnode, self.term(number, pnode.owner), self.context)
        bindings: Bindings = known[pnode][ordinal][0]
        return bindings

    def bindings(self, query: Query, key: Sequence[int]) -> Bindings | None:
        """Those of a match that has a key for each p-node, or for the first ones."""
        parts = []
        for pnode, own in zip(query.pnodes, key):  # noqa: B905 (a keyword is slow)
            if (part := (known := self._bindings[pnode]).get(own)) is None:
                part = known[own] = self._exported(pnode, own)
            parts.append(part)
        return join(parts)

    def _exported(self, pnode: PatternNode, key: int) -> Bindings:
        _, _, bindings, first = self.keys[key]
        renamed = {own: bindings.get(name) for own, name in zip(pnode.names, first.names)}  # noqa: B905
        part = exported(pnode, renamed)
        # A tensor knows its place by the name of its p-node, and so cannot be taken over.
        is_own = pnode.owner == first.owner or not holds_tensor((*part.values(),))
        return part if is_own else exported(pnode, self.fit(pnode, key))


def mark(pnode: PatternNode) -> tuple[str, ...]:
    """A constant first column, for a table that is read with one variable in two places.

    egglog 13.2 then also yields rows that a union has done away with, their first column spoilt.
    """
    return ("0",) * bool(pnode.twins)


def _tag(value: Any) -> Hashable:
    """Whether two tensors are one is the e-graph's to say, all but for their shapes."""
    if isinstance(value, Value):
        return value.shape
    return tuple(map(_tag, value)) if type(value) is tuple else identity(value)
