"""What a schema says of a variable, and the conditions that can therefore never hold."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from rewrite_engine.errors import RuleError
from rewrite_engine.ir.dialect import Dialect, Parameter
from rewrite_engine.language.arithmetic import ALSO_OPS
from rewrite_engine.language.patterns import Call, Each, OpPattern, Star, Var, show, walk

TENSOR, TENSORS, NUMBERS = "a tensor", "a list of tensors", "a list"
Kinds = Mapping[str, str]
"""By variable, where all overloads agree."""

_EQUALITIES = ("{} == {}", "{} != {}")
_MEMBERSHIPS = ("{} in {}", "{} not in {}")


def kind_of(parameters: Iterable[Parameter]) -> str:
    found = {
        (TENSORS if p.is_list else TENSOR) if p.is_tensor else NUMBERS * p.is_list
        for p in parameters
    }
    return found.pop() if len(found) == 1 else ""


def tensor_if_no_list(parameters: Sequence[Parameter]) -> str:
    return TENSOR * (
        any(p.is_tensor for p in parameters) and not any(p.is_list for p in parameters)
    )


def placed(
    pattern: OpPattern,
    overloads: Sequence[Sequence[Parameter]],
    kind_of: Callable[[Sequence[Parameter]], str] = kind_of,
) -> Iterator[tuple[Any, str]]:
    """Each argument with its kind."""
    if Star in map(type, pattern.args):
        yield from ((part, TENSOR) for part in pattern.args)
    else:
        fitting = [own for own in overloads if len(own) >= len(pattern.args)]
        for position, part in enumerate(pattern.args):
            yield part, kind_of([own[position] for own in fitting])
    for name, part in pattern.kwargs.items():
        yield part, kind_of([p for own in overloads for p in own if p.name == name])


def kinds_in(patterns: Any, dialect: Dialect) -> dict[str, str]:
    kinds: dict[str, str] = {}
    for pattern in walk(patterns):
        if isinstance(pattern, OpPattern) and isinstance(pattern.op, tuple):
            known = [op for op in pattern.op if dialect.op_name(op)]
            overloads = [own for op in known for own in dialect.overloads(op)]
            kinds |= {pattern.name: TENSOR} if pattern.name else {}
            for part, kind in placed(pattern, overloads if len(known) == len(pattern.op) else ()):
                items = part if type(part) is tuple and kind == TENSORS else ()
                pairs = [(part, kind), *[(item, TENSOR) for item in items]]
                kinds |= {p.name: own for p, own in pairs if type(p) is Var and own}
    for each in walk(patterns):
        if isinstance(each, Each) and each.is_pattern:
            for target, items in zip(each.targets, each.items, strict=True):
                kinds[items.name] = TENSORS if kinds.get(target) == TENSOR else NUMBERS
    return kinds


def kind(expression: Any, kinds: Kinds) -> str:
    if isinstance(expression, OpPattern):
        is_dual = isinstance(expression.op, str) and expression.op in ALSO_OPS
        first = kind(expression.args[0], kinds) if expression.args else TENSOR
        return TENSOR if not is_dual or expression.overload or first == TENSOR else ""
    return kinds.get(expression.name, "") if type(expression) is Var else ""


def compares_tensors(expressions: Any, kinds: Kinds) -> bool:
    """Whether two tensors are one is not in their types."""
    for call in walk(expressions):
        if isinstance(call, Call) and call.spelling in _EQUALITIES + _MEMBERSHIPS:
            sides = [side for side in call.args if isinstance(side, Var | tuple | Call)]
            found = [kind(side, kinds) for side in sides]
            if len(sides) == 2 and (TENSOR in found or TENSORS in found):
                return True
    return False


def refuse_mismatches(expressions: Any, kinds: Kinds) -> None:
    for call in walk(expressions):
        if isinstance(call, Call) and "{" in call.spelling and len(call.args) == 2:
            sign = call.spelling.replace("{}", "").strip()
            pairs = (
                [call.args, call.args[::-1]] if sign in ("==", "!=", "<", "<=", ">", ">=") else []
            )
            if sign in ("in", "not in") and type(call.args[1]) is tuple:
                pairs = [(call.args[0], item) for item in call.args[1][:1]]
                pairs *= all(type(item) in (int, float) for item in call.args[1])
            for variable, number in pairs:
                if type(number) in (int, float) and type(variable) is Var:
                    _refuse(call, variable.name, kinds.get(variable.name, ""), number)


def _refuse(call: Call, name: str, kind: str, number: float) -> None:
    if kind:
        advice = (
            f"`number({name})`"
            if kind == TENSOR
            else f"`{name} == [{number}]`, or `{number} in {name}`"
        )
        message = f"`{show(call)}` compares {kind} with a number; write {advice}"
        raise RuleError(message, call.location)
