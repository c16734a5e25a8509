"""Checking rules and declarations against the IR's schemas, as they are loaded."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

from rewrite_engine.dialect import REQUIRED, Dialect, Parameter
from rewrite_engine.errors import Location, RuleError
from rewrite_engine.language.evaluate import ANY_TENSOR, DESCRIBED
from rewrite_engine.language.patterns import (
    Call,
    Chain,
    Goal,
    Let,
    OpPattern,
    Star,
    Var,
    names,
    parts,
    show,
    walk,
)
from rewrite_engine.language.registry import FUNCTIONS, ROLES
from rewrite_engine.language.rule import Description, Rule, RuleSet, did_you_mean

SINGLE_USER = "single_user"


class Checker:
    def __init__(self, rules: RuleSet, dialect: Dialect) -> None:
        self.rules = rules
        self.dialect = dialect

    def is_family(self, name: object) -> bool:
        return isinstance(name, str) and (
            name == DESCRIBED or name in self.rules.families or name in self.dialect.tags
        )

    def op_name(self, op: object, location: Location | None, *, is_built: bool = False) -> str:
        """The one name of an op or a family, however it was spelled."""
        if self.is_family(op) and not is_built:
            return str(op)
        name = self.dialect.op_name(op)
        if name is None:
            known = [*self.dialect.op_names(str(op))]
            known += FUNCTIONS if is_built else [*self.rules.families, *self.dialect.tags]
            what = "op or function" if is_built else "op"
            advice = did_you_mean(str(op), known)
            if not advice and "::" in str(op):
                advice = "; import the module that registers it first"
            raise RuleError(f"unknown {what} `{op}`{advice}", location)
        if not is_built and (lowered := self.dialect.respelled(name)):
            raise RuleError(f"rules see `{name}` as `{lowered}`; match that instead", location)
        return name

    def rule(self, rule: Rule) -> Rule:
        """The rule with its ops' names resolved."""
        reused = {p.op.name for p in walk(rule.output) if _reuses_op(p)} | _passed_on(rule.output)
        checked = copy.copy(rule)
        try:
            checked.roots = self._pattern(rule.roots, reused)
            # What a `given` pattern leaves unmentioned is not rewritten, so it cannot be lost.
            checked.given = self._pattern(rule.given, set(names(rule.given)))
            self.expression((rule.output, *rule.clauses))
        except RuleError as error:
            raise rule.error(error.message, error.location) from None
        return checked

    def _pattern(self, pattern: Any, reused: set[str]) -> Any:
        if isinstance(pattern, tuple):
            return tuple([self._pattern(item, reused) for item in pattern])
        if isinstance(pattern, Chain):
            return Chain(self._pattern(pattern.base, reused), pattern.steps, pattern.name)
        if isinstance(pattern, Call):
            raise RuleError(f"a pattern cannot compute `{show(pattern)}`; use a condition")
        if isinstance(pattern, Star) and not isinstance(pattern.item, Var):
            raise RuleError("`*` in a pattern takes a variable")
        if not isinstance(pattern, OpPattern):
            return pattern
        spellings = pattern.op if isinstance(pattern.op, tuple) else (pattern.op,)
        checked = pattern.changed(
            op=tuple([self.op_name(op, pattern.location) for op in spellings]),
            args=self._pattern(pattern.args, reused),
            kwargs={key: self._pattern(value, reused) for key, value in pattern.kwargs.items()},
            is_open=pattern.is_open or pattern.name in reused,
        )
        if checked.repeat and (not checked.args or isinstance(checked.args[0], Star)):
            raise RuleError("an optional or repeated op needs a first argument", pattern.location)
        for name in checked.op:
            if not self.is_family(name):
                self._call(name, checked, is_built=False)
        return checked

    def expression(self, expressions: tuple[Any, ...]) -> None:
        """Checks outputs and conditions."""
        for expression in expressions:
            for part in walk(expression):
                if isinstance(part, OpPattern) and not _reuses_op(part):
                    self._call(self.op_name(part.op, part.location, is_built=True), part, True)
                elif isinstance(part, Goal) and part is not expression:
                    raise RuleError(f"the relation `{part.spelling}` needs a `where` of its own")
                elif isinstance(part, Call):
                    _check_call(part)
            if isinstance(expression, Let):
                for part in walk(expression.pattern):
                    if isinstance(part, OpPattern):
                        raise RuleError("`where` binds variables and lists; use `given` for an op")
                self._pattern(expression.pattern, set())

    def _call(self, name: str, call: OpPattern, is_built: bool) -> None:
        faults = [_fault(name, o, call, is_built) for o in self.dialect.overloads(name)]
        if all(faults):
            raise RuleError(min(fault for fault in faults if fault)[1], call.location)

    def description(self, name: str, description: Description) -> None:
        location = description.location
        for role in (*description.roles.values(), *description.results):
            if role not in ROLES:
                raise RuleError(f"unknown role `{role}`{did_you_mean(role, ROLES)}", location)
        self.expression(description.clauses)
        if self.is_family(name) or not description.roles:
            return
        overloads = self.dialect.overloads(name)
        known = {p.name for overload in overloads for p in overload}
        tensors = {p.name for overload in overloads for p in overload if p.is_tensor}
        for argument in [*description.roles, *names(description.clauses)]:
            if argument not in known and argument != ANY_TENSOR:
                message = f"`{name}` has no argument `{argument}`"
                raise RuleError(message + did_you_mean(argument, known), location)
        for argument, role in description.roles.items():
            if role != "fixed" and ROLES[role] != (argument in tensors or argument == ANY_TENSOR):
                kind = "no tensor" if ROLES[role] else "a tensor"
                raise RuleError(
                    f"`{argument}` of `{name}` is {kind}: it cannot be `{role}`", location
                )
        unsaid = min(
            ([p.name for p in o if _needs_role(p, description)] for o in overloads), key=len
        )
        if unsaid:
            message = f"give `{unsaid[0]}` of `{name}` a role; `fixed` leaves it as it is"
            raise RuleError(message, location)


def _needs_role(parameter: Parameter, description: Description) -> bool:
    if parameter.name in description.roles:
        return False
    return parameter.is_axis or (parameter.is_tensor and ANY_TENSOR not in description.roles)


def _reuses_op(part: Any) -> bool:
    return isinstance(part, OpPattern) and isinstance(part.op, Var)


def _passed_on(output: Any) -> set[str]:
    """The variables that an output holds as they are, not only as a function's arguments."""
    if isinstance(output, Var):
        return {output.name}
    return set() if isinstance(output, Call) else set().union(*map(_passed_on, parts(output)))


def _check_call(call: Call) -> None:
    if Star in map(type, call.args):
        return
    context = [None] if hasattr(call.function, "needs_context") else []
    try:
        inspect.signature(call.function).bind(*context, *call.args, **call.kwargs)
    except TypeError as error:
        raise RuleError(f"cannot call `{show(call)}`: {error}") from None
    except ValueError:
        pass  # Some of Python's own functions do not tell their signatures.


def _fault(
    name: str, parameters: Sequence[Parameter], call: OpPattern, is_built: bool
) -> tuple[int, str] | None:
    """Why a call does not fit one overload, ranked so that the nearest miss is least."""
    known = [parameter.name for parameter in parameters]
    extra = [key for key in call.kwargs if key not in known]
    for key in extra:
        if is_built or (key not in FUNCTIONS and key != SINGLE_USER):
            advice = did_you_mean(key, known)
            return 1 if advice else 2, f"`{name}` has no argument `{key}`{advice}"
    if Star in map(type, call.args):
        return None
    if len(call.args) > len(known):
        return 3, f"`{name}` takes ({', '.join(known)}), but is given {len(call.args)} arguments"
    for key in known[: len(call.args)]:
        if key in call.kwargs:
            return 0, f"argument `{key}` of `{name}` is given twice"
    if call.is_open or set(extra) - {SINGLE_USER}:
        return None
    for parameter in parameters[len(call.args) :]:
        if parameter.default is REQUIRED and parameter.name not in call.kwargs:
            advice = "" if is_built else "; bind it, or write `_` or `...` to match anything"
            return 0, f"`{name}` needs its argument `{parameter.name}`{advice}"
    return None
