"""Small models that are hard on a back end, and the ways to lower and run them."""

import functools
from collections import Counter

import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge, to_edge_transform_and_lower
from executorch.runtime import Runtime
from torch import nn

from benchmarks.models.edge import quantize


class Model(nn.Module):
    """A function of the input and of these layers and weights."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part if isinstance(part, nn.Module) else nn.Parameter(part))

    def forward(self, x):
        return self.function(self, x)


def nhwc(x):
    return x.permute(0, 2, 3, 1)


def nchw(x):
    return x.permute(0, 3, 1, 2)


def two_linears(m, x):
    return m.b(m.a(x).relu())


def linear_between_permutes(m, x):
    return m.a(x.transpose(0, 1)).relu().transpose(0, 1)


def attention(m, x):
    q, k, v = (f(x).view(2, 5, 2, 4).transpose(1, 2) for f in (m.q, m.k, m.v))
    weights = (q @ k.transpose(-1, -2) / 2.0).softmax(-1)
    return m.out((weights @ v).transpose(1, 2).reshape(2, 5, 8))


def shuffle(m, x):
    y = torch.cat([m.a(x), m.b(x)], 1)
    return m.c(y.view(1, 2, 4, 5, 6).transpose(1, 2).contiguous().view(1, 8, 5, 6))


def convnext(m, x):
    return x + m.scale * nchw(m.b(F.gelu(m.a(m.norm(nhwc(m.conv(x)))))))


def cancelling(m, x):
    y = nhwc(m.a(x))
    return m.b(nchw(y + y.relu()))


def staying(m, x):
    return m.b(nhwc(m.a(x)))


def biased(m, x):
    return nhwc(nchw(x) + m.bias)


def channel_softmax(m, x):
    return nchw(nhwc(x).softmax(-1))


def spatial_mean(m, x):
    y = nchw(x)
    return nhwc(y * y.mean((2, 3), keepdim=True))


def forked(m, x):
    """One permute of the convolution's result would do for the three that follow it."""
    y = m.a(x)
    return torch.cat([nhwc(y + y), nhwc(y * y), nhwc(y * m.scale)], 3)


def normed(m, x):
    return nhwc(m.slope(m.norm(nchw(x))))


def build(name):
    """The model, with no two weights alike, and its input."""
    linear, conv = nn.Linear, nn.Conv2d
    function, shape, parts = {
        "square": lambda: (two_linears, (4, 4), {"a": linear(4, 4), "b": linear(4, 4, False)}),
        "rank3": lambda: (two_linears, (2, 3, 4), {"a": linear(4, 6), "b": linear(6, 6, False)}),
        "rows": lambda: (linear_between_permutes, (2, 3, 4), {"a": linear(4, 4)}),
        "attention": lambda: (attention, (2, 5, 8), {n: linear(8, 8) for n in [*"qkv", "out"]}),
        "shuffle": lambda: (
            shuffle,
            (1, 3, 5, 6),
            {"a": conv(3, 4, 1), "b": conv(3, 4, 1), "c": conv(8, 2, 1)},
        ),
        "convnext": lambda: (
            convnext,
            (1, 4, 5, 6),
            {
                "conv": conv(4, 4, 3, padding=1, groups=4),
                "norm": nn.LayerNorm(4),
                "a": linear(4, 8),
                "b": linear(8, 4),
                "scale": torch.empty(4, 1, 1),
            },
        ),
        "cancelling": lambda: (cancelling, (1, 3, 5, 6), {"a": conv(3, 4, 1), "b": conv(4, 2, 1)}),
        "staying": lambda: (staying, (1, 3, 5, 6), {"a": conv(3, 4, 1), "b": linear(4, 4)}),
        "biased": lambda: (biased, (1, 4, 4, 4), {"bias": torch.empty(4, 4, 4)}),
        "softmax": lambda: (channel_softmax, (1, 3, 5, 6), {}),
        "forked": lambda: (
            forked,
            (1, 3, 5, 6),
            {"a": conv(3, 4, 1), "scale": torch.empty(4, 1, 1)},
        ),
        "normed": lambda: (normed, (1, 5, 6, 4), {"norm": nn.BatchNorm2d(4), "slope": nn.PReLU(4)}),
        "mean": lambda: (spatial_mean, (1, 5, 6, 4), {}),
    }[name]()
    model = Model(function, **parts).eval()
    for weight in model.parameters():
        nn.init.uniform_(weight, -0.7, 0.7)
    return model, torch.randn(shape)


@functools.cache
def exported(name, precision="float"):
    torch.manual_seed(0)
    model, x = build(name)
    if precision == "int8":
        model = quantize(model, (x,))
    return torch.export.export(model, (x,)), x


def in_one_call(program, passes, config=None):
    return to_edge_transform_and_lower(
        program, transform_passes=passes, partitioner=[XnnpackPartitioner()], compile_config=config
    )


def step_by_step(program, passes, config=None):
    return portable(program, passes, config).to_backend(XnnpackPartitioner())


def portable(program, passes, config=None):
    return to_edge(program, compile_config=config).transform(passes)


def ops(graph):
    """How often each op is called outside the delegates."""
    names = [n.target.__name__ for n in graph.nodes if hasattr(n.target, "_schema")]
    return Counter(name.split(".")[-2] for name in names)


def run(manager, *inputs):
    program = Runtime.get().load_program(manager.to_executorch().buffer)
    return program.load_method("forward").execute(inputs)[0].clone()
