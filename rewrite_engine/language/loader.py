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
from rewrite_engine.language.declarations import check_description
from rewrite_engine.language.definitions import Definition, Expander, Spelling
from rewrite_engine.language.evaluate import DESCRIBED
from rewrite_engine.language.expressions import ExpressionReader, op_names_in
from rewrite_engine.language.patterns import Call, Goal, Let, OpPattern, Var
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
        functions: Functions = FUNCTIONS,
    ) -> None:
        self.functions = functions
        self.rules = rules
        self.traits = traits
        self.dialect = dialect
        self.sets = sets
        self.folder = folder.resolve()
        self.open_files: list[Path] = []
        self.named: dict[tuple[str, bool], Rule] = {(r.name, True): r for r in rules.rules}
        """By name, and by whether it is built in, as those are that the set starts with."""

    def add_rule(self, rule: Rule, functions: Functions | None = None, *others: Rule) -> None:
        """`others` are the same rule, with its other alternatives."""
        functions = self.functions if functions is None else functions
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
        for direction in [rule, rule.reversed()] if rule.two_way else [rule, *others]:
            rules.append(checked := checker.rule(direction))
            checked.is_built_in = is_built_in

    def add_file(self, path: Path, included_at: Location | None = None, phase: int = 0) -> None:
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
            functions = BUILT_IN if real.is_relative_to(self.folder) else self.functions
            source, statements = _parsed(str(path), data)
            file = _File(self, source, functions)
            file.phase = phase
            for statement in statements:
                file.add(statement)
            self.open_files.pop()


@functools.lru_cache(maxsize=32)
def _parsed(name: str, data: bytes) -> tuple[Source, list[Any]]:
    """Each choice of rules reads mostly the same files."""
    source = Source(name, data)
    return source, source.parse().children


class _File:
    """Adds the statements of one file."""

    def __init__(self, loader: Loader, source: Source, functions: Functions) -> None:
        self.loader = loader
        self.rules = loader.rules
        self.source = source
        self.phase = 0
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
                    loader.add_file(path, location, self.phase)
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
                for line in self._rules("refuse", [pattern], [], clauses, location):
                    refusal = self.checker.cost(line)
                    refusal.output = reason[1:-1]
                    self.rules.refusals.append(refusal)
            case "phase":
                if not children[1].isdigit() or len(children[1]) > 4:
                    raise RuleError("a phase is an integer of four digits at most", location)
                self.phase = int(f"{children[0] or ''}{children[1]}")
            case "definition":
                self._define(location, *children)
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
                lines = self._rules("cost", [patterns], price, clauses, location)
                self.rules.costs += map(self.checker.cost, lines)
            case "rule":
                kind, name, left, arrow, right, clauses = children
                options = {"two_way": arrow == "<=>", "replace": kind == "replace"}
                sides = left.children, right.children
                rule, *others = self._rules(str(name), *sides, clauses, location, **options)
                if others and rule.two_way:
                    raise rule.error("a two-way rule cannot have alternatives")
                loader.add_rule(rule, self.checker.functions, *others)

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
            is_fit = type(value) in (int, kind) and least <= value <= most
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
                check_description(self.checker, name, description)
            # The latest comes first, so that a user's declaration overrides a built-in one.
            self.rules.descriptions[name] = (description, *self.rules.descriptions.get(name, ()))

    def _define(self, location: Location, name: Any, names: Any, body: Any, clauses: Any) -> None:
        name, parameters = str(name), tuple(map(str, names.children)) if names else ()
        if name in self.rules.definitions or self.checker.is_family(name):
            raise RuleError(f"there is already a pattern or a family `{name}`", location)
        if self.checker.dialect.op_name(name):
            raise RuleError(f"`{name}` is an op; a pattern needs a name of its own", location)
        if any(clause.data == "given" for clause in clauses.children):
            raise RuleError("a `pattern` takes only `if` and `where`", location)
        pattern = self.reader(None).read(body)
        own = tuple(self._clauses(clauses, op_names_in(pattern)))
        found = Expander(self.rules.definitions, location).spellings(pattern)
        spellings = [Spelling(one.pattern, one.clauses + own) for one in found]
        for one in spellings:
            # What is wrong with it is told here, and not at each use.
            if isinstance(one.pattern, OpPattern):
                output = tuple(map(Var, parameters))
                rule = Rule(
                    name, one.pattern, Call(len, output), when=one.clauses, location=location
                )
                self.checker.rule(rule)
        self.rules.definitions[name] = Definition(parameters, spellings)

    def _rules(
        self, name: str, left: list[Any], right: list[Any], clauses: Any, at: Location, **how: Any
    ) -> list[Rule]:
        """One for each alternative."""
        read, expander = self.reader(None).read, Expander(self.rules.definitions, at)
        trees = [clause.children[0] for clause in clauses.children if clause.data == "given"]
        roots = tuple(map(read, left))
        given = tuple([read(tree) for tree in trees if tree.data != "negated"])
        absent = []
        for tree in [tree for tree in trees if tree.data == "negated"]:
            spellings = expander.spellings(read(tree.children[0]))
            if any(spelling.clauses for spelling in spellings):
                raise RuleError(
                    "`given not` takes no pattern with clauses", self.source.locate(tree)
                )
            absent += [spelling.pattern for spelling in spellings]
        matched = op_names_in((roots, given))
        outputs = tuple(map(self.reader(matched).read, right)) or (math.inf,)
        output = outputs[0] if len(outputs) == 1 else outputs
        when = tuple(self._clauses(clauses, matched))
        how |= {"absent": absent, "phase": self.phase, "location": at}
        return [
            Rule(name, patterns[0], output, when=own + when, given=patterns[1], **how)
            for patterns, own in expander.spellings((roots, given))
        ]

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
