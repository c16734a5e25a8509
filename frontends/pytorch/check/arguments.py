"""Random arguments for an op, guided by its schema and by what the instance holds already."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

import torch

from rewrite_engine.ir.dialect import IllTyped
from rewrite_engine.language.patterns import Var, normalised

from ...checking.calls import Suggestions
from ..ops import schemas
from .running import MAX_ELEMENTS, Leaf

Sizes = tuple[int, ...]

_DTYPES = ["float32"] * 12 + ["float64", "bfloat16", "float16", "int64", "int64", "int32", "bool"]
_NUMBERS = [0, 1, 2, 3, -1, 0.5, 2.0, -1.5, 0.25]
_INDICES = ("index", "indices", "zero_point", "repeats", "offsets")
_MASKS = ("mask", "condition")
_WORDS = {
    "approximate": ["none", "tanh"],
    "rounding_mode": ["floor", "trunc"],
    "reduce": ["sum", "prod", "mean", "amax", "amin", "add", "multiply"],
    "mode": ["constant", "reflect", "replicate", "circular"],
    "padding": ["same", "valid"],
}
_LARGEST_SUGGESTED = 1024
_REACH = 2
_LARGE_KERNELS = (5, 6, 7)
_CONVOLUTION = re.compile(r"convolution|conv([123])d")


@dataclass(frozen=True)
class Style:
    """What the tensors of one instance have in common."""

    dtype: str
    extents: Sizes
    are_distinct: bool
    rank: int
    constants: float
    """The chance that a tensor other than the first is a constant."""
    is_positive: bool
    reach: float
    """Floats lie within this of 0, or if they are positive, within twice this."""

    @staticmethod
    def draw(random: Random, is_small: bool, literals: Iterable[Any]) -> "Style":
        # One of the rule's numbers may be a threshold, as in `clamp(x, 0, 6)`.
        numbers = [abs(n) for n in literals if type(n) in (int, float)]
        large = [n for n in numbers if _REACH <= n <= _LARGEST_SUGGESTED]
        # Equal extents hide shape errors and so show silent ones; distinct ones do the opposite.
        extents = random.choice(
            [(2,), (3,), (2, 3, 4, 5), (2, 3, 4, 5), (4,), (2, 4, 6), (1, 2, 3), (1, 2, 3, 4)]
            if not is_small
            else [(2,), (2,), (1, 2), (2, 3), (1, 2, 3)]
        )
        return Style(
            dtype=random.choice(_DTYPES),
            extents=(0, 2, 3) if random.random() < 0.03 and not is_small else extents,
            are_distinct=random.random() < 0.7,
            rank=random.choice([1, 2, 2, 3] if is_small else [0, 1, 2, 2, 3, 3, 3, 3, 4, 4, 4, 5]),
            constants=random.choice([0, 0, 0.5, 1]),
            is_positive=random.random() < 0.3,
            reach=2 * random.choice(large) if large and random.random() < 0.25 else _REACH,
        )


@dataclass
class ArgumentSource:
    """The source of one call's arguments."""

    random: Random
    style: Style
    suggested: Suggestions
    shapes: list[Sizes]
    """Those of the instance's tensors so far."""
    operands: list[Sizes] = field(default_factory=list)
    """The shapes of this call's tensors so far."""

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def argument(self, op: str, name: str, kind: str, variable: Var | None = None) -> Any:
        """`kind` is the schema's type, or "Operand" where a number will do for a tensor."""
        if variable is not None and variable.value is not None:
            if kind != "Tensor":
                return normalised(variable.value)
            return Leaf(torch.tensor(variable.value), is_constant=True)
        is_tensor = variable is not None and (variable.shape, variable.dtype) != (None, None)
        if kind.startswith("Optional["):
            is_absent = self.chance(0.25) and not is_tensor
            return None if is_absent else self.argument(op, name, kind[9:-1], variable)
        if kind == "Operand" and not is_tensor and self.chance(0.4):
            number = self._number()
            is_literal = self.chance(0.7) or abs(number) > _LARGEST_SUGGESTED
            return number if is_literal else Leaf(torch.tensor(float(number)), is_constant=True)
        if _CONVOLUTION.fullmatch(op) and self.operands and self.chance(0.9):
            fitting = self._for_convolution(op, name, variable or Var(name))
            if fitting is not None:
                return fitting
        if kind in ("Tensor", "Operand"):
            is_per_channel = "batch_norm" in op and bool(self.operands)
            shape = self.operands[0][1:2] if is_per_channel else self._shape()
            return self._tensor(name, shape, variable or Var(name))
        if kind in ("List[int]", "List[SymInt]"):
            return self._integers(op, name)
        if kind.startswith("List["):
            count = self.random.choice([1, 2, 2, 3])
            return tuple([self.argument(op, name, kind[5:-1]) for _ in range(count)])
        return self._scalar(name, kind)

    def _for_convolution(self, op: str, name: str, variable: Var) -> Any:
        """Channels, weight and groups seldom agree by chance, and then only for one group."""
        image, weight = self.operands[0], self.operands[-1]
        spatial = len(image) - 2 if op == "convolution" else int(op[4])
        if not 0 < spatial < len(image) or not (channels := image[-spatial - 1]):
            return None
        if name == "weight":
            groups = self.random.choice([1, 1, channels, 2 if channels % 2 == 0 else 1])
            kernel: Sequence[int] = [
                self.random.randint(1, min(size, 3) or 1) for size in image[-spatial:]
            ]
            if self.chance(0.25):
                kernel = [self.random.choice(_LARGE_KERNELS) for _ in kernel]
            outputs = groups * self.random.choice([1, 1, 2, 3])
            return self._tensor(name, (outputs, channels // groups, *kernel), variable)
        if name == "bias":
            return self._tensor(name, weight[:1], variable)
        if name == "groups" and self.operands[1:] and min(self.operands[1][1:2], default=0):
            return channels // self.operands[1][1]
        if self.operands[1:] and max(kernel := self.operands[1][2:], default=0) in _LARGE_KERNELS:
            # So that it fits a small image.
            ones, halves = (1,) * spatial, tuple([size // 2 for size in kernel])
            return {"padding": halves, "dilation": ones, "transposed": False}.get(name)
        return None

    def _scalar(self, name: str, kind: str) -> Any:
        choice = self.random.choice
        if kind in ("int", "SymInt"):
            return self._integer(name)
        if kind in ("number", "float"):
            return self._number() if kind == "number" else float(self._number())
        if kind == "bool":
            return self.chance(0.4)
        if kind == "ScalarType":
            return schemas.DTYPES[schemas.TORCH_DTYPES[self._other_dtype()]]
        if kind == "str":
            return choice(_WORDS.get(name, []) + self.suggested.words or [""])
        return None

    def _number(self) -> Any:
        is_suggested = self.suggested.numbers and self.chance(0.6)
        number = self.random.choice(self.suggested.numbers if is_suggested else _NUMBERS)
        return 1 / number if is_suggested and number and self.chance(0.2) else number

    def _suggested_integers(self) -> list[int]:
        return [
            n for n in self.suggested.numbers if type(n) is int and abs(n) <= _LARGEST_SUGGESTED
        ]

    def _integer(self, name: str) -> int:
        shape, choice = self._subject, self.random.choice
        if self.chance(0.2) and (integers := self._suggested_integers()):
            return choice(integers)
        if "dim" in name or "axis" in name:
            return self.random.randrange(-1, len(shape) + self.chance(0.1))
        if name.endswith(("_min", "_max")):
            return choice([0, -8, -128] if name.endswith("_min") else [7, 127])
        return choice([0, 1, 1, 1, 2, 2, 3, -1, *shape[-2:]])

    def _other_dtype(self) -> str:
        named = [word for word in self.suggested.words if word in schemas.TORCH_DTYPES]
        if named and self.chance(0.4):
            return self.random.choice(named)
        others = [*dict.fromkeys(_DTYPES), "int8", "uint8", self.style.dtype, self.style.dtype]
        return self.random.choice(others)

    @property
    def _subject(self) -> Sizes:
        """The shape that the call's parameters speak of."""
        return self.operands[0] if self.operands else self._fresh_shape(self.style.rank)

    def _tensor(self, name: str, shape: Sizes, variable: Var) -> Leaf:
        if variable.shape is not None:
            if len(shape) != len(variable.shape):
                shape = self._fresh_shape(len(variable.shape))
            shape = tuple(
                [b if a is None else a for a, b in zip(variable.shape, shape, strict=True)]
            )
        dtype = self._other_dtype() if self.chance(0.08) else self.style.dtype
        is_index = any(word in name for word in _INDICES) and self.chance(0.9)
        if is_index or (any(word in name for word in _MASKS) and self.chance(0.8)):
            dtype = "int64" if is_index else "bool"
        if variable.dtype is not None:
            dtype = str(variable.dtype).rpartition(".")[2]
        is_constant = variable.constant
        if is_constant is None:
            is_first = not (self.shapes or self.operands)
            is_constant = self.chance(self.style.constants * (0.4 if is_first else 1))
        return self.leaf(shape, dtype, is_constant, is_index)

    def leaf(self, shape: Sizes, dtype: str, is_constant: bool, is_index: bool = False) -> Leaf:
        """Its elements differ from each other as far as the type allows, so that any move shows."""
        count = math.prod(shape)
        if count > MAX_ELEMENTS or dtype not in schemas.TORCH_DTYPES:
            raise IllTyped(f"no {dtype}{list(shape)} can be made")
        kind = schemas.TORCH_DTYPES[dtype]
        generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        data = torch.randperm(count, generator=generator)
        if kind.is_floating_point or kind.is_complex:
            data = (data + self.random.choice([0.25, 0.375, 0.75])) * (4 / max(count, 1))
            data = data if self.style.is_positive else data - 2
            # The narrow types would overflow.
            data = data * (self.style.reach / _REACH) if kind.itemsize >= 4 else data
        elif is_index or kind == torch.bool:
            data = data % (min(self._subject, default=1) or 1 if is_index else 2)
        else:
            data = data % 19 + (1 if self.style.is_positive or not kind.is_signed else -3)
        self.operands.append(shape)
        return Leaf(data.to(kind).reshape(shape), is_constant)

    def _extent(self) -> int:
        if self.chance(0.05) and (sizes := [n for n in self._suggested_integers() if n > 0]):
            return self.random.choice(sizes)
        return self.random.choice(self.style.extents)

    def _fresh_shape(self, rank: int) -> Sizes:
        if self.style.are_distinct and rank <= len(self.style.extents) and self.chance(0.8):
            return tuple(self.random.sample(self.style.extents, rank))
        return tuple([self._extent() for _ in range(rank)])

    def _shape(self) -> Sizes:
        """A new tensor's: most ops need it related to that of another."""
        choice = self.random.choice
        if self.chance(0.15) and (wanted := self._suggested_shapes()):
            return choice(wanted)
        known = self.operands if self.operands and self.chance(0.9) else self.shapes
        if not known or self.chance(0.05):
            return self._fresh_shape(self.style.rank)
        other = choice(known)
        if not other or self.chance(0.4):
            return other
        axis, extent = self.random.randrange(len(other)), self._extent()
        return choice(
            [
                other[axis:],
                tuple([1 if self.chance(0.4) else size for size in other[axis:]]),
                tuple([1 if self.chance(0.4) else size for size in other]),
                (*other[:axis], extent, *other[axis + 1 :]),
                (other[axis],),
                other[-1:],
                other[1:2],
                (other[-1], extent),
                (extent, other[-1]),
                (*other[:-2], other[-1], extent),
            ]
        )

    def _suggested_shapes(self) -> list[Sizes]:
        return [
            sizes
            for sizes in self.suggested.lists
            if min(sizes, default=1) > 0 and math.prod(sizes) <= MAX_ELEMENTS
        ]

    def _integers(self, op: str, name: str) -> Sizes:
        shape = self._subject
        if self.suggested.lists and self.chance(0.15):
            return self.random.choice(self.suggested.lists)
        builders: dict[str, Callable[[Sizes], Sequence[int]]] = {
            "permute": self._permutation,
            "view": self._reshaped,
            "expand": self._expanded,
            "repeats": lambda shape: [self.random.choice([1, 1, 2]) for _ in shape],
            "dim": self._axes,
            "dims": self._axes,
            "pad": self._pads,
            "padding": self._pads if "pad" in op else lambda shape: self._spatial(shape, 0),
            "output_padding": lambda shape: self._spatial(shape, 0),
            "stride": self._spatial,
            "dilation": self._spatial,
            "kernel_size": lambda shape: self._spatial(shape, self.random.choice([1, 2, 2])),
            "normalized_shape": lambda shape: shape[-self.random.choice([1, 1, 2]) :],
            "split_sizes": lambda shape: (1, self.random.choice(shape or (1,)) - 1),
            "size": lambda _: self._fresh_shape(self.style.rank),
        }
        builder = (
            builders.get(op) or builders.get(name) or self.random.choice(list(builders.values()))
        )
        return tuple(builder(shape))

    def _permutation(self, shape: Sizes) -> list[int]:
        axes = list(range(len(shape)))
        if self.chance(0.1):
            return axes
        if len(axes) > 1 and self.chance(0.15):
            return [*axes[:-2], axes[-1], axes[-2]]
        # Many ops let only their leading axes move.
        count = self.random.randint(2, len(axes)) if axes[2:] and self.chance(0.4) else len(axes)
        return self.random.sample(axes[:count], count) + axes[count:]

    def _axes(self, shape: Sizes) -> list[int]:
        rank = len(shape)
        if rank and self.chance(0.2):
            return [-1]
        return self.random.sample(range(rank), min(rank, self.random.choice([1, 1, 2, rank])))

    def _pads(self, shape: Sizes) -> list[int]:
        amounts = self.random.choice([(0,), (0, 1), (0, 1), (0, 1, 2), (-1, 0, 1)])
        return self.random.choices(amounts, k=2 * self.random.randint(1, max(len(shape), 1)))

    def _spatial(self, shape: Sizes, least: int = 1) -> list[int]:
        return [least + self.chance(0.25) for _ in range(max(len(shape) - 2, 1))]

    def _expanded(self, shape: Sizes) -> Sequence[int]:
        larger = [s for s in self.shapes if len(s) == len(shape) and s != shape]
        if larger and self.chance(0.4):
            return self.random.choice(larger)
        sizes = [self._extent() if size == 1 and self.chance(0.8) else size for size in shape]
        return [self._extent(), *sizes] if self.chance(0.15) else sizes

    def _reshaped(self, shape: Sizes) -> Sequence[int]:
        alike = [s for s in self.shapes if math.prod(s) == math.prod(shape) and s != shape]
        if alike and self.chance(0.35):
            return self.random.choice(alike)
        sizes = list(shape)
        for _ in range(self.random.choice([0, 1, 1, 1, 1, 1, 2, 2, 3])):
            axis = self.random.randrange(len(sizes) + 1)
            step = self.random.choice(["merge", "merge", "split", "split", "unit", "shuffle"])
            if step == "split" and (large := [a for a, size in enumerate(sizes) if size > 3]):
                axis = self.random.choice(large)
            size = sizes[axis] if axis < len(sizes) else 1
            factors = [n for n in range(2, min(size, 16)) if size % n == 0]
            if step == "merge" and len(sizes) > 1:
                axis = self.random.randrange(len(sizes) - 1)
                sizes[axis : axis + 2] = [sizes[axis] * sizes[axis + 1]]
            elif step == "split" and factors:
                factor = self.random.choice(factors)
                sizes[axis : axis + 1] = [factor, size // factor]
            elif step == "shuffle":
                self.random.shuffle(sizes)
            else:
                sizes.insert(axis, 1)
        return sizes
