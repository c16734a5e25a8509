"""One call as the checker sees it: its arguments by name, with the types of its tensors."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from rewrite_engine.checker.forms import Form
from rewrite_engine.checker.ledger import Ledger
from rewrite_engine.checker.tensors import Shape, Tensor

_OF_MEMORY = ("memory_format", "dim_order", "non_blocking", "pin_memory", "layout")
_HOLDERS: Any = list, tuple, dict, slice


class Kind(NamedTuple):
    dtype: torch.dtype
    device: torch.device


class Operand:
    __slots__ = ("index", "kind", "shape")

    def __init__(self, index: int, shape: Shape, kind: Any) -> None:
        self.index, self.shape, self.kind = index, shape, kind

    def __repr__(self) -> str:
        return "_"


class Site(NamedTuple):
    """What a move may need besides its operands."""

    ledger: Ledger
    name: str
    contents: Callable[[int], Any]
    """Of the operand at a position, as an array, if it is a constant."""


Move = Callable[[Sequence[Tensor], Site], Any]
"""What an op gives that only moves data."""


class Computed(NamedTuple):
    form: Form
    operands: Sequence[Operand]
    """In the form's order."""
    undone: Callable[[Sequence[Tensor], Ledger], Tensor | None] | None = None
    """Gives the result, if the op undoes the one that made its operand."""


class Call:
    def __init__(self, name: str, arguments: dict[str, Any], recorded: Any, is_old: bool) -> None:
        self.name, self.arguments = name, arguments
        self.tensors = operands_in(arguments.values())
        self.shapes = [x.shape for x in self.tensors]
        self.recorded = recorded
        """An `Operand` for the result, or a list of them. Only the input's are to be believed."""
        self.is_old = is_old

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def get(self, name: str, default: Any = None) -> Any:
        value = self.arguments.get(name)
        return default if value is None else value

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    @property
    def rank(self) -> int:
        return len(self.shapes[0])

    def key(self, *without: str) -> Any:
        """The op and all its arguments but these."""
        given = self.arguments.items()
        own = [(k, as_lists(v)) for k, v in given if k not in without and k not in _OF_MEMORY]
        # A tensor of rank 0 counts for less when dtypes are promoted.
        is_mixed = len({x.kind for x in self.tensors}) > 1
        return self.name, own, [not shape for shape in self.shapes] * is_mixed

    def computed(self, form: Form) -> Computed:
        return Computed(form, self.tensors)


def operands_in(values: Iterable[Any]) -> list[Operand]:
    found = []
    for value in values:
        if type(value) is Operand:
            found.append(value)
        elif isinstance(value, _HOLDERS):
            parts = (value.start, value.stop, value.step) if type(value) is slice else value
            found += operands_in(parts.values() if isinstance(parts, dict) else parts)
    return found


def as_lists(value: Any) -> Any:
    """An op takes a tuple for a list, as a Python function may not."""
    return [*map(as_lists, value)] if isinstance(value, (list, tuple)) else value
