"""Finding rules that say nothing which a more general rule does not say already.

The special rule's variables are bound to constants first, so that unification is one-way matching.
It is syntactic: it may miss a case, and invents none.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import kanren

from rewrite_engine.language.logic import State, equal
from rewrite_engine.language.patterns import (
    COMPOUND,
    WILDCARD,
    Call,
    Chain,
    Each,
    OpPattern,
    Star,
    Var,
    listed,
    mapped,
    parts,
    reuses_op,
    walk,
)
from rewrite_engine.language.rule import Rule


class _Side:
    """A rule with variables of its own, whose constraints have become conditions."""

    def __init__(self, rule: Rule, mark: str) -> None:
        self.mark, self.wildcards = mark, itertools.count()
        self.conditions: list[Any] = []
        roots, given, output, clauses = mapped(
            (rule.roots, rule.given, rule.output, rule.clauses), self._renamed
        )
        self.equation = rule.replace, rule.phase, roots, output
        self.conditions += [*given, *clauses, *[("absent", object()) for _ in rule.absent]]
        self.matched = [part for part in walk((roots, given)) if isinstance(part, OpPattern)]
        used = walk((self.equation, *self.conditions))
        self.constants = {part: object() for part in used if isinstance(part, Var)}
        # A name stands for the whole pattern that bears it.
        self.constants |= {Var(op.name): op for op in self.matched if op.name}

    def _renamed(self, part: Any) -> Any:
        if isinstance(part, Each):
            return replace(part, targets=tuple([name + self.mark for name in part.targets]))
        if isinstance(part, Chain):
            return Chain(part.base, part.steps, part.name and part.name + self.mark)
        if isinstance(part, OpPattern):
            kwargs = dict(sorted(part.kwargs.items()))
            return part.changed(name=part.name and part.name + self.mark, kwargs=kwargs)
        if not isinstance(part, Var):
            return part
        renamed = Var(f"{next(self.wildcards) if part.name == WILDCARD else part.name}{self.mark}")
        self.conditions += [(key, renamed, repr(value)) for key, value in part.constraints.items()]
        return renamed


def _label(part: Any) -> Any:
    """All of a part that is neither an inner part, nor an op's name, nor a variable."""
    match part:
        case OpPattern():
            has_star = Star in map(type, part.args)
            return (
                reuses_op(part),
                part.overload,
                part.repeat,
                has_star,
                [*part.kwargs],
                part.properties,
            )
        case Call():
            return part.function, [*part.kwargs]
    return part.steps if isinstance(part, Chain) else None


def _subsumes(general: _Side, special: _Side) -> bool:
    def readings(a: Any, b: Any, _: State) -> Iterator[tuple[Any, Any]]:
        if type(a) is not type(b) or not isinstance(a, COMPOUND) or _label(a) != _label(b):
            return
        if isinstance(a, OpPattern) and not reuses_op(a):
            if not {*listed(a.op)} >= {*listed(b.op)} or b.is_open > a.is_open:
                return
            # Two open or optional patterns that read alike need not match one value.
            is_loose = a.is_open or a.repeat or len(listed(a.op)) > 1
            if a in special.matched and (is_loose or (a.name and b.name)):
                return
        value = b if isinstance(b, OpPattern) else _bound_by(b) or object()
        name = None if a in special.matched else _bound_by(a)
        yield (name or Var(WILDCARD), parts(a)), (value, parts(b))

    implied = [
        kanren.lany(kanren.core.fail, *[equal(own, c, readings) for c in special.conditions])
        for own in general.conditions
    ]
    goal = kanren.lall(equal(general.equation, special.equation, readings), *implied)
    return next(goal(special.constants), None) is not None


def _bound_by(part: Any) -> Var | None:
    name = part.targets[0] if isinstance(part, Each) else getattr(part, "name", None)
    return Var(name) if name else None


def subsumed(rules: Sequence[Rule]) -> dict[str, str]:
    """For each needless rule, one that covers it. Of two that are alike, the later is needless."""
    general, special = ([_Side(rule, mark) for rule in rules] for mark in ("?", "!"))
    covers: dict[str, list[str | None]] = {}
    for index, rule in enumerate(rules):
        candidates = (
            other.name
            for place, other in enumerate(rules)
            if other.name != rule.name
            and _subsumes(general[place], special[index])
            and (place < index or not _subsumes(general[index], special[place]))
        )
        covers.setdefault(rule.name, []).append(next(candidates, None))
    # A two-way rule is here twice, and is needless only if both directions are.
    return {name: found[0] for name, found in covers.items() if found[0] and all(found)}
