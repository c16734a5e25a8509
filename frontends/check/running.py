"""Terms with real tensors behind them: running them in torch, comparing and printing them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from rewrite_engine.dialect import IllTyped
from rewrite_engine.frontends.fx import schemas, spelling
from rewrite_engine.frontends.fx.dialect import TorchDialect, target_of
from rewrite_engine.frontends.fx.natures import is_pure
from rewrite_engine.language.unify import same
from rewrite_engine.terms import Term, Type, Value

MAX_ELEMENTS = 1 << 22

_TOLERANCES = {"bfloat16": 5e-2, "float16": 1e-2, "float32": 2e-4, "complex64": 2e-4}
_FLOATS = ("bfloat16", "float16", "float32")
# Rules spell their constants, such as 1/√2, no more exactly than float32 does.
_LEAST_TOLERANCE = 1e-5

Resolve = Callable[[Value], Value]
"""From a value as a rule sees it to the one that was generated."""


class Leaf(Value):
    """An input of an instance."""

    __slots__ = ("data",)

    def __init__(self, data: torch.Tensor, is_constant: bool) -> None:
        number = data.item() if is_constant and not data.dim() and not data.is_complex() else None
        self.type = type_of(data)._replace(constant=is_constant, stored=is_constant, number=number)
        self.data = data


class Computed(Term):
    """A term that has been run."""

    __slots__ = ("data",)

    def __init__(self, term: Term, data: Any) -> None:
        super().__init__(term.op, term.operands, term.type)
        self.data = data


def type_of(data: Any) -> Type:
    if isinstance(data, tuple):
        return Type(items=tuple(map(type_of, data)))
    return Type(tuple(data.shape), schemas.DTYPES[data.dtype], "cpu")


def computed(op: OpOverload, arguments: dict[str, Any]) -> Computed:
    """The op's normal term over leaves and computed terms. Raises `IllTyped` if torch refuses."""
    if not is_pure(op, arguments):
        raise IllTyped("it writes or is random")
    if "running_mean" in arguments and not _has_one_value_a_channel(arguments):
        raise IllTyped("its statistics do not fit its channels")
    data = _call(op, arguments, lambda value: value.data)  # type: ignore[attr-defined]
    return Computed(spelling.normal_term(op, arguments, type_of(data)), data)


def _has_one_value_a_channel(arguments: dict[str, Any]) -> bool:
    """Batch norm's inner kernels take this on trust, and would read past a shorter vector."""
    shapes = [value.shape for value in arguments.values() if isinstance(value, Value)]
    return all(len(shapes[0]) > 1 and shape == shapes[0][1:2] for shape in shapes[1:])


def _call(op: OpOverload, arguments: dict[str, Any], data_of: Callable[[Value], Any]) -> Any:
    def real(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(real, value))
        return data_of(value) if isinstance(value, Value) else value

    args, kwargs = schemas.unbind(op, {name: real(value) for name, value in arguments.items()})
    try:
        result = op(*args, **kwargs)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise IllTyped(reason or type(error).__name__) from None
    is_several = isinstance(result, list | tuple)
    tensors = result if is_several else [result]
    if not tensors or not all(map(_is_usable, tensors)):
        raise IllTyped("its result is no dense tensor of moderate size")
    # Rules speak of values: strides play no part, nor does what fresh memory happens to hold.
    is_blank = op.namespace == "aten" and "empty" in schemas.name_of(op)
    tensors = [torch.zeros_like(t) if is_blank else t for t in tensors]
    return tuple([t.contiguous() for t in tensors]) if is_several else tensors[0].contiguous()


def _is_usable(tensor: Any) -> bool:
    return (
        isinstance(tensor, torch.Tensor)
        and tensor.layout == torch.strided
        and tensor.is_cpu
        and not tensor.is_quantized
        and tensor.numel() <= MAX_ELEMENTS
    )


def run(value: Value, resolve: Resolve) -> Any:
    """What a rule's output computes. Raises `IllTyped` if a term is not as the rule declared it."""
    value = resolve(value)
    if isinstance(value, Leaf | Computed):
        return value.data
    if not isinstance(value, Term):
        raise IllTyped(f"{value!r} is no part of the match")
    if value.name == "getitem":
        return run(value["self"], resolve)[value["index"]]
    operands = {id(operand): run(operand, resolve) for operand in value.operands}
    try:
        data = _call(target_of(value.op), value.arguments, lambda operand: operands[id(operand)])
    except IllTyped as error:
        raise IllTyped(f"`{value.name}` fails: {error}") from None
    if not type_of(data).agrees_with(value.type):
        raise IllTyped(f"`{value.name}` gives {type_of(data)}, not {value.type}")
    return data


def run_wide(value: Value, resolve: Resolve) -> Any:
    """The same computation with every float a float64, where rounding explains no difference."""
    value = resolve(value)
    if isinstance(value, Leaf):
        return value.data.double() if value.data.is_floating_point() else value.data
    assert isinstance(value, Term)
    if value.name == "getitem":
        return run_wide(value["self"], resolve)[value["index"]]
    arguments = {
        name: "float64" if isinstance(argument, str) and argument in _FLOATS else argument
        for name, argument in value.arguments.items()
    }
    return _call(target_of(value.op), arguments, lambda operand: run_wide(operand, resolve))


def parts(value: Value, resolve: Resolve) -> Iterator[Value]:
    value = resolve(value)
    for operand in value.operands if isinstance(value, Term) else ():
        yield from parts(operand, resolve)
    yield value


def tolerance(values: Sequence[Value]) -> float:
    """That of the coarsest type among them."""
    return max([_LEAST_TOLERANCE, *(_TOLERANCES.get(value.dtype, 0) for value in values)])


def tensors_in(data: Any) -> list[torch.Tensor]:
    return [t for item in data for t in tensors_in(item)] if isinstance(data, tuple) else [data]


def difference(left: torch.Tensor, right: torch.Tensor, tolerance: float) -> str | None:
    """Where two tensors of one type first differ, by more than rounding explains."""
    if left.dtype == right.dtype and torch.equal(left, right):
        return None
    if left.is_floating_point() or left.is_complex():
        wide = torch.complex128 if left.is_complex() else torch.float64
        a, b = left.to(wide), right.to(wide)
        # The inputs are of order 1, so a result that has cancelled still has their rounding.
        scale = max(float(a.abs().nan_to_num(0, 0, 0).max()), 1.0)
        differs = ~torch.isclose(b, a, rtol=0, atol=tolerance * scale)
        # Reordering a computation at a pole turns an infinity into NaN.
        differs &= a.isfinite() | b.isfinite() | (a == -b)
    else:
        differs = left != right
    if not differs.any():
        return None
    index = tuple(differs.nonzero()[0].tolist())
    place = f"at {list(index)} " if index else ""
    found = f"the left is {_shown(left[index].item())} and the right {_shown(right[index].item())}"
    return f"{place}{found} ({int(differs.sum())} of {left.numel()} elements differ)"


class Printer:
    """Spells terms as a rule would, over named inputs."""

    def __init__(self, names: dict[Value, str], resolve: Resolve, dialect: TorchDialect) -> None:
        self._names = names
        self._resolve = resolve
        self._dialect = dialect
        self._leaves: dict[Leaf, str] = {}

    def show(self, value: Any) -> str:
        if isinstance(value, tuple):
            return f"[{', '.join(map(self.show, value))}]"
        if not isinstance(value, Value):
            return f'"{value}"' if isinstance(value, str) else repr(value)
        value = self._resolve(value)
        if isinstance(value, Leaf):
            return self._leaves.setdefault(value, self._names.get(value, f"_{len(self._leaves)}"))
        if not isinstance(value, Term):
            return repr(value)
        shown: list[str] = []
        for index, parameter in enumerate(self._dialect.parameters(value.op)):
            argument = value[parameter.name]
            if not same(argument, parameter.default):
                by_name = parameter.keyword_only or len(shown) < index
                shown.append(f"{parameter.name}=" * by_name + self.show(argument))
        return f"{value.name}({', '.join(shown)})"

    def inputs(self) -> list[str]:
        """A line for each input that has been shown, with its elements if they are few."""
        return [
            f"{name}: {'constant ' * leaf.constant}{leaf.type}"
            + (f" = {_shown(leaf.data.tolist())}" if leaf.data.numel() <= 12 else "")
            for leaf, name in self._leaves.items()
        ]


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
