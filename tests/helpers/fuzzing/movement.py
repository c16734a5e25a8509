"""Recipes for data movement other than permutes, and for the ops that take it in."""

import itertools

import torch

from fuzzing.recipes import (
    batch_norm,
    cut,
    exact,
    norm,
    one_of,
    permute,
    product,
    quantize,
    recipe,
    rounded,
    stepwise,
    view,
)


def require(g, condition):
    g.pick([None] * bool(condition))


def spatial_rank(g, x):
    require(g, x.rank in (3, 4, 5) and 0 not in x.shape)
    return x.rank - 2


def shuffle(g, x, axis, groups):
    axis %= x.rank
    split = view(g, x, [*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]])
    return view(g, g.call("transpose", split, axis, axis + 1), x.shape)


def factors(size):
    return [n for n in range(2, size) if not size % n]


@recipe(4)
def convolution(g, x):
    spatial, channels = spatial_rank(g, x), x.shape[1]
    groups = g.pick([1, 1, channels, *factors(channels)])
    outer = groups * g.pick([1, 1, 2, 4, 6])
    is_transposed, is_single = g.one_in(5), g.one_in(3)
    kernel, stride, padding = (
        [sizes[0] if is_single else g.pick(sizes) for _ in range(spatial)]
        for sizes in ([1, 2, 2], [1, 1, 2], [0, 0, 1])
    )
    sides = [channels, outer // groups] if is_transposed else [outer, channels // groups]
    weight = g.weight([*sides, *kernel], x.dtype, (-0.5, 0.5))
    args = x, weight, g.weight([outer], x.dtype) if g.one_in(2) else None, stride, padding
    ones, zeros = [1] * spatial, [0] * spatial
    if g.one_in(3):
        y = g.call("convolution", *args, ones, is_transposed, zeros, groups, **rounded)
    elif is_transposed:
        y = g.call(f"conv_transpose{spatial}d", *args, zeros, groups, **rounded)
    else:
        y = g.call(f"conv{spatial}d", *args, ones, groups, **rounded)
    norms = ["batch_norm", "_native_batch_norm_legit_no_training"]
    return batch_norm(g, y, g.pick(norms)) if g.one_in(3) else y


@recipe(4)
def pool(g, x):
    n = spatial_rank(g, x)
    sizes = [g.pick([1, 2, 2, size]) for size in x.shape[2:]]
    op = one_of(g, "avg max indices adaptive _adaptive nearest smooth")
    if op.endswith("adaptive"):
        require(g, op == "adaptive" or n > 1)
        return g.call(f"{op}_avg_pool{n}d", x, g.pick([sizes, [1] * n]), **rounded)
    if op in ("nearest", "smooth"):
        kinds = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][n - 1]
        name, corners = ("nearest", []) if op == "nearest" else (g.pick(kinds), [g.one_in(2)])
        wanted, scales = g.pick([(sizes, None), (None, [g.pick([1.0, 2.0, 1.5]) for _ in sizes])])
        return g.call(f"upsample_{name}{n}d", x, wanted, *corners, scales, **rounded)
    args = (
        x,
        sizes,
        g.pick([[], [g.pick([1, 2]) for _ in sizes]]),
        [g.below(k // 2 + 1) for k in sizes],
    )
    if op == "avg":
        return g.call(f"avg_pool{n}d", *args, g.one_in(3), g.one_in(2), **rounded)
    require(g, op == "max" or n > 1)
    return g.call(f"max_pool{n}d{'_with_indices' * (op == 'indices')}", *args, **stepwise)


@recipe(1)
def group_norm(g, x):
    require(g, x.rank > 1 and 0 not in x.shape)
    weights = [g.weight(x.shape[1:2], x.dtype) for _ in range(2)]
    sizes = g.sizes([*x.shape[:2], torch.Size(x.shape[2:]).numel()])
    x = g.call("clone", x, memory_format=torch.contiguous_format)
    return g.call("native_group_norm", x, *weights, *sizes, 1, 0.1, **rounded)


@recipe(5)
def between_shuffles(g, x):
    require(g, x.rank > 1)
    axis, step = g.pick([(-1, product), (-1, norm), (1, convolution), (1, norm), (1, pool)])
    step = quantize if g.one_in(10) else step
    if factors(x.shape[axis]) and not g.one_in(4):
        x = shuffle(g, x, axis, g.pick(factors(x.shape[axis])))
    y = step(g, x)
    return shuffle(g, y, axis, g.pick(factors(y.shape[axis]))) if y.rank > 1 else y


@recipe(2)
def pixels(g, x):
    return g.call(one_of(g, "pixel_shuffle pixel_unshuffle channel_shuffle"), x, 2)


@recipe(5)
def cuts_joined(g, x):
    parts = [x]
    for _ in range(g.pick([1, 1, 2])):
        axis = g.axis(x)
        n = x.shape[axis]
        halves, steps = [(0, n // 2, 1), (n // 2, n, 1)], [(0, n, 2), (1, n, 2)]
        ranges = g.pick([halves, halves[::-1], steps, [(i, i + 1, 1) for i in range(min(n, 3))]])
        parts = [g.call("slice", part, axis, *own) for own in ranges for part in parts]
        require(g, parts)
    if g.one_in(3):
        dims = g.order(x.rank)
        parts = [permute(g, part, dims) for part in parts]
    axis = axis if g.one_in(2) else g.axis(x)
    if g.one_in(4):
        parts.insert(g.below(len(parts)), g.like(parts[0].shape, x.dtype))
    if g.one_in(4):
        parts[:2] = [g.call("cat", parts[:2], axis)]
    whole = g.call(g.pick(["cat", "cat", "stack"]), parts, axis)
    return cut(g, whole) if g.one_in(3) else whole


@recipe(3)
def cut_of_features(g, x):
    y = g.pick([product, convolution])(g, x)
    y = g.call("relu", y, **exact) if g.one_in(3) else y
    whole = g.call("chunk", y, 2, g.pick([1, -1]))
    return cut(g, whole) if g.one_in(4) else whole


@recipe(3)
def gathers(g, x):
    for _ in range(g.pick([1, 2, 2, 3])):
        axis = g.axis(x)
        n = x.shape[axis]
        if g.one_in(3):
            x = g.call("roll", x, [g.pick([1, -1, n])], [axis])
        else:
            turned = g.call("add", g.call("arange", n), g.pick([1, n - 1]), **exact)
            index = g.call("fmod", turned, n, **exact)
            index = g.leaf([n], torch.int64, bounds=(0, n)) if g.one_in(3) else index
            x = g.call("index_select", x, axis, index)
    return x


@recipe(3)
def look_up(g, x):
    require(g, x.rank and 0 not in x.shape)
    if g.one_in(2):
        ids = g.call("to", g.call("gt", x, 0, **stepwise), dtype=torch.int64)
        return g.call("embedding", g.weight([2, g.pick([3, 4, 6])], torch.float32), ids)
    first = g.below(x.rank)
    count = 1 + g.below(min(2, x.rank - first))
    shapes = [g.pick([[2], [2], [4], [2, 1], [2, 2]]) for _ in range(count)]
    indices = [g.leaf(shape, torch.int64, bounds=(-1, 1)) for shape in shapes]
    indices[1:1] = [None] * (count > 1 and g.one_in(4))
    return g.call("index", x, [None] * first + indices)


@recipe(2)
def einsum(g, x):
    own = "abcdef"[: x.rank]
    other = "".join(own[i] for i in g.order(x.rank)[: g.below(3)]) + "z"
    sizes = dict(zip(own, x.shape, strict=True), z=g.pick(g.extents))
    kept = [letter for letter in own + "z" if letter not in other[:-1] or g.one_in(3)]
    result = "->" + "".join(kept[i] for i in g.order(len(kept))) if len(kept) < 6 else ""
    equation = f"{own},{other}{result * (not g.one_in(5))}"
    if x.rank and own[0] not in other and g.one_in(3):
        equation = equation.replace(own[0], "...")
    return g.call("einsum", equation, [x, g.like([sizes[c] for c in other], x.dtype)], **rounded)


@recipe(2)
def batched(g, x):
    require(g, x.rank in (3, 4) and 0 not in x.shape)
    if x.rank == 3 and g.one_in(2):
        weight = g.weight([x.shape[2], 3], x.dtype)
        copies = g.call("expand", weight, g.sizes([x.shape[0], *weight.shape]))
        return g.call("bmm", x, copies, **rounded)
    keys, values = (g.like(x.shape, x.dtype) for _ in range(2))
    rows = [*x.shape[:-1], x.shape[-2]]
    mask = g.like(rows[g.below(x.rank - 1) :], x.dtype) if g.one_in(3) else None
    return g.call("scaled_dot_product_attention", x, keys, values, mask, **rounded)


@recipe(2)
def work_on_weights(g, x):
    shape = x.shape[g.below(x.rank + 1) :]
    weight = g.leaf(shape, x.dtype, g.pick(["buffer", "parameter"]))
    for _ in itertools.repeat(None, g.pick([1, 2])):
        op = one_of(g, "neg flip cumsum expand")
        args = {"flip": [[-1]], "cumsum": [-1], "expand": [g.sizes(x.shape)]}.get(op, [])
        weight = g.call(op, weight, *args, **rounded)
    return g.call("add", x, weight, **exact)
