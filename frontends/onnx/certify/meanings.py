"""What ONNX's ops do with their axes. It is written apart from `ops.rules`."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from rewrite_engine.checker import meanings, tensors
from rewrite_engine.checker.cases import Equation
from rewrite_engine.checker.forms import Form
from rewrite_engine.checker.ledger import Ledger
from rewrite_engine.checker.meanings import axis_of, counted
from rewrite_engine.checker.symbols import LARGEST_STATIC
from rewrite_engine.checker.tensors import Malformed, Shape, Tensor

from ..ops import spelling
from ..shapes.facts import Fact
from .sizes import Sizes


class Computed(NamedTuple):
    form: Form
    operands: Sequence[Tensor]


class Call:
    """One node, with its arguments by name and numbers for its sizes."""

    def __init__(
        self,
        node: ir.Node,
        opset: int,
        facts: Mapping[ir.Value, Fact],
        values: Mapping[ir.Value, Tensor],
        sizes: Sizes,
        ledger: Ledger,
    ) -> None:
        self.node, self.name, self.opset, self.facts = node, node.op_type, opset, facts
        self.values, self.sizes, self.ledger = values, sizes, ledger
        self.inputs = [value for value in node.inputs if value is not None]
        self.x = values[self.inputs[0]]
        self.rank = len(self.x.shape)

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        given = spelling.arguments_of(self.node, self.opset, self.facts)
        return {name: self.sizes.plain(value) for name, value in given.items()}

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @functools.cached_property
    def operands(self) -> list[Tensor]:
        given = [v for own in self.arguments.values() for v in _items(own)]
        return [self.values[value] for value in given if isinstance(value, ir.Value)]

    @property
    def shapes(self) -> list[Shape]:
        return [x.shape for x in self.operands]

    @property
    def only_first(self) -> meanings.Shapes:
        return [self.x.shape, *[None] * len(self.operands[1:])]

    def inferred(self, position: int = 0) -> Shape:
        """The shape of a result, by ONNX's inference."""
        if (shape := self.facts[self.node.outputs[position]].shape) is None:
            raise Malformed
        return self.sizes.plain(shape)  # type: ignore[no-any-return]

    def key(self, *without: str) -> Hashable:
        """The op and all its arguments but these."""
        own = [
            (name, tuple(["_" if isinstance(v, ir.Value) else v for v in _items(value)]))
            for name, value in self.arguments.items()
            if name not in without
        ]
        return self.name, *own

    def computed(self, form: Form) -> Computed:
        return Computed(form, self.operands)


def _items(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


Meaning = Callable[[Call], Sequence[Tensor] | Computed]
MEANINGS: dict[str, Meaning] = {}
"""Each gives the results of an op that only moves data, or else its form. It may raise."""
means = functools.partial(meanings.given_to, MEANINGS)


def equations_of(node: ir.Node, a: Shape, b: Shape, result: Shape) -> Iterator[Equation]:
    """Between the sizes of a node with two inputs, which inference may not have known."""
    if node.op_type == "Reshape":
        yield a, result
    elif node.op_type == "MatMul":
        yield a[-1:], b[-2:][:1]
    elif node.op_type == "Gemm":
        flips = node.attributes.get_int
        yield [a[0 if flips("transA") else -1]], [b[-1 if flips("transB") else 0]]


@means("Identity Dropout")
def _identity(call: Call) -> list[Tensor]:
    has_mask = any(mask.uses() or mask.is_graph_output() for mask in call.node.outputs[1:])
    if has_mask or call.arguments.get("training_mode"):
        raise Malformed
    return [call.x] * len(call.node.outputs)


@means("Transpose")
def _transpose(call: Call) -> list[Tensor]:
    order = call.node.attributes.get_ints("perm") or range(call.rank)[::-1]
    return [tensors.permuted(call.x, order)]


@means("Reshape")
def _reshape(call: Call) -> list[Tensor]:
    sizes = list(call.sizes.listed(call.inputs[1], call.facts))
    if not call.node.attributes.get_int("allowzero"):
        sizes = [call.x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    return [tensors.reshaped(call.x, sizes)]


@means("Flatten Squeeze Unsqueeze")
def _view(call: Call) -> list[Tensor]:
    return [tensors.reshaped(call.x, call.inferred())]


@means("DepthToSpace")
def _depth_to_space(call: Call) -> list[Tensor]:
    (n, c, h, w), b = call.x.shape, call["blocksize"]
    shape = n, c // b // b, h * b, w * b
    if call["mode"] == "DCR":
        return [tensors.rearranged(call.x, (n, b, b, shape[1], h, w), (0, 3, 4, 1, 5, 2), shape)]
    return [tensors.rearranged(call.x, (n, shape[1], b, b, h, w), (0, 1, 4, 2, 5, 3), shape)]


@means("SpaceToDepth")
def _space_to_depth(call: Call) -> list[Tensor]:
    (n, c, h, w), b = call.x.shape, call["blocksize"]
    pieces, shape = (n, c, h // b, b, w // b, b), (n, c * b * b, h // b, w // b)
    return [tensors.rearranged(call.x, pieces, (0, 3, 5, 1, 2, 4), shape)]


@means("Expand")
def _expand(call: Call) -> list[Tensor] | Computed:
    shape = call["shape"]
    own = (1,) * (len(shape) - call.rank) + call.x.shape
    if all(size in (1, wanted) for size, wanted in zip(own, shape, strict=True)):
        return [tensors.expanded(call.x, shape)]
    # Only run time knows whether such a size is 1.
    tags = {axis: size for axis, size in enumerate(shape) if size != own[axis]}
    return Computed(meanings.along("Expand", [own], tags), [tensors.reshaped(call.x, own)])


@means("Tile")
def _tile(call: Call) -> list[Tensor]:
    return [tensors.repeated(call.x, call["repeats"])]


@means("Slice")
def _slice(call: Call) -> list[Tensor] | Computed:
    axes, x = [axis_of(axis, call.rank) for axis in call["axes"]], call.x
    if (
        {*call["steps"]} == {1}
        and call.facts[call.node.outputs[0]].shape
        and call.inferred() == x.shape
    ):
        return [x]
    if call.operands[1:]:
        tags = {axis: place for place, axis in enumerate(axes)}
        return call.computed(meanings.along(call.key("axes"), call.only_first, tags))
    cuts = dict(
        zip(axes, zip(call["starts"], call["ends"], call["steps"], strict=True), strict=True)
    )
    if any(x.shape[axis] >= LARGEST_STATIC or cut[2] < 1 for axis, cut in cuts.items()):
        return call.computed(meanings.along("Slice", call.shapes, cuts))
    for axis, cut in cuts.items():
        x = tensors.sliced(x, axis, range(x.shape[axis])[slice(*cut)])
    return [x]


@means("Split")
def _split(call: Call) -> list[Tensor] | Computed:
    axis, count = axis_of(call["axis"], call.rank), len(call.node.outputs)
    if call.x.shape[axis] >= LARGEST_STATIC:
        return call.computed(meanings.along((call.key("axis"), count), call.shapes, {axis: ""}))
    ends = itertools.accumulate([call.inferred(i)[axis] for i in range(count)], initial=0)
    return [tensors.sliced(call.x, axis, range(*pair)) for pair in itertools.pairwise(ends)]


@means("Concat")
def _concat(call: Call) -> list[Tensor]:
    return [
        meanings.joined(call.ledger, call.operands, call["axis"], call.node.outputs[0].name or "")
    ]


@means("Gather")
def _gather(call: Call) -> Computed:
    axis = axis_of(call["axis"], call.rank)
    return call.computed(meanings.lookup("Gather", call.rank, [axis], call.shapes[1:], axis))


@means(
    """Abs Neg Sign Reciprocal Sqrt Exp Log Erf Floor Ceil Round Sin Cos Tan Asin Acos Atan Sinh
    Cosh Tanh Asinh Acosh Atanh Relu LeakyRelu ThresholdedRelu Elu Selu Celu Gelu Mish Swish Shrink
    Sigmoid HardSigmoid HardSwish Softplus Softsign IsInf IsNaN Not BitwiseNot Add Sub Mul Div Pow
    Mod Max Min Sum Mean Where Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor BitShift
    BitwiseAnd BitwiseOr BitwiseXor PRelu"""
)
def _pointwise(call: Call) -> Computed:
    commutes = call.name.removeprefix("Bitwise") in ("Add", "Mul", "And", "Or", "Xor", "Equal")
    return call.computed(meanings.pointwise(call.key(), call.shapes, commutes))


@means("Cast Clip CastLike DynamicQuantizeLinear")
def _pointwise_in_first(call: Call) -> list[Tensor] | Computed:
    if call.name == "Cast" and call.facts[call.node.outputs[0]].dtype == call.x.source.kind:
        return [call.x]
    form = meanings.pointwise(call.key(), call.only_first)
    if call.name == "DynamicQuantizeLinear":
        labels = counted(call.rank)
        form = Form(call.key(), [labels], [labels, None], mixed=labels)
    return call.computed(form)


@means("QuantizeLinear DequantizeLinear")
def _quantizing(call: Call) -> list[Tensor] | Computed:
    if not call["block_size"] and math.prod(call.shapes[1]) == 1:
        key = call.key("axis") if call.name == "QuantizeLinear" else _dequantizing(call)
        form = meanings.pointwise(key, call.only_first)
        return _requantized(call) or call.computed(form)
    shapes = call.shapes if call["block_size"] else call.only_first
    return call.computed(
        meanings.along(call.key("axis"), shapes, {axis_of(call["axis"], call.rank): ""})
    )


def _dequantizing(call: Call) -> Hashable:
    """The name of the form that dequantises by one scale, to the dtype of the call's reals."""
    is_inverse = call.name == "QuantizeLinear"
    return "dequantize to", call.facts[call.inputs[0] if is_inverse else call.node.outputs[0]].dtype


def _requantized(call: Call) -> list[Tensor]:
    """The integers that were dequantised to the operand, if quantising alike gives them back."""
    scale, dtype = call.facts[call.inputs[1]].items, call.facts[call.node.outputs[0]].dtype
    if call.name != "QuantizeLinear" or call.x.source.kind != ir.DataType.FLOAT:
        return []
    if not scale or not 1e-30 < scale[0] < 1e30 or not dtype or not dtype.is_integer():
        return []
    key = meanings.pointwise(_dequantizing(call), call.only_first).key
    inverse = call.ledger.maker(call.x.source, key)
    if inverse and inverse[1:] == call.operands[1:] and inverse[0].source.kind == dtype:
        return [meanings.looked_through(call.x, inverse[0])] * (dtype.bitwidth <= 16)
    return []


@means(
    """ReduceSum ReduceMean ReduceProd ReduceMax ReduceMin ReduceL1 ReduceL2 ReduceSumSquare
    ReduceLogSum ReduceLogSumExp"""
)
def _reduce(call: Call) -> Computed:
    return call.computed(meanings.reduction(call.name, call.rank, call["axes"], call["keepdims"]))


@means("GlobalAveragePool")
def _global_mean(call: Call) -> Computed:
    return call.computed(meanings.reduction("ReduceMean", call.rank, range(2, call.rank), True))


@means(
    """ArgMax ArgMin Softmax LogSoftmax Hardmax LpNormalization CumSum TopK GatherElements
    ScatterElements"""
)
def _along_one(call: Call) -> Computed:
    shapes = call.shapes if call.name.endswith("Elements") else call.only_first
    tags, keeps = {axis_of(call["axis"], call.rank): ""}, call.arguments.get("keepdims", True)
    return call.computed(meanings.along(call.key("axis"), shapes, tags, keeps))


@means("Trilu")
def _triangle(call: Call) -> Computed:
    tags = {axis_of(-2, call.rank): "rows", call.rank - 1: "columns"}
    return call.computed(meanings.along(call.key(), call.only_first, tags))


@means("Pad")
def _pad(call: Call) -> list[Tensor] | Computed:
    pairs = enumerate(zip(call["pads"][::2], call["pads"][1::2], strict=True))
    if not (tags := {axis: pair for axis, pair in pairs if any(pair)}):
        return [call.x]
    return call.computed(meanings.along(call.key("pads"), call.only_first, tags))


@means("Resize")
def _resize(call: Call) -> Computed:
    is_shifted = call["coordinate_transformation_mode"] == "tf_half_pixel_for_nn"
    if is_shifted or call["mode"] == "cubic" or call["antialias"]:
        raise Malformed
    kind = "sizes" if call["sizes"] else "scales"
    unchanged = call.x.shape if call["sizes"] else (1,) * call.rank
    tags = {axis: (kind, n) for axis, n in enumerate(call[kind]) if n != unchanged[axis]}
    return call.computed(meanings.along(call.key("sizes", "scales"), call.shapes, tags))


@means("LayerNormalization RMSNormalization")
def _layer_norm(call: Call) -> Computed:
    count = call.rank - axis_of(call["axis"], call.rank)
    return call.computed(meanings.normalisation(call.key("axis"), call.shapes, count))


@means("BatchNormalization")
def _batch_norm(call: Call) -> Computed:
    if call["training_mode"] or len(call.node.outputs) > 1:
        raise Malformed
    return call.computed(meanings.per_channel(call.key(), call.shapes, 1))


@means("MatMul Gemm")
def _product(call: Call) -> Computed:
    (a, b, *added), get = call.shapes, call.arguments.get
    flips = "a" * bool(get("transA")) + "b" * bool(get("transB"))
    key = "product", get("alpha", 1.0), get("beta") if added else None
    return call.computed(meanings.product(key, a, b, added, flips))


@means("MatMulInteger")
def _integer_product(call: Call) -> Computed:
    zero = call["a_zero_point"]
    if len(call.shapes[1]) != 2 or (zero and math.prod(call.values[zero].shape) != 1):
        raise Malformed
    return call.computed(meanings.along(call.key(), call.only_first, {call.rank - 1: ""}))
