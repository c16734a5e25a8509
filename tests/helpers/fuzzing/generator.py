"""Growing a random program. Each step runs as it is added, so only valid ones stay."""

import contextlib
import dataclasses
import math
from dataclasses import dataclass

import torch

from fuzzing import hazards, movement  # noqa: F401 (they add their recipes)
from fuzzing.programs import (
    DYNAMIC,
    EXACT,
    MOVED,
    ROUNDED,
    Leaf,
    Program,
    Ref,
    Scaled,
    Step,
    packet,
    substitute,
)
from fuzzing.recipes import RECIPES, permute

_EXTENTS = [
    (2, 3, 4, 5),
    (3,),
    (2,),
    (2, 1, 3, 4),
    (2, 4, 6, 3),
    (4, 6, 8),
    (2, 3, 1),
    (2, 3, 0, 1, 2, 3),
]
_DTYPES = [torch.float32] * 8 + [torch.float64, torch.int64, torch.float16, torch.int8, torch.bool]
_LARGEST = 4000


class Invalid(Exception):
    """The step cannot be taken with these operands."""


@dataclass(frozen=True)
class Tensor(Ref):
    shape: tuple[int, ...]
    dtype: torch.dtype

    __repr__ = Ref.__repr__

    @property
    def rank(self):
        return len(self.shape)


class Generator:
    def __init__(self, below, is_dynamic, recipes=RECIPES):
        self.below = below
        """Draws an integer from 0 up to its argument."""
        self.is_dynamic = is_dynamic
        self.recipes = recipes
        self.program = Program({}, [], {})
        self.data = {}
        self.pool = []
        self.extents = self.pick(_EXTENTS)

    def pick(self, choices):
        if not choices:
            raise Invalid
        return choices[self.below(len(choices))] if len(choices) > 1 else choices[0]

    def one_in(self, count):
        return self.below(count) == count - 1

    def order(self, rank):
        """A permutation. It costs one draw."""
        number, left, order = self.below(math.factorial(rank)), list(range(rank)), []
        while left:
            number, place = divmod(number, len(left))
            order.append(left.pop(place))
        return order

    def axis(self, x, extra=0):
        return self.pick(range(-x.rank - extra, x.rank + extra))

    def axes(self, x):
        chosen = self.order(x.rank)[: 1 + self.below(max(x.rank - 1, 1))]
        return [axis - x.rank for axis in chosen] if self.one_in(2) else chosen

    def sizes(self, shape):
        """A shape as an argument, which follows the symbolic size."""
        return [Scaled(n // DYNAMIC) if n > 0 and not n % DYNAMIC else n for n in shape]

    def _add(self, value, data, closeness):
        index = len(self.data)
        self.program.values[index], self.program.closeness[index] = value, closeness
        self.data[index] = data
        if not isinstance(data, torch.Tensor):
            return Ref(index)
        tensor = Tensor(index, tuple(data.shape), data.dtype)
        self.pool += [tensor] * (not data.is_complex())
        return tensor

    def leaf(self, shape, dtype, kind=None, bounds=(-2, 2)):
        kind = kind or self.pick(["parameter", "input", "buffer"])
        if any(n and not n % DYNAMIC for n in shape):
            kind = "input"
        order = tuple(self.order(len(shape))) if self.one_in(6) else None
        leaf = Leaf(kind, tuple(shape), dtype, order, bounds)
        return self._add(leaf, leaf.tensor(len(self.data)), MOVED)

    def weight(self, shape, dtype, bounds=(-2, 2)):
        return self.leaf(shape, dtype, "parameter", bounds)

    def like(self, shape, dtype):
        """A value of this type: one that is used already, a new one, or a permute of either."""
        way = self.below(4)
        if way >= 2:
            found = [v for v in self.pool if v.dtype == dtype and sorted(v.shape) == sorted(shape)]
            if found:
                other, left = self.pick(found), self.order(len(shape))
                if other.shape == tuple(shape) and way == 2:
                    return other
                dims = [left.pop([other.shape[a] for a in left].index(n)) for n in shape]
                return permute(self, other, dims)
        if way == 0 or len(shape) < 2:
            return self.leaf(shape, dtype)
        dims = self.order(len(shape))
        return permute(
            self, self.leaf([shape[dims.index(a)] for a in range(len(dims))], dtype), dims
        )

    def broadcasting(self, x, dtype=None):
        dtype = dtype or (self.pick(_DTYPES) if self.one_in(8) else x.dtype)
        if not self.one_in(2):
            return self.like(x.shape, dtype)
        units = self.below(2**x.rank) & self.below(2**x.rank)
        shape = [1 if units >> axis & 1 else n for axis, n in enumerate(x.shape)]
        return self.like(shape[self.below(x.rank + 1) :], dtype)

    def call(self, op, *args, closeness=MOVED, is_smooth=True, **kwargs):
        """Only a smooth op may read a rounded value: any other would magnify the rounding."""
        operands = []

        def value(item):
            if isinstance(item, Scaled):
                return item.factor * DYNAMIC
            operands.append(item.index)
            return self.data[item.index]

        real_args, real_kwargs = substitute((args, kwargs), value)
        given = max((self.program.closeness[index] for index in operands), default=MOVED)
        try:
            overload = torch._C._jit_resolve_packet(
                packet(op)._qualified_op_name, *real_args, **real_kwargs
            )
            result = getattr(packet(op), overload)(*real_args, **real_kwargs)
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError):
            raise Invalid from None
        parts = list(result) if isinstance(result, list | tuple) else [result]
        is_rounded = ROUNDED in (given, closeness)
        if (given == ROUNDED and not is_smooth) or not all(_is_tame(p, is_rounded) for p in parts):
            raise Invalid
        closeness = max(given, closeness)
        whole = self._add(Step(op, overload, args, kwargs), result, closeness)
        if result is None:
            return None
        if not parts:
            raise Invalid
        if parts[0] is not result:
            chosen = {self.below(len(parts)) if self.one_in(3) else 0, self.below(len(parts))}
            for i in sorted(chosen, reverse=True):
                item = self._add(Step("getitem", "", (whole, i), {}), parts[i], closeness)
            return item
        return whole

    def grow(self):
        """Most often: a permute, an op or two, and perhaps the way back."""
        x = self.pick(self.pool[::-1]) if self.one_in(4) else self.last
        dims = None if self.one_in(3) else self.order(x.rank)
        self.last = x if dims is None else permute(self, x, dims)
        for _ in range(1 + self.below(2)):
            with contextlib.suppress(Invalid):
                self.last = self.pick(self.recipes)(self, self.last) or self.last
        if dims is not None and not self.one_in(3):
            is_same = len(dims) == self.last.rank
            back = sorted(range(len(dims)), key=dims.__getitem__)
            self.last = permute(self, self.last, back if is_same else self.order(self.last.rank))

    def run(self):
        shape = [self.pick(self.extents) for _ in range(self.pick([3, 4, 2, 3] * 4 + [5, 1]))]
        if self.is_dynamic:
            shape[self.below(len(shape))] = DYNAMIC
        self.last = self.leaf(shape, self.pick(_DTYPES), "input")
        for _ in range(self.pick([1, 1, 1, 2, 2, 3])):
            with contextlib.suppress(Invalid):
                self.grow()
        others = [self.pick(self.pool) for _ in range(self.pick([0, 0, 0, 1, 1, 2]))]
        self.program.outputs = [self.last, *others]
        return dataclasses.replace(without_dead_code(self.program), trains=self.one_in(4))


def _is_tame(value, is_rounded):
    """Rounded values stay small and wide, so that one tolerance tells rounding from a fault."""
    if not isinstance(value, torch.Tensor):
        return value is None
    if value.numel() > _LARGEST or value.dim() > 6:
        return False
    if not is_rounded or not value.numel() or value.is_complex():
        return True
    is_narrow = value.dtype in (torch.float16, torch.bfloat16)
    return not is_narrow and bool(value.double().nan_to_num(0, 0, 0).abs().max() < 200)


def without_dead_code(program):
    live = {0, *(output.index for output in program.outputs)}
    for index, value in reversed(program.values.items()):
        if isinstance(value, Step) and (index in live or has_effect(value)):
            live.add(index)
            substitute((value.args, value.kwargs), lambda r: live.add(getattr(r, "index", 0)))
    values = {index: value for index, value in program.values.items() if index in live}
    # A write reaches values that were only moved until then.
    least = EXACT if any(isinstance(v, Step) and has_effect(v) for v in values.values()) else MOVED
    return Program(values, program.outputs, {i: max(program.closeness[i], least) for i in values})


def has_effect(step):
    return step.op.startswith("_assert") or (step.op.endswith("_") and not step.op.endswith("__"))
