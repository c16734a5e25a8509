"""Random arguments for an ONNX op, guided by its schema and by what the instance holds already."""

import math
from typing import Any

import onnx_ir as ir

from rewrite_engine.ir.dialect import REQUIRED, IllTyped, Parameter
from rewrite_engine.ir.terms import Type, Value, split_operands
from rewrite_engine.language.patterns import Var

from ...checking.calls import Scene, Sizes
from ..ops import schemas

_NUMBERS = [0, 1, 2, 3, -1, 0.5, -1.5, 0.25]
_WORDS = {
    "Pad mode": ["constant", "reflect", "edge"],
    "Resize mode": ["nearest", "linear"],
    "DepthToSpace mode": ["DCR", "CRD"],
    "Gelu approximate": ["none", "tanh"],
    "BitShift direction": ["LEFT", "RIGHT"],
    "ScatterElements reduction": ["add", "max"],
}
_LEFT_UNSET = {"roi", "block_size", "output_dtype", "precision", "stash_type", "training_mode"}
_LEFT_UNSET |= {"auto_pad", "seed", "ratio", "Pad axes", "Resize axes", "Conv kernel_shape"}
_FOR_EACH_CHANNEL = ("BatchNormalization", "InstanceNormalization", "GroupNormalization")


class Leaf(Value):
    """An input of an instance. One that counts along an axis stays below `bound`."""

    __slots__ = ("bound",)

    def __init__(self, type: Type, bound: int = 0) -> None:
        self.type = type
        self.bound = bound


class Arguments:
    """The source of one call's arguments."""

    def __init__(self, op: str, scene: Scene) -> None:
        self.op, self.scene, self.random = op, scene, scene.random
        self.given: dict[str, Any] = {}
        self._schema = None if op in schemas.ENGINES_OWN else schemas.newest(op)

    def draw(self, parameter: Parameter, variable: Var | None = None) -> Any:
        name, default = parameter.name, parameter.default
        if variable is not None and variable.value is not None and not parameter.is_tensor:
            return variable.value
        is_unset = name in _LEFT_UNSET or f"{self.op} {name}" in _LEFT_UNSET
        if default is not REQUIRED and (is_unset or self._chance(0.4 if variable else 0.5)):
            return default
        if not parameter.is_tensor:
            return self._parameter(name, default)
        if self._schema and schemas.is_variadic(self.op):
            self.given[name] = ()
            for _ in range(self.random.choice([1, 2, 2, 3])):
                self.given[name] += (self.item(parameter, Var(name)),)
            return self.given[name]
        return self.item(parameter, variable or Var(name))

    def item(self, parameter: Parameter, variable: Var) -> Any:
        """One tensor, or one number of a list."""
        name = parameter.name
        if not parameter.is_tensor:
            return self.random.randrange(len(self._subject) + 1)
        dtype = schemas.DTYPES[schemas.DATA_TYPES[self._dtype(name, variable)]]
        shape = self._shape(name) if variable.value is None else ()
        if variable.shape is not None:
            shape = tuple([self._extent() if size is None else size for size in variable.shape])
        is_constant = variable.constant or variable.value is not None
        if variable.constant is None and self._operands:
            is_constant |= self._chance(0.3 if shape else 0.8)
        type = Type(shape, dtype, constant=is_constant, stored=is_constant)
        if is_constant and not shape:
            type = type._replace(number=self._content(name, dtype, variable.value))
        return Leaf(type, min(self._subject, default=1) if name in ("indices", "K") else 0)

    def _content(self, name: str, dtype: str, wanted: Any) -> Any:
        number = self._number() if wanted is None else wanted
        number = abs(number) or 1 if "scale" in name or "uint" in dtype else number
        kind = schemas.DATA_TYPES[dtype].numpy().type
        return kind(number if "float" in dtype else max(min(int(number), 127), -128)).item()

    def _chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def _number(self) -> Any:
        suggested = [n for n in self.scene.suggested.numbers if abs(n) < 1e20]
        return self.random.choice(suggested if suggested and self._chance(0.6) else _NUMBERS)

    def _extent(self) -> int:
        return int(self.random.choice(self.scene.style.extents))

    @property
    def _operands(self) -> tuple[Any, ...]:
        return split_operands(self.given)[1]

    @property
    def _subject(self) -> Sizes:
        """The shape that the call's other arguments speak of."""
        return tuple(self._operands[0].shape) if self._operands else ()

    def _dtype(self, name: str, variable: Var) -> str:
        if variable.dtype is not None:
            return str(variable.dtype)
        if self._schema is None:
            return str(self.scene.style.dtype)
        formals = {formal.name: formal for formal in self._schema.inputs}
        for key, value in self.given.items():
            if key in formals and formals[key].type_str == formals[name].type_str:
                for fellow in split_operands({key: value})[1]:
                    return str(fellow.dtype)
        allowed = [
            str(dtype)
            for kind, dtype in schemas.DTYPES.items()
            if f"tensor({kind.name.lower()})" in formals[name].types
        ]
        if not allowed:
            raise IllTyped(f"`{name}` is no plain tensor")
        if self.scene.style.dtype in allowed:
            return str(self.scene.style.dtype)
        usual = [dtype for dtype in allowed if dtype in ("float32", "int64", "int8", "uint8")]
        return self.random.choice(usual or allowed)

    def _shape(self, name: str) -> Sizes:
        shape, choice, op = self._subject, self.random.choice, self.op
        if not self._operands:
            return self._first_shape()
        if op in _FOR_EACH_CHANNEL:
            return shape[1:2]
        if op.startswith("Conv"):
            weight = self.given.get("W")
            kernel = [choice([1, min(size, 2)]) for size in shape[2:]]
            return tuple(weight.shape[:1]) if weight else (*shape[1:2] * 2, *kernel)
        if "zero_point" in name:
            return tuple(self._operands[-1].shape) if "Linear" in op else ()
        if "_scale" in name:
            return choice([(), (), shape[1:2]])
        if name in ("min", "max", "constant_value", "k", "K"):
            return (1,) * (name == "K")
        if name == "indices" and op == "Gather":
            return choice([(), (2,), (2,), (2, 2)])
        if name == "B" and op in ("MatMul", "MatMulInteger", "Gemm") and shape:
            options = [(shape[-1], self._extent()), (*shape[:-2], shape[-1], self._extent())]
            return choice([*options, shape[::-1], shape] if op == "Gemm" else options)
        axis = self.random.randrange(len(shape) + 1)
        fewer = tuple([1 if self._chance(0.4) else size for size in shape])
        return choice([shape, shape, shape, shape[axis:], shape[-1:], fewer, (), ()])

    def _first_shape(self) -> Sizes:
        scene, op = self.scene, self.op
        if scene.shapes and self._chance(0.7):
            return self.random.choice(scene.shapes)
        wanted = [s for s in scene.suggested.lists if s and min(s) > 0 and math.prod(s) < 4096]
        if wanted and self._chance(0.1):
            return self.random.choice(wanted)
        is_image = op.startswith("Conv") or op.endswith(("Pool", "ToDepth", "ToSpace"))
        rank = 4 if is_image else 2 if op == "Gemm" else scene.style.rank
        factors = (
            (1, 4, 1, 1) if op == "DepthToSpace" else (1, 1, 2, 2) if is_image else (1,) * rank
        )
        return tuple([self._extent() * factor for factor in factors])

    def _parameter(self, name: str, default: Any) -> Any:
        random, shape = self.random, self._subject
        rank, lists = len(shape), self.scene.suggested.lists
        count = len(self.given.get("starts") or ()) or random.randint(min(rank, 1), rank)
        count = random.choice([1, count]) if name == "starts" else count

        def each(length: int, *options: Any) -> tuple[Any, ...]:
            return tuple(random.choices(options, k=length))

        match name:
            case "dims" | "axes" | "shape" if lists and self._chance(0.2):
                return random.choice(lists)
            case "dims":
                moving = random.choice([rank, rank, max(rank - 1, 0), max(rank - 2, 0)])
                swap = (*range(rank - 2), rank - 1, rank - 2)
                order = (*random.sample(range(moving), moving), *range(moving, rank))
                return swap if rank > 1 and self._chance(0.15) else order
            case "size" if self.op == "view":
                return self._reshaped(shape)
            case "index":
                return (
                    random.randrange(len(self._operands[0].type.items) or 1)
                    if self._operands
                    else 0
                )
            case "axis":
                return random.randrange(-1, max(rank, 1))
            case "axes":
                return tuple(random.sample(range(rank), min(count, rank)))
            case "starts" | "ends" | "steps":
                return each(
                    count, *{"starts": (0, 0, 1), "ends": (-1, 9, 9), "steps": (1, 1, 2)}[name]
                )
            case "pads":
                return each(
                    2 * (rank if self.op == "Pad" else rank - 2), *random.choice([(0,), (0, 1)])
                )
            case "repeats" | "scales":
                return each(rank, 1, 1, 2) if name == "repeats" else each(rank, 1.0, 1.0, 2.0)
            case "sizes" if not self.given.get("scales"):
                return tuple([size * random.choice([1, 1, 2]) for size in shape])
            case "shape":
                return tuple(
                    [self._extent() if n == 1 else n for n in (1, *shape)][random.randrange(2) :]
                )
            case "split" if shape:
                return 1, random.choice(shape) - 1
            case "num_outputs":
                return None if self.given.get("split") else 2
            case "blocksize":
                return 2
            case "to" | "dtype":
                named = [word for word in self.scene.suggested.words if word in schemas.DATA_TYPES]
                return random.choice([*named, "float32", "float16", "float64", "int32", "bool"])
            case "value":
                return self._number()
        return self._attribute(name, default)

    def _attribute(self, name: str, default: Any) -> Any:
        formal = self._schema.attributes.get(name) if self._schema else None
        match formal and schemas.kind_of(formal):
            case ir.AttributeType.INT:
                return self.random.choice(
                    [0, 1] if default in (0, 1) and name != "group" else [1, 1, 2, 3]
                )
            case ir.AttributeType.FLOAT:
                return abs(float(self._number())) or 0.5
            case ir.AttributeType.INTS:
                return tuple(self.random.choices([1, 1, 2], k=max(len(self._subject) - 2, 0)))
            case ir.AttributeType.STRING if f"{self.op} {name}" in _WORDS:
                return self.random.choice(_WORDS[f"{self.op} {name}"])
        if default is REQUIRED:
            raise IllTyped(f"no `{name}` can be made up")
        return default

    def _reshaped(self, shape: Sizes) -> Sizes:
        sizes = list(shape)
        for _ in range(self.random.choice([0, 1, 1, 1, 2])):
            axis = self.random.randrange(len(sizes) + 1)
            size = math.prod(sizes[axis : axis + 1])
            ways = [[1, size], [math.prod(sizes[axis : axis + 2])], [2, size // 2]]
            way = self.random.randrange(2 if size % 2 else 3)
            sizes[axis : axis + 1 + (way == 1)] = ways[way]
        return tuple(self.random.sample(sizes, len(sizes)) if self._chance(0.2) else sizes)
