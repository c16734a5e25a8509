"""The built-in rules on values where a rewrite could change more than rounding."""

import math

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from rule_helpers import run, traced
from torch import nn

from rewrite_engine import optimize


def column(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).repeat(32)[:, None]


@pytest.mark.parametrize(
    ("reduce", "first", "second", "dtype"),
    [
        (torch.sum, [3000], [-3000], torch.float16),
        (torch.sum, [256, 1], [-256, 0], torch.bfloat16),
        (lambda x: x.sum(dtype=torch.float16), [3000], [-3000], torch.float32),
        (torch.prod, [2], [0.5], torch.float16),
        (torch.prod, [1, 1, 4], [0, 1, 1], torch.float16),
    ],
)
def test_a_part_of_a_cat_may_be_out_of_range(reduce, first, second, dtype):
    parts = column(*first, dtype=dtype), column(*second, dtype=dtype)
    found = run("fusion", lambda x, y: reduce(torch.cat([x, y], 1)), *parts)
    assert not found.report.rules["reduce_parts_of_cat"].kept


def assert_same_values_and_gradients(model, original, inputs):
    inputs = [x.requires_grad_() for x in inputs]
    outputs = model(*inputs), original(*inputs)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), inputs) for y in outputs))


@pytest.mark.parametrize("reduce", [torch.amax, torch.amin, torch.sum])
def test_gradients_of_a_reduced_cat_at_ties(reduce):
    def function(x, y):
        return reduce(torch.cat([x, y]))

    inputs = torch.ones(900), torch.ones(500)
    model = optimize(traced(function, *inputs), rules="fusion").model
    assert_same_values_and_gradients(model, function, inputs)


@pytest.mark.parametrize("heads", [1, 4])
@pytest.mark.parametrize("is_additive", [False, True])
def test_grouped_attention_keeps_its_mask(heads, is_additive):
    mask = torch.rand(2, heads, 5, 6) < 0.5
    mask[:, :, 0] = False
    if is_additive:
        mask = torch.zeros(mask.shape).masked_fill(~mask, -math.inf)

    def attend(q, k, v):
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        return F.scaled_dot_product_attention(q, k, v, mask)

    class Attention(nn.Module):
        forward = staticmethod(attend)

    inputs = tuple(torch.randn(2, n, length, 8) for n, length in [(4, 5), (2, 6), (2, 6)])
    result = optimize(Attention(), inputs, rules="fusion")
    assert result.report.rules["grouped_query_attention_interleaved"].kept
    assert_same_values_and_gradients(result.model, attend, inputs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_batch_norm_that_would_scale_weights_past_float16(dtype):
    model = nn.Sequential(nn.Conv2d(2, 2, 1, bias=False), nn.BatchNorm2d(2)).eval()
    nn.init.constant_(model[0].weight, 900)
    model[1].running_var.fill_(1e-4)
    model, x = model.to(dtype), (torch.rand(1, 2, 8, 8) / 100).to(dtype)
    result = optimize(model, x, rules="fusion")
    torch.testing.assert_close(result.model(x), model(x), rtol=0.03, atol=0)
    assert bool(result.report.rules["batch_norm_into_convolution"].kept) == (dtype != torch.float16)


@pytest.mark.parametrize("squares", [torch.float16, torch.float32])
def test_a_norm_whose_squares_pass_float16(squares):
    def norm(x):
        x = x.to(squares)
        return (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)).half()

    graph = run("fusion", norm, (300 + torch.rand(4, 8)).half()).graph
    assert ("rms_norm" in graph) == (squares == torch.float32)


@pytest.mark.parametrize(
    ("x", "zero", "low", "is_dropped"),
    [
        (torch.arange(-60.0, 60), 5, -128, True),
        (torch.full((40,), math.nan), 5, 1, False),
        (torch.arange(-60.0, 60, 3) - 2**24, 2**24, -128, False),
    ],
    ids=["ordinary", "NaN below the range", "a far zero point"],
)
def test_a_second_quantisation_goes_only_if_it_does_nothing(x, zero, low, is_dropped):
    ops, grid = torch.ops.quantized_decomposed, (0.011, zero, low, 127, torch.int8)

    def twice(x):
        once = ops.quantize_per_tensor(x, *grid)
        return ops.quantize_per_tensor(ops.dequantize_per_tensor(once, *grid), *grid)

    assert ("dequantize" not in run("layout", twice, x * 0.011).graph) == is_dropped
