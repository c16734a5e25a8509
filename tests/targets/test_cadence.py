"""The Cadence back end's ops against its reference kernels, and the pass among its passes."""

import typing

import executorch.backends.cadence.aot.ops_registrations
import executorch.backends.cadence.aot.ref_implementations  # noqa: F401
import pytest
import torch
import typing_extensions
from back_end_ops import described_ops, integers, permuted_sizes, permutes_left
from optimizing import Function
from torch import nn

from rewrite_engine.frontends.executorch import RewritePass

ops = torch.ops.cadence
HALF = 1 << 30
SIGNS = {"8s": torch.int8, "8u": torch.uint8}
KINDS = {"": torch.int8} | {
    f"_asym{name}": dtype
    for name, dtype in (
        SIGNS | {"16s": torch.int16, "16u": torch.uint16, "32s": torch.int32}
    ).items()
}
WEIGHT, BIAS = torch.arange(20).view(4, 5), torch.arange(4, dtype=torch.int32)
GAIN = torch.linspace(0.5, 2, 5)


def quantizing(name, dtype):
    return lambda x, y: getattr(ops, name)(x, 0.05, 3, 0, 127, dtype)


def dequantizing(name, dtype):
    return lambda x, y: getattr(ops, name)(x.to(dtype), 0.05, 3, 0, 127, dtype)


def relu(name, dtype):
    return lambda x, y: getattr(ops, name).per_tensor(x.to(dtype), 40, 2, -HALF, 1)


def binary(name, dtype):
    op = getattr(ops, name).per_tensor
    return lambda x, y: op(x.to(dtype), 0.1, 1, y[:, :1].to(dtype), 0.2, 2, 2.0, 3)


def linear(name, dtype):
    op, weight = getattr(ops, name).per_tensor, WEIGHT.to(dtype)
    return lambda x: op(x.to(dtype), weight, BIAS, 1, 0, -HALF, -6, 2, None)


def variants(make, name, suffixes):
    """The op, and those that the back end puts in its place once it knows the types."""
    return {name + suffix: make(name + suffix, dtype) for suffix, dtype in suffixes.items()}


UNARY = {"": torch.int8} | {f"_asym{s}_asym{s}": dtype for s, dtype in SIGNS.items()}
BINARY = {"": torch.int8} | {f"_asym{s}xasym{s}_asym{s}": dtype for s, dtype in SIGNS.items()}
POINTWISE = {
    **variants(quantizing, "quantize_per_tensor", KINDS),
    **variants(dequantizing, "dequantize_per_tensor", KINDS),
    **variants(relu, "quantized_relu", UNARY),
    **variants(binary, "quantized_add", BINARY),
    "quantized_mul": binary("quantized_mul", torch.int8),
    "requantize": lambda x, y: ops.requantize.per_tensor(x, 0.1, 1, 0.2, 2, torch.uint8),
    "where_Scalar": lambda x, y: ops.where_Scalar(x > y, 1.0, 2.0),
}
ON_ROWS = {
    **variants(linear, "quantized_linear", BINARY),
    "quantized_layer_norm": lambda x: ops.quantized_layer_norm.per_tensor(
        x, 0.1, 1, [5], GAIN, GAIN, 1e-5, 0.05, 2
    ),
    "_softmax_f32_f32": lambda x: ops._softmax_f32_f32(x / 17, -1),
}


def test_every_description_has_a_case(tmp_path):
    assert described_ops("cadence", tmp_path) == {*POINTWISE, *ON_ROWS}


@pytest.mark.parametrize("name", POINTWISE)
def test_a_pointwise_op_takes_any_layout(name):
    x, y = integers(2, 3, 3, 5), integers(2, 3, 3, 5)
    x = x / 17 if name.startswith("quantize_") else x
    assert permutes_left(POINTWISE[name], (0, 2, 3, 1), x, y) == 0


@pytest.mark.parametrize("name", ON_ROWS)
def test_an_op_on_rows_keeps_its_last_axis(name):
    assert permutes_left(ON_ROWS[name], (1, 2, 0, 3), integers(2, 3, 3, 5)) == 0
    assert permutes_left(ON_ROWS[name], (0, 2, 3, 1), integers(2, 5, 3, 5)) == 2


def test_scales_that_are_tensors_stay_as_they_are():
    scale, zero = torch.tensor([0.1]), torch.tensor([1], dtype=torch.int32)

    def add(x, y):
        return ops.quantized_add(x, scale, zero, y, scale, zero, 0.3, 2)

    assert permutes_left(add, (1, 2, 0), integers(2, 3, 4), integers(2, 3, 4)) == 0


REPLACED = (
    "FuseCascadedTransposeOrPermuteOps",
    "FuseTransposeOrPermuteOpPairsPass",
    "MovePermuteAfterConcat",
    "RemovePermuteBeforeMeanPass",
    "RemovePermutesAroundElementwiseOps",
)


def residual_then_tokens(m, x):
    y = m.a(x).relu()
    return m.linear((y + m.b(y)).flatten(2).transpose(1, 2)).softmax(-1)


def test_the_pass_in_place_of_the_back_ends_own(monkeypatch):
    # The back end's passes are written for Python 3.12.
    monkeypatch.setattr(typing, "override", typing_extensions.override, raising=False)
    from executorch.backends.cadence.aot import compiler, passes

    layers = {
        "a": nn.Conv2d(3, 4, 3),
        "b": nn.Conv2d(4, 4, 3, padding=1),
        "linear": nn.Linear(4, 6),
    }
    x = torch.randn(1, 3, 7, 8)
    quantized = compiler.quantize_pt2(Function(residual_then_tokens, **layers).eval(), (x,))
    stock = passes.get_passes("default")
    others = [kind() for kind in stock if kind.__name__ not in REPLACED]
    theirs, ours = (
        compiler._lower_ep_to_edge(quantized).transform(chosen).exported_program()
        for chosen in ([kind() for kind in stock], [*others, RewritePass(target="cadence")])
    )
    torch.testing.assert_close(ours.module()(x), theirs.module()(x))
    assert len(permuted_sizes(ours)) <= len(permuted_sizes(theirs))
    assert sum(permuted_sizes(ours)) < sum(permuted_sizes(theirs))
