"""What is known of one value, and one call of an op in those terms."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from rewrite_engine.ir.sizes import Dim

Dims = tuple[Dim | None, ...]
"""A shape in which some sizes have no symbol yet."""
Array = np.ndarray[Any, Any]

LONGEST_CONTENT = 64


class Fact(NamedTuple):
    dtype: ir.DataType | None = None
    """`None` unless it is known to be a tensor. `UNDEFINED` for a tensor of any element type."""
    shape: Dims | None = None
    content: Array | None = None
    """The elements of a short tensor. An array of objects has symbols, or `None`, among them."""
    is_measured: bool = False
    """Whether the content comes from the shape of some tensor."""
    container: bytes = b""
    """The `TypeProto` of a sequence, a map or an optional."""

    @property
    def is_static(self) -> bool:
        """Whether its elements are known as plain numbers."""
        return self.content is not None and self.content.dtype != object

    @property
    def items(self) -> list[Any] | None:
        return None if self.content is None else self.content.ravel().tolist()


class Call(NamedTuple):
    op: str
    opset: int
    inputs: Sequence[Fact | None]
    attributes: Mapping[str, ir.Attr]
    results: int = 1

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes[name].value if name in self.attributes else default

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    def fact(self, position: int) -> Fact:
        return (self.has(position) and self.inputs[position]) or Fact()

    def shape(self, position: int) -> Any:
        if (shape := self.fact(position).shape) is None:
            raise NotKnown
        return shape

    def listed(self, position: int, attribute: str = "", default: Any = None) -> Any:
        """An input's elements. Older opsets give some such lists as an attribute."""
        if attribute in self.attributes:
            return list(self.get(attribute))
        if not self.has(position):
            return default
        if (items := self.fact(position).items) is None:
            raise NotKnown
        return items


class NotKnown(Exception):
    """A shape or a content that is needed is not known."""


def content_of(items: Iterable[Any], dtype: ir.DataType, shape: Sequence[int] = (-1,)) -> Array:
    items = list(items)
    is_plain = all(isinstance(item, int | float) for item in items)
    return np.array(items, dtype.numpy() if is_plain else object).reshape(shape)


def joined(facts: Sequence[Fact]) -> Fact:
    """What holds of a value that is any one of these."""
    first, shapes = facts[0], [fact.shape for fact in facts if fact.shape is not None]
    if any(fact.dtype != first.dtype for fact in facts):
        return Fact()
    if len(shapes) < len(facts) or len(set(map(len, shapes))) > 1:
        return Fact(first.dtype)
    columns = zip(*shapes, strict=True)
    return Fact(first.dtype, tuple([dims[0] if len(set(dims)) == 1 else None for dims in columns]))
