"""The `fusion` set: what it must fuse, and the look-alikes that it must leave."""

import functools
import math
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from rule_helpers import run, spelled
from torch import nn

from rewrite_engine import optimize

aten = torch.ops.aten
FORMS = ["exported", "decomposed", "edge"]


def in_form(program, form):
    if form == "edge":
        exir = pytest.importorskip("executorch.exir")
        config = exir.EdgeCompileConfig(_check_ir_validity=False)
        return exir.to_edge(program, compile_config=config).exported_program()
    return program.run_decompositions() if form == "decomposed" else program


def ops(program):
    names = [node.target.__name__ for node in program.graph.nodes if callable(node.target)]
    return Counter(name.removeprefix("aten.").partition(".")[0] for name in names)


def fused(program, *inputs, rules=("fusion",), tolerance=1e-5):
    result = optimize(program, rules=rules).model
    expected = program.module()(*inputs)
    scale = tolerance * expected.abs().max().item()
    torch.testing.assert_close(result.module()(*inputs), expected, atol=scale, rtol=0)
    return result


def scrambled(module):
    """Fresh norms scale by 1 and shift by 0, which would hide mistakes."""
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point() and tensor.dim() == 1:
            tensor.copy_(torch.rand(tensor.shape) + (0.5 if "bias" not in name else -0.5))
    return module.eval()


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        transformers = pytest.importorskip("transformers")
        sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 50}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.LlamaConfig(num_hidden_layers=1, **sizes, **heads)
        self.model = transformers.LlamaModel(config)

    def forward(self, tokens, mask):
        return self.model(tokens, attention_mask=mask, use_cache=False).last_hidden_state


TOKENS = torch.arange(12).view(2, 6), torch.ones(2, 6, dtype=torch.int64)


@functools.cache
def llama(dtype):
    return torch.export.export(scrambled(Llama()).to(dtype), TOKENS)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
def test_every_norm_of_a_llama(form, dtype, tolerance):
    program = in_form(llama(dtype), form)
    result = fused(program, *TOKENS, rules=["layout", "fusion"], tolerance=tolerance)
    found = ops(result)
    assert (found["rms_norm"], found["rsqrt"], found["pow"]) == (3, 0, 0)
    norms = [node for node in result.graph.nodes if "rms_norm" in str(node.target)]
    assert all(node.args[2].op == "placeholder" for node in norms)
    assert all(node.meta["val"].dtype == dtype for node in norms)
    assert (found["silu"], found["sigmoid"]) == (1, 0)


def test_the_attention_of_a_llama_is_grouped():
    def attention(program):
        target = aten.scaled_dot_product_attention.default
        (node,) = program.graph.find_nodes(op="call_function", target=target)
        return node.args[1].meta["val"].shape[1], node.kwargs.get("enable_gqa", False)

    program = llama(torch.float32)
    assert attention(program) == (4, False)
    assert attention(fused(program, *TOKENS)) == (2, True)


def scale(x, axis=-1, power=2, keepdim=True, eps=1e-3):
    return torch.rsqrt(x.pow(power).mean(axis, keepdim=keepdim) + eps)


@pytest.mark.parametrize(
    ("function", "graph"),
    [
        (lambda x, w: w * (x * scale(x)), "rms_norm(x, [4], y, 0.001)"),
        (lambda x, w: scale(x, axis=1) * x * w, "rms_norm(x, [4], y, 0.001)"),
        (lambda x, w: x * scale(x), "rms_norm(x, [4], None, 0.001)"),
        (lambda x, w: x * scale(x) * (1 + w), "rms_norm(x, [4], add(y, 1), 0.001)"),
        (lambda x, w: x * scale(x) * w[:, None], "mul(rms_norm(x, [4], None, 0.001), "),
        (lambda x, w: x * scale(x) * 2, "mul(rms_norm(x, [4], None, 0.001), 2)"),
        (lambda x, w: x * scale(x) * w.double(), "mul(rms_norm(x, [4], None, 0.001), "),
    ],
)
def test_spellings_of_rms_norm(function, graph):
    assert run("fusion", function, (4, 4), (4,)).graph.startswith(graph)


@pytest.mark.parametrize(
    "look_alike",
    [
        lambda x, w: w * (x * scale(x, axis=0)),
        lambda x, w: w * (x * scale(x, axis=(0, 1))),
        lambda x, w: w * (x * scale(x, keepdim=False)),
        lambda x, w: w * (x * scale(x, power=4)),
        lambda x, w: w * (x * scale(x, eps=w.abs())),
        lambda x, w: w * (x * scale(x + 1)),
        lambda x, w: w * (x / scale(x)),
        lambda x, w: w * (x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 1e-3)),
        lambda x, w: w * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True).add(1e-3, alpha=9))),
        lambda x, w: w * (x * torch.rsqrt(x.pow(2).mean(-1, True, dtype=torch.float64) + 1e-3)),
        lambda x, w: w * (x * scale(x.half())),
    ],
)
def test_look_alikes_of_rms_norm(look_alike):
    assert "rms_norm" not in run("fusion", look_alike, (4, 4), (4,)).graph


def test_a_norm_in_less_precision_than_its_input_keeps_its_casts():
    def function(x):
        return (x.float() * scale(x.float())).double()

    assert "rms_norm(_to_copy(x" in run("fusion", function, torch.randn(4, 4).double()).graph


def repeat_kv(x, count=2):
    batch, heads, length, width = x.shape
    expanded = x[:, :, None].expand(batch, heads, count, length, width)
    return expanded.reshape(batch, heads * count, length, width)


@pytest.mark.parametrize(
    ("repeat", "fires"),
    [
        (repeat_kv, True),
        (lambda x: x.repeat_interleave(2, dim=1), True),
        (lambda x: x.repeat(1, 2, 1, 1), False),
        (lambda x: x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2), False),
    ],
)
def test_grouped_query_attention(repeat, fires):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, repeat(k), repeat(v), is_causal=True, scale=0.3)

    inputs = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8)
    length = {2: torch.export.Dim("length")}
    program = torch.export.export(Function(attend), inputs, dynamic_shapes=((length,) * 3,))
    graph = spelled(fused(program, *(x[:, :, :3].contiguous() for x in inputs)))
    grouped = "scaled_dot_product_attention(x, y, z, None, 0.0, True, scale=0.3, enable_gqa=True)"
    # The reshape's copy had a say in the output's strides, and is gone.
    expected = f"contiguous({grouped})" if repeat is repeat_kv else grouped
    assert (graph == expected) == fires


def erf_part(x):
    return 1 + torch.erf(x / math.sqrt(2))


def tanh_part(x, cubic=0.044715):
    return 1 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * x**3))


ACTIVATIONS = [
    (lambda x: x * x.sigmoid(), "silu(x)"),
    (lambda x: x.sigmoid() * x, "silu(x)"),
    (lambda x: 0.5 * x * erf_part(x), "gelu(x)"),
    (lambda x: x * (erf_part(x) / 2), "gelu(x)"),
    (lambda x: (torch.erf(x * 0.5**0.5) + 1.0) * x * 0.5, "gelu(x)"),
    (lambda x: 0.5 * x * tanh_part(x), "gelu(x, approximate='tanh')"),
    (lambda x: x * (0.5 * tanh_part(x)), "gelu(x, approximate='tanh')"),
]


@pytest.mark.parametrize(("function", "graph"), ACTIVATIONS)
def test_activations(function, graph):
    assert run("fusion", function, (4, 5)).graph == graph


def test_an_input_is_not_taken_for_the_half():
    def function(y):
        x = torch.full((), 0.5)
        return x * y * tanh_part(x)

    assert not run("fusion", function, ()).report.rules["gelu_tanh"].kept


def test_activations_in_the_edge_dialect():
    def function(x):
        return torch.stack([part(x + i) for i, (part, _) in enumerate(ACTIVATIONS)])

    x = torch.randn(4, 5)
    found = ops(fused(in_form(torch.export.export(Function(function), (x,)), "edge"), x))
    assert (found["silu"], found["gelu"], found["mul"]) == (2, 5, 0)


@pytest.mark.parametrize(
    "look_alike",
    [
        lambda x: x * (1.702 * x).sigmoid(),
        lambda x: x.long() * x.long().sigmoid(),
        lambda x: x * erf_part(x),
        lambda x: x / 0.5 * erf_part(x),
        lambda x: 0.5 * x * (1 + torch.erf(x / 2)),
        lambda x: 0.5 * x * (2 + torch.erf(x / math.sqrt(2))),
        lambda x: 0.5 * x * erf_part(-x),
        lambda x: x.div(2, rounding_mode="floor") * erf_part(x),
        lambda x: 0.5 * x * tanh_part(x, cubic=0.04),
    ],
)
def test_look_alikes_of_activations(look_alike):
    graph = run("fusion", look_alike, (4, 5)).graph
    assert "gelu" not in graph and "silu" not in graph


@pytest.mark.parametrize("form", FORMS)
def test_batch_norm_into_convolution(form):
    model = nn.Sequential(
        nn.Conv2d(4, 4, 3, stride=2, padding=1),
        nn.BatchNorm2d(4, eps=0.1),
        nn.Conv2d(4, 6, 1, groups=2, bias=False),
        nn.BatchNorm2d(6, affine=False),
        nn.Flatten(2),
        nn.Conv1d(6, 6, 2, dilation=2),
        nn.BatchNorm1d(6),
    )
    x = torch.randn(2, 4, 6, 6)
    result = fused(in_form(torch.export.export(scrambled(model), (x,)), form), x)
    convolutions = [node for node in result.graph.nodes if "conv" in str(node.target)]
    convolutions = [node for node in convolutions if node.op == "call_function"]
    assert not any("batch_norm" in name for name in ops(result))
    assert [arg.op for node in convolutions for arg in node.args[1:3]] == ["placeholder"] * 6
    assert ops(result).total() == 4


@pytest.mark.parametrize("form", FORMS[:2])
@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.ConvTranspose2d(4, 4, 3), nn.BatchNorm2d(4)],
        lambda: [nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4, track_running_stats=False)],
        lambda: [nn.Flatten(0, 1), nn.Conv2d(4, 4, 3), nn.BatchNorm1d(4)],
    ],
    ids=["transposed", "batch statistics", "no batch axis"],
)
def test_batch_norms_that_cannot_be_folded(layers, form):
    x = torch.randn(1, 4, 6, 6)
    program = in_form(torch.export.export(scrambled(nn.Sequential(*layers())), (x,)), form)
    assert any("batch_norm" in name for name in ops(fused(program, x)))


@pytest.mark.parametrize(
    ("reduce", "dtype", "combiner"),
    [
        (torch.sum, torch.float32, "add"),
        (torch.sum, torch.int8, "add"),
        (torch.prod, torch.int64, "mul"),
        (torch.amax, torch.int32, "maximum"),
        (lambda x: x.amin((0, 1), keepdim=True), torch.uint8, "minimum"),
        (lambda x: x.sum(dtype=torch.float64), torch.float32, "add"),
        (lambda x: x.sum(dtype=torch.float32), torch.float16, "add"),
        (lambda x: x.sum(dtype=torch.int8), torch.int8, "add"),
    ],
)
def test_a_full_reduction_of_a_cat(reduce, dtype, combiner):
    parts = [(2 * torch.randint(50, (8, width)) + 1).to(dtype) for width in (20, 30)]
    graph = run("fusion", lambda x, y: reduce(torch.cat([x, y], 1)), *parts).graph
    assert graph.startswith(f"{combiner}(") and "cat" not in graph


@pytest.mark.parametrize(
    ("reduce", "second"),
    [
        (lambda x: x.sum(1), (8, 30)),
        (lambda x: x.mean(), (8, 30)),
        (torch.amax, (8, 0)),
        (torch.sum, torch.ones(8, 30, dtype=torch.int32)),
    ],
)
def test_other_reductions_of_a_cat_stay(reduce, second):
    report = run("fusion", lambda x, y: reduce(torch.cat([x, y], 1)), (8, 20), second).report
    assert not report.rules["reduce_parts_of_cat"].kept


def test_a_part_of_symbolic_size_may_be_empty():
    inputs = torch.arange(300), torch.arange(200)
    module = Function(lambda x, y: torch.cat([x, y]).amax())
    sizes = ((None, {0: torch.export.Dim("n", min=0)}),)
    program = torch.export.export(module, inputs, dynamic_shapes=sizes)
    assert ops(fused(program, inputs[0], torch.arange(0)))["cat"] == 1
