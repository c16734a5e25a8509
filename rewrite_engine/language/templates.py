"""Sites without their names, so that those which match alike, in any rules, are matched once."""

import copy
import functools
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rewrite_engine.language.patterns import WILDCARD, Call, Each, Goal, Let, Star, Var, names, walk
from rewrite_engine.language.query import Query, Site

OWNER = "@"
"""A template's name for the value that its op computes."""

_LITERALS = (bool, int, float, str, type(None))


class Member(NamedTuple):
    query: Query
    site: Site
    renaming: dict[str, str]
    """From the site's variables to the template's."""


class Template(NamedTuple):
    site: Site
    """It links and exports whatever one of the members does."""
    members: list[Member]
    name: Hashable
    """Its own among these queries, and likely the same among others."""


@functools.lru_cache(maxsize=64)
def templates(queries: Sequence[Query]) -> list[Template]:
    found: dict[Hashable, Template] = {}
    for query in queries:
        for site in query.sites:
            nameless, renaming = _nameless(site)
            kind = _kind(nameless), _needs(site, renaming)
            template = found.setdefault(kind, Template(nameless, [], kind))
            template.members.append(Member(query, site, renaming))
    for shared, members, _ in found.values():
        linked = [renaming[name] for _, site, renaming in members for name in site.linked]
        exported = [renaming[name] for _, site, renaming in members for name in site.exported]
        shared.linked = (*dict.fromkeys(linked),)
        shared.exported = (*dict.fromkeys(exported + linked),)
    return list(found.values())


def _nameless(site: Site) -> tuple[Site, dict[str, str]]:
    pattern, fresh = site.pattern, (f"@{number}" for number in itertools.count())
    # What one rule ignores, another may need.
    args = tuple([_named(arg, f"#_{index}") for index, arg in enumerate(pattern.args)])
    parts = (args, (*pattern.kwargs.values(),), (*site.clauses,))
    renaming = dict(zip(names(parts), fresh, strict=False)) | {site.owner: OWNER}
    args, values, clauses = _renamed(parts, renaming)
    kwargs = dict(zip(pattern.kwargs, values, strict=True))
    nameless = Site(
        OWNER,
        pattern.changed(args=args, kwargs=kwargs),
        site.is_repeated,
        site.needs_single_user,
        twins=[(renaming[name], renaming[alias]) for name, alias in site.twins],
        clauses=list(clauses),
        # Conditions must not see an op that has a number where the pattern nests another.
        nested=tuple([renaming[name] for name in site.nested if clauses]),
        plain_args=site.plain_args and tuple([arg.name for arg in args]),
    )
    return nameless, renaming


def _named(argument: Any, name: str) -> Any:
    is_wildcard = isinstance(argument, Var) and argument.name == WILDCARD
    return replace(argument, name=name) if is_wildcard else argument


def _renamed(part: Any, renaming: dict[str, str]) -> Any:
    match part:
        case tuple() if type(part) is tuple:
            return tuple([_renamed(item, renaming) for item in part])
        case Var(name):
            return replace(part, name=renaming.get(name, name))
        case Star(item):
            return Star(_renamed(item, renaming))
        case Let(pattern, value):
            return Let(*_renamed((pattern, value), renaming))
        case Each(body, variable, items):
            own = f"@@{variable}"
            return Each(_renamed(body, renaming | {variable: own}), own, _renamed(items, renaming))
        case Call():
            call = copy.copy(part)
            call.args = _renamed(part.args, renaming)
            call.kwargs = {key: _renamed(value, renaming) for key, value in part.kwargs.items()}
            return call
    return part


def _kind(site: Site) -> Hashable:
    """Equal for sites that match the same e-nodes in the same ways."""
    pattern = site.pattern
    parts = _outline((pattern.args, (*pattern.kwargs.items(),), (*site.clauses,)))
    flags = pattern.is_open, site.is_repeated, site.needs_single_user
    return pattern.op, id(pattern.step), parts, flags, (*site.twins,), site.nested


def _needs(site: Site, renaming: dict[str, str]) -> Hashable:
    """A list splits in many ways, and those that one rule tells apart must not count for others."""
    if Star not in map(type, walk((site.pattern, *site.clauses))):
        return None
    return tuple([frozenset(map(renaming.get, own)) for own in (site.linked, site.exported)])


def _outline(part: Any) -> Hashable:
    match part:
        case tuple() if type(part) is tuple:
            return tuple(map(_outline, part))
        case Var(name):
            constraints = part.shape, part.dtype, part.constant, part.value, part.where
            return Var, name, *map(id, constraints)
        case Star(item):
            return Star, _outline(item)
        case Call(function=function, args=args, kwargs=kwargs):
            return isinstance(part, Goal), id(function), _outline((args, (*kwargs.items(),)))
        case Let(pattern, value):
            return Let, _outline((pattern, value))
        case Each(body, variable, items):
            return Each, variable, _outline((body, items))
    # Two objects may print alike, and yet be told apart by the function that is given them.
    return repr(part) if type(part) in _LITERALS else (id(part),)
