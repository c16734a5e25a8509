"""How to call each op. A recipe takes the generator and a value, and adds a step or several."""

import functools
import math

import torch

from fuzzing.programs import EXACT, ROUNDED, packet

RECIPES = []
NUMBERS = [1, 1.0, True, 0.0, -0.0, 2, -1.5, 0.5]

exact = {"closeness": EXACT}
rounded = {"closeness": ROUNDED}
stepwise = {"closeness": EXACT, "is_smooth": False}
steep = {"closeness": ROUNDED, "is_smooth": False}


def recipe(weight):
    def add(function):
        RECIPES.extend([function] * weight)
        return function

    return add


def one_of(g, names):
    return g.pick(names.split())


def resized(shape, axis, size):
    shape = list(shape)
    shape[axis] = size
    return shape


def permute(g, x, dims):
    moved = [axis for axis, source in enumerate(dims) if axis != source]
    way = g.below(6)
    if len(moved) == 2 and way > 2:
        if x.rank == 2 and way == 3:
            return g.call("t", x)
        return g.call("swapaxes" if way == 4 else "transpose", x, moved[0], moved[1] - x.rank)
    if way == 1 and moved:
        return g.call("movedim", x, list(dims), list(range(x.rank)))
    x = g.call("permute", x, [axis - x.rank for axis in dims] if way == 2 else list(dims))
    return g.call("contiguous", x) if way == 5 else x


def view(g, x, shape):
    shape = g.sizes(shape)
    if shape and 0 not in x.shape and g.one_in(3):
        shape[g.below(len(shape))] = -1
    if g.one_in(2):
        return g.call("reshape", x, shape)
    if not g.data[x.index].is_contiguous():
        x = g.call("clone", x, memory_format=torch.contiguous_format)
    return g.call("view", x, shape)


@recipe(8)
def regroup(g, x):
    factors = []
    for n in x.shape:
        part = g.pick([k for k in range(1, n) if not n % k] or [1])
        factors += [part, n // part] if part > 1 else [n]
    shape = []
    for factor in factors:
        if shape and g.one_in(3):
            shape[-1] *= factor
        else:
            shape.append(factor)
    return view(g, x, shape[::-1] if g.one_in(8) else shape)


@recipe(4)
def unit_axes(g, x):
    way = g.pick(["unsqueeze", "squeeze", "flatten", "squeeze all"])
    if way == "squeeze all":
        return g.call("squeeze", x)
    return g.call(way, x, g.axis(x, way == "unsqueeze"))


@recipe(4)
def copies(g, x):
    way = g.pick(["clone", "contiguous", "format", "detach", "alias", "dropout", "cast", "cast"])
    if way == "format":
        formats = [torch.contiguous_format, torch.channels_last, torch.preserve_format]
        return g.call("clone", x, memory_format=g.pick(formats))
    if way == "cast":
        dtype = g.pick([torch.float32, torch.float64, torch.float16, torch.bool, x.dtype])
        if g.one_in(4):
            return g.call("type_as", x, g.leaf([2], dtype), **stepwise)
        return g.call(g.pick(["to", "_to_copy"]), x, dtype=dtype, **stepwise)
    return g.call(way, x, *([0.5, False] if way == "dropout" else []))


@recipe(12)
def arithmetic(g, x):
    op = one_of(g, "add mul sub maximum minimum relu neg where gt alpha")
    if op in ("relu", "neg"):
        return g.call(op, x, **exact)
    if op in ("add", "mul") and g.one_in(4):
        return g.call(op, x, g.pick(NUMBERS), **exact)
    pair = [x, g.broadcasting(x)][:: g.pick([1, -1])]
    if op == "where":
        return g.call(op, g.broadcasting(x, torch.bool), *pair)
    if op == "alpha":
        return g.call("add", *pair, alpha=2, **rounded)
    return g.call(op, *pair, **(stepwise if op == "gt" else exact))


UNTAGGED = """hardswish log_sigmoid fill copy floor_divide fix negative absolute multiply divide
subtract isclose greater greater_equal less less_equal not_equal __and__ __or__ arccos arccosh
arcsin arcsinh arctan arctanh arctan2 special_expit special_erf full_like ones_like zeros_like
hardtanh_backward leaky_relu_backward hardswish_backward hardsigmoid_backward"""


@functools.cache
def pointwise_ops():
    """Every functional overload that has torch's tag, and the ops that the rules add to those."""
    found = []
    for full in sorted(torch._C._dispatch_get_all_op_names()):
        name, _, overload = full.removeprefix("aten::").partition(".")
        if "::" not in name and (op := getattr(packet(name), overload or "default", None)):
            is_listed = torch.Tag.pointwise in op.tags or name in UNTAGGED.split()
            is_random = torch.Tag.nondeterministic_seeded in op.tags
            if is_listed and not op._schema.is_mutable and not is_random:
                found.append((name, op._schema.arguments))
    return found


@recipe(8)
def any_pointwise(g, x):
    name, parameters = g.pick(pointwise_ops())
    if "bitwise" in name or name.startswith("__") or name in ("gcd", "lcm"):
        x = g.call("to", g.call("gt", x, 0, **stepwise), dtype=torch.int64)
    args, operands = [], [x]
    for parameter in parameters:
        kind = str(parameter.type)
        if parameter.kwarg_only or (parameter.has_default_value() and "Optional" not in kind):
            break
        if "Tensor" in kind:
            # Some backward kernels go wrong on operands of two shapes, which autograd never gives.
            other = g.like if "backward" in name else lambda _, dtype: g.broadcasting(x, dtype)
            args.append(operands.pop() if operands else other(x.shape, x.dtype))
        else:
            args.append(False if kind == "bool" else 2 if kind == "int" else g.pick([2, 0.5]))
    return g.call(name, *args, **steep)


@recipe(4)
def reduce_axes(g, x):
    op = one_of(
        g,
        "sum mean amax amin sum mean nansum nanmean any all var std var_mean std_mean logsumexp "
        "linalg_vector_norm count_nonzero",
    )
    how = exact if op in ("amax", "amin") else rounded if op in ("sum", "mean") else steep
    if op == "count_nonzero":
        return g.call(op, x, g.axes(x), **stepwise)
    axes = g.pick([None, []]) if g.one_in(6) else g.axes(x)
    dtype = {"dtype": torch.float64} if op in ("sum", "mean") and g.one_in(6) else {}
    return g.call(op, x, dim=axes, keepdim=g.one_in(2), **dtype, **how)


@recipe(3)
def reduce_axis(g, x):
    op = one_of(g, "max min argmax argmin median mode prod aminmax kthvalue")
    how = steep if op == "prod" else stepwise
    if op != "kthvalue" and g.one_in(5):
        return g.call(op, x, **how)
    return g.call(op, x, *[1] * (op == "kthvalue"), dim=g.axis(x), keepdim=g.one_in(2), **how)


@recipe(4)
def along_axis(g, x):
    op = one_of(
        g,
        "softmax log_softmax _softmax _log_softmax _safe_softmax glu cumsum cumprod "
        "logcumsumexp cummax cummin sort argsort topk _softmax_backward_data "
        "_log_softmax_backward_data",
    )
    if op.endswith("backward_data"):
        return g.call(op, x, g.like(x.shape, x.dtype), g.axis(x), x.dtype, **steep)
    if op in ("cummax", "cummin", "sort", "argsort", "topk"):
        return g.call(op, x, *[g.pick([1, 2])] * (op == "topk"), dim=g.axis(x), **stepwise)
    return g.call(op, x, g.axis(x), *[False] * (op in ("_softmax", "_log_softmax")), **rounded)


@recipe(5)
def join(g, x):
    if g.one_in(4):
        return g.call("stack", [x, g.like(x.shape, x.dtype)], g.axis(x, 1))
    axis, parts = g.axis(x), [x]
    for _ in range(g.pick([1, 1, 2, 0])):
        shape = resized(x.shape, axis, g.pick([x.shape[axis], x.shape[axis], 1, 2, 0]))
        dtype = torch.float64 if g.one_in(10) else x.dtype
        parts.insert(g.below(2), g.like([0] if g.one_in(20) else shape, dtype))
    return g.call("cat", parts, axis)


@recipe(6)
def cut(g, x):
    axis = g.axis(x)
    n = x.shape[axis]
    op, *args = g.pick(
        [
            (
                "slice",
                axis,
                g.pick([0, 1, None, -2]),
                g.pick([2**63 - 1, -1, 2]),
                g.pick([1, 1, 2]),
            ),
            ("slice", axis, 0, 2**63 - 1),
            ("select", axis, g.pick([0, -1])),
            ("narrow", axis, 0, 1),
            ("split", 2, axis),
            ("split_with_sizes", [1, n - 1], axis),
            ("chunk", 2, axis),
            ("tensor_split", 2, axis),
            ("unbind", axis),
        ]
    )
    return g.call(op, x, *args)


@recipe(3)
def index(g, x):
    axis = g.axis(x)
    bounds = (0, min(x.shape[axis], 2) or 1)
    op = one_of(
        g,
        "index_select index_fill index_add index_copy gather scatter scatter_add scatter_reduce "
        "slice_scatter select_scatter repeat_interleave",
    )
    if op == "repeat_interleave":
        return g.call(op, x, 2, g.pick([axis, None]))
    one = resized(x.shape, axis, 1)
    if op == "slice_scatter":
        return g.call(op, x, g.like(one, x.dtype), axis, 0, 1)
    if op == "select_scatter":
        del one[axis]
        return g.call(op, x, g.like(one, x.dtype), axis, 0)
    # One index a slice, since the order of two writes to one place is not defined.
    shape = [2 if op == "index_select" else 1] if op.startswith("index") else one
    indices = g.leaf(shape, torch.int64, bounds=bounds)
    if op in ("index_select", "gather", "index_fill"):
        return g.call(op, x, axis, indices, *[1] * (op == "index_fill"))
    how = ["amax"] * (op == "scatter_reduce")
    return g.call(op, x, axis, indices, g.like(one, x.dtype), *how, **exact)


@recipe(4)
def spread(g, x):
    op, axes = g.pick(["flip", "roll", "expand", "expand", "repeat", "tril", "triu"]), g.axes(x)
    leading = [g.pick([1, 2])] * g.one_in(3)
    if op == "expand":
        sizes = [g.pick([3, 1, -1]) if n == 1 else n for n in x.shape]
        return g.call(op, x, leading + g.sizes(sizes))
    if op == "repeat":
        return g.call(op, x, leading + [g.pick([1, 1, 2]) for _ in x.shape])
    if op == "roll":
        return g.call(op, x, *(([1], []) if g.one_in(4) else ([1, -1, 2, 1, 1][: len(axes)], axes)))
    return g.call(op, x, axes if op == "flip" else g.pick([0, 1]))


@recipe(3)
def pad(g, x):
    count = 1 + g.below(max(x.rank, 1))
    op = g.pick(["constant_pad_nd", "constant_pad_nd", "pad", "reflection", "replication"])
    if op == "constant_pad_nd":
        amounts = [g.pick([0, 0, 1, 2, -1]) for _ in range(2 * count)]
        return g.call(op, x, amounts, g.pick(NUMBERS))
    count = min(max(x.rank - 1 - g.below(2), 1), 3)
    amounts = [g.below(2) for _ in range(2 * count)]
    if op == "pad":
        return g.call(op, x, amounts, g.pick(["constant", "reflect", "replicate", "circular"]))
    return g.call(f"{op}_pad{count}d", x, amounts)


@recipe(2)
def factory(g, x):
    op = one_of(g, "full zeros ones empty new_full new_zeros new_ones new_empty empty_like")
    args = [x] * ("_" in op) + [g.sizes(x.shape)] * (op != "empty_like") + [1.5] * ("full" in op)
    made = g.call(op, *args)
    if "empty" in op:
        g.pool.pop()
        made = g.call("fill", made, 1)
    return g.call("add", x, made, **exact)


@recipe(4)
def norm(g, x):
    op = one_of(
        g,
        "layer_norm native_layer_norm rms_norm batch_norm _native_batch_norm_legit_no_training "
        "prelu _prelu_kernel group_norm",
    )
    if op.endswith(("layer_norm", "rms_norm")):
        shape = list(x.shape[-g.pick([1, 1, 2]) :])
        weights = [g.weight(shape, x.dtype) for _ in range(1 if op == "rms_norm" else 2)]
        return g.call(op, x, g.sizes(shape), *weights, 0.1, **rounded)
    channels = x.shape[1:2]
    if op == "_prelu_kernel":
        return g.call(op, x, g.broadcasting(x, x.dtype), **exact)
    if op == "prelu":
        return g.call(op, x, g.weight(g.pick([channels, (1,)]), x.dtype), **exact)
    if op == "group_norm":
        return g.call(op, x, 1, None, None, 0.1, **rounded)
    return batch_norm(g, x, op)


def batch_norm(g, x, op):
    g.pick([x] * (x.rank > 1 and 0 not in x.shape))
    weights = [g.weight(x.shape[1:2], x.dtype, bounds) for bounds in [(-2, 2)] * 3 + [(1, 2)]]
    rest = [False, 0.1, 1e-5, False] if op == "batch_norm" else [0.1, 1e-5]
    return g.call(op, x, *weights, *rest, **rounded)


@recipe(6)
def product(g, x):
    op = g.pick(["linear", "matmul", *{2: ["mm", "addmm"] * 2, 3: ["bmm"]}.get(x.rank, [])])
    inner, outer = g.pick(x.shape[-1:]), g.pick(g.extents)
    if op == "linear":
        bias = g.weight([outer], x.dtype) if g.one_in(2) else None
        return g.call(op, x, g.like([outer, inner], x.dtype), bias, **rounded)
    batch = x.shape[:-2] if op == "bmm" else x.shape[g.below(x.rank) : -2]
    other = g.like([*batch, inner, outer], x.dtype)
    if op == "addmm":
        bias = g.like(g.pick([[outer], [x.shape[0], outer], [x.shape[0], 1], []]), x.dtype)
        return g.call(op, bias, x, other, **g.pick([{}, {"alpha": 2, "beta": 0.5}]), **rounded)
    return g.call(op, x, other, **rounded)


@recipe(2)
def quantize(g, x):
    g.pick([x] * (x.dtype == torch.float32 and x.rank > 0 and 0 not in x.shape))
    if g.one_in(2):
        axis = g.below(x.rank)
        scales = g.weight([x.shape[axis]], torch.float32, (0.02, 0.1))
        kind, args = "channel", [scales, g.weight([x.shape[axis]], torch.int64), axis]
    else:
        kind, args = "tensor", [g.pick([0.05, 0.1]), g.pick([0, 3])]
    for op in ["quantize", "dequantize"] * g.pick([1, 2]):
        name = f"quantized_decomposed::{op}_per_{kind}"
        x = g.call(name, x, *args, -128, 127, torch.int8, **stepwise)
        x = permute(g, x, g.order(x.rank)) if kind == "tensor" and g.one_in(3) else x
    return x


@recipe(3)
def fusible(g, x):
    """What the fusions match, or nearly so."""
    call = functools.partial(g.call, **rounded)
    way = g.pick(["rms_norm", "silu", "gelu", "gelu_tanh", "cat", "attention"])
    if way == "silu":
        return call("mul", x, call("sigmoid", x))
    if way == "rms_norm":
        mean = call("mean", call("pow", x, g.pick([2, 2, 4])), [g.pick([-1, -1, 0])], True)
        scale = call("rsqrt", call("add", mean, 0.1, **g.pick([{}, {}, {"alpha": 2}])))
        return call("mul", g.weight(x.shape[-1:], x.dtype), call("mul", x, scale))
    if way == "cat":
        whole = g.call("cat", [x, g.like(x.shape, x.dtype)], g.axis(x))
        return call(g.pick(["sum", "amax", "amin", "prod"]), whole, is_smooth=False)
    if way == "attention":
        batch, heads, length, width = g.pick([x.shape] * (x.rank == 4 and 0 not in x.shape))
        axis = g.pick([2, 2, 1])
        sizes = [batch, heads, length, width]
        wide = g.call(
            "expand", g.call("unsqueeze", x, axis), g.sizes([*sizes[:axis], 2, *sizes[axis:]])
        )
        keys = view(g, wide, resized(sizes, 1, 2 * heads))
        return call("scaled_dot_product_attention", g.like(keys.shape, x.dtype), keys, keys)
    if way == "gelu":
        curve = call("erf", call("div", x, g.pick([math.sqrt(2), math.sqrt(2), 1.5])))
    else:
        cubic = call("add", x, call("mul", call("pow", x, 3.0), 0.044715))
        curve = call("tanh", call("mul", cubic, math.sqrt(2 / math.pi)))
    return call("mul", call("mul", x, 0.5), call("add", curve, 1.0))
