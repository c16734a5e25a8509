"""The Cortex-M back end's ops against its reference kernels, and the pass in its pass manager."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from back_end_ops import described_ops, integers, permuted_sizes, permutes_left
from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager
from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer
from executorch.exir import to_edge
from graphs import optimized
from optimizing import Function, nodes_of
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from rewrite_engine.frontends.executorch import RewritePass

ops = torch.ops.cortex_m
HALF = 1 << 30
INT8 = (0.05, 3, -128, 127, torch.int8)
TABLE = (torch.arange(256) * 37 % 256 - 128).to(torch.int8)
WEIGHT = (torch.arange(20).view(4, 5) - 9).to(torch.int8)

POINTWISE = {
    "quantize_per_tensor": lambda x, y: ops.quantize_per_tensor(x, *INT8),
    "dequantize_per_tensor": lambda x, y: ops.dequantize_per_tensor(x, *INT8),
    "quantized_activation": lambda x, y: ops.quantized_activation(x, TABLE),
    "quantized_add": lambda x, y: ops.quantized_add(
        x, 1, HALF, 0, y, 2, HALF, -1, 3, HALF, -19, -128, 127
    ),
    "quantized_mul": lambda x, y: ops.quantized_mul(x, 1, y, 2, 3, HALF, -6),
    "quantized_div": lambda x, y: ops.quantized_div(x, 1, y, 2, 3, 9.0),
    "minimum": lambda x, y: ops.minimum(x, y[:, :1]),
    "maximum": lambda x, y: ops.maximum(x[:1], y),
}
ON_ROWS = {
    "quantized_linear": lambda x: ops.quantized_linear(
        x, WEIGHT, None, None, 1, 0, 2, [HALF], [-4], 127, -128
    ),
    "softmax": lambda x: ops.softmax(x, -1, 0, -128, HALF, 22, -1000),
}


def test_every_description_has_a_case(tmp_path):
    assert described_ops("cortex_m", tmp_path) == {*POINTWISE, *ON_ROWS}


@pytest.mark.parametrize("name", POINTWISE)
def test_a_pointwise_op_takes_any_layout(name):
    x, y = integers(2, 3, 3, 5), integers(2, 3, 3, 5)
    x = x / 17 if name.startswith("quantize_") else x
    assert permutes_left(POINTWISE[name], (0, 2, 3, 1), x, y) == 0


@pytest.mark.parametrize("name", ON_ROWS)
def test_an_op_on_rows_keeps_its_last_axis(name):
    assert permutes_left(ON_ROWS[name], (1, 2, 0, 3), integers(2, 3, 3, 5)) == 0
    assert permutes_left(ON_ROWS[name], (0, 2, 3, 1), integers(2, 5, 3, 5)) == 2


def test_transposes_merge_into_the_back_ends_own_kernel():
    def function(x):
        return ops.transpose(
            ops.quantized_activation(ops.transpose(x, [1, 2, 0]), TABLE), [1, 2, 0]
        )

    model = optimized(function, integers(2, 3, 4)).model
    assert [list(node.args[1]) for node in nodes_of(model, "transpose")] == [[2, 0, 1]]
    assert not nodes_of(model, "permute")


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        (lambda x: x + x[:, :1, :1], (2, 3, 4, 5)),
        (lambda x: F.pad(x, (1, 1)), (2, 1, 4, 5)),
        (lambda x: F.pad(x, (0, 0, 1, 1)), (2, 3, 1, 1)),
    ],
    ids=["broadcast", "padded channel", "padded pixel"],
)
def test_an_op_on_int8_takes_no_form_that_its_kernel_misreads(op, shape):
    def function(x):
        return op(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    def first_operands(**options):
        model = optimized(function, integers(*shape), **options).model
        nodes = nodes_of(model, "add") + nodes_of(model, "constant_pad_nd")
        return [node.args[0].meta["val"].shape for node in nodes]

    assert first_operands() == [shape]
    assert first_operands(target="cortex-m") != [shape]


def test_no_permute_of_int8_has_five_axes():
    def function(x):
        return x.permute(4, 2, 0, 3, 1).contiguous()

    model = optimized(function, integers(2, 3, 4, 5, 6), target="cortex-m").model
    assert max(len(node.args[1]) for node in nodes_of(model, "permute")) <= 4


class CortexMRewrite(RewritePass):
    def __init__(self):
        super().__init__(target="cortex-m")


def with_our_pass(passes):
    first = next(i for i, kind in enumerate(passes) if "Permute" in kind.__name__)
    rest = [kind for kind in passes[first:] if "Permute" not in kind.__name__]
    return [*passes[:first], CortexMRewrite, *rest, CortexMRewrite]


def residual(m, x):
    y = m.a(x).relu()
    return m.c(F.pad(y + m.b(y), (1, 2, 0, 1)))


def kernels(program):
    names = [node.target.__name__ for node in program.graph.nodes if node.op == "call_function"]
    return Counter(n for n in names if n.startswith("cortex_m") and "transpose." not in n)


@pytest.mark.parametrize(("function", "left"), [(residual, 2)])
def test_the_pass_in_place_of_the_back_ends_own(function, left):
    layers = {"a": nn.Conv2d(3, 4, 3), "b": nn.Conv2d(4, 4, 3, padding=1), "c": nn.Conv2d(4, 2, 1)}
    model = Function(function, **layers).eval()
    x = torch.randn(1, 3, 7, 8)
    captured = torch.export.export(model, (x,)).module(check_guards=False)
    observed = prepare_pt2e(captured, CortexMQuantizer(use_explicit_layout=True))
    observed(x)
    quantized = torch.export.export(convert_pt2e(observed), (x,))
    edge = to_edge(quantized, compile_config=cortex_m_edge_compile_config()).exported_program()
    stock = CortexMPassManager.explicit_layout_pass_list
    theirs = CortexMPassManager(copy.deepcopy(edge), stock).transform()
    ours = CortexMPassManager(edge, with_our_pass(stock)).transform()
    assert torch.equal(ours.module()(x), theirs.module()(x))
    assert kernels(ours) == kernels(theirs)
    assert len(permuted_sizes(ours)) == left <= len(permuted_sizes(theirs))
    assert sum(permuted_sizes(ours)) <= sum(permuted_sizes(theirs))
