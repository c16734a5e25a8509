"""Gathering rule files and `Rule` objects into one checked set."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rewrite_engine.errors import Location, RuleError
from rewrite_engine.ir.dialect import Dialect
from rewrite_engine.language.checks import Checker
from rewrite_engine.language.evaluate import DESCRIBED
from rewrite_engine.language.expressions import ExpressionReader
from rewrite_engine.language.patterns import Goal, Let, OpPattern, walk
from rewrite_engine.language.rule import Description, Rule, RuleSet, did_you_mean
from rewrite_engine.language.source import MAX_BYTES, Source

FORMAT_VERSION = 1
MAX_INCLUDE_DEPTH = 32


class Loader:
    """Adds to `rules`. An `include` names one of the `sets`, or a path from the including file."""

    def __init__(self, rules: RuleSet, dialect: Dialect, sets: Mapping[str, Path]) -> None:
        self.rules = rules
        self.sets = sets
        self.checker = Checker(rules, dialect)
        self.named = {rule.name: rule for rule in rules.rules}
        self.open_files: list[Path] = []

    def add_rule(self, rule: Rule) -> None:
        if first := self.named.get(rule.name):
            place = f" at {first.location}" if first.location else ""
            raise RuleError(f"there is already a rule `{rule.name}`{place}", rule.location)
        self.named[rule.name] = rule
        self.rules.rules.append(self.checker.rule(rule))
        if rule.two_way:
            self.rules.rules.append(self.checker.rule(rule.reversed()))

    def add_file(self, path: Path, included_at: Location | None = None) -> None:
        try:
            real = path.resolve()
            if included_at and real.exists() and not real.is_file():
                raise OSError("it is not a plain file")
            with real.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        except (OSError, RuntimeError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            advice = did_you_mean(path.name, {*self.sets, *_neighbours(path)} - {path.name})
            raise RuleError(
                f"cannot read rule file {path}: {reason}{advice}", included_at
            ) from None
        if real in self.open_files:
            cycle = [*self.open_files[self.open_files.index(real) :], real]
            names = " -> ".join(file.name for file in cycle)
            raise RuleError(f"these files include each other in a cycle: {names}", included_at)
        if len(self.open_files) > MAX_INCLUDE_DEPTH:
            raise RuleError(f"includes may nest {MAX_INCLUDE_DEPTH} deep at most", included_at)
        if str(real) not in self.rules.files:
            self.rules.files.add(str(real))
            self.open_files.append(real)
            source = Source(str(path), data)
            for statement in source.parse().children:
                self._add_statement(statement, source)
            self.open_files.pop()

    def _add_statement(self, statement: Any, source: Source) -> None:
        location = source.locate(statement)
        children = statement.children
        match statement.data:
            case "version" if children[0] != str(FORMAT_VERSION):
                message = f"this release reads version {FORMAT_VERSION}, not {children[0]}"
                raise RuleError(message, location)
            case "include":
                name = children[0][1:-1]
                self.add_file(self.sets.get(name) or self.open_files[-1].parent / name, location)
            case "conversion":
                self.rules.conversions.update(self._single_ops(children[0].children, source))
            case "commutative":
                self.rules.commutative.update(self._single_ops(children[0].children, source))
            case "family":
                self._add_family(str(children[0]), self._op_names(children[1:], source), location)
            case "fixed":
                fixed = Description({}, (), _conditions(children[1], source), location)
                self._describe(children[0].children, fixed, source)
            case "description":
                self._add_description(children, source, location)
            case "cost" | "forbid":
                patterns, *price, clauses = children
                cost = _rule("cost", [patterns], price, clauses, source, location=location)
                self.rules.costs.append(self.checker.cost(cost))
            case "rule":
                kind, name, left, arrow, right, clauses = children
                options = {"two_way": arrow == "<=>", "replace": kind == "replace"}
                sides = left.children, right.children
                self.add_rule(
                    _rule(str(name), *sides, clauses, source, location=location, **options)
                )

    def _op_names(self, tokens: list[Any], source: Source) -> tuple[str, ...]:
        return tuple([self.checker.op_name(str(token), source.locate(token)) for token in tokens])

    def _single_ops(self, tokens: list[Any], source: Source) -> tuple[str, ...]:
        for token in filter(self.checker.is_family, tokens):
            raise RuleError(f"`{token}` is a family; name its ops", source.locate(token))
        return self._op_names(tokens, source)

    def _add_family(self, name: str, members: tuple[str, ...], location: Location) -> None:
        """Declaring a family again adds to it."""
        if not self.checker.is_family(name) and self.checker.dialect.op_name(name):
            raise RuleError(f"`{name}` is an op; a family needs a name of its own", location)
        if name == DESCRIBED:
            raise RuleError(f"an op joins `{name}` by having an `op` line", location)
        held = list(members)
        for member in held:
            if member in (name, DESCRIBED):
                raise RuleError(f"family `{name}` cannot hold `{member}`", location)
            held += [inner for inner in self.rules.families.get(member, ()) if inner not in held]
        self.rules.families[name] = (*dict.fromkeys(self.rules.families.get(name, ()) + members),)

    def _add_description(self, children: list[Any], source: Source, location: Location) -> None:
        head, roles, results, clauses = children
        if not roles:
            raise RuleError("an `op` needs at least one role", location)
        arguments = [role.children[0] for role in roles.children]
        for index, argument in enumerate(arguments):
            if argument in arguments[:index]:
                raise RuleError(f"`{argument}` is given two roles", source.locate(argument))
        description = Description(
            {str(role.children[0]): str(role.children[1]) for role in roles.children},
            tuple(map(str, results.children)) if results else (),
            _conditions(clauses, source),
            location,
        )
        self._describe(head.children, description, source)

    def _describe(self, tokens: list[Any], description: Description, source: Source) -> None:
        for name in self._op_names(tokens, source):
            self.checker.description(name, description)
            # The latest comes first, so that a user's declaration overrides a built-in one.
            self.rules.descriptions[name] = (description, *self.rules.descriptions.get(name, ()))


def _neighbours(path: Path) -> list[str]:
    try:
        return [file.name for file in path.parent.glob("*.rules")]
    except (OSError, ValueError):
        return []


def _rule(
    name: str, left: list[Any], right: list[Any], clauses: Any, source: Source, **options: Any
) -> Rule:
    read_pattern = ExpressionReader(source, None).read
    roots = tuple(map(read_pattern, left))
    given = tuple([read_pattern(c.children[0]) for c in clauses.children if c.data == "given"])
    matched = {p.name for p in walk((roots, given)) if isinstance(p, OpPattern) and p.name}
    reader = ExpressionReader(source, matched)
    outputs = tuple(map(reader.read, right)) or (math.inf,)
    output = outputs[0] if len(outputs) == 1 else outputs
    return Rule(name, roots, output, when=tuple(_clauses(clauses, reader)), given=given, **options)


def _conditions(clauses: Any, source: Source) -> tuple[Any, ...]:
    for clause in clauses.children:
        if clause.data != "condition":
            raise RuleError("`op` and `fixed` take only `if`", source.locate(clause))
    return tuple(_clauses(clauses, ExpressionReader(source, ())))


def _clauses(clauses: Any, reader: ExpressionReader) -> Iterator[Any]:
    for clause in clauses.children:
        first = clause.children[0]
        if clause.data == "condition":
            yield from map(reader.read, _conjuncts(first))
        elif clause.data == "binding" and clause.children[1] is not None:
            pattern = ExpressionReader(reader.source, None).read(first)
            yield Let(pattern, reader.read(clause.children[1]))
        elif clause.data == "binding":
            if not isinstance(goal := reader.read(first), Goal):
                raise reader.error("`where` takes `name = value`, or a relation", first)
            yield goal


def _conjuncts(tree: Any) -> list[Any]:
    """The parts of `a and b`, so that each is tested as early as it can be."""
    return (
        [c for side in tree.children for c in _conjuncts(side)] if tree.data == "both" else [tree]
    )
