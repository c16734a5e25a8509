"""The steps of a random ONNX graph. Each takes the drawing and floats, and gives floats."""

import copy

import numpy as np
import onnx
from onnx import helper

RECIPES = []


def recipe(weight=1):
    return lambda function: RECIPES.extend([function] * weight) or function


def some_axis(g, x):
    return g.random.randrange(-x.rank, x.rank)


def static_axis(g, x):
    axis = some_axis(g, x)
    g.require(x.shape[axis])
    return axis


@recipe(16)
def transpose(g, x):
    perm = g.random.sample(range(x.rank), x.rank)
    return g.op("Transpose", x, perm=perm if g.random.random() < 0.95 else None)


@recipe(4)
def merge_axes(g, x):
    g.require(x.rank > 1)
    axis, axes = g.random.randrange(x.rank - 1), [[a] for a in range(x.rank)]
    merged = g.random.choice([-1, [axis, axis + 1]])
    kept = [0] * axis if g.random.random() < 0.3 else axes[:axis]
    return g.op("Reshape", x, g.sizes(x, [*kept, merged, *axes[axis + 2 :]]))


@recipe(4)
def split_axis(g, x):
    axis, axes = g.random.randrange(x.rank), [[a] for a in range(x.rank)]
    pieces = g.random.choice([[2, -1], [-1, 2], [3, -1], [1, [axis]]])
    g.require(x.rank < 6)
    return g.op("Reshape", x, g.sizes(x, [*axes[:axis], *pieces, *axes[axis + 1 :]]))


@recipe(2)
def other_view(g, x):
    op, axis = g.random.choice(["Flatten", "Unsqueeze", "Squeeze"]), some_axis(g, x)
    return (
        g.op(op, x, axis=axis) if op == "Flatten" else g.op(op, x, axes=[axis], since=(13, "axes"))
    )


@recipe(5)
def unary(g, x):
    exact, rounded = ["Relu", "Neg", "Abs", "Identity", "Dropout"], ["Sigmoid", "Tanh", "Erf"]
    return g.op(op := g.random.choice(exact + rounded), x, is_exact=op in exact)


def partner(g, x):
    """Something that broadcasts against `x`."""
    alike = [y for y in g.pool if y.shape[-x.rank :] == x.shape[-y.rank :] and y is not x]
    if alike and g.random.random() < 0.6:
        return g.random.choice(alike)
    shape = [n if n and g.random.random() < 0.7 else 1 for n in x.shape]
    return g.floats(shape[g.random.randint(0, x.rank) :])


@recipe(6)
def binary(g, x):
    operands = g.random.sample([x, partner(g, x)], 2)
    return g.op(g.random.choice(["Add", "Sub", "Mul", "Max", "Sum"]), *operands)


@recipe(2)
def choose(g, x):
    g.require(x.is_exact)
    match g.random.randrange(3):
        case 0:
            return g.op("Where", g.op("Less", x, np.float32(0.3)), x, partner(g, x))
        case 1:
            return g.op("Clip", x, np.float32(-0.5), np.float32(0.7))
    return g.op("PRelu", x, g.floats([n or 1 for n in x.shape[g.random.randrange(x.rank) :]]))


@recipe(3)
def reduce(g, x):
    op = g.random.choice(["ReduceSum", "ReduceMean", "ReduceMax", "ReduceL2"])
    axes = g.random.sample(range(x.rank), g.random.randint(1, min(x.rank, 2)))
    axes = (
        [axis - x.rank * g.random.randrange(2) for axis in axes]
        if g.random.random() < 0.9
        else None
    )
    since = 13 if op == "ReduceSum" else 18, "axes"
    return g.op(op, x, axes=axes, keepdims=g.random.randrange(2), since=since, is_exact=False)


@recipe(3)
def along_an_axis(g, x):
    op, axis = (
        g.random.choice(["Softmax", "LogSoftmax", "CumSum", "ArgMax", "TopK"]),
        some_axis(g, x),
    )
    if op == "CumSum":
        return g.op(op, x, axis, reverse=g.random.randrange(2), is_exact=False)
    if op == "TopK":
        return g.op(op, x, [1], axis=axis, results=2)[0]
    if op == "ArgMax":
        g.require(x.is_exact)
        return g.op("Cast", g.op(op, x, axis=axis, keepdims=g.random.randrange(2)), to=1)
    return g.op(op, x, axis=axis, is_exact=False)


@recipe(3)
def concat(g, x):
    others = [y for y in g.pool if y.shape == x.shape]
    parts = [x, *g.random.choices(others, k=g.random.randrange(3))]
    return g.op("Concat", *parts, axis=some_axis(g, x))


@recipe(2)
def split(g, x):
    axis = some_axis(g, x)
    if x.shape[axis] and g.random.random() < 0.6:
        sizes = [1, x.shape[axis] - 1]
        return g.op("Split", x, axis=axis, split=sizes, since=(13, "split"), results=2)
    return g.op("Split", x, axis=axis, num_outputs=2 if g.opset >= 18 else None, results=2)


@recipe(3)
def cut(g, x):
    axis = some_axis(g, x)
    bounds = [(0, 1, 1), (1, 2**62, 1), (0, -1, 1), (0, 9, 2), (-1, -(2**62), -1), (-2, 2**62, 1)]
    start, end, step = ([n] for n in g.random.choice(bounds))
    if g.random.random() < 0.25:
        end = g.op("Div", g.op("Add", g.size(x, some_axis(g, x)), [1]), [2])
    return g.op("Slice", x, start, end, [axis], step)


@recipe(2)
def gather(g, x):
    axis = some_axis(g, x)
    if g.random.random() < 0.3 and None not in x.shape:
        return g.op("GatherElements", x, g.numbers.integers(0, x.shape[axis], x.shape), axis=axis)
    shape = g.random.choice([(), (3,), (2, 2)])
    return g.op(
        "Gather", x, np.asarray(g.numbers.integers(-1, x.shape[axis] or 1, shape)), axis=axis
    )


@recipe(2)
def pad(g, x):
    mode = g.random.choice(["constant", "reflect", "edge"])
    if g.random.random() < 0.2:
        return g.op("Pad", x, g.sizes(x, g.random.choices([0, 0, [some_axis(g, x)]], k=2 * x.rank)))
    if g.opset >= 18 and g.random.random() < 0.4:
        return g.op("Pad", x, [1, 0], None, [some_axis(g, x)], mode=mode)
    return g.op("Pad", x, g.random.choices([0, 0, 0, 1], k=2 * x.rank), np.float32(0.5), mode=mode)


@recipe(2)
def repeat(g, x):
    if g.random.random() < 0.4:
        return g.op("Tile", x, g.random.choices([1, 1, 2], k=x.rank))
    sizes = [g.random.choice([2, [some_axis(g, x)]]) if n == 1 else 1 for n in x.shape]
    return g.op("Expand", x, g.sizes(x, sizes))


@recipe(2)
def resize(g, x):
    scales = g.random.choice([[1, 1, 2, 2], [1, 2, 2, 1], g.random.choices([1, 2, 1.5], k=x.rank)])
    options = {"mode": g.random.choice(["nearest", "linear"]), "is_exact": False}
    options["coordinate_transformation_mode"] = g.random.choice(["asymmetric", "half_pixel"])
    empty = np.zeros(0, np.float32) if g.opset < 13 else None
    if g.random.random() < 0.5:
        return g.op("Resize", x, empty, np.array(scales, np.float32), **options)
    g.require(len(scales) == x.rank)
    sizes = g.op("Mul", g.op("Shape", x), list(map(int, scales)))
    return g.op("Resize", x, empty, empty, sizes, **options)


@recipe(4)
def product(g, x):
    g.require(x.rank > 1)
    if g.random.random() < 0.3:
        other = g.op("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
        return g.op("MatMul", *g.random.sample([x, other], 2), is_exact=False)
    if x.rank == 2 and g.random.random() < 0.7:
        a, b = g.random.randrange(2), g.random.randrange(2)
        g.require(depth := x.shape[1 - a])
        weights = g.floats([4, depth] if b else [depth, 4]), g.floats(g.random.choice([[4], []]))
        return g.op("Gemm", x, *weights, transA=a, transB=b, alpha=0.5, is_exact=False)
    g.require(x.shape[-1])
    shape = g.random.choice(
        [[x.shape[-1], 4], [x.shape[-1], 4], [x.shape[-1]], [1, x.shape[-1], 2]]
    )
    return g.op("MatMul", x, g.floats(shape), is_exact=False)


@recipe(4)
def image(g, x):
    g.require(x.rank in (3, 4) and x.shape[1])
    channels, spatial = x.shape[1], x.rank - 2
    window = {"kernel_shape": g.random.choices([1, 2, 3], k=spatial), "pads": [1] * 2 * spatial}
    window["strides"] = g.random.choices([1, 2], k=spatial)
    match g.random.randrange(7):
        case 0:
            weight = g.floats([channels, 2, *window["kernel_shape"]])
            return g.op("ConvTranspose", x, weight, **window, is_exact=False)
        case 1 | 2:
            group = g.random.choice([1, 1, 2, channels])
            g.require(channels % group == 0)
            count = g.random.choice([4, channels])
            weights = (
                g.floats([count, channels // group, *window["kernel_shape"]]),
                g.floats([count]),
            )
            return g.op("Conv", x, *weights, group=group, **window, is_exact=False)
        case 3:
            return g.op("MaxPool", x, **window, ceil_mode=g.random.randrange(2))
        case 4:
            return g.op("GlobalAveragePool", x, is_exact=False)
        case 5:
            return g.op("SpaceToDepth", x, blocksize=2)
    return g.op("DepthToSpace", x, blocksize=2, mode=g.random.choice(["DCR", "CRD"]))


@recipe(2)
def norm(g, x):
    g.require(x.rank > 1)
    if g.random.random() < 0.5:
        g.require(x.shape[1])
        statistics = [np.abs(g.floats(x.shape[1:2])) + 0.5 for _ in range(4)]
        return g.op("BatchNormalization", x, *statistics, is_exact=False)
    axis = g.random.choice([-1, -1, -2])
    g.require(None not in x.shape[axis:])
    weights = [g.floats(x.shape[axis:]) for _ in range(g.random.randint(1, 2))]
    return g.op("LayerNormalization", x, *weights, axis=axis, epsilon=0.1, is_exact=False)


@recipe(3)
def quantise(g, x):
    g.require(x.is_exact)
    scale, zero, options = np.float32(0.03), np.uint8(120), {}
    if g.opset >= 13 and g.random.random() < 0.6:
        axis = options["axis"] = static_axis(g, x)
        shape = [x.shape[axis]]
        if g.opset >= 21 and None not in x.shape and g.random.random() < 0.5:
            shape, options["block_size"] = x.shape, 2
            shape[axis] = (shape[axis] + 1) // 2
        scale = np.abs(g.floats(shape)) / 20 + 0.01
        zero = g.numbers.integers(100, 150, shape, np.uint8)
    integers = g.op("QuantizeLinear", x, scale, zero, **options)
    return g.op("DequantizeLinear", integers, scale, zero, **options)


@recipe(1)
def positives(g, x):
    """Their number is known only at run time."""
    g.require(x.is_exact)
    places = g.op("NonZero", g.op("Less", np.float32(0), x))
    return g.op("Cast", places, to=1)


@recipe(1)
def once_more(g, x):
    """The last node again."""
    g.require(
        g.nodes and g.nodes[-1].output == [x.name] and g.nodes[-1].op_type not in ("If", "Loop")
    )
    g.nodes.append(copy.deepcopy(g.nodes[-1]))
    g.nodes[-1].output[0] = g.name()
    return x._replace(name=g.nodes[-1].output[0])


@recipe(1)
def by_its_size(g, x):
    return g.op("Mul", x, g.op("Cast", g.size(x, some_axis(g, x)), to=1))


def sandwich(g, name, rank):
    """The nodes of a body, and its result: an op between two transposes that cancel."""
    perm, names = g.random.sample(range(rank), rank), [g.name() for _ in range(3)]
    return [
        helper.make_node("Transpose", [name], names[:1], perm=perm),
        helper.make_node(g.random.choice(["Neg", "Relu"]), names[:1], names[1:2]),
        helper.make_node("Transpose", names[1:2], names[2:], perm=np.argsort(perm).tolist()),
    ], names[2]


def any_shape(name, dtype=onnx.TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, None)


@recipe(1)
def branch(g, x):
    bodies = {}
    for key in ("then_branch", "else_branch"):
        nodes, result = sandwich(g, x.name, x.rank)
        bodies[key] = helper.make_graph(nodes, key, [], [any_shape(result)])
    condition = g.op("Less", g.size(x, some_axis(g, x)), [3])
    return g.op("If", condition, captured=[x], **bodies)


@recipe(1)
def loop(g, x):
    count, going, carried, still, result = (g.name() for _ in range(5))
    nodes, inner = sandwich(g, carried, x.rank)
    growing = helper.make_node("Concat", [inner, x.name], [result], axis=some_axis(g, x))
    nodes.append(g.random.choice([growing, helper.make_node("Add", [inner, x.name], [result])]))
    nodes.append(helper.make_node("Identity", [going], [still]))
    scalars = [(count, onnx.TensorProto.INT64), (going, onnx.TensorProto.BOOL)]
    inputs = [*(helper.make_tensor_value_info(*pair, []) for pair in scalars), any_shape(carried)]
    outputs = [any_shape(still, onnx.TensorProto.BOOL), any_shape(result)]
    return g.op(
        "Loop", 2, np.array(True), x, body=helper.make_graph(nodes, "body", inputs, outputs)
    )


@recipe(2)
def call(g, x):
    if not any(function.name == f"rank{x.rank}" for function in g.functions):
        name, (nodes, result) = f"rank{x.rank}", sandwich(g, "x", x.rank)
        opsets = [helper.make_opsetid("", g.opset)]
        g.functions.append(helper.make_function("own", name, ["x"], [result], nodes, opsets))
    return g.op(f"rank{x.rank}", x, domain="own")
