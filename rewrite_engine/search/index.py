"""Which ops of which patterns each signature fits. This is all that matching asks of Python."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rewrite_engine.ir.terms import OPAQUE, Value
from rewrite_engine.language.applying import failure
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.matching import (
    Fit,
    Hole,
    Link,
    Matched,
    exported,
    join,
    op_fits,
    site_matcher,
)
from rewrite_engine.language.query import Query, Site
from rewrite_engine.language.unify import Bindings, identity
from rewrite_engine.layouts.spelling import VIEW, rearranges
from rewrite_engine.search.egraph import EGraph, Relation
from rewrite_engine.search.rearrangements import Rearrangements
from rewrite_engine.search.signatures import Signatures


class Wiring(NamedTuple):
    """Where the e-graph has the tensors that a fit shares with the rest of its pattern."""

    links: tuple[Link, ...]
    is_unary: bool
    is_view: bool


@dataclass(eq=False)
class Fits:
    """Those of all the sites of one kind. `site` and `query` are of the first."""

    site: Site
    query: Query
    is_wanted: bool = False
    tables: dict[Wiring, Relation] = field(default_factory=dict)
    """A row is a signature, a key, a tag for the result and each linked variable, and places."""


class Index:
    """A key is the number of a fit."""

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
        self.count = 0
        """Of the signatures that have been added."""
        self.has_news = True
        self.keys: list[tuple[int, int]] = []
        """A signature, and which of its fits."""
        self._kinds: dict[Hashable, Fits] = {}
        self._wanted: list[Fits] = []
        self._by_op: dict[tuple[str, str], tuple[list[int], list[Fits]]] = {}
        self._matchers: dict[Hashable, Callable[[Matched], list[Fit]]] = {}
        self._terms: dict[tuple[int, str], Matched] = {}
        self._found: dict[tuple[Site, int], list[Fit]] = {}
        self._bindings: dict[Site, dict[int, Bindings]] = defaultdict(dict)

    def fits(self, query: Query, site: Site) -> Fits:
        return self._kinds.get(site.kind) or self._kinds.setdefault(site.kind, Fits(site, query))

    def want(self, fits: Fits) -> None:
        """No signature is tried at a site until a query has a use for the outcome."""
        fits.is_wanted = True
        self._wanted.append(fits)
        for numbers, fitting in self._by_op.values():
            if op_fits(fits.site, self.signatures[numbers[0]].op, self.context):
                fitting.append(fits)
                for number in numbers:
                    self._try(fits, number)

    def add_next(self) -> None:
        number, op = self.count, self.signatures[self.count].op
        self.count += 1
        if op.variant == OPAQUE:
            return
        if (op.name, op.variant) not in self._by_op:
            fitting = [fits for fits in self._wanted if op_fits(fits.site, op, self.context)]
            self._by_op[op.name, op.variant] = [], fitting
        numbers, fitting = self._by_op[op.name, op.variant]
        numbers.append(number)
        for fits in fitting:
            self._try(fits, number)

    def _try(self, fits: Fits, number: int) -> None:
        site, (op, operands, type) = fits.site, self.signatures[number]
        rearrangements, tags = self.rearrangements, self.signatures.tags
        if rearrangements and site.pattern.takes_any_shape and number not in rearrangements.maps:
            return
        for ordinal, (bindings, links) in enumerate(self._match(fits.query, site, number)):
            is_view = op.name == VIEW and rearrangements is not None and rearranges(op)
            wiring = tuple([link for link, _ in links]), len(operands) == 1 or not links, is_view
            table = fits.tables.get(wiring) or self._new_table(fits, Wiring(*wiring))  # type: ignore[call-overload]
            row = table.rows
            row += (number, len(self.keys), tags[type.shape])
            self.keys.append((number, ordinal))
            for name in site.linked:
                value = bindings[name]
                row.append(tags[value.type.shape if value.__class__ is Hole else _tag(value)])
            if not wiring[1]:
                row += [len(operands) + index for _, index in links]

    def _new_table(self, fits: Fits, wiring: Wiring) -> Relation:
        width = 3 + len(fits.site.linked) + len(wiring.links) * (not wiring.is_unary)
        fits.tables[wiring] = self.egraph.relation((fits.site.kind, wiring), width)
        self.has_news = True
        return fits.tables[wiring]

    def term(self, number: int, owner: str) -> Matched:
        """One for each name, so that what functions remember of it serves every rule."""
        if (term := self._terms.get((number, owner))) is None:
            term = self._terms[number, owner] = Matched(self.signatures[number], owner)
        return term

    def _match(self, query: Query, site: Site, number: int) -> list[Fit]:
        term = self.term(number, site.owner)
        op = term.op
        if (match := self._matchers.get((site, op.name, op.variant))) is None:
            match = self._matchers[site, op.name, op.variant] = site_matcher(site, op, self.context)
        try:
            found = self._found[site, number] = match(term)
        except Exception as error:
            raise failure(error).at(query.rule, self.place(number)) from error
        return found

    def fit(self, query: Query, site: Site, key: int) -> Bindings:
        """Sites of one kind share their keys, but each has its own names."""
        number, ordinal = self.keys[key]
        return (self._found.get((site, number)) or self._match(query, site, number))[ordinal][0]

    def bindings(self, query: Query, key: Sequence[int]) -> Bindings | None:
        """Those of a match that has a key for each site, or for the first ones."""
        parts = []
        for site, own in zip(query.sites, key, strict=False):
            if (part := self._bindings[site].get(own)) is None:
                part = self._bindings[site][own] = exported(site, self.fit(query, site, own))
            parts.append(part)
        return join(parts)


def _tag(value: Any) -> Hashable:
    """Whether two tensors are one is the e-graph's to say, all but for their shapes."""
    if isinstance(value, Value):
        return value.shape
    return tuple(map(_tag, value)) if type(value) is tuple else identity(value)
