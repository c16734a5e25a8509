"""Named sub-patterns and alternatives, written out: a rule that has them is several plain ones."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from rewrite_engine.errors import Location, RuleError
from rewrite_engine.language.expressions import binary
from rewrite_engine.language.patterns import (
    WILDCARD,
    Each,
    Either,
    Goal,
    Let,
    OpPattern,
    Var,
    mapped,
    names,
    parts,
    walk,
    with_parts,
)
from rewrite_engine.language.source import MAX_NESTING

MAX_ALTERNATIVES = 256
MAX_PARTS = 4096
"""Of a pattern once its sub-patterns are written out."""


class Spelling(NamedTuple):
    """A pattern, and the clauses that its sub-patterns bring."""

    pattern: Any
    clauses: tuple[Any, ...] = ()


class Definition(NamedTuple):
    parameters: tuple[str, ...]
    spellings: list[Spelling]


class Expander:
    def __init__(self, definitions: Mapping[str, Definition], location: Location) -> None:
        self.definitions = definitions
        self.location = location
        self._uses = itertools.count()

    def spellings(self, pattern: Any) -> list[Spelling]:
        if not any(isinstance(p, Either) or self._definition(p) for p in walk(pattern)):
            return [Spelling(pattern)]
        if isinstance(pattern, Either):
            found = [one for option in pattern.options for one in self.spellings(option)]
            found = [self._named(one, pattern.name) for one in found]
        elif isinstance(pattern, Each):
            found = [Spelling(self._each(pattern))]
        else:
            choices = list(map(self.spellings, parts(pattern)))
            self._check(math.prod(map(len, choices)))
            found = [
                one
                for choice in itertools.product(*choices)
                for one in self._called(
                    with_parts(pattern, tuple([part for part, _ in choice])),
                    tuple([clause for _, own in choice for clause in own]),
                )
            ]
        self._check(len(found))
        return found

    def _check(self, count: int) -> None:
        if count > MAX_ALTERNATIVES:
            raise RuleError(f"this has over {MAX_ALTERNATIVES} alternatives", self.location)

    def _definition(self, pattern: Any) -> Definition | None:
        is_call = isinstance(pattern, OpPattern) and isinstance(pattern.op, str)
        return self.definitions.get(pattern.op) if is_call else None

    def _named(self, spelling: Spelling, name: str | None) -> Spelling:
        pattern, clauses = spelling
        if name is None:
            return spelling
        if isinstance(pattern, OpPattern) and not pattern.name:
            return Spelling(pattern.named(name), clauses)
        if not isinstance(pattern, OpPattern | Var) or pattern.name == WILDCARD:
            raise RuleError(f"`as {name}` names an op of a pattern", self.location)
        return Spelling(pattern, (Let(Var(name), Var(str(pattern.name))), *clauses))

    def _each(self, each: Each) -> Each:
        """Each item may be any of the alternatives, and has their conditions for its own."""
        options = []
        for pattern, clauses in self.spellings(each.body):
            if any(isinstance(clause, Let | Goal) for clause in clauses):
                message = "a sub-pattern that has a `where` cannot be the item of a list pattern"
                raise RuleError(message, self.location)
            condition = each.condition
            for clause in clauses:
                condition = clause if condition is True else binary("and", clause, condition)
            options.append(replace(each, body=pattern, condition=condition))
        return replace(options[0], others=tuple(options[1:]))

    def _called(self, call: Any, clauses: tuple[Any, ...]) -> Iterator[Spelling]:
        if (definition := self._definition(call)) is None:
            yield Spelling(call, clauses)
            return
        parameters = definition.parameters
        if len(call.args) != len(parameters) or call.kwargs or call.repeat or call.is_open:
            raise RuleError(f"write `{call.op}({', '.join(parameters)})`", call.location)
        for spelling in definition.spellings:
            body, own = _substituted(spelling, dict(zip(parameters, call.args, strict=True)), self)
            if len([*itertools.islice(walk((body, own)), MAX_PARTS + 1)]) > MAX_PARTS:
                raise RuleError(f"written out, this has over {MAX_PARTS:,} parts", call.location)
            if _depth((body, own)) > MAX_NESTING:
                raise RuleError(f"written out, this nests over {MAX_NESTING} deep", call.location)
            yield self._named(Spelling(body, clauses + own), call.name)

    def mark(self) -> str:
        return f"#{self.location.line}.{self.location.column}.{next(self._uses)}"


def _depth(pattern: Any) -> int:
    depth, level = 0, [pattern]
    while level := [part for whole in level for part in parts(whole)]:
        depth += 1
    return depth


def _substituted(spelling: Spelling, arguments: dict[str, Any], expander: Expander) -> Spelling:
    """With its other variables renamed. An op that is given stands at the first use alone."""
    mark, unplaced, literals = expander.mark(), {}, {}
    renamed = {name: name + mark for name in names(spelling)}
    for name, value in arguments.items():
        if isinstance(value, OpPattern):
            unplaced[name] = value.named(value.name or name + mark)
            renamed[name] = str(unplaced[name].name)
        elif not isinstance(value, Var):
            literals[name] = value
        elif value.name != WILDCARD:
            renamed[name] = value.name

    def changed(part: Any) -> Any:
        if isinstance(part, Var) and part.name != WILDCARD:
            if part.name in unplaced:
                return unplaced.pop(part.name)
            return literals.get(part.name, replace(part, name=renamed.get(part.name, part.name)))
        if isinstance(part, Each):
            return replace(part, targets=tuple([renamed.get(n, n) for n in part.targets]))
        if isinstance(part, OpPattern) and part.name:
            return part.changed(name=renamed.get(part.name, part.name))
        return part

    return Spelling(mapped(spelling.pattern, changed), mapped(spelling.clauses, changed))
