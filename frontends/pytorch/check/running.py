"""Terms with real tensors behind them: running them in torch, and printing them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from rewrite_engine.errors import first_line
from rewrite_engine.ir.dialect import IllTyped
from rewrite_engine.ir.sizes import Shape
from rewrite_engine.ir.terms import Term, Type, Value
from rewrite_engine.language.unify import same

from ...checking.graphs import original
from ..ops import schemas, spelling
from ..ops.dialect import TorchDialect, target_of
from ..ops.natures import is_pure

MAX_ELEMENTS = 1 << 22

_FLOATS = ("bfloat16", "float16", "float32")

Resolve = Callable[[Value], Value]
"""From a value as a rule sees it to the one that was generated."""


class Leaf(Value):
    """An input of an instance."""

    __slots__ = ("data", "is_known")

    def __init__(self, data: torch.Tensor, is_constant: bool) -> None:
        self.is_known = False
        """Whether the rule has read its contents, which must then stay."""
        number = data.item() if is_constant and not data.dim() and not data.is_complex() else None
        self.type = type_of(data)._replace(constant=is_constant, stored=is_constant, number=number)
        self.data = data


def read_contents(value: Value) -> torch.Tensor:
    leaf: Leaf = original(value)
    leaf.is_known = True
    return leaf.data


Inputs = Mapping[Leaf, torch.Tensor]
"""Contents to use in place of the leaves' own."""
Adjust = Callable[[torch.Tensor], torch.Tensor]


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
    if "softmax_backward" in schemas.name_of(op) and not _has_one_nonempty_shape(arguments):
        raise IllTyped("its gradient does not fit its output")
    data = _call(op, arguments, lambda value: value.data)  # type: ignore[attr-defined]
    return Computed(spelling.normal_term(op, arguments, type_of(data)), data)


def _has_one_value_a_channel(arguments: dict[str, Any]) -> bool:
    """Batch norm's inner kernels take this on trust, and would read past a shorter vector."""
    shapes = [value.shape for value in arguments.values() if isinstance(value, Value)]
    return all(len(shapes[0]) > 1 and shape == shapes[0][1:2] for shape in shapes[1:])


def _has_one_nonempty_shape(arguments: dict[str, Any]) -> bool:
    """Softmax's backward kernels take this on trust, and would divide by an empty size."""
    shapes = {value.shape for value in arguments.values() if isinstance(value, Value)}
    return len(shapes) == 1 and 0 not in shapes.pop()


def _call(op: OpOverload, arguments: dict[str, Any], data_of: Callable[[Value], Any]) -> Any:
    def real(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(real, value))
        return data_of(value) if isinstance(value, Value) else value

    args, kwargs = schemas.unbind(op, {name: real(value) for name, value in arguments.items()})
    try:
        result = op(*args, **kwargs)
    except Exception as error:
        raise IllTyped(first_line(error)) from None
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


def run(
    resolve: Resolve,
    values: Sequence[Value],
    inputs: Inputs,
    adjust: Adjust | None = None,
    is_wide: bool = False,
) -> list[torch.Tensor]:
    """The tensors that the values come to. Raises `IllTyped` if a term is not as it was declared.

    Each float tensor passes through `adjust`, as a float64 if `is_wide`.
    """
    known: dict[int, Any] = {}

    def data_of(value: Value) -> Any:
        value = resolve(value)
        if id(value) not in known:
            known[id(value)] = adjusted(compute(value))
        return known[id(value)]

    def adjusted(data: Any) -> Any:
        if isinstance(data, tuple):
            return tuple(map(adjusted, data))
        if not data.is_floating_point():
            return data
        data = data.double() if is_wide else data
        return adjust(data) if adjust else data

    def compute(value: Value) -> Any:
        if isinstance(value, Leaf):
            return inputs.get(value, value.data)
        if isinstance(value, Computed) and not (inputs or adjust or is_wide):
            return value.data
        if not isinstance(value, Term):
            raise IllTyped(f"{value!r} is no part of the match")
        if value.name == "getitem":
            return data_of(value["self"])[value["index"]]
        operands = {id(operand): data_of(operand) for operand in value.operands}
        return _result(value, lambda operand: operands[id(operand)], is_wide)

    return tree_leaves([*map(data_of, values)])


def _result(term: Term, data_of: Callable[[Value], Any], is_wide: bool) -> Any:
    arguments = {
        name: "float64" if is_wide and isinstance(value, str) and value in _FLOATS else value
        for name, value in term.arguments.items()
    }
    try:
        data = _call(target_of(term.op), arguments, data_of)
    except IllTyped as error:
        raise IllTyped(f"`{term.name}` fails: {error}") from None
    found = type_of(data)
    if not (_shapes(found) == _shapes(term.type) if is_wide else found.agrees_with(term.type)):
        raise IllTyped(f"`{term.name}` gives {found}, not {term.type}")
    return data


def _shapes(type: Type) -> list[Shape]:
    return [part.shape for part in type.items or [type]]


def parts(value: Value, resolve: Resolve) -> Iterator[Value]:
    value = resolve(value)
    for operand in value.operands if isinstance(value, Term) else ():
        yield from parts(operand, resolve)
    yield value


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
        spelled: list[str] = []
        for index, parameter in enumerate(self._dialect.parameters(value.op)):
            argument = value[parameter.name]
            if not same(argument, parameter.default):
                by_name = parameter.keyword_only or len(spelled) < index
                spelled.append(f"{parameter.name}=" * by_name + self.show(argument))
        return f"{value.name}({', '.join(spelled)})"

    def inputs(self, contents: Inputs) -> list[str]:
        """A line for each input that has been shown, with its elements if they are few."""
        return [
            f"{name}: {'constant ' * leaf.constant}{leaf.type}"
            + (
                f" = {shown(contents.get(leaf, leaf.data).tolist())}"
                if leaf.data.numel() <= 12
                else ""
            )
            for leaf, name in self._leaves.items()
        ]


def shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(shown, value))}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
