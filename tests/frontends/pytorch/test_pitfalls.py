"""The ways in which graph rewriters go wrong, on programs as exported and as decomposed."""

import math

import pytest
import torch
import torch.nn.functional as F
from fuzzing import checks
from optimizing import (
    NCHW,
    NHWC,
    Function,
    assert_equivalent,
    calls,
    checked,
    export,
    nodes_of,
    weight,
)
from torch import nn
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

from rewrite_engine import optimize

quantized = torch.ops.quantized_decomposed


@pytest.fixture(params=[False, True], ids=["exported", "decomposed"])
def decompose(request):
    return request.param


@pytest.fixture
def run(decompose):
    """Optimizes and checks `function(module, *inputs)`, for inputs of the given shapes."""

    def optimized(function, *shapes, options=None, **state):
        inputs = [torch.randn(shape) for shape in shapes]
        program = export(Function(function, **state), *inputs, decompose=decompose)
        return checked(program, *inputs, **options or {}).model

    return optimized


def stored_shapes(program):
    return sorted(tuple(tensor.shape) for tensor in checks.weights(program).values())


def test_constants_are_widened_and_permuted_on_either_side(run):
    def function(m, x):
        return ((m.full - x.permute(NCHW)) * m.channel + m.row).permute(NHWC)

    state = {"full": weight(3, 3, 3), "channel": weight(3, 1, 1), "row": weight(3)}
    model = run(function, (1, 3, 3, 3), **state)
    assert calls(model) == ["sub", "mul", "add"]
    assert all(tensor.is_contiguous() for tensor in checks.weights(model).values())


def test_only_a_constant_whose_axes_change_order_needs_a_permute(run):
    def function(m, x):
        return (x.permute(NCHW) + m.full + m.channel).permute(NHWC)

    state = {"full": weight(4, 4, 4), "channel": weight(4, 1, 1)}
    model = run(function, (1, 4, 4, 4), options={"fold_constants": False}, **state)
    assert calls(model).count("permute") == 1
    assert stored_shapes(model) == [(4, 1, 1), (4, 4, 4)]


def test_constants_that_do_not_broadcast_stay_as_they_are(run):
    def function(m, x):
        return F.prelu(x.permute(NCHW), m.slope).index_select(2, m.table).permute(NHWC)

    model = run(function, (2, 3, 3, 3), slope=weight(3), table=torch.tensor([2, 0, 1]))
    assert "permute" not in calls(model)
    assert model.state_dict["table"].tolist() == [2, 0, 1]


def test_folding_stores_no_expand_and_no_dequantise(run):
    def function(m, x):
        w = quantized.dequantize_per_channel(m.w, m.scales, None, 0, -128, 127, torch.int8)
        return (x.permute(2, 0, 1) * w + m.b.expand(4, 2, 3)).permute(1, 2, 0)

    integers = torch.randint(-100, 100, (4, 2, 3), dtype=torch.int8)
    model = run(function, (2, 3, 4), w=integers, scales=torch.rand(4), b=weight(4, 1, 1))
    assert "permute" not in calls(model)
    assert nodes_of(model, "dequantize_per_channel")[0].args[3] == 2
    for tensor in checks.weights(model).values():
        assert tensor.numel() == 4 or (tensor.dtype, tensor.shape) == (torch.int8, (2, 3, 4))


def test_a_tied_weight_is_stored_twice_only_to_remove_a_permute(run):
    model = run(lambda m, x: x @ m.w @ m.w.t(), (2, 3), w=weight(3, 4))
    assert stored_shapes(model) == [(3, 4)]
    frozen = weight(3, 4).requires_grad_(False)
    model = run(lambda m, x, y: ((x.t() + m.w).t(), y * m.w), (4, 3), (3, 4), w=frozen)
    assert calls(model) == ["add", "mul"]
    assert stored_shapes(model) == [(3, 4), (4, 3)]


def test_a_linear_whose_transpose_is_folded_is_no_longer_taken_for_one(run, decompose):
    model = run(lambda m, x: m.linear(x).relu(), (2, 3), linear=nn.Linear(3, 3))
    assert calls(model) == ["addmm" if decompose else "linear", "relu"]
    product, relu = [node for node in model.graph.nodes if node.op == "call_function"]
    is_in_linear = "Linear" in str(product.meta["nn_module_stack"])
    assert ("torch_fn" in product.meta) == is_in_linear == (not decompose)
    assert {"torch_fn", "nn_module_stack", "stack_trace"} <= relu.meta.keys()
    assert {"stack_trace", "from_node" if decompose else "val"} <= product.meta.keys()


def test_interior_values_may_be_outputs_and_fill_two_slots(run):
    def function(m, x):
        inner = x.permute(1, 2, 0).relu()
        outer = inner.neg().permute(2, 0, 1)
        return outer, inner, outer

    model = run(function, (3, 3, 3))
    assert sorted(calls(model)) == ["neg", "permute", "relu"]


@pytest.mark.parametrize("shape", [(3, 3, 3, 3), (2, 3, 4, 1)])
def test_axis_arguments_move(run, shape):
    def function(m, x):
        y = x.permute(NCHW)
        results = [
            F.pad(y, (1, 0, 0, 2), value=0.5),
            torch.cat([y, y.relu()], -3),
            y[..., 1:],
            y.softmax(-1),
            y.sum([], keepdim=True),
            y.mean((-1, 0), keepdim=True),
        ]
        return *(r.permute(NHWC) for r in results), y.sum(2).transpose(1, 2), y.amax()

    assert "permute" not in calls(run(function, shape))


def test_ops_that_flatten_keep_the_order_of_elements(run):
    def function(m, x):
        y = x.permute(2, 0, 1)
        return y.argmax(), y.flatten().cumsum(0), y.roll(1).permute(1, 2, 0)

    assert "permute" in calls(run(function, (3, 3, 3)))


def test_a_permutation_is_not_its_inverse(run):
    model = run(lambda m, x: x.permute(1, 2, 0).relu().permute(1, 2, 0), (3, 3, 3))
    assert [node.args[1] for node in nodes_of(model, "permute")] == [[2, 0, 1]]


def test_the_identity_is_not_a_transpose(run):
    model = run(lambda m, x: x.permute(0, 1) @ x, (3, 3), options={"rules": ["layout", "matmul"]})
    assert calls(model) in (["mm"], ["matmul"])


def test_arguments_that_no_rule_mentions_are_kept(run):
    def function(m, x):
        y = torch.addmm(m.b, x.t(), m.w, beta=0.5, alpha=3)
        return torch.add(y, m.b, alpha=2).sum(0, keepdim=True, dtype=torch.float64), y.t()

    options = {"rules": ["layout", "matmul"]}
    model = run(function, (3, 3), options=options, w=weight(3, 3), b=weight(3))
    assert "permute" not in calls(model)
    assert nodes_of(model, "addmm")[0].kwargs == {"beta": 0.5, "alpha": 3}


def test_numbers_that_compare_equal_stay_apart(decompose):
    def function(m, x):
        y = x.t()
        sums = [y + 1, y + 1.0, y + True, 1 / (y * 0.0), 1 / (y * -0.0)]
        return [result.t() for result in (*sums, y.double() * math.nan, y.double() * math.nan)]

    x = torch.tensor([[True, True], [False, True]])
    model = checked(export(Function(function), x, decompose=decompose), x).model
    assert [repr(node.args[1]) for node in nodes_of(model, "add")] == ["1", "1.0", "True"]
    factors = [repr(node.args[1]) for node in nodes_of(model, "mul")]
    assert [factors.count(number) for number in ("0.0", "-0.0", "nan")] == [1, 1, 1]


def test_two_random_draws_stay_two(run):
    def function(m, x):
        y = x.t().t()
        return torch.rand(2, 3) - torch.rand(2, 3) + y, F.dropout(y, 0.5), F.dropout(y, 0.5)

    names = calls(run(function, (2, 3)))
    assert names.count("rand") == names.count("dropout") + names.count("native_dropout") == 2
    assert "permute" not in names


def test_nodes_that_differ_in_quantisation_metadata_stay_apart(decompose):
    x = torch.randn(2, 3)
    module = Function(lambda m, x: (x.t().relu() + x.t().relu()).t())
    program = export(module, x, decompose=decompose)
    assert calls(checked(program, x).model) == ["relu", "add"]
    for scale, node in enumerate(nodes_of(program, "relu")):
        node.meta["output_qparams"] = {0: scale}
    relus = nodes_of(checked(program, x).model, "relu")
    assert [node.meta["output_qparams"] for node in relus] == [{0: 0}, {0: 1}]


def test_nothing_merges_across_a_write_through_a_view(run):
    def function(m, x):
        y = x.t().t() * 2
        before = y.sin()
        y.t()[0].add_(1)
        x.t().mul_(3)
        return before, y.sin(), x * 2

    names = calls(run(function, (3, 3)))
    assert (names.count("sin"), names.count("mul") + names.count("mul_")) == (2, 3)


def test_a_mutated_buffer_is_no_constant(decompose):
    def function(m, x):
        result = (x.t() + m.total).t()
        m.total.add_(x.t())
        return result

    x = torch.randn(3, 3)
    program = export(Function(function, total=torch.randn(3, 3)), x, decompose=decompose)
    model = checked(program, x).model
    assert_equivalent(model, program, x)
    assert list(model.state_dict) == ["total"]


def test_asserts_survive_in_order(decompose):
    def function(m, x):
        y = x.t().relu()
        torch._assert_async(y.sum() > 0, "first")
        torch._assert_async(y.amax() > 5, "second")
        return y.t()

    x = torch.rand(2, 3) + 5
    model = checked(export(Function(function), x, decompose=decompose), x).model
    assert "permute" not in calls(model)
    for factor, message in ((-1, "first"), (0.1, "second")):
        with pytest.raises(RuntimeError, match=message):
            model.module()(x * factor)


def test_a_fresh_output_is_never_an_alias(run):
    def function(m, x):
        there_and_back = x.t().contiguous().t().contiguous()
        return there_and_back, m.w.t().contiguous(), x.relu(), x.relu()

    model = run(function, (2, 3), w=weight(2, 3))
    assert sorted(calls(model)) == ["clone", "clone", "clone", "relu"]


def test_an_output_does_not_become_the_buffer_that_it_equals():
    def function(m, x):
        return m.last.copy_(x.t()).t().t()

    x = torch.randn(2, 3)
    program = export(Function(function, last=torch.randn(3, 2)), x, decompose=True)
    update, output = checked(program, x).model.graph.output_node().args[0]
    assert update is not output


def test_copies_that_must_come_back_are_left_as_they_were(decompose):
    x = torch.randn(2, 3)
    module = Function(lambda m, x: ((y := x.relu()), y.t().contiguous()))
    program = export(module, x, decompose=decompose)
    assert optimize(program).model.graph_module.code == program.graph_module.code


def test_an_output_that_could_be_written_still_can(run):
    model = run(lambda m, x: x.relu().expand(3, 2, 4).clone().permute(1, 2, 0), (2, 1))
    model.module()(torch.randn(2, 1)).add_(1)


def test_strides_are_kept_where_they_are_seen(run):
    def function(m, x):
        y = x.permute(2, 0, 1).contiguous()
        window = y.neg().as_strided((2, 2), (1, 5), 3)
        return y.relu().view(4, 6).cumsum(1), window.clone(), y.sin()

    assert "as_strided" in calls(run(function, (2, 3, 4)))


def test_a_view_of_other_bytes_keeps_its_alignment(run):
    def function(m, x, y):
        return x[1:].clone().view(torch.int64) + 1, y.t()[:, 0].view(torch.int16) + 1

    assert calls(run(function, (5,), (2, 1))).count("add") == 2


def test_lists_items_and_names_survive_surgery(run):
    def function(m, x):
        a, b = x.permute(NCHW).chunk(2, 1)
        values, indices = torch.cat([b + m.layers[0].weight, a * m.layers_0_weight], 1).max(1)
        return values.transpose(1, 2) + m.layers_0_weight_folded, indices

    layers = nn.ModuleList([Function(None, weight=weight(2, 3, 3))])
    state = {"layers_0_weight": weight(2, 3, 3), "layers_0_weight_folded": weight(3)}
    model = run(function, (2, 3, 3, 4), layers=layers, **state)
    assert calls(model).count("permute") == 1
    assert stored_shapes(model) == [(1, 3, 3, 2), (1, 3, 3, 2), (3,)]
    assert nodes_of(model, "cat")[0].meta["val"].shape == (2, 3, 3, 4)
    checks.assert_true_metadata(model)
    assert_equivalent(checks.reloaded(model), model, torch.randn(2, 3, 3, 4))


def test_no_size_is_frozen_or_taken_for_one(decompose):
    def function(m, x):
        y = (x.permute(NCHW) + m.b).flatten(2)[:, :, 1:].relu()
        return y.transpose(1, 2), x.mean(2, keepdim=True).transpose(0, 1).neg()

    x, shapes = torch.randn(2, 3, 5, 4), (({0: Dim("n"), 1: Dim("h")},),)
    program = export(Function(function, b=weight(4, 1, 1)), x, dynamic_shapes=shapes)
    program = program.run_decompositions() if decompose else program
    model = checked(program, x).model
    assert calls(model).count("permute") == 1
    assert model.range_constraints == program.range_constraints
    assert not decompose or nodes_of(model, "reshape") == nodes_of(model, "contiguous") == []
    for shape in ((5, 2, 5, 4), (1, 4, 5, 4)):
        assert_equivalent(model, program, torch.randn(shape))


def test_a_view_of_symbolic_sizes_that_do_not_cancel_stays_legal():
    x = torch.randn(4, 6)
    function = make_fx(lambda x: x.t().reshape(-1, 8).relu(), tracing_mode="symbolic")(x)
    assert calls(checked(function, x).model).count("clone") == 1


def test_one_permute_does_not_become_three(run):
    def function(m, x, y, z):
        return torch.cat([x, y, z]).t().relu()

    model = run(function, (2, 3), (2, 3), (2, 3))
    assert calls(model).count("permute") == 1
    assert calls(optimize(model).model) == calls(model)


def test_a_size_that_would_be_divided_by_zero_at_one_is_no_crash():
    def function(x):
        return x.view(-1, 2, x.shape[1]).permute(1, 0, 2).cos()[:, :, :1]

    x = torch.randn(4, 4)
    result = optimize(make_fx(function, tracing_mode="symbolic")(x)).model
    assert torch.equal(result(x), function(x))


def test_a_new_view_records_sizes_that_hold_beyond_the_example():
    def function(x):
        _, height, width = x.shape
        return x.permute(0, 2, 1).permute(0, 1, 2).reshape(6 * width, height).view(-1, 6, 1, height)

    def at_six_rows(x):
        torch._check(x.shape[0] == 6)
        return function(x).sin()

    result = optimize(make_fx(at_six_rows, tracing_mode="symbolic")(torch.randn(6, 4, 3))).model
    assert str(result.graph.output_node().all_input_nodes[0].meta["val"].shape[1]) == "6"


def test_a_bitcast_finds_the_stride_of_a_last_axis_of_size_one():
    def function(x):
        packed = x.permute(0, 1).clone(memory_format=torch.contiguous_format)
        return F.pad(packed, [-1, 0]).view(torch.int16)

    x = torch.randn(5, 2)
    result = optimize(make_fx(function)(x)).model
    for given in (x, x.t().contiguous().t()):
        assert torch.equal(result(given), function(given))
