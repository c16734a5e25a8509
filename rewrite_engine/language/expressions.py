"""From the syntax tree of an expression to patterns and calls."""

import math
import operator
from collections.abc import Callable, Collection
from typing import Any

from rewrite_engine.errors import RuleError
from rewrite_engine.language.patterns import WILDCARD, Call, Each, Goal, OpPattern, Star, Var
from rewrite_engine.language.registry import Functions
from rewrite_engine.language.source import Source, Tree

_CONSTANTS = {"None": None, "True": True, "False": False, "inf": math.inf}


def _times(a: Any, b: Any) -> Any:
    # A rule file must not be able to ask for a list of a billion items.
    if isinstance(a, tuple | str) or isinstance(b, tuple | str):
        raise TypeError("`*` multiplies numbers only")
    return a * b


def _ordered(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool | None]:
    """A comparison that declines where a size is symbolic, and so has no order."""

    def compared(a: Any, b: Any) -> bool | None:
        return compare(a, b) if isinstance(a, int | float) and isinstance(b, int | float) else None

    return compared


def _item(items: Any, index: int) -> Any:
    return items[index] if -len(items) <= index < len(items) else None


_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": _ordered(operator.lt),
    "<=": _ordered(operator.le),
    ">": _ordered(operator.gt),
    ">=": _ordered(operator.ge),
    "+": operator.add,
    "-": operator.sub,
    "*": _times,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": lambda a, b: divmod(a, b)[1],  # Not `%`, which would format a string.
}
_SPECIAL: dict[str, tuple[str, Callable[..., Any]]] = {
    "either": ("{} or {}", lambda a, b: bool(a or b)),
    "both": ("{} and {}", lambda a, b: bool(a and b)),
    "negated": ("not {}", operator.not_),
    "member": ("{} in {}", lambda item, items: item in items),
    "index": ("{}[{}]", _item),
}


def _operator(spelling: str, function: Callable[..., Any], *args: Any) -> Call:
    call = Call(function, *args)
    call.spelling = spelling
    return call


class ExpressionReader:
    """Reads one side of a rule. In a pattern every call is an op.

    Elsewhere a call is first one of the `matched` ops, then a registered function, then an op.
    """

    def __init__(
        self, source: Source, functions: Functions, matched: Collection[str] | None
    ) -> None:
        self.functions = functions
        self.source = source
        self.matched = matched

    def error(self, message: str, part: Any) -> RuleError:
        return RuleError(message, self.source.locate(part))

    def read(self, tree: Any) -> Any:
        children = tree.children
        match tree.data:
            case "name":
                name = str(children[0])
                return _CONSTANTS.get(name, Var(name, location=self.source.locate(tree)))
            case "number":
                text = str(children[0])
                if len(text) > 40:
                    raise self.error("this number is too long", tree)
                return int(text) if text.isdigit() else float(text)
            case "string":
                return str(children[0])[1:-1]
            case "list":
                return tuple(map(self.read, children[0].children)) if children[0] else ()
            case "star":
                return Star(self.read(children[1]))
            case "call":
                return self._call(tree)
            case "named":
                pattern = self.read(children[0])
                if not isinstance(pattern, OpPattern) or pattern.name or self.matched is not None:
                    raise self.error("`as` names an op of a pattern", tree)
                if children[1] in (WILDCARD, *_CONSTANTS):
                    raise self.error(f"`{children[1]}` cannot be a name", children[1])
                return pattern.named(str(children[1]))
            case "negative":
                value = self.read(children[1])
                return -value if type(value) in (int, float) else self._computed(tree)
        return self._computed(tree)

    def _computed(self, tree: Any) -> Any:
        if self.matched is None:
            raise self.error(
                "a pattern cannot compute; bind a variable and test it with `if`", tree
            )
        children = tree.children
        match tree.data:
            case "negative":
                return _operator("-{}", operator.neg, self.read(children[1]))
            case "each":
                return Each(self.read(children[0]), str(children[1]), self.read(children[2]))
            case "binary":
                left, sign, right = children
                operands = self.read(left), self.read(right)
                return _operator(f"{{}} {sign} {{}}", _BINARY[sign], *operands)
        return _operator(*_SPECIAL[tree.data], *map(self.read, children))

    def _call(self, tree: Any) -> Any:
        *heads, opening, arguments = tree.children
        args, kwargs = self._arguments(arguments)
        op: Any = str(heads[0]) if len(heads) == 1 else tuple(map(str, heads))
        repeat = opening[:-1]
        if self.matched is not None:
            if repeat or len(heads) > 1 or Ellipsis in args:
                advice = "; to multiply, put a space after `*`" if repeat == "*" else ""
                raise self.error(f"`?`, `*`, `|` and `...` belong in a pattern{advice}", tree)
            if op in self.matched:
                op = Var(op)
            elif op in self.functions:
                function, is_relation = self.functions[op]
                call = (Goal if is_relation else Call)(function, *args, **kwargs)
                call.spelling, call.location = op, self.source.locate(tree)
                return call
        location = self.source.locate(tree)
        return OpPattern(op, *args, **kwargs).changed(repeat=repeat, location=location)

    def _arguments(self, arguments: Tree | None) -> tuple[list[Any], dict[str, Any]]:
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        for argument in arguments.children if arguments else ():
            if Ellipsis in args:
                raise self.error("`...` must come last", argument)
            if isinstance(argument, str):
                args.append(Ellipsis)
            elif argument.data == "keyword":
                name = str(argument.children[0])
                if name in kwargs:
                    raise self.error(f"argument `{name}` is given twice", argument)
                kwargs[name] = self.read(argument.children[1])
            elif kwargs:
                raise self.error("a positional argument follows a keyword argument", argument)
            else:
                args.append(self.read(argument))
        return args, kwargs
