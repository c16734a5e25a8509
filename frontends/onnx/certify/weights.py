"""Each constant of a result is one of the input's, or is what a recipe makes of one."""

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from rewrite_engine.checker.certificate import Certificate
from rewrite_engine.checker.tensors import Source, Tensor, permuted, reshaped, whole

from ..shapes.facts import Fact
from ..tensors import is_readable, read

_OUTSIDE = (
    "some weights are in external files of no known folder, so only their places were compared"
)


class Recipe(NamedTuple):
    name: str
    source: str
    """A constant of the input."""
    steps: Sequence[tuple[bool, tuple[int, ...]]]
    """Whether each is a permute, with its order; or else a view, with its shape."""


class Weights:
    def __init__(self, recipes: Sequence[Recipe], certificate: Certificate) -> None:
        self._certificate = certificate
        self._recipes = defaultdict(list)
        for recipe in recipes:
            self._recipes[recipe.name].append(recipe)
        self._held: dict[str, list[tuple[ir.TensorProtocol, Tensor]]] = defaultdict(list)
        """The input's, by name. Two bodies may each have one of a name."""
        self._short: dict[Hashable, Source] = {}

    def listed(self, name: str, dtype: Any, items: Sequence[Any], shape: Sequence[int]) -> Tensor:
        """All short tensors with these elements have one source."""
        source = self._short.setdefault((dtype, repr([*items])), Source(name, dtype))
        return whole(source, tuple(shape))

    def add(self, name: str, stored: ir.TensorProtocol, fact: Fact) -> Tensor:
        """One of the input's."""
        self._held[name].append((stored, x := self._fresh(name, stored, fact)))
        return x

    def find(self, name: str, stored: ir.TensorProtocol, fact: Fact) -> Tensor:
        """One of the result's."""
        for recipe in self._recipes.get(name, ()):
            for held, x in self._held.get(recipe.source, ()):
                with contextlib.suppress(ValueError):
                    array, x = _cooked(read(held), x, recipe)
                    if held.dtype == stored.dtype and _same_bits(array, read(stored)):
                        return x
        for held, x in self._held.get(name, ()):
            if self._is_same(held, stored):
                return x
        return self._fresh(name, stored, fact)

    def _fresh(self, name: str, stored: ir.TensorProtocol, fact: Fact) -> Tensor:
        if (items := fact.items) is not None:
            return self.listed(name, stored.dtype, items, stored.shape.numpy())
        return whole(Source(name, stored.dtype), tuple(stored.shape.numpy()))

    def _is_same(self, a: ir.TensorProtocol, b: ir.TensorProtocol) -> bool:
        if a is b or (a.dtype, a.shape) != (b.dtype, b.shape):
            return a is b
        if isinstance(a, ir.ExternalTensor) and isinstance(b, ir.ExternalTensor):
            is_there = (str(a.location), a.offset or 0) == (str(b.location), b.offset or 0)
            if not (is_readable(a) and is_readable(b)):
                self._certificate.note(_OUTSIDE)
                return is_there
            if is_there and a.base_dir == b.base_dir:
                return True
        return is_readable(a) and is_readable(b) and _is_stored_alike(a, b)


def _is_stored_alike(a: Any, b: Any) -> bool:
    is_one = isinstance(a, ir.serde.TensorProtoTensor) and a.raw is b.raw
    return is_one or _same_bits(read(a), read(b))


def _cooked(array: Any, x: Tensor, recipe: Recipe) -> tuple[Any, Tensor]:
    for is_permute, sizes in recipe.steps:
        array = array.transpose(sizes) if is_permute else array.reshape(sizes)
        x = permuted(x, sizes) if is_permute else reshaped(x, sizes)
    return array, x


def _same_bits(a: Any, b: Any) -> bool:
    if a.dtype.hasobject:
        return bool(np.array_equal(a, b))
    return bool(a.shape == b.shape and a.tobytes() == b.tobytes())
