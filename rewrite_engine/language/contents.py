"""A constant's elements, as a condition sees them."""

import functools
import hashlib
from collections.abc import Iterator
from typing import Any


class Contents:
    """A flat list of numbers. Two are equal if their shapes, dtypes and bits are."""

    def __init__(self, array: Any, dtype: str) -> None:
        self._type, self._flat = (dtype, array.shape), array.ravel()

    def __len__(self) -> int:
        return len(self._flat)

    def __iter__(self) -> Iterator[Any]:
        yield from self._flat.tolist()

    def __getitem__(self, index: int | slice) -> Any:
        found = self._flat[index].tolist()
        return tuple(found) if isinstance(index, slice) else found

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Contents):
            return self._digest == other._digest
        if not isinstance(other, tuple):
            raise TypeError(f"contents are a list, and never equal to {other!r}")
        return len(other) == len(self) and tuple(self) == other

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"contents {self._digest}"

    @functools.cached_property
    def _digest(self) -> str:
        return hashlib.sha256(repr(self._type).encode() + self._flat.tobytes()).hexdigest()
