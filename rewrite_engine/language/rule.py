"""A rule, and the declarations that stand beside rules in a set."""

from __future__ import annotations

import copy
import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rewrite_engine.errors import Location, RuleError
from rewrite_engine.language.patterns import (
    WILDCARD,
    Call,
    Chain,
    Choice,
    Each,
    Goal,
    Let,
    OpPattern,
    Var,
    listed,
    mapped,
    names,
    normalised,
    parts,
    reuses_op,
    show,
    variables,
    walk,
)
from rewrite_engine.language.target import Target

WEIGHT = "weight"
"""In a pattern, a stored constant."""


class Rule:
    """States that `pattern` equals `output`; lists of both make one rule with several roots.

    `output` is a pattern, a `Goal` with one unknown, or a callable that takes variables by name
    and returns a pattern or `None`. `given` patterns must match too and are not rewritten. `when`
    holds conditions: callables, `Call`s and `Goal`s. With `replace` the output is taken whatever
    it costs. No `absent` pattern may match. Rules of a higher `phase` run later.
    """

    def __init__(
        self,
        name: str,
        pattern: Any,
        output: Any,
        *,
        when: Any = (),
        given: Any = (),
        two_way: bool = False,
        replace: bool = False,
        absent: Any = (),
        phase: int = 0,
        location: Location | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise RuleError(f"a rule's first argument is its name, not {name!r}")
        if type(phase) is not int:
            raise RuleError(f"a phase is an integer, not {phase!r}")
        self.name = name
        self.location = location
        self.replace = replace
        self.absent = listed(absent)
        self.phase = phase
        self.is_built_in = False
        self.declared: Rule | None = None
        """The rule as it was written, if loading has made clauses of parts of its pattern."""
        self.compares_tensors = False
        """Loading finds that out."""
        self.two_way = two_way
        self.roots = listed(pattern)
        self.given = listed(given)
        bound = names((self.roots, self.given))
        self._check_patterns()
        self.clauses = tuple(self._clause(clause, bound) for clause in listed(when))
        self.output = self._output(output, bound)
        if two_way:
            self.reversed()

    def reversed(self) -> Rule:
        """The same equality, read from right to left."""
        outputs = self.output if len(self.roots) > 1 else (self.output,)
        if self.replace:
            raise self.error("a replacement cannot be two-way")
        if any(isinstance(part, Call | Choice | Each) for part in walk(outputs)):
            raise self.error("both sides of a two-way rule must be patterns; use a relation")
        for part in walk(self.roots):
            if isinstance(part, Chain | Each) or (
                isinstance(part, OpPattern) and (part.repeat or part.is_open)
            ):
                barred = "optional or repeated steps, list patterns or `...`"
                raise self.error(f"a two-way rule cannot have {barred}")
        pattern, output = _swapped(self.roots, outputs)
        try:
            return Rule(
                self.name,
                pattern,
                output,
                when=self.clauses,
                given=self.given,
                absent=self.absent,
                phase=self.phase,
                location=self.location,
            )
        except RuleError as error:
            raise RuleError(f"{error.message} (read from right to left)", error.location) from None

    @functools.cached_property
    def reads_graph(self) -> bool:
        """Whether it asks what only the graph as it was given can say. For a loaded rule."""
        return bool(self.declared or self.absent or self.compares_tensors) or any(
            (isinstance(part, Call) and hasattr(part.function, "reads_graph"))
            or (isinstance(part, Each) and part.is_pattern)
            or (isinstance(part, OpPattern) and _reads_graph(part))
            for part in walk((self.roots, self.given, self.output, self.clauses))
        )

    @property
    def siblings(self) -> Each | None:
        """The list pattern that is its root, if one is."""
        return self.roots[0] if self.roots and isinstance(self.roots[0], Each) else None

    def error(self, message: str, location: Location | None = None) -> RuleError:
        return RuleError(f"rule {self.name}: {message}", location or self.location)

    def _check_patterns(self) -> None:
        if not all(isinstance(pattern, OpPattern | Chain) for pattern in self.absent):
            raise self.error("`given not` takes an op")
        for each in walk((self.roots, self.given, self.absent)):
            if isinstance(each, Each) and each.is_pattern:
                own = names(each.body)
                if missing := [name for name in each.targets if name not in own]:
                    raise self.error(f"`{missing[0]}` is not in the pattern `{show(each.body)}`")
                self._require(each.condition, [*own, *names((self.roots, self.given))])
        if self.siblings:
            if self.roots[1:] or self.given or not isinstance(self.siblings.body, OpPattern):
                raise self.error("siblings are one list of ops, with no other root and no `given`")
            if (name := self.siblings.body.name) not in (None, *self.siblings.targets):
                raise self.error(f"no two siblings are one `{name}`; name it after `for` too")
            return
        anchors = [p for p in self.roots + self.given if not isinstance(p, Var)]
        if not anchors or not all(isinstance(p, OpPattern | Chain) for p in anchors):
            raise self.error("a pattern must be an op, or a variable of a `given` op")
        for root in self.roots:
            if isinstance(root, Var):
                self._require(root, always_bound(tuple(anchors)))
        joined, apart = always_bound(anchors[0]), anchors[1:]
        while near := [p for p in apart if joined & always_bound(p)]:
            joined |= always_bound(tuple(near))
            apart = [p for p in apart if p not in near]
        if apart:
            message = f"`{show(apart[0])}` shares no variable with the rest of the pattern"
            raise self.error(f"{message}, those of steps that may be skipped aside")

    def _clause(self, clause: Any, bound: list[str]) -> Any:
        if callable(clause):
            clause = _call_with_bindings(clause, bound)
        if not isinstance(clause, Call | Let | Var | OpPattern | Choice | Each | bool):
            raise self.error(f"`{show(clause)}` is no condition")
        if isinstance(clause, Let):
            self._require(clause.value, bound)
        elif not isinstance(clause, Goal):
            self._require(clause, bound)
        bound += [name for name in names(clause) if name not in bound]
        return clause

    def _output(self, output: Any, bound: list[str]) -> Any:
        output = _call_with_bindings(output, bound) if callable(output) else normalised(output)
        if isinstance(output, Goal):
            unknown = [name for name in names(output) if name not in bound]
            if len(unknown) != 1:
                raise self.error(f"a goal as the output needs one unknown, and has {len(unknown)}")
            self.clauses += (output,)
            return Var(unknown[0])
        count = len(listed(output))
        if (
            count != len(self.roots)
            and not self.siblings
            and not isinstance(output, Call | Choice | Each)
        ):
            raise self.error(f"it needs {len(self.roots)} outputs, one a pattern, and has {count}")
        self._require(output, bound)
        return output[0] if isinstance(output, tuple) and len(output) == 1 else output

    def _require(self, expression: Any, bound: Collection[str]) -> None:
        for variable in variables(expression):
            if variable.name not in bound:
                message = f"variable `{variable.name}` is not bound by the pattern"
                raise self.error(message + did_you_mean(variable.name, bound), variable.location)
        for part in walk(expression):
            if isinstance(part, Chain):
                raise self.error("a chain belongs in a pattern")
            if isinstance(part, Var) and part.name == WILDCARD:
                raise self.error("`_` has no value outside a pattern", part.location)

    def __repr__(self) -> str:
        if self.declared:
            return repr(self.declared)
        outputs = listed(self.output)
        arrow = "<=>" if self.two_way else "=>"
        text = f"{', '.join(map(show, self.roots))} {arrow} {', '.join(map(show, outputs))}"
        text += "".join(f"  given {show(pattern)}" for pattern in self.given)
        text += "".join(f"  given not {show(pattern)}" for pattern in self.absent)
        for clause in self.clauses:
            text += f"  {'where' if isinstance(clause, Let | Goal) else 'if'} {show(clause)}"
        return f"{'replace' if self.replace else 'rule'} {self.name}: {text}"


def _reads_graph(pattern: OpPattern) -> bool:
    functions = pattern.properties.values()
    return pattern.op == (WEIGHT,) or any(hasattr(f, "reads_graph") for f in functions)


def always_bound(pattern: Any) -> set[str]:
    """The variables that have a value even where every optional step is skipped."""
    if not isinstance(pattern, OpPattern | Chain | tuple):
        return set(names(pattern))
    inner = (
        pattern.args[:1] if isinstance(pattern, OpPattern) and pattern.repeat else parts(pattern)
    )
    own = {pattern.name} if isinstance(pattern, OpPattern) and pattern.name else set()
    return own.union(*map(always_bound, inner))


def _swapped(roots: tuple[Any, ...], outputs: tuple[Any, ...]) -> tuple[Any, Any]:
    """The outputs as patterns and the roots as outputs. Constraints and reused ops cross over."""
    constrained = {v.name: v for v in variables(roots) if v.is_constrained}
    ops = {part.name: part.op for part in walk(roots) if isinstance(part, OpPattern)}
    reused = {part.op.name for part in walk(outputs) if reuses_op(part)} & set(ops)

    def as_pattern(part: Any) -> Any:
        if reuses_op(part) and part.op.name in reused:
            return part.changed(op=ops[part.op.name], name=part.op.name)
        return constrained.get(part.name, part) if isinstance(part, Var) else part

    def as_output(part: Any) -> Any:
        if isinstance(part, OpPattern) and part.name and part.name in reused:
            return part.changed(op=Var(part.name), name=None)
        return part

    return mapped(outputs, as_pattern), mapped(roots, as_output)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, sorted(known), n=1)
    return f"; did you mean `{close[0]}`?" if close else ""


@dataclass(frozen=True, eq=False)
class Description:
    """The role of each argument of an op and of each result. No roles: the op is fixed."""

    roles: Mapping[str, str]
    results: tuple[str, ...] = ()
    clauses: tuple[Any, ...] = ()
    location: Location | None = None


@dataclass
class RuleSet:
    """Rules, with what is declared about ops. A cost is a rule whose output is a number."""

    rules: list[Rule] = field(default_factory=list)
    costs: list[Rule] = field(default_factory=list)
    refusals: list[Rule] = field(default_factory=list)
    """Forms that fall off the device. The output of each says why."""
    target: Target = field(default_factory=Target)
    judge: Callable[..., Any] | None = None
    """The function that the target's `judge` names."""
    families: dict[str, tuple[str, ...]] = field(default_factory=dict)
    descriptions: dict[str, tuple[Description, ...]] = field(default_factory=dict)
    definitions: dict[str, Any] = field(default_factory=dict)
    """The named sub-patterns."""
    needs: dict[str, str] = field(default_factory=dict)
    """By op or family: what it asks of a layout, in the report's words."""
    conversions: set[str] = field(default_factory=set)
    commutative: set[str] = field(default_factory=set)
    files: set[str] = field(default_factory=set)
    memo: dict[Hashable, Any] = field(default_factory=dict)
    """What runs have worked out about ops. A set that has been run is never added to."""
    is_built_in: bool = False
    """Whether all of it is, so that its functions are sure to give the same in every run."""

    def copy(self) -> RuleSet:
        fields = {name: copy.copy(value) for name, value in vars(self).items()}
        fields.update(memo={}, is_built_in=False)
        return RuleSet(**fields)


def _call_with_bindings(function: Callable[..., Any], bound: Sequence[str]) -> Call:
    """Passes a callable the variables that its parameters name; `**kwargs` gets them all."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError) as error:
        raise RuleError(f"cannot read the parameters of {function!r}") from error
    names = [
        p.name
        for p in parameters
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        and (p.default is p.empty or p.name in bound)
    ]
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        names += bound

    @functools.wraps(function)
    def called(**bindings: Any) -> Any:
        result = function(**bindings)
        for part in walk(normalised(result)):
            if isinstance(part, Var) and part.name not in bindings:
                raise RuleError(f"the callable uses `{part.name}`, which is not its parameter")
        return bindings[result.name] if isinstance(result, Var) else result

    return Call(called, **{name: Var(name) for name in names})
