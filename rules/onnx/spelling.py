"""The functions that ONNX's rule files call."""

import operator
from typing import Any

from rewrite_engine.ir.sizes import Shape
from rewrite_engine.ir.terms import Term, Value
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.registry import needs_context, register


@register
@needs_context
def onnx_opset(context: Context) -> int:
    dialect: Any = context.dialect
    return int(dialect.opset)


@register
@needs_context
def has_reshape(context: Context, x: Value, shape: Shape) -> bool:
    """Whether one op of the model's opset gives `x` this shape, even where a size is 0."""
    dialect: Any = context.dialect
    return dialect.reshape(x.shape, shape) is not None


@register
def resizes_an_image(resize: Term) -> bool:
    before, scales = resize.operands[0].shape, resize["scales"]
    kept = [n == 1 for n in scales] if scales else list(map(operator.eq, before, resize.shape))
    return resize.rank == 4 and kept[0] and (kept[1] or kept[3])
