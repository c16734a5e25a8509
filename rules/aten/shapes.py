"""What a proof knows of the ATen ops that are other spellings, make numbers, or keep a shape."""

import math
from collections.abc import Callable
from typing import Any

from rewrite_engine.ir.terms import Value
from rewrite_engine.proofs.integers import are_ordered
from rewrite_engine.proofs.meanings import Copies, Movement, Number, require
from rewrite_engine.proofs.paths import Unprovable

from .movers import Sizes, axis_of, counted, expanded, moves, not_negative, padded, put, viewed


def _flatten(self: Value, start_dim: Any, end_dim: Any) -> Sizes:
    first, last = counted(start_dim, self.rank), counted(end_dim, self.rank)
    require(first <= last, "the axes are in the wrong order")
    return *self.shape[:first], math.prod(self.shape[first : last + 1]), *self.shape[last + 1 :]


def _unflatten(self: Value, dim: Any, sizes: Sizes) -> Sizes:
    axis, size = axis_of(self, dim)
    require(sizes, "it takes a size or more")
    return put(self.shape, axis, *viewed(Value(self.type.with_shape((size,))), sizes).shape)


def _squeeze(self: Value, dim: Any = None) -> Sizes:
    named = range(self.rank) if dim is None else dim if isinstance(dim, tuple) else (dim,)
    axes = {counted(axis, self.rank) for axis in named}
    require(len(axes) == len(named), "an axis is named twice")
    return tuple([n for axis, n in enumerate(self.shape) if axis not in axes or n != 1])


def _unsqueeze(self: Value, dim: Any) -> Sizes:
    axis = counted(dim, self.rank + 1)
    return *self.shape[:axis], 1, *self.shape[axis:]


def _pad(self: Value, pad: Sizes, mode: str, value: Any) -> Sizes | None:
    return padded(self, pad, value).shape if mode == "constant" else None


RESPELLED_SHAPES: dict[str, Callable[..., Sizes | None]] = {
    "reshape": lambda self, shape: viewed(self, shape).shape,
    "_unsafe_view": lambda self, size: viewed(self, size).shape,
    "view_as": lambda self, other: viewed(self, other.shape).shape,
    "reshape_as": lambda self, other: viewed(self, other.shape).shape,
    "ravel": lambda self: (math.prod(self.shape),),
    "flatten": _flatten,
    "unflatten": _unflatten,
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "expand_as": lambda self, other: expanded(self, other.shape).shape,
    "broadcast_to": lambda self, size: expanded(self, size).shape,
    "pad": _pad,
}
"""For the ops that an output may name, and that the term then holds as a `view` or the like."""


@moves("full", "new_full", size="sizes")
def _full(size: Sizes, fill_value: Any, **_: Any) -> Movement:
    not_negative(*size)
    return Copies(size, lambda *_: Number(fill_value))


@moves("zeros", "new_zeros", size="sizes")
def _zeros(size: Sizes, **_: Any) -> Movement:
    return _full(size, 0)


@moves("ones", "new_ones", size="sizes")
def _ones(size: Sizes, **_: Any) -> Movement:
    return _full(size, 1)


@moves("arange", start="integer", end="integer", step="integer")
def _arange(end: Any, start: Any = 0, step: Any = 1, **_: Any) -> Movement:
    if not all(isinstance(number, int) for number in (start, end, step)) or step < 1:
        raise Unprovable("only an `arange` of integers that counts up has a meaning given")
    require(are_ordered(start, end), "it ends before it starts")
    count = (end - start + step - 1) // step
    return Copies((count,), lambda at, _: Number(start + at[0] * step))


def _fmod(self: Any, other: Any) -> Any:
    return abs(self) % abs(other) * (-1 if self < 0 else 1)


ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "add": lambda self, other, alpha: self + alpha * other,
    "sub": lambda self, other, alpha: self - alpha * other,
    "mul": lambda self, other: self * other,
    "neg": lambda self: -self,
    "remainder": lambda self, other: self % other,
    "fmod": _fmod,
}
"""What these do to indices, which are taken not to wrap around."""

KEEPS_SHAPE = {
    "softmax",
    "_softmax",
    "_safe_softmax",
    "log_softmax",
    "_log_softmax",
    "tril",
    "triu",
}
KEEPS_SHAPE |= {"cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "sort", "argsort"}
KEEPS_SHAPE |= {"layer_norm", "rms_norm", "batch_norm", "group_norm", "prelu"}
"""Each result has the shape of the first operand. A description does not say that."""
