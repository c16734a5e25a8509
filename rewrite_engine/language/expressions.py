"""From the syntax tree of an expression to patterns and calls."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection
from typing import Any

from rewrite_engine.errors import RuleError
from rewrite_engine.language.arithmetic import BINARY, item, part
from rewrite_engine.language.patterns import (
    WILDCARD,
    Call,
    Choice,
    Each,
    Either,
    Goal,
    OpPattern,
    Star,
    Var,
    walk,
)
from rewrite_engine.language.registry import Functions
from rewrite_engine.language.source import Source, Tree

_CONSTANTS = {"None": None, "True": True, "False": False, "inf": math.inf}
_JOINING = {"either": "or", "both": "and"}


def _operator(spelling: str, function: Callable[..., Any], *args: Any) -> Call:
    call = Call(function, *args)
    call.spelling = spelling
    return call


def binary(sign: str, left: Any, right: Any) -> Call:
    return _operator(f"{{}} {sign} {{}}", BINARY[sign], left, right)


def op_names_in(patterns: Any) -> set[str]:
    """Those that `as` gives."""
    return {p.name for p in walk(patterns) if isinstance(p, OpPattern | Either) and p.name}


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
                return self._named(tree)
            case "negative":
                value = self.read(children[1])
                return -value if type(value) in (int, float) else self._computed(tree)
            case "each" if self.matched is None:
                return self._list_pattern(tree)
            case "either" if self.matched is None:
                return Either(tuple(map(self.read, children)))
        return self._computed(tree)

    def _named(self, tree: Any) -> Any:
        pattern, name = self.read(tree.children[0]), tree.children[1]
        if not isinstance(pattern, OpPattern | Either) or pattern.name or self.matched is not None:
            raise self.error("`as` names an op of a pattern", tree)
        if name in (WILDCARD, *_CONSTANTS):
            raise self.error(f"`{name}` cannot be a name", name)
        return pattern.named(str(name))

    def _computed(self, tree: Any) -> Any:
        if self.matched is None:
            raise self.error(
                "a pattern cannot compute; bind a variable and test it with `if`", tree
            )
        call = self._operation(tree, *tree.children)
        if isinstance(call, Call):
            call.location = self.source.locate(tree)
        return call

    def _operation(self, tree: Any, *children: Any) -> Any:
        match tree.data:
            case "negative":
                return _operator("-{}", operator.neg, self.read(children[1]))
            case "negated":
                return _operator("not {}", operator.not_, self.read(children[0]))
            case "each":
                return self._comprehension(*children)
            case "choice":
                return Choice(*map(self.read, children))
            case "binary":
                return binary(children[1], self.read(children[0]), self.read(children[2]))
            case "comparison":
                pairs = itertools.pairwise(map(self.read, children[::2]))
                signs = [" ".join(sign.children) for sign in children[1::2]]
                tests = [binary(sign, *pair) for sign, pair in zip(signs, pairs, strict=True)]
                return functools.reduce(functools.partial(binary, "and"), tests)
            case "slice":
                return _operator("{}[{}:{}:{}]", part, *[c and self.read(c) for c in children])
            case "index":
                items, index = map(self.read, children)
                if isinstance(index, Var) and "::" in index.name:
                    start, step = (Var(n, location=index.location) for n in index.name.split("::"))
                    return _operator("{}[{}:{}:{}]", part, items, start, None, step)
                return _operator("{}[{}]", item, items, index)
        return binary(_JOINING[tree.data], *map(self.read, children))

    def _comprehension(self, body: Any, *loops: Any) -> Each:
        inner = self.read(body)
        for loop in reversed(loops):
            targets, items, test = loop.children
            names = tuple(map(str, targets.children))
            each = Each(inner, names, self.read(items), self.read(test) if test else True)
            inner = Star(each)
        return each

    def _list_pattern(self, tree: Any) -> Each:
        body, loop, *more = tree.children
        targets, items, test = loop.children
        pattern, names, lists = self.read(body), tuple(map(str, targets.children)), self.read(items)
        is_zipped = isinstance(lists, OpPattern) and lists.op == "zip" and names[1:]
        lists = lists.args if is_zipped else (lists,)
        if more or len(lists) != len(names) or not all(type(one) is Var for one in lists):
            wanted = "`for x in xs`, or `for x, y in zip(xs, ys)`"
            raise self.error(f"a list pattern ends in {wanted}", more[0] if more else loop)
        reader = ExpressionReader(self.source, self.functions, op_names_in(pattern))
        return Each(pattern, names, lists, reader.read(test) if test else True, is_pattern=True)

    def _call(self, tree: Any) -> Any:
        *heads, opening, arguments = tree.children
        overload = heads.pop()[1:] if heads[-1].type == "OVERLOAD" else None
        args, kwargs = self._arguments(arguments)
        op: Any = str(heads[0]) if len(heads) == 1 else tuple(map(str, heads))
        repeat, location = opening[:-1], self.source.locate(tree)
        if self.matched is not None:
            if repeat or len(heads) > 1 or Ellipsis in args:
                advice = "; to multiply, put a space after `*`" if repeat == "*" else ""
                raise self.error(f"`?`, `*`, `|` and `...` belong in a pattern{advice}", tree)
            if op in self.matched and not overload:
                op = Var(op)
            elif op in self.functions and not overload:
                function, is_relation = self.functions[op]
                call = (Goal if is_relation else Call)(function, *args, **kwargs)
                call.spelling, call.location = op, location
                return call
        pattern = OpPattern(op, *args, **kwargs)
        return pattern.changed(repeat=repeat, location=location, overload=overload)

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
