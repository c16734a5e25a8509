"""Recipes for what is more than values: writes, draws, strides, and ops that no rule knows."""

import math

import torch

from fuzzing.recipes import exact, one_of, recipe, rounded, steep, stepwise, view


@recipe(4)
def write(g, x):
    target = g.pick([x, x, g.pick(g.pool)])
    if target.rank and g.one_in(3):
        target = g.call("select", target, g.axis(target), 0)
    # Index tensors must stay in range, and a write to overlapping memory has no one meaning.
    is_whole = 0 not in g.data[target.index].stride()
    g.pick([x] * (is_whole and target.dtype.is_floating_point))
    op = g.pick(["relu_", "add_", "mul_", "add_", "copy_", "pow_", "fuzzing::halve_"])
    args = {"relu_": [], "pow_": [2], "fuzzing::halve_": []}.get(op)
    args = [g.leaf(target.shape[g.below(2) :], target.dtype)] if args is None else args
    written = g.call(op, target, *args, **exact)
    return g.pick([written, x])


@recipe(3)
def opaque(g, x):
    way = g.pick(["custom", "random", "as_strided", "bits", "check", "diagonal", "unfold"])
    if way == "custom":
        return g.call("fuzzing::running_sum", x, **exact)
    if way == "random":
        draws = [g.call("rand_like", x, **exact) for _ in range(2)]
        return g.call("add", x, g.call("sub", *draws, **exact), **exact)
    if way == "as_strided":
        g.pick([x] * (math.prod(x.shape) >= 4 and g.data[x.index].is_contiguous()))
        return g.call("as_strided", x, [2, 2], [1, 2])
    if way == "bits":
        return g.call("view", x, g.pick([torch.int32, torch.int16]), is_smooth=False)
    if way == "check":
        g.call("_assert_tensor_metadata", x, dtype=x.dtype)
        return x
    return g.call(way, x, *([0, 0, -1] if way == "diagonal" else [g.axis(x), 2, 2]))


@recipe(3)
def snapshot(g, x):
    """A copy that is taken before a write, perhaps to another input, and is read after it."""
    source = g.pick([x, g.leaf(x.shape, x.dtype, "input")])
    copy = g.call("clone", source)
    write(g, g.pick([x, g.leaf(x.shape, x.dtype, g.pick(["input", "buffer"]))]))
    return g.call("add", copy, source, **exact) if g.one_in(2) else g.call("neg", copy, **exact)


@recipe(3)
def twins(g, x):
    """Two calls that differ only in their axes, which mean something else than they seem to."""
    op = one_of(g, "select_backward linalg_matrix_norm linalg_vecdot diag_embed roll rot90")
    g.pick([x] * (x.rank > 1 and 0 not in x.shape))
    first, second = g.order(x.rank)[:2]
    row = g.call("select", x, 0, 0)
    if op == "select_backward":
        g.pick([x] * (len(set(x.shape)) == 1))
        calls = [(row, g.sizes(x.shape), axis, 0) for axis in (0, x.rank - 1)]
    elif op == "linalg_vecdot":
        return _both(g, [g.call(op, row, x, dim=axis, **rounded) for axis in (0, x.rank - 1)])
    elif op == "diag_embed":
        calls = [(x, 1, first, second), (x, 1, second, first)]
    else:
        amount = {"linalg_matrix_norm": 1, "roll": [1, 2], "rot90": 1}[op]
        calls = [(x, amount, [first, second]), (x, amount, [second, first])]
    how = rounded if op == "linalg_matrix_norm" else {}
    return _both(g, [g.call(op, *args, **how) for args in calls])


def _both(g, results):
    first, second = (g.call("flatten", result) for result in results)
    return g.call("cat", [first, second])


@recipe(4)
def misjudged(g, x):
    """Ops about whose strides fake tensors are wrong, between a copy and what may count on it."""
    op = one_of(g, "copysign roll max_pool3d group_norm div logical_and xlogy")
    x = g.call("contiguous", x)
    if op == "roll":
        y = g.call(op, x, [1], [g.axis(x)])
    elif op == "max_pool3d":
        y = g.call(op, x, [1, 1, 1], **stepwise)
    elif op == "group_norm":
        y = g.call(op, x, 1, None, None, 0.1, **rounded)
    else:
        mode = {"rounding_mode": "floor"} if op == "div" else {}
        y = g.call(op, x, g.leaf(x.shape[-1:], x.dtype, bounds=(1, 2)), **mode, **steep)
    return view(g, y, [math.prod(y.shape)]) if g.one_in(2) else y


@recipe(2)
def oddities(g, x):
    way = g.pick(["randperm", "conjugate", "dropout", "saved"])
    if way == "randperm":
        g.pick([x] * (x.rank > 0 and x.shape[0] % 7 > 0))
        return g.call("index_select", x, 0, g.call("randperm", x.shape[0]))
    if way == "dropout":
        return g.call("dropout", x, 0.5, True, **exact)
    if way == "saved":
        return g.call("clone", g.call(one_of(g, "exp sigmoid tanh"), x, **rounded))
    g.pick([x] * (x.dtype == torch.float32))
    conjugate = g.call("clone", g.call("conj", g.call("complex", x, x)))
    return g.call("view_as_real", conjugate, **exact)


@recipe(2)
def flattened_copy(g, x):
    """A view that is legal for any strides, because of the copy before it."""
    copy = g.call("clone", x, memory_format=torch.contiguous_format)
    return g.call("neg", g.call("view", copy, [-1] if math.prod(x.shape) else [0]), **exact)


@recipe(2)
def tied(g, x):
    """One parameter, read in two layouts."""
    dims = g.order(x.rank)
    back = sorted(range(x.rank), key=dims.__getitem__)
    w = g.weight([x.shape[axis] for axis in dims], x.dtype)
    moved = g.call("permute", g.call("mul", g.call("permute", x, dims), w, **exact), back)
    return g.call("add", moved, g.call("sum", w, **rounded), **rounded)
