"""`verify=True` passes what is right, catches what unsound rules do, and leaves no trace."""

import copy
import importlib
import math
import random

import pytest
import torch
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import Dim, export
from torch.fx.experimental.proxy_tensor import make_fx

from rewrite_engine import ModelError, VerificationError, optimize, trace
from rewrite_engine.frontends.pytorch.verify.values import difference


@pytest.fixture
def rules(tmp_path):
    def write(text):
        (tmp_path / "mine.rules").write_text(text + "\n")
        return ["layout", tmp_path / "mine.rules"]

    return write


SWAP = "replace swap_activation: tanh(x) => sigmoid(x)"


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Biased(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.randn(4, 2, 3))

    def forward(self, x):
        shifted = x.permute(2, 0, 1) + self.bias
        return torch.tanh(shifted.permute(1, 2, 0)).exp()


KINDS = {
    "module": lambda m, x: (m, (x,)),
    "program": lambda m, x: (export(m, (x,)), None),
    "core": lambda m, x: (export(m, (x,)).run_decompositions(), (x,)),
    "unlifted": lambda m, x: (export(m, (x,)).module(), (x,)),
    "symbolic_trace": lambda m, x: (fx.symbolic_trace(m), (x,)),
    "make_fx": lambda m, x: (make_fx(m)(x), (x,)),
    "traced": lambda m, x: (trace(m, x), None),
    "traced with examples": lambda m, x: (trace(m, x), (x,)),
}


def blamed(error):
    lines = str(error.value).splitlines()
    return next(line for line in lines if "rules behind it" in line).partition(": ")[2].split(", ")


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_model_is_verified(kind, rules):
    model, examples = KINDS[kind](Biased(), torch.randn(2, 3, 4))
    report = optimize(model, examples, verify=True).report
    assert report.after.permutes < report.before.permutes
    assert "verify" in report.seconds
    with pytest.raises(VerificationError, match="first value that differs: `tanh`") as error:
        optimize(model, examples, rules=rules(SWAP), verify=True)
    assert "on the example inputs: output 0 is" in str(error.value)
    assert blamed(error) == ["swap_activation"]


def test_the_error_gives_the_source_line(rules):
    with pytest.raises(VerificationError, match=r"test_verify.py:\d+: return torch.tanh"):
        optimize(Biased(), torch.randn(2, 3, 4), rules=rules(SWAP), verify=True)


@pytest.mark.parametrize("after", [torch.cos, lambda y: y], ids=["inside", "at the output"])
def test_a_rule_that_only_removes_an_op_is_named(after, rules):
    model = Function(lambda x: after(x.sin().relu()))
    with pytest.raises(VerificationError, match="first value that differs: `relu`") as error:
        optimize(model, torch.randn(9), rules=rules("rule no_relu: relu(x) => x"), verify=True)
    assert blamed(error) == ["no_relu"]


def test_a_sound_rule_earlier_in_the_graph_is_not_blamed(rules):
    model = Function(lambda x: torch.tanh(x * torch.sigmoid(x)))
    with pytest.raises(VerificationError) as error:
        optimize(model, torch.randn(9), rules=["fusion", *rules(SWAP)], verify=True)
    assert blamed(error) == ["swap_activation"]
    assert "other rules that matched: silu" in str(error.value)


def test_a_fault_inside_a_branch_is_found(rules):
    model = Function(lambda x: torch.cond(x.sum() > 0, lambda y: y.tanh(), lambda y: -y, (x,)))
    with pytest.raises(VerificationError) as error:
        optimize(model, torch.rand(3), rules=rules(SWAP), verify=True)
    assert blamed(error) == ["swap_activation"]


def test_a_model_that_now_fails_is_a_mismatch(rules):
    model = Function(lambda x: torch.arange(4.0)[x.clamp(0, 3)])
    chosen = rules("rule no_clamp: clamp(x, ...) => x")
    with pytest.raises(VerificationError, match=r"(?s)optimized model fails.*`clamp`") as error:
        optimize(model, torch.tensor([1, 9]), rules=chosen, verify=True)
    assert blamed(error) == ["no_clamp"]


FREEZE = "replace four_rows: mean(x, [0]) => div(sum(x, [0]), 4)"


@pytest.mark.parametrize(
    ("rows", "size"),
    [
        (Dim("n"), 1),
        (Dim("n", min=3), 3),
        (Dim("n", min=4, max=9), 5),
        (2 * Dim("n", min=2, max=9), 6),
    ],
    ids=["any", "lower bound", "at the lower bound", "derived"],
)
def test_other_sizes_are_tried_within_their_range(rows, size, rules):
    program = export(
        Function(lambda x: x.mean(0)), (torch.randn(4, 3),), {}, dynamic_shapes=[{0: rows}]
    )
    with pytest.raises(VerificationError, match=rf"at other sizes \(x: \[{size}, 3\]\)") as error:
        optimize(program, rules=rules(FREEZE), verify=True)
    assert blamed(error) == ["four_rows"]


def test_a_static_size_is_left_alone(rules):
    result = optimize(
        Function(lambda x: x.mean(0)), torch.randn(4, 3), rules=rules(FREEZE), verify=True
    )
    assert result.report.rules["four_rows"].kept


def test_sizes_that_the_original_refuses_are_passed_over(rules):
    model = fx.symbolic_trace(Function(lambda x: x.mean(0) + x[2]))
    optimize(model, torch.randn(4, 3), verify=True)
    with pytest.raises(VerificationError, match="at other sizes"):
        optimize(model, torch.randn(4, 3), rules=rules(FREEZE), verify=True)


def test_keywords_trees_indices_and_sizes_as_inputs(rules):
    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(5, 3)

        def forward(self, pair, *, count, scale):
            rows = self.table(pair["ids"]) + pair["x"]
            return {"mean": rows.mean(0) * scale, "more": (None, torch.ones(count))}

    pair = {"ids": torch.tensor([4, 0, 2, 3]), "x": torch.randn(4, 3)}
    n = Dim("n")
    shapes = {"pair": {"ids": {0: n}, "x": {0: n}}, "count": Dim.DYNAMIC, "scale": None}
    program = export(Lookup(), (pair,), {"count": 3, "scale": 0.5}, dynamic_shapes=shapes)
    optimize(program, verify=True)
    with pytest.raises(VerificationError, match=r"ids: \[1\], pair_x: \[1, 3\], count: \d"):
        optimize(program, rules=rules(FREEZE), verify=True)


@pytest.mark.parametrize("kind", ["module", "program", "symbolic_trace"])
def test_freed_layouts_are_followed(kind, rules):
    function = Function(lambda x: (None, x.permute(1, 2, 0).softmax(0).tanh().permute(1, 2, 0)))
    model, examples = KINDS[kind](function, torch.randn(3, 3, 3))
    options = {"free_inputs": [0], "free_outputs": [int(kind != "symbolic_trace")], "verify": True}
    result = optimize(model, examples, **options)
    assert result.report.after.permutes == 0
    with pytest.raises(VerificationError, match="output 1 is"):
        optimize(model, examples, rules=rules(SWAP), **options)


def test_a_freed_input_is_given_in_its_new_layout():
    model = Function(lambda x: nn.functional.max_pool2d(x.permute(0, 3, 1, 2), 2))
    result = optimize(model, torch.randn(2, 4, 4, 4), free_inputs=[0], verify=True)
    assert result.input_orders == {0: (0, 3, 1, 2)}


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)
        self.register_buffer("total", torch.zeros(4, 3))

    def forward(self, x):
        self.total.add_((x * 2).tanh())
        x.mul_(x.cos())
        return self.norm(x) + torch.rand_like(x)


@pytest.mark.parametrize("kind", ["module", "program", "core", "unlifted"])
def test_writes_are_compared_and_leave_no_trace(kind, rules):
    x = torch.randn(4, 3)
    model, examples = KINDS[kind](Stateful(), x)

    def state(model):
        return dict(model.state_dict() if isinstance(model, nn.Module) else model.state_dict)

    before = copy.deepcopy((x, state(model), torch.get_rng_state()))
    tensors = [tensor.data_ptr() for tensor in state(model).values()]
    result = optimize(model, examples, verify=True)
    with pytest.raises(VerificationError, match="buffer `total`, after the call"):
        optimize(model, examples, rules=rules(SWAP), verify=True)
    torch.testing.assert_close((x, state(model), torch.get_rng_state()), before, rtol=0, atol=0)
    torch.testing.assert_close(state(result.model), before[1], rtol=0, atol=0)
    assert tensors == [tensor.data_ptr() for tensor in state(model).values()]
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_write_to_an_input_is_compared(rules):
    def function(x):
        doubled = x * 2
        x.copy_(doubled.tanh())
        return doubled

    with pytest.raises(VerificationError, match="input `x`, after the call"):
        optimize(Function(function), torch.randn(5), rules=rules(SWAP), verify=True)


def test_python_state_is_put_back():
    class Noisy(nn.Module):
        def forward(self, x):
            if not torch.compiler.is_exporting():
                self.last = random.random()
            return x + 1

    model, before = Noisy(), random.getstate()
    optimize(model, torch.randn(2), verify=True)
    assert not hasattr(model, "last")
    assert random.getstate() == before


def test_a_weight_that_a_hook_computes_is_left_alone():
    linear = nn.utils.weight_norm(nn.Linear(3, 3))
    weight = linear.weight
    optimize(fx.symbolic_trace(Function(linear)), torch.randn(2, 3), verify=True)
    assert linear.weight is weight


def test_a_padded_transformer_is_no_false_alarm():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    mask = torch.tensor([[False, False, True], [False, False, False]])
    examples = {"src": torch.randn(2, 3, 8), "src_key_padding_mask": mask}
    result = optimize(nn.TransformerEncoder(layer, 1).eval(), examples, verify=True)
    assert "verify" in result.report.seconds
    assert torch.backends.mha.get_fastpath_enabled()


def test_what_cannot_be_run_is_refused():
    x = torch.randn(2, 3, 4)
    program = export(Biased(), (x,))
    with pytest.raises(ModelError, match="no example inputs"):
        optimize(program.module(), verify=True)
    with pytest.raises(ModelError, match="example of input `x` is a meta tensor"):
        optimize(program, x.to("meta"), verify=True)
    program.example_inputs = None
    with pytest.raises(ModelError, match="no example inputs"):
        optimize(program, verify=True)
    with pytest.raises(ModelError, match="`bias` is a meta tensor"):
        optimize(Biased().to("meta"), x.to("meta"), verify=True)
    with FakeTensorMode():
        program = export(Biased(), (torch.randn(2, 3, 4),))
    with pytest.raises(ModelError, match="`bias` is a fake tensor"):
        optimize(program, verify=True)
    with pytest.raises(ModelError, match="original model fails on its examples: index out of"):
        optimize(nn.Embedding(2, 2), torch.tensor([5]), verify=True)


def test_an_unrepeatable_model_is_not_held_against_the_rules():
    calls = iter(range(99))
    with pytest.raises(ModelError, match="differs from run to run"):
        optimize(Function(lambda x: x + next(calls)), torch.randn(2), verify=True)


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
@pytest.mark.parametrize(
    ("dtype", "rounding", "error"),
    [
        (torch.float64, 1e-12, 1e-7),
        (torch.float32, 1e-6, 1e-3),
        (torch.complex64, 1e-6, 1e-3),
        (torch.float16, 2e-3, 5e-2),
        (torch.bfloat16, 2e-2, 2e-1),
    ],
)
def test_tolerance_follows_dtype_and_scale(dtype, rounding, error, scale):
    exact = torch.tensor([0.0, 0.5, -1.0], dtype=torch.float64) * scale
    assert difference(exact.to(dtype), (exact + rounding * scale).to(dtype), 0.0) is None
    assert "3 of 3 elements" in difference(exact.to(dtype), (exact + error * scale).to(dtype), 0.0)


def test_special_values():
    special = torch.tensor([math.nan, math.inf, torch.finfo().min, 1.0])
    assert difference(special, special.clone(), 0.0) is None
    for index in range(4):
        wrong = special.clone()
        wrong[index] = 2.0
        assert f"is 2.0 at [{index}]" in difference(special, wrong, 0.0)
    assert difference(torch.ones(0), torch.ones(0), 0.0) is None
    assert difference(math.nan, float("nan"), 0.0) is None
    assert difference(torch.tensor(10**9), torch.tensor(10**9 + 1), 1e-4)
    assert difference(torch.ones(2), torch.ones(1, 2), 0.0) == "is float32[1, 2], not float32[2]"
    assert difference(3, 4, 0.0) == "is 4, not 3"


def test_an_output_is_as_precise_as_the_coarsest_step(rules):
    chosen = rules("replace reciprocal: div(x, 3) => mul(x, 0.333)")
    x = torch.randn(64)
    optimize(Function(lambda x: (x.half() / 3).float()), x, rules=chosen, verify=True)
    with pytest.raises(VerificationError):
        optimize(Function(lambda x: x / 3), x, rules=chosen, verify=True)


def test_a_quantised_value_may_be_one_step_off(rules):
    importlib.import_module("torch.ao.quantization.fx._decomposed")
    quantize = torch.ops.quantized_decomposed.quantize_per_tensor
    model = Function(lambda x: quantize(x.tanh(), 0.01, 0, -128, 127, torch.int8))
    x = torch.randn(64)
    optimize(
        model,
        x,
        rules=rules("replace off: tanh(x) => sub(mul(sigmoid(mul(x, 2)), 2), 0.996)"),
        verify=True,
    )
    with pytest.raises(VerificationError, match="off by more than 1"):
        optimize(model, x, rules=rules(SWAP), verify=True)
