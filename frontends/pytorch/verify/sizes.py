"""The example inputs, at other sizes of their dynamic dimensions."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from ..ops import fakes
from ..ops.calls import Annotated

Choice = dict[Any, int]
"""A value for each symbol."""


class DynamicSizes:
    def __init__(
        self, annotated: Annotated, placeholders: list[fx.Node], values: list[Any]
    ) -> None:
        self._names = [node.name for node in placeholders]
        self._known = [annotated.values.get(node) for node in placeholders]
        self._values = values
        self._example: Choice = {}
        self.ranges: dict[Any, Any] = {}
        for known, value in zip(self._known, values, strict=True):
            for size, number in zip(_sizes(known), _sizes(value), strict=False):
                if isinstance(size, torch.SymInt):
                    self._solve(size, number)
        self._untested = set(self._example)

    def _solve(self, size: torch.SymInt, number: int) -> None:
        offset, term = size.node.expr.as_coeff_Add()
        factor, symbol = term.as_coeff_Mul()
        if symbol.is_Symbol and symbol not in self._example and size.node.shape_env:
            self._example[symbol] = int((number - offset) // factor)
            self.ranges[symbol] = size.node.shape_env.var_to_range[symbol]

    def choices(self) -> Iterator[Choice]:
        """The smallest sizes; larger ones, all different; then each untested symbol alone."""
        seen = [self._example]
        for wanted in self._wishes():
            choice = self._example | {s: self._within(s, size) for s, size in wanted.items()}
            if choice not in seen:
                seen.append(choice)
                yield choice

    def _wishes(self) -> Iterator[Choice]:
        yield dict.fromkeys(self._example, 1)
        larger: Choice = {}
        for symbol, size in self._example.items():
            size += 1
            while size in larger.values():
                size += 1
            larger[symbol] = size
        yield larger
        for symbol, size in self._example.items():
            # Twice the size is still a multiple of whatever the size must be a multiple of.
            for other in (size + 1, size * 2, size - 1, size // 2):
                if symbol in self._untested:
                    yield {symbol: other}

    def _within(self, symbol: Any, size: int) -> int:
        bounds = self.ranges[symbol]
        return int(min(max(size, bounds.lower, 1), bounds.upper))

    def mark_tested(self, choice: Choice) -> None:
        # At a size of 1, most mistakes about an axis do not show.
        self._untested -= {s for s, size in choice.items() if size not in (1, self._example[s])}

    def inputs_for(self, choice: Choice) -> list[Any]:
        generator = torch.Generator().manual_seed(0)
        inputs = []
        for known, value in zip(self._known, self._values, strict=True):
            sizes = [
                _evaluated(size, choice, number)
                for size, number in zip(_sizes(known), _sizes(value), strict=False)
            ]
            if sizes and sizes != _sizes(value):
                value = _resized(value, sizes, generator) if torch.is_tensor(value) else sizes[0]
            inputs.append(value)
        return inputs

    def describe(self, inputs: list[Any]) -> str:
        return ", ".join(
            f"{name}: {list(value.shape) if torch.is_tensor(value) else value}"
            for name, value, example in zip(self._names, inputs, self._values, strict=True)
            if value is not example
        )


def _sizes(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return list(value.shape) if value.layout == torch.strided and not value.is_nested else []
    return [value] if type(value) in (int, torch.SymInt) else []


def _evaluated(size: Any, choice: Choice, example: int) -> int:
    if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
        number = size.node.expr.subs(choice)
        return int(number) if number.is_number else example
    return example


def _resized(example: torch.Tensor, shape: list[int], generator: torch.Generator) -> torch.Tensor:
    """It holds the example's own elements, which are in whatever range the model needs."""
    order = fakes.memory_order(example) if not example.is_contiguous() else range(len(shape))
    result = torch.empty_permuted(shape, list(order), dtype=example.dtype, device=example.device)
    source = example.detach()
    if not source.numel():
        return result.zero_()
    if source.is_floating_point() or source.is_complex():
        drawn = torch.randint(source.numel(), shape, generator=generator, device="cpu")
        return result.copy_(source.flatten()[drawn])
    # Masks and positions mean something by where they are, so they repeat in order.
    for axis, size in enumerate(shape):
        repeated = torch.arange(size, device=source.device) % source.shape[axis]
        source = source.index_select(axis, repeated)
    return result.copy_(source)
