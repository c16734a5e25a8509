"""The parts that rules are made of. Rule files parse to these same objects."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal, Self

import unification

from rewrite_engine.errors import Location, RuleError
from rewrite_engine.ir.terms import Value
from rewrite_engine.language.steps import OpStep

WILDCARD = "_"

_PRECEDENCE = [
    {"or"},
    {"and"},
    {"not"},
    {"==", "!=", "<", "<=", ">", ">=", "in", "is"},
    {"+", "-"},
    {"*", "/", "//", "%"},
    {"**"},
]


@unification.Var.register
@dataclass(frozen=True, eq=False)
class Var:
    """A logic variable, for a tensor or a parameter alike. `Var("_")` matches and binds nothing.

    In `shape`, `None` is any size. `value` is a number, be it a literal or a constant tensor.
    """

    name: str
    _: KW_ONLY
    shape: Sequence[int | None] | None = None
    dtype: object = None
    constant: bool | None = None
    value: object = None
    where: Callable[[Any], object] | None = None
    location: Location | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise RuleError(f"a variable's name must be a string, not {self.name!r}")
        if self.shape is not None and not isinstance(self.shape, list | tuple):
            raise RuleError(f"the shape of `{self.name}` must be a list, not {self.shape!r}")
        if self.where is not None and not callable(self.where):
            raise RuleError(f"`where` of `{self.name}` must be a function, not {self.where!r}")

    @functools.cached_property
    def token(self) -> Any:
        """As in `unification`, whose `var("x")` is the same variable as `Var("x")`."""
        return self.name

    def __eq__(self, other: Any) -> bool:
        return type(other) in (Var, unification.Var) and self.token == other.token

    def __hash__(self) -> int:
        return hash((unification.Var, self.token))

    def __iter__(self) -> Iterator[Star]:
        """Lets `*xs` stand for any number of items, as it does in a rule file."""
        yield Star(self)

    @functools.cached_property
    def is_constrained(self) -> bool:
        return bool(self.constraints)

    @property
    def constraints(self) -> dict[str, Any]:
        keys = ("shape", "dtype", "constant", "value", "where")
        return {key: value for key in keys if (value := getattr(self, key)) is not None}

    def admits(self, found: Any) -> bool:
        if self.value is not None:
            known = found.type.number if isinstance(found, Value) else found
            if known != normalised(self.value):
                return False
        if isinstance(found, Value):
            if self.constant not in (None, found.constant):
                return False
            if self.dtype is not None and str(self.dtype).rpartition(".")[2] != found.dtype:
                return False
            if self.shape is not None and not (
                len(self.shape) == found.rank
                and all(a in (None, b) for a, b in zip(self.shape, found.shape, strict=True))
            ):
                return False
        elif self.shape is not None or self.dtype is not None or self.constant is False:
            return False
        return self.where is None or bool(self.where(found))


@dataclass(frozen=True)
class Star:
    """Any number of items of a list."""

    item: Any


class OpPattern:
    """An op and its arguments, to match or to build.

    `op` is a name, a torch op, a family's name or a list of those. In an output it may be a
    variable bound with `named`: that op again, with the arguments not given here carried over.
    A last argument of `...` matches whatever the pattern does not mention.
    """

    def __init__(self, op: Any, /, *args: Any, **kwargs: Any) -> None:
        self.op = normalised(op)
        self.is_open = bool(args) and args[-1] is Ellipsis
        self.args: tuple[Any, ...] = normalised(args[:-1] if self.is_open else args)
        self.kwargs = {name: normalised(value) for name, value in kwargs.items()}
        self.name: str | None = None
        self.repeat: Literal["", "?", "*"] = ""
        self.overload: str | None = None
        """With one, an output is written just so. An empty one is the first that fits."""
        self.step: OpStep | None = None
        self.takes_any_shape = False
        self.properties: dict[str, Callable[[Any], Any]] = {}
        """For the keywords that may be derived properties, their functions. Loading sets it."""
        self.location: Location | None = None

    def named(self, variable: Var | str) -> Self:
        """Binds the matched op, and with it the value that it computes."""
        return self.changed(name=variable_name(variable))

    @staticmethod
    def chain(base: Any, steps: Sequence[OpStep], entries: Var | str | None = None) -> Chain:
        """Matches `steps`, outermost first, and then `base`, as `walk_back` would."""
        if not isinstance(steps, Sequence) or not all(isinstance(s, OpStep) for s in steps):
            raise RuleError(f"a chain takes a list of `OpStep`s, not {steps!r}")
        name = None if entries is None else variable_name(entries)
        return Chain(normalised(base), tuple(steps), name)

    def changed(self, **attributes: Any) -> Self:
        pattern = copy.copy(self)
        vars(pattern).update(attributes)
        return pattern

    def __repr__(self) -> str:
        return show(self)


@dataclass(frozen=True)
class Chain:
    base: Any
    steps: tuple[OpStep, ...]
    name: str | None


class Call:
    """A Python function of matched values, as a condition or inside an output."""

    def __init__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self.function = function
        self.args: tuple[Any, ...] = normalised(args)
        self.kwargs = {name: normalised(value) for name, value in kwargs.items()}
        self.spelling: str = getattr(function, "__name__", "callable")
        self.location: Location | None = None
        if not callable(function):
            raise RuleError(f"`{type(self).__name__}` takes a function first, not {function!r}")

    def __repr__(self) -> str:
        return show(self)


class Goal(Call):
    """A miniKanren relation over variables. Each answer binds those that were still unbound."""


class Search(Call):
    """A clause whose function takes all the bindings and the context, and gives the solutions."""

    def __init__(self, function: Callable[..., Any], wanted: str, /, *args: Any) -> None:
        super().__init__(function, *args)
        self.spelling = wanted


@dataclass(frozen=True)
class Let:
    """Unifies a pattern with a computed value. A value of `None` is a refusal."""

    pattern: Any
    value: Any


@dataclass(frozen=True)
class Each:
    """`[body for targets in items if condition]`. As a pattern, it binds a list for each target."""

    body: Any
    targets: tuple[str, ...]
    items: Any
    condition: Any = True
    is_pattern: bool = False
    others: tuple[Each, ...] = ()
    """Alternatives for an item."""


@dataclass(frozen=True)
class Choice:
    """`first if condition else second`."""

    first: Any
    condition: Any
    second: Any


@dataclass(frozen=True)
class Either:
    """`a or b` in a pattern. Loading writes it out."""

    options: tuple[Any, ...]
    name: str | None = None

    def named(self, name: str) -> Either:
        return Either(self.options, name)


COMPOUND = (OpPattern, Chain, Call, Let, Each, Choice)


def variable_name(variable: Any) -> str:
    return variable if isinstance(variable, str) else str(normalised(variable).name)


def normalised(value: Any) -> Any:
    """Lists as tuples, and `unification`'s variables as ours."""
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        return tuple([normalised(item) for item in value])
    if type(value) is not unification.Var:
        return value
    variable = Var(str(value.token))
    vars(variable)["token"] = value.token
    return variable


def listed(value: Any) -> tuple[Any, ...]:
    """A list as a tuple, and anything else as a tuple of one."""
    value = normalised(value)
    return value if isinstance(value, tuple) else (value,)


def parts(expression: Any) -> tuple[Any, ...]:
    match expression:
        case tuple():
            return expression
        case Star(item):
            return (item,)
        case OpPattern(op=op):
            reused = (op,) if isinstance(op, Var) else ()
            return (*reused, *expression.args, *expression.kwargs.values())
        case Call():
            return (*expression.args, *expression.kwargs.values())
        case Chain(base):
            return (base,)
        case Let(pattern, value):
            return (pattern, value)
        case Each():
            return (expression.body, expression.items, expression.condition, expression.others)
        case Choice(first, condition, second):
            return (first, condition, second)
        case Either(options):
            return options
    return ()


def with_parts(expression: Any, new: tuple[Any, ...]) -> Any:
    """The inverse of `parts`."""
    match expression:
        case Star() | Let() | Choice():
            return type(expression)(*new)
        case OpPattern() | Call():
            rebuilt, items = copy.copy(expression), iter(new)
            if reuses_op(rebuilt):
                vars(rebuilt)["op"] = next(items)
            rebuilt.args = tuple(itertools.islice(items, len(expression.args)))
            rebuilt.kwargs = dict(zip(expression.kwargs, items, strict=True))
            return rebuilt
        case Chain(_, steps, name):
            return Chain(new[0], steps, name)
        case Each():
            return replace(expression, body=new[0], items=new[1], condition=new[2], others=new[3])
        case Either(_, name):
            return Either(new, name)
    return new if type(expression) is tuple else expression


def walk(expression: Any) -> Iterator[Any]:
    yield expression
    for part in parts(expression):
        yield from walk(part)


def mapped(pattern: Any, change: Callable[[Any], Any]) -> Any:
    """The pattern with `change` applied to each of its parts, the innermost first."""
    return change(with_parts(pattern, tuple([mapped(part, change) for part in parts(pattern)])))


def reuses_op(part: Any) -> bool:
    return isinstance(part, OpPattern) and isinstance(part.op, Var)


def variables(expression: Any) -> list[Var]:
    """Each occurrence of a free variable, the names of sub-patterns included."""
    if isinstance(expression, Var):
        return [] if expression.name == WILDCARD else [expression]
    if isinstance(expression, Each):
        inner = variables((expression.body, expression.condition))
        own = [variable for variable in inner if variable.name not in expression.targets]
        return own + variables((expression.items, expression.others))
    found = [variable for part in parts(expression) for variable in variables(part)]
    if isinstance(expression, OpPattern | Chain) and expression.name:
        found.append(Var(expression.name))
    return found


def names(expression: Any) -> list[str]:
    return list(dict.fromkeys(variable.name for variable in variables(expression)))


def show(expression: Any) -> str:
    """An expression much as a rule file spells it."""
    match expression:
        case Var(name):
            return name
        case tuple():
            return f"[{', '.join(map(show, expression))}]"
        case Star(item):
            return f"*{show(item)}"
        case Let(pattern, value):
            return f"{show(pattern)} = {show(value)}"
        case Each(body, targets, items, condition, is_pattern):
            lists = ", ".join(map(show, items)) if is_pattern else show(items)
            lists = f"zip({lists})" if is_pattern and targets[1:] else lists
            test = "" if condition is True else f" if {show(condition)}"
            return f"[{show(body)} for {', '.join(targets)} in {lists}{test}]"
        case Choice(first, condition, second):
            return f"({show(first)} if {show(condition)} else {show(second)})"
        case Search(spelling=spelling):
            return spelling
        case Call(spelling=spelling) if "{" in spelling:
            return spelling.format(*[_operand(arg, spelling) for arg in expression.args])
        case Call(spelling=spelling):
            return f"{spelling}({', '.join(_shown_arguments(expression))})"
        case Chain(base, steps):
            ops = [f"{s.op or '_'}{'*' if s.repeat else '?' * s.optional}(" for s in steps]
            return f"{''.join(ops)}{show(base)}{')' * len(steps)}"
        case OpPattern(op=op):
            ops = [o.name if isinstance(o, Var) else str(o) for o in listed(op)]
            head = ops[0] if len(ops) == 1 else f"({' | '.join(ops)})"
            head += f".{expression.overload}" if expression.overload else ""
            arguments = _shown_arguments(expression) + ["..."] * expression.is_open
            name = f" as {expression.name}" if expression.name else ""
            return f"{head}{expression.repeat}({', '.join(arguments)}){name}"
    return repr(expression)


def _operand(operand: Any, outer: str) -> str:
    """In brackets, unless it is sure to bind more tightly than the operator around it."""
    inner = operand.spelling if isinstance(operand, Call) else ""
    is_loose = "{} " in inner or inner.startswith("not ")
    is_tighter = _binding(inner) > _binding(outer)
    return f"({show(operand)})" if is_loose and not is_tighter else show(operand)


def _binding(spelling: str) -> int:
    signs = spelling.replace("{}", " ").split()
    signs = signs[-1:] if signs == ["not", "in"] else signs[:1] if "is" in signs else signs
    return next((i for i, level in enumerate(_PRECEDENCE) if set(signs) & level), len(_PRECEDENCE))


def _shown_arguments(call: Call | OpPattern) -> list[str]:
    return [*map(show, call.args), *(f"{k}={show(v)}" for k, v in call.kwargs.items())]
