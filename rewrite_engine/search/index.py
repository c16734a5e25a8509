"""Which sites of which queries each signature fits. This is all that matching asks of Python."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from rewrite_engine.ir.terms import INTEGERS, Signature, Term, Type, Value
from rewrite_engine.language.applying import failure
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.matching import (
    Fit,
    Hole,
    Link,
    Links,
    Matched,
    join,
    op_fits,
    site_matcher,
)
from rewrite_engine.language.query import Query, Site
from rewrite_engine.language.templates import OWNER, Member, Template, templates
from rewrite_engine.language.unify import Bindings
from rewrite_engine.search.joins import Joins
from rewrite_engine.search.slots import Port, Slot

_PARAMETER, _OPERAND, _TENSORS = range(3)
"""What a variable holds: no tensor, one of the op's operands, or tensors in any other way."""


class _Wiring(NamedTuple):
    """How a template's variables came out in one fit."""

    links: tuple[Link, ...]
    is_direct: bool
    holds: tuple[int, ...]


class _Filler(NamedTuple):
    slot: Slot
    keys: list[tuple[Callable[[list[Hashable]], Hashable], dict[Hashable, int]]]
    """For each key column: what of a fit it tells apart, and the first fit that gave each."""
    parameters: list[int]
    places: Sequence[int] = ()
    """Those of the linked operands."""


class _Matcher(NamedTuple):
    """A template, for ops of one name and variant."""

    template: Template
    match: Callable[[Matched], list[Fit]]
    fillers: dict[Hashable, _Filler]


class Index:
    """A key is the number of a fit. Fits that give a site the same bindings have one key."""

    def __init__(
        self, joins: Joins, queries: Sequence[Query], context: Context, place: Callable[[int], str]
    ) -> None:
        self.joins = joins
        self.context = context
        self.place = place
        self._templates = templates(tuple(queries))
        self._fits: list[tuple[Bindings, int, Signature]] = []
        self._by_op: dict[tuple[str, str], list[_Matcher]] = {}
        self._fillers: dict[tuple[Site, Hashable], _Filler] = {}
        self._ports: dict[Site, list[Port]] = defaultdict(list)
        self._numbers: dict[Hashable, int] = {}
        self._terms: dict[tuple[int, str], Matched] = {}

    def add(self, number: int, signature: Signature) -> None:
        op, operands, result = signature
        matchers = self._by_op.get((op.name, op.variant))
        if matchers is None:
            matchers = self._by_op[op.name, op.variant] = [
                _Matcher(template, site_matcher(template.site, op, self.context), {})
                for template in self._templates
                if op_fits(template.site, op, self.context)
            ]
        if not matchers:
            return
        term, arity, fits = Matched(signature, OWNER), len(operands), self._fits
        # Numbers are quicker to hash than types.
        numbers = self._numbers
        root, *holes = [numbers.setdefault(type, len(numbers)) for type in (result, *operands)]
        for template, match, fillers in matchers:
            try:
                found = match(term)
            except Exception as error:
                rule = template.members[0].query.rule
                raise failure(error).at(rule, self.place(number)) from error
            for bindings, links in found:
                identities, holds = _identities(
                    map(bindings.__getitem__, template.site.exported), holes
                )
                filler = fillers.get((links, arity, holds))
                if filler is None:
                    filler = fillers[links, arity, holds] = self._filler(
                        template, links, arity, holds
                    )
                slot, keys, parameters, places = filler
                identities += (root, number, None)
                fit, row = len(fits), slot.relation.rows
                fits.append((bindings, number, signature))
                row.append(number)
                for select, known in keys:
                    row.append(known.setdefault(select(identities), fit))
                for index in parameters:
                    row.append(numbers.setdefault(identities[index], len(numbers)))
                row += places
                slot.shapes[0].add(_shape(result))
                for position, (_, index) in enumerate(links, 1):
                    slot.shapes[position].add(_shape(operands[index]))

    def match(self, ports: Sequence[Port], key: Sequence[int]) -> tuple[Bindings | None, list[int]]:
        """The bindings, if the sites agree on them, and a signature for each site."""
        parts, signatures = [], []
        for position, port in enumerate(ports):
            bindings, number = port.fits.get(key[position]) or self._fit(port, key[position])
            parts.append(bindings)
            signatures.append(number)
        return join(parts), signatures

    def _fit(self, port: Port, key: int) -> tuple[Bindings, int]:
        """What a site contributes to a match, and the first signature that gave that."""
        shared, number, signature = self._fits[key]
        bindings = {}
        if port.tensors:
            # One term for each name, so that what functions remember of it serves every rule.
            holder = port.site.holder
            term = self._terms.get((number, holder)) or Matched(signature, holder)
            self._terms[number, holder] = term
            copies: dict[Term, Term] = {}
        for name, source in port.exported:
            value = shared[source]
            bindings[name] = _held_by(term, value, copies) if source in port.tensors else value
        fit = port.fits[key] = bindings, number
        return fit

    def _filler(
        self, template: Template, links: Links, arity: int, holds: tuple[int, ...]
    ) -> _Filler:
        wiring = _Wiring(tuple([link for link, _ in links]), not links or arity == 1, holds)
        filler = self._fillers.get((template.site, wiring)) or self._new_filler(template, wiring)
        places = [] if wiring.is_direct else [arity + index for _, index in links]
        return filler._replace(places=places)

    def _new_filler(self, template: Template, wiring: _Wiring) -> _Filler:
        """A query goes to the e-graph only once each of its sites has something to match."""
        shared = template.site
        holds = dict(zip(shared.exported, wiring.holds, strict=True))
        members = [
            member
            for member in template.members
            if all(holds[member.renaming[name]] == _OPERAND for name in member.site.nested)
        ]
        selections = [_selection(member, holds) for member in members]
        keys: dict[tuple[int, ...], dict[Hashable, int]] = {own: {} for own in selections}
        parameters = [name for name in shared.linked if holds[name] == _PARAMETER]
        counts = len(keys), len(parameters), len(wiring.links)
        slot = self.joins.new_slot((template.name, wiring), *counts, wiring.is_direct)
        for member, selection in zip(members, selections, strict=True):
            query, site, renaming = member
            own = {renaming[name]: name for name in site.linked}
            linked = [(own.get(shared.linked[position]), item) for position, item in wiring.links]
            exported = _exported(member, holds)
            port = Port(
                site,
                slot,
                [*keys].index(selection),
                [own.get(name) for name in parameters],
                [None if name is None else (name, item) for name, item in linked],
                exported,
                {source for _, source in exported if holds[source] != _PARAMETER},
                keys[selection],
            )
            self._ports[site].append(port)
            choices = [[port] if other is site else self._ports[other] for other in query.sites]
            for ports in itertools.product(*choices):
                self.joins.add_query(query, ports)
        filler = self._fillers[shared, wiring] = _Filler(
            slot,
            [(operator.itemgetter(*selection), known) for selection, known in keys.items()],
            [shared.exported.index(name) for name in parameters],
        )
        return filler


def _exported(member: Member, holds: dict[str, int]) -> list[tuple[str, str]]:
    _, site, renaming = member
    return [
        (name, renaming[name])
        for name in site.exported
        if name not in site.borrowed or holds[renaming[name]] != _OPERAND
    ]


def _selection(member: Member, holds: dict[str, int]) -> tuple[int, ...]:
    """What a site needs of a fit's identities, which end in its type, its signature and `None`."""
    root = (-2 if member.query.rule.replace else -3) if member.site.is_root else -1
    return root, *sorted([*holds].index(source) for _, source in _exported(member, holds))


def _shape(type: Type) -> Hashable:
    return len(type.items) or type.shape


def _identities(values: Any, holes: list[int]) -> tuple[list[Hashable], tuple[int, ...]]:
    """For each value, what tells it from others, and what it holds."""
    identities: list[Hashable] = []
    holds = []
    for value in values:
        if type(value) is Hole:
            identities.append((holes[value.index], value.index, value.arity, Hole))
            holds.append(_OPERAND)
        elif type(value) is not tuple:
            is_tensor = isinstance(value, Value)
            identities.append(value if is_tensor else repr(value))
            holds.append(_TENSORS if is_tensor else _PARAMETER)
        elif INTEGERS.issuperset(map(type, value)):
            identities.append(value)
            holds.append(_PARAMETER)
        else:
            items, held = _identities(value, holes)
            identities.append(tuple(items))
            holds.append(_TENSORS if any(held) else _PARAMETER)
    return identities, tuple(holds)


def _held_by(term: Matched, value: Any, copies: dict[Term, Term]) -> Any:
    """A template's value, with the operands of this term in place of the template's."""
    if type(value) is Hole:
        return term.operands[value.index]
    if type(value) is Matched:
        return term
    if type(value) is Term:
        # Terms are equal only if they are one object.
        if value not in copies:
            copies[value] = Term(value.op, _held_by(term, value.operands, copies), value.type)
        return copies[value]
    if type(value) is tuple:
        return tuple([_held_by(term, item, copies) for item in value])
    return value
