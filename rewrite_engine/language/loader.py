"""Gathering rule files and `Rule` objects into one checked set."""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from rewrite_engine.errors import Location, RuleError
from rewrite_engine.ir.dialect import Dialect
from rewrite_engine.language.checks import Checker
from rewrite_engine.language.evaluate import DESCRIBED
from rewrite_engine.language.expressions import ExpressionReader
from rewrite_engine.language.patterns import Goal, Let, OpPattern, walk
from rewrite_engine.language.registry import BUILT_IN, FUNCTIONS, Functions
from rewrite_engine.language.rule import Description, Rule, RuleSet, did_you_mean
from rewrite_engine.language.source import MAX_BYTES, Source
from rewrite_engine.language.target import ARM_GROUPS, GROUPS, Target

FORMAT_VERSION = 1
MAX_INCLUDE_DEPTH = 32


class Loader:
    """Adds to `rules`. An `include` names one of the `sets`, or a path from the including file.

    The files in `folder` are built in: they see no user's function, and their rules give way to
    a user's of the same name. `traits` are those of the model, which an `include` may ask for.
    """

    def __init__(
        self,
        rules: RuleSet,
        dialect: Dialect,
        sets: Mapping[str, Path],
        folder: Path,
        traits: Collection[str] = (),
    ) -> None:
        self.rules = rules
        self.traits = traits
        self.dialect = dialect
        self.sets = sets
        self.folder = folder.resolve()
        self.open_files: list[Path] = []
        self.named: dict[tuple[str, bool], Rule] = {(r.name, True): r for r in rules.rules}
        """By name, and by whether it is built in, as those are that the set starts with."""

    def add_rule(self, rule: Rule, functions: Functions = FUNCTIONS) -> None:
        rules, is_built_in = self.rules.rules, functions is BUILT_IN
        if first := self.named.get((rule.name, is_built_in)):
            place = f" at {first.location}" if first.location else ""
            raise RuleError(f"there is already a rule `{rule.name}`{place}", rule.location)
        self.named[rule.name, is_built_in] = rule
        if (rule.name, not is_built_in) in self.named:
            if is_built_in:
                return
            rules[:] = [other for other in rules if other.name != rule.name]
        checker = Checker(self.rules, self.dialect, functions)
        for direction in [rule, rule.reversed()] if rule.two_way else [rule]:
            rules.append(checked := checker.rule(direction))
            checked.is_built_in = is_built_in

    def add_file(self, path: Path, included_at: Location | None = None) -> None:
        try:
            real = path.resolve()
            if included_at and real.exists() and not real.is_file():
                raise OSError("it is not a plain file")
            with real.open("rb") as stream:
                data = stream.read(MAX_BYTES + 1)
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
            functions = BUILT_IN if real.is_relative_to(self.folder) else FUNCTIONS
            file = _File(self, Source(str(path), data), functions)
            for statement in file.source.parse().children:
                file.add(statement)
            self.open_files.pop()


class _File:
    """Adds the statements of one file."""

    def __init__(self, loader: Loader, source: Source, functions: Functions) -> None:
        self.loader = loader
        self.rules = loader.rules
        self.source = source
        self.checker = Checker(loader.rules, loader.dialect, functions)
        # A test checks what the built-in files declare of their hundreds of ops, not each process.
        self.is_trusted = functions is BUILT_IN
        self.reader = functools.partial(ExpressionReader, source, functions)

    def add(self, statement: Any) -> None:
        location = self.source.locate(statement)
        children, loader = statement.children, self.loader
        match statement.data:
            case "version" if children[0] != str(FORMAT_VERSION):
                message = f"this release reads version {FORMAT_VERSION}, not {children[0]}"
                raise RuleError(message, location)
            case "include":
                name, negation, trait = children
                if trait is None or self._has_trait(trait) != bool(negation):
                    path = loader.sets.get(name[1:-1]) or loader.open_files[-1].parent / name[1:-1]
                    loader.add_file(path, location)
            case "target":
                title, options = children
                settings = dict(map(self._setting, options.children if options else ()))
                self.rules.target = dataclasses.replace(
                    self.rules.target, title=title[1:-1], **settings
                )
                if (judge := settings.get("judge")) is not None:
                    self.rules.judge = self.checker.functions[judge].function if judge else None
            case "refuse":
                reason, pattern, clauses = children
                line = self._rule("refuse", [pattern], [], clauses, location=location)
                refusal = self.checker.cost(line)
                refusal.output = reason[1:-1]
                self.rules.refusals.append(refusal)
            case "needs":
                names = self._op_names(children[1].children)
                self.rules.needs.update(dict.fromkeys(names, children[0][1:-1]))
            case "conversion":
                self.rules.conversions.update(self._single_ops(children[0].children))
            case "commutative":
                self.rules.commutative.update(self._single_ops(children[0].children))
            case "family":
                self._add_family(str(children[0]), self._op_names(children[1:]), location)
            case "fixed":
                self._add_description(children[0], [], None, children[1], location)
            case "description":
                head, roles, results, clauses = children
                if not roles:
                    raise RuleError("an `op` needs at least one role", location)
                self._add_description(head, roles.children, results, clauses, location)
            case "cost" | "forbid":
                patterns, *price, clauses = children
                cost = self._rule("cost", [patterns], price, clauses, location=location)
                self.rules.costs.append(self.checker.cost(cost))
            case "rule":
                kind, name, left, arrow, right, clauses = children
                options = {"two_way": arrow == "<=>", "replace": kind == "replace"}
                sides = left.children, right.children
                rule = self._rule(str(name), *sides, clauses, location=location, **options)
                loader.add_rule(rule, self.checker.functions)

    def _has_trait(self, token: Any) -> bool:
        if (trait := token[1:-1]) not in (GROUPS, ARM_GROUPS) and not trait.endswith("::"):
            known = f'"{GROUPS}", "{ARM_GROUPS}"'
            message = f'an `include` may ask for {known}, or for a namespace such as "tosa::"'
            raise RuleError(message, self.source.locate(token))
        return trait in self.loader.traits

    def _setting(self, option: Any) -> tuple[str, Any]:
        location = self.source.locate(option)
        if getattr(option, "data", None) != "keyword":
            raise RuleError("a target's options are written `name=value`", location)
        name, value = str(option.children[0]), self.reader(()).read(option.children[1])
        fields = {field.name: field for field in dataclasses.fields(Target)[1:]}
        if name not in fields:
            advice = did_you_mean(name, fields) or f"; they are {', '.join(fields)}"
            raise RuleError(f"a target has no option `{name}`{advice}", location)
        if (kind := fields[name].type) is str:
            is_fit, wanted = type(value) is str, "a text in quotes"
        elif kind is bool:
            is_fit, wanted = type(value) is bool, "True or False"
        else:
            least, most = fields[name].metadata["range"]
            is_fit = type(value) in (int, kind) and least <= value <= most and value < math.inf
            wanted = f"an integer from {least} to {most}" if kind is int else f"{least} or more"
        if not is_fit:
            raise RuleError(f"`{name}` must be {wanted}", location)
        if name == "judge" and value and value not in (functions := self.checker.functions):
            advice = did_you_mean(value, functions)
            raise RuleError(f"no function `{value}` is registered{advice}", location)
        return name, value

    def _op_names(self, tokens: list[Any]) -> tuple[str, ...]:
        if self.is_trusted:
            return tuple(map(str, tokens))
        return tuple([self.checker.op_name(str(t), self.source.locate(t)) for t in tokens])

    def _single_ops(self, tokens: list[Any]) -> tuple[str, ...]:
        for token in filter(self.checker.is_family, tokens):
            raise RuleError(f"`{token}` is a family; name its ops", self.source.locate(token))
        return self._op_names(tokens)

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

    def _add_description(
        self, head: Any, roles: list[Any], results: Any, clauses: Any, location: Location
    ) -> None:
        given: dict[str, str] = {}
        for argument, role in [pair.children for pair in roles]:
            if argument in given:
                raise RuleError(f"`{argument}` is given two roles", self.source.locate(argument))
            given[str(argument)] = str(role)
        for clause in clauses.children:
            if clause.data != "condition":
                raise RuleError("`op` and `fixed` take only `if`", self.source.locate(clause))
        of_results = tuple(map(str, results.children)) if results else ()
        description = Description(given, of_results, tuple(self._clauses(clauses, ())), location)
        for name in self._op_names(head.children):
            if not self.is_trusted:
                self.checker.description(name, description)
            # The latest comes first, so that a user's declaration overrides a built-in one.
            self.rules.descriptions[name] = (description, *self.rules.descriptions.get(name, ()))

    def _rule(
        self, name: str, left: list[Any], right: list[Any], clauses: Any, **options: Any
    ) -> Rule:
        read_pattern = self.reader(None).read
        roots = tuple(map(read_pattern, left))
        given = tuple([read_pattern(c.children[0]) for c in clauses.children if c.data == "given"])
        matched = {p.name for p in walk((roots, given)) if isinstance(p, OpPattern) and p.name}
        outputs = tuple(map(self.reader(matched).read, right)) or (math.inf,)
        output = outputs[0] if len(outputs) == 1 else outputs
        when = tuple(self._clauses(clauses, matched))
        return Rule(name, roots, output, when=when, given=given, **options)

    def _clauses(self, clauses: Any, matched: Collection[str]) -> Iterator[Any]:
        reader = self.reader(matched)
        for clause in clauses.children:
            first = clause.children[0]
            if clause.data == "condition":
                yield from map(reader.read, _conjuncts(first))
            elif clause.data == "binding" and clause.children[1] is not None:
                yield Let(self.reader(None).read(first), reader.read(clause.children[1]))
            elif clause.data == "binding":
                if not isinstance(goal := reader.read(first), Goal):
                    raise reader.error("`where` takes `name = value`, or a relation", first)
                yield goal


def _neighbours(path: Path) -> list[str]:
    try:
        return [file.name for file in path.parent.glob("*.rules")]
    except (OSError, ValueError):
        return []


def _conjuncts(tree: Any) -> list[Any]:
    """The parts of `a and b`, so that each is tested as early as it can be."""
    return (
        [c for side in tree.children for c in _conjuncts(side)] if tree.data == "both" else [tree]
    )
