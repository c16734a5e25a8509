"""Checking rules and declarations against the IR's schemas, as they are loaded."""

import copy
import functools
import itertools
from dataclasses import replace
from typing import Any

from rewrite_engine.errors import Location, RuleError
from rewrite_engine.ir.dialect import Dialect
from rewrite_engine.ir.terms import Value
from rewrite_engine.language import arithmetic, kinds
from rewrite_engine.language.calls import (
    check_call,
    check_compared_dtypes,
    check_dtype,
    check_op_call,
    properties,
)
from rewrite_engine.language.evaluate import DESCRIBED
from rewrite_engine.language.patterns import (
    WILDCARD,
    Call,
    Chain,
    Choice,
    Each,
    Goal,
    Let,
    OpPattern,
    Star,
    Var,
    mapped,
    reuses_op,
    show,
    walk,
    with_parts,
)
from rewrite_engine.language.registry import BUILT_IN, FUNCTIONS, Functions
from rewrite_engine.language.rule import (
    WEIGHT,
    Rule,
    RuleSet,
    always_bound,
    did_you_mean,
)
from rewrite_engine.language.searches import with_searches

REARRANGE, INDEX_MAP = "rearrange", "index_map"


class Checker:
    def __init__(self, rules: RuleSet, dialect: Dialect, functions: Functions = FUNCTIONS) -> None:
        self.functions = functions
        self.rules = rules
        self.dialect = dialect
        self._kinds: kinds.Kinds = {}
        self._wholes: list[tuple[str, str]] = []
        """For each op that stands for all its results, names for it and for their positions."""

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
            if op in ("torch", "aten", "F"):
                advice = "; write an op as `add`, or with its overload as `add.Tensor`"
            if not advice and "::" in str(op):
                advice = "; import the module that registers it first"
            raise RuleError(f"unknown {what} `{op}`{advice}", location)
        if not is_built and (lowered := self.dialect.respelled(name)):
            raise RuleError(f"rules see `{name}` as `{lowered}`; match that instead", location)
        return name

    def rule(self, rule: Rule) -> Rule:
        """The rule with its ops' names resolved."""
        for output in rule.output if isinstance(rule.output, tuple) else (rule.output,):
            if not isinstance(output, OpPattern | Var | Call | Choice | Each | Star):
                raise rule.error(f"its output must be a tensor, not `{show(output)}`")
        checked = self._checked(rule)
        output = mapped(checked.output, self._with_range_ops)
        checked.output = output if rule.siblings else self._range_op(output)
        patterns = walk((checked.roots, checked.given)) if rule.replace else ()
        if any(isinstance(part, OpPattern) and part.takes_any_shape for part in patterns):
            raise rule.error(f"a replacement cannot match `{REARRANGE}`; name `permute` or `view`")
        if rule.replace:
            checked.output = mapped(checked.output, functools.partial(self._as_written, checked))
        return with_searches(checked)

    def _range_op(self, part: Any) -> Any:
        """Where a tensor is needed, `range` is the op of that name."""
        is_range = isinstance(part, Call) and part.function is arithmetic.FUNCTIONS["range"]
        is_op = is_range and self.dialect.op_name("range")
        return OpPattern("range", *part.args, **part.kwargs) if is_op else part

    def _with_range_ops(self, part: Any) -> Any:
        if not isinstance(part, OpPattern) or not (name := self.dialect.op_name(part.op)):
            return part
        placed = kinds.placed(part, self.dialect.overloads(name), kinds.tensor_if_no_list)
        new = [self._range_op(x) if k and name not in arithmetic.ALSO_OPS else x for x, k in placed]
        return with_parts(part, tuple(new))

    def _as_written(self, rule: Rule, part: Any) -> Any:
        """Another spelling of the very op that is matched can only be meant as written."""
        ops = [p.op for p in walk(rule.roots) if isinstance(p, OpPattern)]
        if len(ops) != 1 or not isinstance(part, OpPattern) or reuses_op(part) or part.overload:
            return part
        name = self.dialect.op_name(part.op) or ""
        is_other = name != part.op or self.dialect.respelled(name)
        is_matched = (self.dialect.respelled(name) or name) in ops[0]
        return (
            part.changed(overload="")
            if is_other and is_matched and isinstance(part.op, str)
            else part
        )

    def swap(self, op: str) -> Rule:
        """What `commutative op` says, as a rule."""
        a, b = Var("a"), Var("b")
        return self.rule(Rule(f"commutative {op}", OpPattern(op, a, b), OpPattern(op, b, a)))

    def cost(self, rule: Rule) -> Rule:
        ops = [part for part in walk((rule.roots, rule.given)) if isinstance(part, OpPattern)]
        if len(ops) != 1 or ops[0] is not rule.roots[0] or ops[0].repeat:
            raise RuleError("a cost is declared for one op, over variables", rule.location)
        is_number = isinstance(rule.output, int | float) and rule.output >= 0
        if not is_number and not isinstance(rule.output, Var | Call | Choice | OpPattern):
            message = f"a cost is a number, 0 or more, not `{show(rule.output)}`"
            raise RuleError(message, rule.location)
        checked = self._checked(rule, is_number=True)
        if checked.reads_graph:
            raise RuleError("a cost knows one op and its types, and not the graph", rule.location)
        return checked

    def _checked(self, rule: Rule, is_number: bool = False) -> Rule:
        checked, self._wholes = copy.copy(rule), []
        vars(checked).pop("reads_graph", None)
        try:
            reused = _reused_ops(rule)
            checked.roots = self._pattern(rule.roots, reused)
            checked.given = self._pattern(rule.given, reused)
            checked.clauses = (*itertools.starmap(_has_all_results, self._wholes), *rule.clauses)
            checked.absent = self._pattern(rule.absent, set())
            known = kinds.kinds_in((checked.roots, checked.given), self.dialect)
            lists = [p for p in walk((rule.roots, rule.given, rule.absent)) if isinstance(p, Each)]
            tests = (*rule.clauses, *[each.condition for each in lists])
            self.conditions((*tests, *[rule.output] * is_number), known)
            self._expressions((rule.output,))
            checked.compares_tensors = kinds.compares_tensors((rule.output, tests), known)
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
        if isinstance(pattern, Each):
            body, others = self._pattern((pattern.body, pattern.others), reused)
            return replace(pattern, body=body, others=others)
        if isinstance(pattern, Star) and isinstance(pattern.item, Each | OpPattern):
            inner = self._pattern(pattern.item, reused)
            return Star(inner if isinstance(inner, Each) else self._results(inner))
        if isinstance(pattern, Call):
            raise RuleError(f"a pattern cannot compute `{show(pattern)}`; use a condition")
        if isinstance(pattern, Star) and not isinstance(pattern.item, Var):
            raise RuleError("`*` in a pattern takes a variable, or a list pattern")
        if hasattr(pattern, "__array__") and getattr(pattern, "shape", None):
            raise RuleError("a pattern cannot hold a tensor; bind a variable and constrain it")
        if isinstance(pattern, Var) and isinstance(pattern.dtype, str):
            check_dtype(pattern.dtype.removeprefix("torch."), pattern.location)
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
        if pattern.op == WEIGHT and not self.is_family(WEIGHT) and not self.dialect.op_name(WEIGHT):
            return self._weight(pattern)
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
                check_op_call(self.dialect, name, checked, is_built=False)
        checked = self._with_results(checked)
        if Star in map(type, pattern.kwargs.values()):
            raise RuleError("`*` belongs in a list", pattern.location)
        return checked

    def _weight(self, pattern: OpPattern) -> OpPattern:
        found = properties(pattern.kwargs, self.functions)
        if pattern.args or pattern.repeat or found.keys() != pattern.kwargs.keys():
            message = f"`{WEIGHT}` takes only derived properties, as in `{WEIGHT}(rank=1) as w`"
            raise RuleError(message, pattern.location)
        return pattern.changed(op=(WEIGHT,), properties=found)

    def _with_results(self, pattern: OpPattern) -> OpPattern:
        """An op that stands for a list of tensors stands for all its results."""
        if not all(map(self.dialect.op_name, pattern.op)) or pattern.op == ("getitem",):
            return pattern
        overloads = [own for op in pattern.op for own in self.dialect.overloads(op)]
        new = []
        for part, kind in kinds.placed(pattern, overloads):
            if kind == kinds.TENSORS and isinstance(part, OpPattern):
                part = self._results(part)
            elif kind == kinds.TENSOR:
                self._refuse_several(part)
            for item in part if kind == kinds.TENSORS and type(part) is tuple else ():
                self._refuse_several(item)
            new.append(part)
        changed: OpPattern = with_parts(pattern, tuple(new))
        return changed

    def _counts(self, pattern: OpPattern) -> set[bool]:
        """Whether its overloads have several results: none, some or all. Empty for a family."""
        ops = [op for op in pattern.op if self.dialect.op_name(op)]
        return {one for op in ops for one in self.dialect.has_several_results(op)}

    def _refuse_several(self, part: Any) -> None:
        if isinstance(part, OpPattern) and not part.repeat and self._counts(part) == {True}:
            message = f"`{part.op[0]}` has several results; take one with `getitem(..., 0)`"
            raise RuleError(message, part.location)

    def _results(self, op: OpPattern) -> Each:
        if self._counts(op) == {False}:
            message = f"`{op.op[0]}` gives one tensor, where a list is needed; write `[...]`"
            raise RuleError(message, op.location)
        whole, positions = op.name or f"#whole{len(self._wholes)}", f"#all{len(self._wholes)}"
        self._wholes.append((whole, positions))
        item = OpPattern(("getitem",), op.named(whole), Var("#position"))
        return Each(item, ("#position",), (Var(positions),), is_pattern=True)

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

    def conditions(self, clauses: tuple[Any, ...], known: kinds.Kinds) -> None:
        self._kinds = known
        for clause in clauses:
            self._refuse_op(clause)
        self._expressions(clauses)

    def _expressions(self, expressions: tuple[Any, ...]) -> None:
        kinds.refuse_mismatches(expressions, self._kinds)
        for expression in expressions:
            for part in walk(expression):
                if isinstance(part, OpPattern) and kinds.kind(part, self._kinds) != kinds.TENSOR:
                    continue  # It may be Python's function.
                if isinstance(part, OpPattern) and not reuses_op(part):
                    check_op_call(
                        self.dialect,
                        self.op_name(part.op, part.location, is_built=True),
                        part,
                        True,
                    )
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
            check_compared_dtypes(call)
        elif (
            call.location and call.spelling not in BUILT_IN and self.dialect.op_name(call.spelling)
        ):
            # Functions come before ops, so this one would change what other files mean.
            home = getattr(call.function, "__module__", "")
            message = f"`{call.spelling}` is an op, and also a function that {home} registers"
            raise RuleError(f"{message}; give the function another name", call.location)
        check_call(call)

    def _refuse_op(self, part: Any) -> None:
        """An op would always be true."""
        if isinstance(part, OpPattern) and kinds.kind(part, self._kinds) == kinds.TENSOR:
            name = part.op.name if reuses_op(part) else str(part.op)
            message = f"`{name}` is an op, whose value is not known before the model runs"
            advice = did_you_mean(name, self.functions)
            if not reuses_op(part) and self.dialect.op_name(part.op) is None:
                message = f"unknown function `{name}`"
                advice = advice or "; import the module that registers it first"
            raise RuleError(message + advice, part.location)


def _has_all_results(whole: str, positions: str) -> Call:
    def are_all_results(op: Value, found: tuple[int, ...]) -> bool:
        return found == tuple(range(len(op.type.items)))

    return Call(are_all_results, Var(whole), Var(positions))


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
    items = [each.body for each in walk((rule.roots, rule.given)) if isinstance(each, Each)]
    certain = always_bound((rule.roots, rule.given, *items))
    for use in uses:
        op = matched.get(use.op.name)
        if op is not None and (op.repeat or op.name not in certain):
            message = f"`{use.op.name}` may be skipped, and then there is no op to build again"
            raise RuleError(message, use.location)
    return {use.op.name for use in uses}
