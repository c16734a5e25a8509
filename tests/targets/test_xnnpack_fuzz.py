"""Random stacks of layers, in the real runtime. FUZZ_EXAMPLES and FUZZ_SEED make a long run."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn

from benchmarks.measure import disagreement
from rewrite_engine.frontends.executorch import rewrite_and_lower
from rewrite_engine.frontends.executorch.running import Loaded

FIRST = int(os.environ.get("FUZZ_SEED", "0"))
COUNT = max(int(os.environ.get("FUZZ_EXAMPLES", "100")) // 100, 1)


def layers(r, shape):
    """Makers of a module or a function. One that does not fit the shape is passed over."""
    rank, c = len(shape), shape[min(1, len(shape) - 1)]
    d, order = r.randrange(-rank, rank), r.sample(range(rank), rank)
    axes, keeps, k = order[: r.randint(1, 2)], r.random() < 0.7, r.randint(1, 3)
    constant = torch.randn([r.choice([1, n]) for n in shape[r.randrange(rank) :]])
    size, pad = (r.randint(3, 9), r.randint(5, 9)), (r.randint(0, 4), r.randint(0, 4))
    return [
        lambda: nn.Conv2d(c, r.choice([4, 8, 12]), k, padding=k // 2),
        lambda: nn.Conv2d(c, 8, 1),
        lambda: nn.Conv2d(c, c, size, r.randint(1, 2), pad, r.choice([1, 1, 2]), c),
        lambda: nn.Conv1d(c, c, 31, padding=15, groups=c),
        lambda: nn.Linear(shape[-1], r.choice([6, 16])),
        lambda: nn.LayerNorm(shape[-r.randint(1, 2) :], elementwise_affine=keeps),
        lambda: nn.GroupNorm(r.choice([1, 2, c]), c, affine=keeps),
        lambda: nn.BatchNorm2d(c),
        lambda: nn.AvgPool2d(3, k, 1),
        lambda: nn.MaxPool2d(2),
        lambda: nn.Upsample(scale_factor=2.0, mode=r.choice(["nearest", "bilinear"])),
        lambda: r.choice([nn.ReLU(), nn.Tanh(), nn.SiLU(), nn.GELU(), nn.ELU(), nn.Softmax(d)]),
        lambda: lambda x: F.scaled_dot_product_attention(x, x.sin(), x, is_causal=keeps),
        lambda: lambda x: x.mean(axes, keeps),
        lambda: lambda x: x - x.sum(axes, True).expand_as(x) / 8,
        lambda: lambda x: x * (x**2.0).mean(d, True).add(1).rsqrt(),
        lambda: lambda x: torch.cat(x.split(k + 1, d)[::-1], d),
        lambda: lambda x: x.roll(k, d),
        lambda: lambda x: torch.ops.aten.slice(x, d, k - 1, None, 2),
        lambda: lambda x: x + x.select(d, -k).unsqueeze(d),
        lambda: lambda x: x.permute(order),
        lambda: lambda x: x.transpose(d, -1),
        lambda: lambda x: x.flatten(-2),
        lambda: lambda x: x.unflatten(d, (2, -1)),
        lambda: lambda x: x * constant.cos() + constant,
        lambda: lambda x: F.pad(x, (k, 0, 0, 1)),
    ]


class Stack(nn.Module):
    def __init__(self, r, x):
        super().__init__()
        self.steps, self.parts = [], nn.ModuleList()
        while len(self.steps) < 7:
            try:
                step = r.choice(layers(r, x.shape))()
                y = (step.eval() if isinstance(step, nn.Module) else step)(x)
            except (RuntimeError, ValueError, IndexError):
                continue
            if x.dim() != 4 and type(step).__name__.endswith("2d"):
                continue  # The delegate fails on an image without a batch.
            if 2 <= y.dim() <= 5 and 64 <= y.numel() <= 40_000 and y.std() > 1e-2:
                x = y.detach()
                self.steps.append(step)
                self.parts.extend([step] * isinstance(step, nn.Module))
        self.tap = r.randrange(len(self.steps))

    def forward(self, x):
        values = [x := step(x) for step in self.steps]
        return x.sin(), values[self.tap].cos()


def fault(lower, model, x, partitioners):
    try:
        program = lower(torch.export.export(model, (x,)), partitioner=partitioners)
        found = Loaded(program.to_executorch().buffer, [x]).run()
    except Exception as error:
        return repr(error.__cause__ or error)
    with torch.no_grad():
        return disagreement(found, model(x), 2e-3)


@pytest.mark.fuzz
@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_what_stock_gets_right_stays_right(seed):
    torch.manual_seed(seed)
    r = random.Random(seed)
    x = torch.randn(r.randint(1, 2), r.choice([4, 8]), r.choice([12, 16]), r.choice([8, 16, 20]))
    model, partitioners = Stack(r, x), [XnnpackPartitioner()] * (seed % 8 != 7)
    ours = fault(rewrite_and_lower, model, x, partitioners)
    assert not ours or fault(to_edge_transform_and_lower, model, x, partitioners), ours
