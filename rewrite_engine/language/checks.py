"""Checking rules and declarations against the IR's schemas, as they are loaded."""

import contextlib
import copy
import inspect
import re
from collections.abc import Iterable, Sequence
from typing import Any

from rewrite_engine.errors import Location, RuleError
from rewrite_engine.ir.dialect import REQUIRED, Dialect, Parameter
from rewrite_engine.language.evaluate import ANY_TENSOR, DESCRIBED
from rewrite_engine.language.patterns import (
    WILDCARD,
    Call,
    Chain,
    Goal,
    Let,
    OpPattern,
    Star,
    Var,
    names,
    reuses_op,
    show,
    walk,
)
from rewrite_engine.language.registry import BUILT_IN, FUNCTIONS, ROLES, USERS, Functions
from rewrite_engine.language.rule import Description, Rule, RuleSet, always_bound, did_you_mean

SINGLE_USER = "single_user"
REARRANGE, INDEX_MAP = "rearrange", "index_map"

_COMMON_DTYPES = {"bool", "uint8", "int8", "int16", "int32", "int64"}
_COMMON_DTYPES |= {"bfloat16", "float16", "float32", "float64", "complex64", "complex128"}
_RARE_DTYPE = re.compile(r"u?int([1-8]|16|32|64)|b?complex32|(qu?int|bits|float[468]_)\w+")
"""By form and not by list, since each release of an IR adds to these."""
_DTYPE_ALIASES = {"half": "float16", "float": "float32", "double": "float64"}
_DTYPE_ALIASES |= {"short": "int16", "int": "int32", "long": "int64"}
_LITERAL_TYPES = ("int", "float", "complex", "str", "tuple", "NoneType", "Size")
"""What `dtype(x)` gives where `x` is no tensor."""


class Checker:
    def __init__(self, rules: RuleSet, dialect: Dialect, functions: Functions = FUNCTIONS) -> None:
        self.functions = functions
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
            known += self.functions if is_built else [*self.rules.families, *self.dialect.tags]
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
        for output in rule.output if isinstance(rule.output, tuple) else (rule.output,):
            if not isinstance(output, OpPattern | Var | Call):
                raise rule.error(f"its output must be a tensor, not `{show(output)}`")
        checked = self._checked(rule)
        patterns = walk((checked.roots, checked.given)) if rule.replace else ()
        if any(isinstance(part, OpPattern) and part.takes_any_shape for part in patterns):
            raise rule.error(f"a replacement cannot match `{REARRANGE}`; name `permute` or `view`")
        return checked

    def cost(self, rule: Rule) -> Rule:
        ops = [part for part in walk((rule.roots, rule.given)) if isinstance(part, OpPattern)]
        if len(ops) != 1 or ops[0] is not rule.roots[0] or ops[0].repeat:
            raise RuleError("a cost is declared for one op, over variables", rule.location)
        self._refuse_op(rule.output)
        is_number = isinstance(rule.output, int | float) and rule.output >= 0
        if not is_number and not isinstance(rule.output, Var | Call):
            message = f"a cost is a number, 0 or more, not `{show(rule.output)}`"
            raise RuleError(message, rule.location)
        return self._checked(rule)

    def _checked(self, rule: Rule) -> Rule:
        checked = copy.copy(rule)
        try:
            reused = _reused_ops(rule)
            checked.roots = self._pattern(rule.roots, reused)
            checked.given = self._pattern(rule.given, reused)
            self.expression((rule.output, *rule.clauses))
            for clause in rule.clauses:
                self._refuse_op(clause)
        except RuleError as error:
            raise rule.error(error.message, error.location) from None
        return checked

    def _pattern(self, pattern: Any, reused: set[str]) -> Any:
        if isinstance(pattern, tuple):
            return tuple([self._pattern(item, reused) for item in pattern])
        if isinstance(pattern, Chain):
            for step in pattern.steps:
                if step.op is not None and not self.is_family(step.op):
                    self.op_name(step.op, None, is_built=True)
            return Chain(self._pattern(pattern.base, reused), pattern.steps, pattern.name)
        if isinstance(pattern, Call):
            raise RuleError(f"a pattern cannot compute `{show(pattern)}`; use a condition")
        if isinstance(pattern, Star) and not isinstance(pattern.item, Var):
            raise RuleError("`*` in a pattern takes a variable")
        if hasattr(pattern, "__array__") and getattr(pattern, "shape", None):
            raise RuleError("a pattern cannot hold a tensor; bind a variable and constrain it")
        if isinstance(pattern, Var) and isinstance(pattern.dtype, str):
            _check_dtype(pattern.dtype.removeprefix("torch."), pattern.location)
        if not isinstance(pattern, OpPattern):
            return pattern
        if reuses_op(pattern):
            message = f"the variable `{pattern.op.name}` cannot be the op of a pattern"
            raise RuleError(f"{message}; name ops or a family, and bind the match")
        if (
            isinstance(pattern.op, str)
            and pattern.op == REARRANGE
            and not self.is_family(REARRANGE)
        ):
            return self._rearrangement(pattern, reused)
        if pattern.op == ():
            raise RuleError("a pattern names no op")
        spellings = pattern.op if isinstance(pattern.op, tuple) else (pattern.op,)
        checked = pattern.changed(
            op=tuple([self.op_name(op, pattern.location) for op in spellings]),
            args=self._pattern(pattern.args, reused),
            kwargs={key: self._pattern(value, reused) for key, value in pattern.kwargs.items()},
            properties=properties(pattern.kwargs, self.functions),
            is_open=pattern.is_open or pattern.name in reused,
        )
        if checked.repeat:
            _check_step(checked)
        for name in checked.op:
            if not self.is_family(name):
                self._call(name, checked, is_built=False)
        if Star in map(type, pattern.kwargs.values()):
            raise RuleError("`*` belongs in a list", pattern.location)
        return checked

    def _rearrangement(self, pattern: OpPattern, reused: set[str]) -> OpPattern:
        """`rearrange(x, m)` means `permute(view?(x, _), _)`, where `m` is the permute's map."""
        if len(pattern.args) != 2 or pattern.kwargs or pattern.repeat or pattern.name in reused:
            raise RuleError(f"write `{REARRANGE}(x, m)`: a tensor and a map", pattern.location)
        x, m = self._pattern(pattern.args, reused)
        viewed = OpPattern(("view",), x, Var(WILDCARD)).changed(repeat="?")
        return pattern.changed(
            op=("permute",),
            args=(viewed, Var(WILDCARD)),
            kwargs={INDEX_MAP: m},
            properties={INDEX_MAP: BUILT_IN[INDEX_MAP].function},
            takes_any_shape=True,
        )

    def expression(self, expressions: tuple[Any, ...]) -> None:
        """Checks outputs and conditions."""
        for expression in expressions:
            for part in walk(expression):
                if isinstance(part, OpPattern) and not reuses_op(part):
                    self._call(self.op_name(part.op, part.location, is_built=True), part, True)
                elif isinstance(part, Goal) and part is not expression:
                    message = f"the relation `{part.spelling}` needs a `where` of its own"
                    raise RuleError(message, part.location)
                elif isinstance(part, Call):
                    self._function(part)
            if isinstance(expression, Let):
                for part in walk(expression.pattern):
                    if isinstance(part, OpPattern):
                        raise RuleError("`where` binds variables and lists; use `given` for an op")
                self._pattern(expression.pattern, set())

    def _function(self, call: Call) -> None:
        if "{" in call.spelling:
            for operand in call.args:
                self._refuse_op(operand)
            _check_compared_dtypes(call)
        elif (
            call.location and call.spelling not in BUILT_IN and self.dialect.op_name(call.spelling)
        ):
            # Functions come before ops, so this one would change what other files mean.
            home = getattr(call.function, "__module__", "")
            message = f"`{call.spelling}` is an op, and also a function that {home} registers"
            raise RuleError(f"{message}; give the function another name", call.location)
        _check_call(call)

    def _refuse_op(self, part: Any) -> None:
        """Python's `len`, `max` and `abs` are ops' names too, and an op is always true."""
        if isinstance(part, OpPattern):
            name = part.op.name if reuses_op(part) else str(part.op)
            message = f"`{name}` is an op, whose value is not known before the model runs"
            advice = did_you_mean(name, self.functions)
            if not reuses_op(part) and self.dialect.op_name(part.op) is None:
                message = f"unknown function `{name}`"
                advice = advice or "; import the module that registers it first"
            raise RuleError(message + advice, part.location)

    def _call(self, name: str, call: OpPattern, is_built: bool) -> None:
        overloads = self.dialect.overloads(name)
        faults = [_fault(name, overload, call, is_built) for overload in overloads]
        if all(faults):
            raise RuleError(min(fault for fault in faults if fault)[1], call.location)
        # A custom op may take any string under the name `dtype`.
        if "::" not in name:
            parameters = overloads[faults.index(None)]
            arguments = dict(zip([p.name for p in parameters], call.args, strict=False))
            _check_dtype((arguments | call.kwargs).get("dtype"), call.location)

    def description(self, name: str, description: Description) -> None:
        location = description.location
        for role in (*description.roles.values(), *description.results):
            if role not in ROLES:
                raise RuleError(f"unknown role `{role}`{did_you_mean(role, ROLES)}", location)
        self.expression(description.clauses)
        for clause in description.clauses:
            self._refuse_op(clause)
        roles = set(description.roles.values())
        has_mover = any(role == "shape" or ROLES[role] for role in roles - {"fixed"})
        if roles and not has_mover and set(description.results) != {"fixed"}:
            # The result would change its layout while no operand does.
            message = f"no tensor of `{name}` can move; to leave it as it is, write `fixed {name}`"
            raise RuleError(message, location)
        if self.is_family(name) or not (description.roles or description.clauses):
            return
        overloads = self.dialect.overloads(name)
        known = list(dict.fromkeys(p.name for overload in overloads for p in overload))
        tensors = {p.name for overload in overloads for p in overload if p.is_tensor}
        for argument in [*description.roles, *names(description.clauses)]:
            if argument not in known and argument != ANY_TENSOR:
                raise RuleError(_no_argument(name, argument, known), location)
        for argument, role in description.roles.items():
            if role != "fixed" and ROLES[role] != (argument in tensors or argument == ANY_TENSOR):
                kind = "no tensor" if ROLES[role] else "a tensor"
                raise RuleError(
                    f"`{argument}` of `{name}` is {kind}: it cannot be `{role}`", location
                )
        unsaid = min(
            ([p.name for p in o if _needs_role(p, description)] for o in overloads), key=len
        )
        if unsaid and description.roles:
            message = f"give `{unsaid[0]}` of `{name}` a role; `fixed` leaves it as it is"
            raise RuleError(message, location)


def _no_argument(name: str, argument: str, known: Sequence[str]) -> str:
    advice = did_you_mean(argument, known) or f"; it takes ({', '.join(known)})"
    return f"`{name}` has no argument `{argument}`{advice}"


def _needs_role(parameter: Parameter, description: Description) -> bool:
    if parameter.name in description.roles:
        return False
    return parameter.is_axis or (parameter.is_tensor and ANY_TENSOR not in description.roles)


def _check_dtype(name: Any, location: Location | None) -> None:
    if isinstance(name, str) and name not in _COMMON_DTYPES and not _RARE_DTYPE.fullmatch(name):
        bare = name.removeprefix("torch.")
        advice = did_you_mean(_DTYPE_ALIASES.get(bare, bare), _COMMON_DTYPES)
        raise RuleError(f"unknown dtype `{name}`{advice}", location)


def _check_compared_dtypes(operator: Call) -> None:
    """A condition on a misspelt dtype would silently never hold, or always."""
    if operator.spelling in ("{} == {}", "{} != {}"):
        left, right = operator.args
        pairs = [(left, right), (right, left)]
    elif operator.spelling == "{} in {}" and isinstance(operator.args[1], tuple):
        pairs = [(operator.args[0], item) for item in operator.args[1]]
    else:
        return
    for asked, name in pairs:
        is_dtype = isinstance(asked, Call) and asked.spelling == "dtype" and "dtype" not in USERS
        if is_dtype and name not in _LITERAL_TYPES:
            _check_dtype(name, asked.location)


def _check_step(step: OpPattern) -> None:
    if not step.args or not isinstance(step.args[0], Var | OpPattern | Chain):
        message = "an optional or repeated op needs a variable or an op as its first argument"
        raise RuleError(message, step.location)
    for part in walk((step.args[1:], (*step.kwargs.values(),))):
        if isinstance(part, OpPattern) and part.repeat:
            message = "optional and repeated ops nest through their first arguments only"
            raise RuleError(message, part.location)


def _reused_ops(rule: Rule) -> set[str]:
    """The matched ops that the rule builds again, and so with the arguments that they had."""
    matched = {p.name: p for p in walk((rule.roots, rule.given)) if isinstance(p, OpPattern)}
    uses = [part for part in walk((rule.output, *rule.clauses)) if reuses_op(part)]
    certain = always_bound((rule.roots, rule.given))
    for use in uses:
        op = matched.get(use.op.name)
        if op is not None and (op.repeat or op.name not in certain):
            message = f"`{use.op.name}` may be skipped, and then there is no op to build again"
            raise RuleError(message, use.location)
    return {use.op.name for use in uses}


def properties(keywords: Iterable[str], functions: Functions = FUNCTIONS) -> dict[str, Any]:
    """The functions of these names that can be asked about an op alone."""
    found = {}
    for name in keywords:
        if name in functions and not functions[name].is_relation:
            with contextlib.suppress(RuleError):
                _check_call(Call(functions[name].function, None))
                found[name] = functions[name].function
    return found


def _check_call(call: Call) -> None:
    if Star in map(type, call.args):
        return
    context = [None] if hasattr(call.function, "needs_context") else []
    try:
        inspect.signature(call.function).bind(*context, *call.args, **call.kwargs)
    except TypeError as error:
        raise RuleError(f"cannot call `{show(call)}`: {error}", call.location) from None
    except ValueError:
        pass  # Some of Python's own functions do not tell their signatures.


def _fault(
    name: str, parameters: Sequence[Parameter], call: OpPattern, is_built: bool
) -> tuple[int, str] | None:
    """Why a call does not fit one overload, ranked so that the nearest miss is least."""
    known = [parameter.name for parameter in parameters]
    extra = [key for key in call.kwargs if key not in known]
    for key in extra:
        if is_built or not (key == SINGLE_USER or key in call.properties):
            return 1 if did_you_mean(key, known) else 2, _no_argument(name, key, known)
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
