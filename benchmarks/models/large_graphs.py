"""FX graphs of ATen ops in any size, built directly: exporting 100,000 nodes would take an hour."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

aten = torch.ops.aten

Built = tuple[fx.GraphModule, tuple[torch.Tensor, ...]]

_NCHW = (1, 4, 6, 5)
_TO_NHWC = [0, 2, 3, 1]
_TO_NCHW = [0, 3, 1, 2]


class Builder:
    """Runs each op on small real tensors to learn its shape, which is faster than on fake ones."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._graph = fx.Graph()
        self._mode = FakeTensorMode()
        self._random = torch.Generator().manual_seed(0)
        self._values: dict[fx.Node, torch.Tensor] = {}
        self._weights: dict[str, torch.nn.Parameter] = {}
        example = torch.randn(shape, generator=self._random)
        self.input = self._record(self._graph.placeholder("x"), example)

    def __len__(self) -> int:
        return len(self._values)

    def __call__(self, op: Any, *args: Any) -> fx.Node:
        value = op(*fx.map_arg(args, self._values.__getitem__))
        return self._record(self._graph.call_function(op, args), value)

    def weight(self, *shape: int) -> fx.Node:
        name = f"weight_{len(self._weights)}"
        value = torch.randn(shape, generator=self._random) / shape[-1]
        self._weights[name] = torch.nn.Parameter(value, requires_grad=False)
        return self._record(self._graph.create_node("get_attr", name), value)

    def permute(self, x: fx.Node, order: list[int]) -> fx.Node:
        return self(aten.permute.default, x, order)

    def finish(self, result: fx.Node) -> Built:
        self._graph.output((result,))
        return fx.GraphModule(self._weights, self._graph), (self._values[self.input],)

    def _record(self, node: fx.Node, value: torch.Tensor) -> fx.Node:
        self._values[node] = value
        meta = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
        node.meta["val"] = FakeTensor(self._mode, meta, value.device)
        return node


def residual_chain(nodes: int) -> Built:
    """Residual blocks on NHWC data, each with an NCHW convolution inside."""
    g = Builder(_NCHW)
    x = g.permute(g.input, _TO_NHWC)
    while len(g) < nodes:
        y = g(aten.conv2d.default, g.permute(x, _TO_NCHW), g.weight(4, 4, 1, 1))
        y = g(aten.relu.default, g.permute(y, _TO_NHWC))
        x = g(aten.tanh.default, g(aten.add.Tensor, x, y))
    return g.finish(g.permute(x, _TO_NCHW))


def pointwise_chain(nodes: int) -> Built:
    """Two permutes that cancel, with the whole graph between them."""
    g = Builder(_NCHW)
    x = g.permute(g.input, _TO_NHWC)
    ops = (aten.sin.default, aten.neg.default, aten.tanh.default)
    while len(g) < nodes - 2:
        x = g(ops[len(g) % len(ops)], x)
    return g.finish(g.permute(x, _TO_NCHW))


def wide_cat(nodes: int) -> Built:
    """One `cat` of a permuted part for every two nodes."""
    g = Builder(_NCHW)
    x, parts = g.input, []
    while len(g) < nodes:
        x = g(aten.sin.default, x)
        parts.append(g.permute(x, _TO_NHWC))
    return g.finish(g.permute(g(aten.cat.default, parts, 3), _TO_NCHW))


def many_users(nodes: int) -> Built:
    """One permuted value that a third of the nodes read."""
    g = Builder(_NCHW)
    shared, total = g.permute(g.input, _TO_NHWC), g.input
    while len(g) < nodes:
        # The factors differ so that the users cannot be merged into one.
        user = g(aten.mul.Tensor, shared, 1 / len(g))
        total = g(aten.add.Tensor, total, g.permute(user, _TO_NCHW))
    return g.finish(total)


def transformer(nodes: int) -> Built:
    tokens, heads, depth = 5, 3, 4
    width = heads * depth
    g = Builder((1, tokens, width))

    def linear(x: fx.Node) -> fx.Node:
        return g(aten.linear.default, x, g.weight(width, width))

    def split_heads(x: fx.Node) -> fx.Node:
        return g.permute(g(aten.view.default, linear(x), [1, tokens, heads, depth]), [0, 2, 1, 3])

    def add_and_norm(x: fx.Node, y: fx.Node) -> fx.Node:
        return g(aten.layer_norm.default, g(aten.add.Tensor, x, y), [width])

    x = g.input
    while len(g) < nodes:
        query, key, value = split_heads(x), split_heads(x), split_heads(x)
        scores = g(aten.matmul.default, query, g.permute(key, [0, 1, 3, 2]))
        mixed = g(aten.matmul.default, g(aten._softmax.default, scores, -1, False), value)
        merged = g(aten.reshape.default, g.permute(mixed, [0, 2, 1, 3]), [1, tokens, width])
        x = add_and_norm(x, linear(merged))
        x = add_and_norm(x, linear(g(aten.gelu.default, linear(x))))
    return g.finish(x)


def ladder(rank: int, rungs: int = 12) -> Built:
    """`x + permute(x)` with a swap and a rotation in turn, which between them give every order."""
    g = Builder((3,) * rank)
    orders = ([1, 0, *range(2, rank)], [*range(1, rank), 0])
    x = g.input
    for rung in range(rungs):
        x = g(aten.add.Tensor, x, g.permute(x, orders[rung % 2]))
    return g.finish(x)


def long_sum(leaves: int = 40) -> Built:
    """A sum with exponentially many orders, then a pair of permutes that must still be removed."""
    g = Builder(_NCHW)
    leaf = total = g.input
    for _ in range(leaves - 1):
        leaf = g(aten.sin.default, leaf)
        total = g(aten.add.Tensor, total, leaf)
    return g.finish(g.permute(g(aten.relu.default, g.permute(total, _TO_NHWC)), _TO_NCHW))


KINDS: dict[str, Callable[[int], Built]] = {
    "residual": residual_chain,
    "pointwise": pointwise_chain,
    "cat": wide_cat,
    "users": many_users,
    "transformer": transformer,
}
