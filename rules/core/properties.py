"""What a condition or a cost may ask of a value. A number counts as a constant of rank 0."""

import math
from collections.abc import Sequence
from typing import Any

from rewrite_engine.extract.costs import elements, ignores_axes, kernel_cost
from rewrite_engine.ir import sizes
from rewrite_engine.ir.sizes import Dim, Shape
from rewrite_engine.ir.terms import Op, Term, Type, Value
from rewrite_engine.language import as_given
from rewrite_engine.language.contents import Contents
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.registry import needs_context, reads_graph, register

_CALLER = Term(Op("output", {}), (), Type())
"""What reads the model's outputs."""

register(sizes.hint)
register(name="kernel")(kernel_cost)
register(name="numel_hint")(elements)


@register
def shape(x: Any) -> Shape:
    return x.type.shape if isinstance(x, Value) else ()


@register
def operand_shape(term: Term) -> Shape:
    """Of the first operand."""
    return term.operands[0].type.shape if term.operands else ()


@register
def rank(x: Any) -> int:
    return len(shape(x))


@register
@ignores_axes
def numel(x: Any) -> Dim:
    return sizes.product(shape(x))


@register
def length(items: Sequence[Any]) -> int:
    return len(items)


@register
@ignores_axes
def dtype(x: Any) -> str:
    return x.dtype if isinstance(x, Value) else type(x).__name__


@register(name="bytes")
@ignores_axes
def nbytes(x: Any) -> int:
    return x.type.nbytes if isinstance(x, Value) else 0


@register
@ignores_axes
def width(x: Value) -> int:
    """The bytes of one element."""
    return x.dtype.itemsize


@register
@ignores_axes
def constant(x: Any) -> bool:
    if isinstance(x, Value):
        return x.type.constant
    return all(map(constant, x)) if isinstance(x, tuple) else not isinstance(x, sizes.Size)


@register
def stored(x: Any) -> bool:
    """Whether a constant is kept in the model as it is: a weight, and not its dequantised form."""
    if isinstance(x, tuple):
        return all(map(stored, x))
    return x.type.stored if isinstance(x, Value) else constant(x)


@register
@ignores_axes
def is_sealed(x: Value) -> bool:
    return x.type.sealed


@register
def number(x: Any) -> float | None:
    """The value of a literal, or of a constant tensor of rank 0. Declines for anything else."""
    value = x.type.number if isinstance(x, Value) else x
    return value if isinstance(value, int | float) else None


@register
def is_tensor(x: Any) -> bool:
    return isinstance(x, Value) and bool(x.dtype)


@register
@ignores_axes
def is_float(x: Any) -> bool:
    return "float" in dtype(x)


@register
def is_nonempty(x: Any) -> bool:
    """A symbolic size may turn out to be 0."""
    return all(isinstance(size, int) and size > 0 for size in shape(x))


@register
def is_all(items: Sequence[Any], value: Any) -> bool:
    return all(item == value for item in items)


@register
def op_name(term: Any) -> str:
    """Empty for an input, a weight, a number, and a node that is hidden from rules."""
    return term.name if isinstance(term, Term) else ""


@register
def has(term: Term, argument: str) -> bool:
    """Whether the op has this argument, and it is set."""
    return bool(getattr(term, "arguments", {}).get(argument))


@register
def otherwise(value: Any, fallback: Any) -> Any:
    return fallback if value is None else value


@register
def with_operations(term: Term, products: float) -> float:
    """The cost of an op that sums so many products into each element of its result."""
    read = sum(operand.type.nbytes for operand in term.operands)
    return kernel_cost(read, term.type.nbytes, 2 * products * elements(term))


@register
@needs_context
def is_forbidden(context: Context, term: Term) -> bool:
    """Whether its price is infinite. Where nothing has a price, as in `check`, it may be."""
    return context.cost is None or context.cost(term.signature()) == math.inf


@register
@needs_context
def may_train(context: Context) -> bool:
    return context.dialect.may_train


@register
def assume_finite(x: Any) -> bool:
    """Always true. `check` tries such a rule on no infinity and no NaN."""
    return True


@register
@reads_graph
def readers(x: Any) -> tuple[Value, ...]:
    return tuple([reader or _CALLER for reader in as_given.readers(x)])


@register
@reads_graph
@needs_context
def contents(context: Context, x: Any) -> Contents | tuple[float] | None:
    """Declines for what is no constant, may yet train, or has no data."""
    if not isinstance(x, Value):
        return (x,) if isinstance(x, int | float) else None
    if (key := ("contents", x)) not in context.scratch:
        array = context.dialect.contents(x)
        context.scratch[key] = None if array is None else Contents(array, x.dtype)
    found: Contents | None = context.scratch[key]
    return found
