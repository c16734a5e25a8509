"""What a node costs: an estimate of its run time, in the time it takes to move one byte."""

import functools
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from rewrite_engine.errors import OptionError, RewriteError
from rewrite_engine.ir.sizes import hint, product
from rewrite_engine.ir.terms import OPAQUE, Signature, Term, Value
from rewrite_engine.language.evaluate import Context, Declined
from rewrite_engine.language.matching import Matched, Matcher, matcher
from rewrite_engine.language.patterns import Call, Var, variables, walk
from rewrite_engine.language.query import Query, queries
from rewrite_engine.language.target import ON_DEVICE
from rewrite_engine.layouts.spelling import SPELLED_WITH

F = TypeVar("F")
CostFunction = Callable[[Term], float | None]

NODE_CHARGE = 256.0
OPERATION_CHARGE = 0.125
_RUN_NOWHERE = ("getitem", "free_input", "free_output")


def kernel_cost(read: float, written: float, operations: float) -> float:
    return NODE_CHARGE + read + written + OPERATION_CHARGE * operations


def ignores_axes(function: F) -> F:
    """Marks a function that says the same of a value in all its layouts."""
    function.ignores_axes = True  # type: ignore[attr-defined]
    return function


@ignores_axes
def elements(value: Value) -> int:
    return sum([hint(product(item.shape)) for item in value.type.items or (value.type,)])


def default_cost(signature: Signature) -> float:
    """Reads each operand once, writes the result, and does one operation for each element."""
    read = sum([type.nbytes for type in signature.operands])
    return kernel_cost(read, signature.type.nbytes, elements(Value(signature.type)))


class _Lines:
    """`cost` or `refuse` lines. The latest that fits a node answers for it."""

    def __init__(self, lines: Iterable[Query], context: Context) -> None:
        self.lines = tuple(lines)
        self.context = context
        self._by_op: dict[tuple[str, str], list[tuple[Query, Matcher]]] = {}

    def answer(self, signature: Signature) -> tuple[Query, Any] | None:
        op = signature.op
        if (op.name, op.variant) not in self._by_op:
            self._by_op[op.name, op.variant] = [
                (query, match)
                for query in reversed(self.lines)
                if (match := matcher(query.pnodes[0], op, self.context))
            ]
        for query, match in self._by_op[op.name, op.variant]:
            try:
                answer = self._output(query, match, signature)
            except RewriteError:
                raise
            except Exception as error:
                raise query.rule.error(f"it raised {error!r} for {signature.term()}") from error
            if answer is not None:
                return query, answer
        return None

    def _output(self, query: Query, match: Matcher, signature: Signature) -> Any:
        if _is_flat_rate(query):
            return query.rule.output
        for matched, _ in match(Matched(signature, query.pnodes[0].owner), self.context):
            for bindings in query.solve(matched, self.context):
                try:
                    return query.output(bindings, self.context)
                except Declined:
                    continue
        return None

    def price(self, signature: Signature) -> float:
        if (found := self.answer(signature)) is None:
            return default_cost(signature)
        query, answer = found
        if not _is_cost(answer):
            raise query.rule.error(f"it {_complaint(answer, signature)}")
        return float(answer)


class CostModel:
    """The user's function if it answers, else the latest `cost` that fits, else the default."""

    def __init__(self, context: Context, custom: CostFunction | None) -> None:
        self.context = context
        self.custom = custom
        self.target = context.rules.target
        costs = queries(context.rules.costs)
        self._costs = _Lines(costs, context)
        self._refusals = _Lines(queries(context.rules.refusals), context)
        self._known: dict[Signature, float] = {}
        # A line that only forbids cannot make a conversion cheaper than the others say.
        by_size = [query for query in costs if not _minds_axes(query, context)]
        others = [query for query in costs if query not in by_size]
        self.has_floors = custom is None and all(q.rule.output == math.inf for q in others)
        """Whether `floor` knows anything."""
        self._by_size = _Lines(by_size, context)

    def floor(self, conversion: Signature) -> float:
        """The least that a view, or a permute, of so many such elements can cost."""
        if conversion.type.is_free or not self.has_floors:
            return 0.0
        memo, key = self.context.memo, ("floor", conversion)
        if (cost := memo.get(key)) is None:
            cost = memo[key] = self._by_size.price(conversion)
        return float(cost)

    def __call__(self, signature: Signature) -> float:
        if signature.type.is_free or signature.op.variant == OPAQUE:
            return 0.0
        if (cost := self._known.get(signature)) is None:
            memo, key = self.context.memo, ("cost", signature)
            if (cost := memo.get(key)) is None:
                cost = memo[key] = self._price(signature)
            self._known[signature] = cost
        return cost

    def refusal(self, signature: Signature) -> str:
        """Why the node falls off the device. Empty if it does not."""
        op, families = signature.op, self.context.rules.families
        if op.variant != OPAQUE and (found := self._refusals.answer(signature)):
            return str(found[1])
        if ON_DEVICE not in families or op.name in _RUN_NOWHERE:
            return ""
        return "" if self.context.is_member(op, ON_DEVICE) else "the device has no such op"

    def _price(self, signature: Signature) -> float:
        if self.custom is not None:
            try:
                answer = self.custom(signature.term())
            except Exception as error:
                message = f"the cost function raised {error!r} for {signature.term()}"
                raise OptionError(message) from error
            if answer is not None:
                if not _is_cost(answer):
                    raise OptionError(f"the cost function {_complaint(answer, signature)}")
                return float(answer)
        target, types = self.target, (signature.type, *signature.operands)
        if max([len(type.shape) for type in types]) > target.rank:
            return math.inf
        cost = self._costs.price(signature)
        return target.boundary + target.slowdown * cost if self.refusal(signature) else cost


def _minds_axes(query: Query, context: Context) -> bool:
    """Whether the line may price two views, or two permutes, of one value differently."""
    return any(matcher(query.pnodes[0], op, context) for op in SPELLED_WITH) and _sees_axes(query)


@functools.lru_cache(maxsize=1 << 10)
def _sees_axes(query: Query) -> bool:
    pnode = query.pnodes[0]
    pattern, expressions = pnode.pattern, (query.rule.output, *query.rule.clauses)
    if pnode.plain_args is None or pattern.kwargs:
        return True
    calls = [part for part in walk(expressions) if isinstance(part, Call)]
    blind = sum(
        len(variables(call))
        for call in calls
        if hasattr(call.function, "ignores_axes") and type(call.args[0]) is Var
    )
    return blind < len(variables(expressions))


@functools.lru_cache(maxsize=1 << 10)
def _is_flat_rate(query: Query) -> bool:
    """As in `cost view(...) = 0`."""
    pnode = query.pnodes[0]
    asks = pnode.pattern.args or pnode.pattern.kwargs or pnode.clauses or query.clauses
    return pnode.pattern.is_open and not asks and type(query.rule.output) in (int, float)


def _is_cost(answer: Any) -> bool:
    return isinstance(answer, numbers.Real) and float(answer) >= 0


def _complaint(answer: Any, signature: Signature) -> str:
    return f"gave {answer!r} for {signature.term()}; a cost is a number, 0 or more"
