"""What the ATen ops that compute do with their axes. It is written apart from `ops.rules`."""

from collections.abc import Hashable, Sequence
from typing import Any

from rewrite_engine.checker import meanings
from rewrite_engine.checker.forms import LOST, Form
from rewrite_engine.checker.ledger import Ledger
from rewrite_engine.checker.meanings import axis_of, counted, trailing
from rewrite_engine.checker.tensors import Malformed, Source, Tensor, expanded, whole

from .calls import Call, Computed, Move, Site, operands_in
from .moves import means, on_first

_COMMUTING = ("add", "mul", "maximum", "minimum", "eq", "ne")
_TAKE_NO_AXES_FOR_ALL = ["sum", "nansum", "mean", "amax", "amin"]
_TAKE_NO_AXES_FOR_ALL += ["var", "std", "var_mean", "std_mean"]
_WINDOW = ["kernel_size", "stride", "padding", "dilation", "output_padding"]
_WINDOW += ["output_size", "scale_factors"]
_DEQUANTIZE = "quantized_decomposed::dequantize_per_tensor"


def _each(*stems: str) -> str:
    return " ".join(stem.format(n) for stem in stems for n in (1, 2, 3))


@means(
    """hardswish hardsigmoid hardtanh relu6 leaky_relu elu celu selu gelu silu mish threshold
    masked_fill log_sigmoid dropout fill rsub floor_divide fix negative absolute multiply divide
    subtract isclose greater greater_equal less less_equal not_equal __and__ __or__ arccos arccosh
    arcsin arcsinh arctan arctanh arctan2 special_expit special_erf empty_like full_like ones_like
    zeros_like _prelu_kernel hardtanh_backward leaky_relu_backward hardswish_backward
    hardsigmoid_backward"""
)
def pointwise(call: Call) -> Computed:
    commutes = call.name in _COMMUTING and len(call.shapes) == 2 and call.get("alpha", 1) == 1
    commutes = commutes and call.tensors[0].kind == call.tensors[1].kind
    # In place, the result has the dtype of the first operand.
    key = call.key(), [y.kind for y in operands_in([call.recorded])]
    return call.computed(meanings.pointwise(key, call.shapes, commutes))


@means(f"type_as {_DEQUANTIZE}")
def _pointwise_in_first(call: Call) -> Computed:
    return call.computed(meanings.pointwise(call.key(), _only_first(call)))


@means("quantized_decomposed::quantize_per_tensor")
def _quantize(call: Call) -> Computed:
    """It gives back what it made before, if that was dequantised alike with no loss."""
    own, dtype = _pointwise_in_first(call), call["dtype"]
    if call.tensors[1:] or dtype.itemsize > 2 or dtype.is_floating_point:
        return own
    if not 1e-30 < call["scale"] < 1e30 or abs(call["zero_point"]) > 1 << 16:
        return own
    inverse = Call(_DEQUANTIZE, call.arguments | {"out_dtype": None}, None, False)
    key = _pointwise_in_first(inverse).form.key

    def undone(operands: Sequence[Tensor], ledger: Ledger) -> Tensor | None:
        real = ledger.maker(operands[0].source, key)
        if real is None or ledger.maker(real[0].source, own.form.key) is None:
            return None
        return meanings.looked_through(operands[0], real[0])

    return own._replace(undone=undone)


def _only_first(call: Call) -> list[Any]:
    return [call.shape, *[None] * len(call.shapes[1:])]


@means("full zeros ones empty new_full new_zeros new_ones new_empty")
def _factory(call: Call) -> Move:
    """One number, spread over the shape."""
    if len(call.tensors) != call.name.startswith("new_"):
        raise Malformed
    form = Form((call.key("size"), [x.kind for x in call.tensors]), [])

    def spread(_: Sequence[Tensor], site: Site) -> Tensor:
        number = whole(Source(site.name, call.recorded.kind), ())
        return expanded(site.ledger.results(form, [], lambda: [number])[0], tuple(call["size"]))

    return spread


@means(
    """sum nansum mean nanmean prod amax amin aminmax any all count_nonzero var std var_mean
    std_mean logsumexp linalg_vector_norm"""
)
def _reduce(call: Call) -> Computed:
    if (axes := call.get("dim", range(call.rank))) in ([], ()):
        if call.name not in _TAKE_NO_AXES_FOR_ALL:
            raise Malformed
        axes = range(call.rank)
    axes = [axes] if isinstance(axes, int) else axes
    key = call.key("dim", "keepdim")
    return call.computed(meanings.reduction(key, call.rank, axes, call.get("keepdim", False)))


@means("max min median argmax argmin kthvalue mode")
def _choose(call: Call) -> Computed:
    if call.tensors[1:]:
        return pointwise(call)
    if "dim" not in call.arguments:
        return _reduce(call)
    tags = {axis_of(call["dim"], call.rank): ""}
    return call.computed(meanings.along(call.key("dim"), call.shapes, tags, call["keepdim"]))


@means(
    """softmax _softmax _safe_softmax log_softmax _log_softmax glu cumsum cumprod cummax cummin
    logcumsumexp sort argsort topk _softmax_backward_data _log_softmax_backward_data slice_scatter
    select_scatter gather scatter scatter_add scatter_reduce index_add index_copy index_fill
    repeat_interleave"""
)
def _along_one(call: Call) -> Computed:
    shapes: list[Any] = list(call.shapes)
    if call.name in ("index_fill", "repeat_interleave"):
        shapes = _only_first(call)
    elif call.name.startswith("index"):
        shapes[1] = None
    tags = {axis_of(call["dim"], call.rank): ""}
    return call.computed(meanings.along(call.key("dim"), shapes, tags))


@means("flip")
def _flip(call: Call) -> Computed:
    tags = {axis_of(axis, call.rank): "" for axis in call["dims"]}
    return call.computed(meanings.along("flip", call.shapes, tags))


@means("tril triu")
def _triangle(call: Call) -> Computed:
    tags = {axis_of(-2, call.rank): "rows", call.rank - 1: "columns"}
    return call.computed(meanings.along(call.key(), call.shapes, tags))


@means("pad constant_pad_nd " + _each("reflection_pad{}d", "replication_pad{}d"))
def _pad(call: Call) -> Move | Computed:
    amounts = call.get("pad", call.get("padding"))
    pairs = enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1)
    tags = {axis_of(-number, call.rank): pair for number, pair in pairs if any(pair)}
    is_constant = call.get("mode", call.name).startswith("constant")
    if is_constant and not tags:
        return on_first(lambda x: x)
    key = ("pad with", call.get("value", 0)) if is_constant else call.key("pad", "padding")
    return call.computed(meanings.along(key, call.shapes, tags))


@means("index")
def _index(call: Call) -> Computed:
    axes = [axis for axis, index in enumerate(call["indices"]) if index is not None]
    if any(index.kind.dtype.itemsize == 1 for index in call.tensors[1:]):
        raise Malformed  # A mask.
    at = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    return call.computed(meanings.lookup("index", call.rank, axes, call.shapes[1:], at))


@means("embedding")
def _embedding(call: Call) -> Computed:
    return call.computed(meanings.lookup(call.key(), call.rank, [0], call.shapes[1:], 0))


@means("layer_norm native_layer_norm rms_norm")
def _layer_norm(call: Call) -> Computed:
    sizes = tuple(call["normalized_shape"])
    if call.shape[call.rank - len(sizes) :] != sizes:
        raise Malformed
    key = call.key("normalized_shape")
    return call.computed(meanings.normalisation(key, call.shapes, len(sizes)))


@means(
    """batch_norm _native_batch_norm_legit_no_training prelu
    quantized_decomposed::quantize_per_channel quantized_decomposed::dequantize_per_channel"""
)
def _per_channel(call: Call) -> Computed:
    if call.get("training"):
        raise Malformed
    return call.computed(meanings.per_channel(call.key("axis"), call.shapes, call.get("axis", 1)))


@means("group_norm native_group_norm")
def _group_norm(call: Call) -> Computed:
    labels = counted(call.rank)
    operands = [labels, *[None] * len(call.shapes[1:])]
    return call.computed(Form(call.key(), operands, [labels, LOST], labels[2:], {1: "channels"}))


@means("mm bmm matmul linear addmm")
def _product(call: Call) -> Computed:
    tensors = [*call.tensors[1:], call.tensors[0]] if call.name == "addmm" else call.tensors
    a, b, *added = [x.shape for x in tensors]
    key = "product", call.get("alpha", 1), call.get("beta", 1), call.get("out_dtype")
    return Computed(meanings.product(key, a, b, added, "b" * (call.name == "linear")), tensors)


@means("einsum")
def _einsum(call: Call) -> Computed:
    return call.computed(meanings.einsum(call["equation"], call.shapes))


@means("scaled_dot_product_attention")
def _attention(call: Call) -> Computed:
    batch = counted(max(map(len, call.shapes)) - 2)
    ends = [("query", "width"), ("key", "width"), ("key", "value"), ("query", "key")]
    labels = [trailing(shape, batch + own) for shape, own in zip(call.shapes, ends, strict=False)]
    ordered: dict[Hashable, object] = {label: label for pair in ends for label in pair}
    if call["enable_gqa"] and len({shape[-3] for shape in call.shapes[:3]} - {1}) > 1:
        ordered[batch[-1]] = "grouped heads"
    return call.computed(Form(call.key(), labels, [(*batch, "query", "value")], ordered=ordered))


def _window_tags(call: Call, count: int) -> list[object]:
    def for_axis(given: Any, axis: int) -> Any:
        if not isinstance(given, list | tuple):
            return given
        if len(given) not in (0, 1, count):
            raise Malformed
        return given[axis % len(given)] if given else None

    return [[for_axis(call.get(name), axis) for name in _WINDOW] for axis in range(count)]


@means("convolution " + _each("conv{}d", "conv_transpose{}d"))
def _convolution(call: Call) -> Computed:
    tags = _window_tags(call, len(call.shapes[1]) - 2)
    is_transposed = call.get("transposed", "transpose" in call.name)
    key = call.key(*_WINDOW)
    return call.computed(
        meanings.convolution(key, call.shapes, tags, call["groups"], is_transposed)
    )


@means(
    _each("avg_pool{}d", "max_pool{}d", "max_pool{}d_with_indices", "upsample_nearest{}d")
    + f" {_each('adaptive_avg_pool{}d', '_adaptive_avg_pool{}d')} upsample_linear1d"
    + " upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d"
)
def _pool(call: Call) -> Computed:
    if any(name.startswith("scales") for name in call.arguments):
        raise Malformed
    tags = _window_tags(call, int(next(filter(str.isdigit, call.name))))
    return call.computed(meanings.windowed(call.key(*_WINDOW), call.rank, tags))
