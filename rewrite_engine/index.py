"""Which sites of which queries each signature fits. This is all that matching asks of Python."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from rewrite_engine.answers import failure
from rewrite_engine.joins import Joins, Slot, Wiring
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.matching import Hole, Link, Matched, match_site, op_fits
from rewrite_engine.language.query import Query, Site
from rewrite_engine.language.unify import Bindings
from rewrite_engine.terms import Signature, Type, Value

_INTEGERS = frozenset([int])


class _Group:
    """Sites that match alike, in whichever queries."""

    def __init__(self) -> None:
        self.members: list[tuple[Query, Site]] = []
        self.slots: dict[Hashable, Slot] = {}
        self.keys: dict[Hashable, int] = {}


class Index:
    def __init__(
        self, joins: Joins, queries: Sequence[Query], context: Context, place: Callable[[int], str]
    ) -> None:
        self.joins = joins
        self.context = context
        self.place = place
        self.fits: list[tuple[Bindings, int]] = []
        """By key: what a site contributes to a match, and the first signature that gave that."""
        self._groups: dict[Hashable, _Group] = defaultdict(_Group)
        self._by_op: dict[tuple[str, str], list[_Group]] = {}
        self._numbers: dict[Hashable, int] = {}
        for query in queries:
            for site in query.sites:
                self._groups[site.kind].members.append((query, site))

    def add(self, number: int, signature: Signature) -> None:
        op = signature.op
        groups = self._by_op.get((op.name, op.variant))
        if groups is None:
            groups = self._by_op[op.name, op.variant] = [
                g for g in self._groups.values() if op_fits(g.members[0][1], op, self.context)
            ]
        # One term for each name, so that what functions remember of it serves every rule.
        terms: dict[str, Matched] = {}
        shape = _shape(signature.type)
        for group in groups:
            query, site = group.members[0]
            term = terms.get(site.holder)
            if term is None:
                term = terms[site.holder] = Matched(signature, site.holder)
            try:
                fits = match_site(site, term, self.context)
            except Exception as error:
                raise failure(error).at(query.rule, self.place(number)) from error
            # Signatures that give a rule the same bindings are one key to it.
            root = (number if query.rule.replace else signature.type) if site.is_root else None
            for bindings, links in fits:
                tensors: list[Value] = []
                identity = root, _identity(bindings.values(), tensors)
                key = group.keys.setdefault(identity, len(self.fits))
                if key == len(self.fits):
                    self.fits.append((bindings, number))
                is_direct = not links or len(signature.operands) == 1
                wired: tuple[Link, ...] = ()
                more: list[int] = []
                for link, hole in links:
                    wired += (link,)
                    if not is_direct:
                        more.append(hole.arity + hole.index)
                shared = self._parameters(site, bindings) if len(links) != len(site.linked) else {}
                wiring = wired, is_direct, bool(tensors), (*shared,)
                slot = group.slots.get(wiring) or self._new_slot(group, Wiring(*wiring))
                slot.rows.append((slot.number, number, key, *more, *shared.values()))
                slot.shapes[0].add(shape)
                for position, (_, hole) in enumerate(links, 1):
                    slot.shapes[position].add(_shape(hole.type))

    def _parameters(self, site: Site, bindings: Bindings) -> dict[int, int]:
        """A number for each parameter that other sites must agree on, by its place in `linked`."""
        numbers = {}
        for position, name in enumerate(site.linked):
            if name in bindings:
                tensors: list[Value] = []
                identity = _identity([bindings[name]], tensors)
                if not tensors:
                    numbers[position] = self._numbers.setdefault(identity, len(self._numbers))
        return numbers

    def _new_slot(self, group: _Group, wiring: Wiring) -> Slot:
        """A query goes to the e-graph only once each of its sites has something to match."""
        slot = group.slots[wiring] = self.joins.new_slot(wiring)
        for query in dict.fromkeys(query for query, _ in group.members):
            choices = [self._groups[site.kind].slots.values() for site in query.sites]
            for slots in itertools.product(*choices):
                if slot in slots:
                    self.joins.add_query(query, slots)
        return slot


def _shape(type: Type) -> Hashable:
    return len(type.items) or type.shape


def _identity(values: Iterable[Any], tensors: list[Value]) -> Hashable:
    """What tells these values from others. Collects the tensors among them."""
    parts: list[Hashable] = []
    for value in values:
        if type(value) is tuple:
            is_shape = _INTEGERS.issuperset(map(type, value))
            parts.append(value if is_shape else _identity(value, tensors))
        elif isinstance(value, Value):
            tensors.append(value)
            parts.append((value.type, value.index, value.arity) if type(value) is Hole else value)
        else:
            parts.append(repr(value))
    return tuple(parts)
