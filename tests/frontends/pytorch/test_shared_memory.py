"""What shares memory in the model shares it in the result, and nothing else does."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from optimizing import Function, calls, checked, export, weight
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from rewrite_engine import optimize

ROUTES = {
    "module": lambda model, *inputs: optimize(model, inputs).model,
    "exported": lambda model, *inputs: optimize(export(model, *inputs)).model.module(),
    "core": lambda model, *inputs: optimize(export(model, *inputs, decompose=True)).model.module(),
}


def traced(function, *inputs):
    return optimize(fx.symbolic_trace(function), inputs).model


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "step",
    [
        lambda x, y: (y.t().contiguous(), x.mul_(2))[0].t() + x,
        lambda x, y: y.sin() + x.add_(1) - y.sin(),
        lambda x, y: torch.cat([y]) * x.zero_().cos(),
    ],
    ids=["copy", "repeated op", "cat of one"],
)
def test_an_input_may_be_the_one_that_is_written(step, route):
    model = Function(lambda _, x, y: step(x, y).clone())
    examples = torch.randn(2, 3), torch.randn(2, 3)
    reference = export(model, *examples, decompose=route == "core").module()
    a = torch.randn(2, 3)
    b = a.clone()
    assert_close(ROUTES[route](model, *examples)(a, a), reference(b, b))
    assert_close(a, b)


def test_an_input_that_is_read_between_the_same_writes_is_still_rewritten():
    model = Function(lambda m, x: (x.t().relu().t(), m.count.add_(1))[0], count=torch.zeros(()))
    x = torch.randn(2, 3)
    assert "permute" not in calls(checked(export(model, x), x).model)


VIEWS = {
    "slice": lambda x: x.t()[:, 1:].t(),
    "unit axis": lambda x: x[:, :1].t(),
    "reshape": lambda x: x.reshape(2, 2, 6).permute(1, 0, 2).permute(1, 0, 2).reshape(-1),
    "contiguous": lambda x: x.t().t().contiguous(),
}


@pytest.mark.parametrize("kind", VIEWS)
@pytest.mark.parametrize("route", [*ROUTES, "traced"])
def test_a_write_through_an_output_reaches_the_input(kind, route):
    function, x = VIEWS[kind], torch.ones(4, 6)
    model = Function(lambda _, x: function(x))
    result = traced(function, x) if route == "traced" else ROUTES[route](model, x)
    a, b = x.clone(), x.clone()
    result(a).zero_()
    function(b).zero_()
    assert_close(a, b)


@pytest.mark.parametrize("route", ROUTES)
def test_outputs_that_were_views_of_each_other_or_of_a_weight_still_are(route):
    def function(m, x):
        y = x.t().softmax(0).t()
        return y.t(), y[0], m.table.t()

    model, x = Function(function, table=torch.ones(2, 3)), torch.randn(2, 3)
    whole, row, table = ROUTES[route](model, x)(x)
    whole.zero_()
    table.zero_()
    assert not row.any() and not model.table.any()


def test_permutes_between_a_view_and_its_input_still_cancel():
    model = Function(lambda _, x: x.reshape(6, 4).t().t().reshape(2, 12))
    assert calls(optimize(model, torch.ones(4, 6)).model) == ["view", "view"]


_STATE = []


@fx.wrap
def remember(x):
    _STATE[:] = [x]


@fx.wrap
def double_what_was_remembered():
    _STATE[0].mul_(2)


class Decay(nn.Module):
    """A leaf whose write shows on no fake tensor."""

    def __init__(self):
        super().__init__()
        self.level = nn.Buffer(torch.ones(3, 2))

    def forward(self, x):
        if type(x) is torch.Tensor:
            self.level.mul_(0.5)
        return x.cos()


def test_an_unknown_function_may_write_what_it_was_given_earlier():
    graph = fx.Graph()
    y = graph.call_method("relu", (graph.placeholder("x"),))
    graph.call_function(remember, (y,))
    before = graph.call_method("sin", (y,))
    graph.call_function(double_what_was_remembered)
    graph.output(graph.call_function(torch.sub, (before, graph.call_method("sin", (y,)))))
    module, x = fx.GraphModule({}, graph), torch.rand(2, 3)
    assert_close(optimize(module, x).model(x), module(x))


class Stream(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.state, self.ending = nn.Buffer(torch.arange(6.0).view(2, 3)), ending

    def forward(self, x):
        before = self.state.t().clone()
        self.state.add_(x)
        return self.ending(before, self.state.t())


@pytest.mark.parametrize("ending", [torch.mul, lambda before, _: before], ids=["read", "returned"])
def test_an_unflattened_result_reads_a_buffer_before_it_is_updated(ending):
    def model():
        return nn.Sequential(nn.Tanh(), Stream(ending), nn.Identity())

    x, original = torch.randn(2, 3), model()
    result = optimize(export(model(), x, decompose=True), certify=True)
    assert result.report.certified
    unflattened = torch.export.unflatten(result.model)
    for _ in range(2):
        assert_close(unflattened(x), original(x))


def halve_unseen(x):
    if type(x) is torch.Tensor:
        x.div_(2)


def test_a_buffer_is_copied_if_an_unknown_function_gets_a_view_of_it():
    graph = fx.Graph()
    x, level = graph.placeholder("x"), graph.get_attr("level")
    graph.call_function(halve_unseen, (graph.call_method("select", (level, 0, 0)),))
    graph.output(graph.call_function(torch.add, (x, level)))
    module = fx.GraphModule({"level": torch.ones(2, 3)}, graph)
    result = optimize(module, x := torch.zeros(2, 3)).model
    assert result(x)[:, 0].tolist() == [0.5, 1]
    assert module.level.eq(1).all()


def test_an_unknown_module_may_write_its_own_buffer():
    class Leaves(fx.Tracer):
        def is_leaf_module(self, module, name):
            return isinstance(module, Decay)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.decay = Decay()

        def forward(self, x):
            return (self.decay(x).t() + self.decay.level).t()

    def model():
        return fx.GraphModule(root := Model(), Leaves().trace(root))

    x, reference = torch.randn(2, 3), model()
    result = optimize(model(), x).model
    for _ in range(2):
        assert_close(result(x), reference(x))


def gradient_after(write, module, x):
    x = x.clone().requires_grad_()
    given = x * 1
    outputs = module(given)
    write(given, outputs)
    return torch.autograd.grad(sum(y.sum() for y in outputs), x)


@pytest.mark.parametrize(
    ("function", "write"),
    [
        (lambda m, x: [(x * m.w).t().tanh().t().clone()], lambda _, ys: ys[0].mul_(2)),
        (lambda m, x: [y := x.sin(), y.clone() * m.w], lambda _, ys: ys[0].mul_(2)),
        (lambda m, x: [x.sin(), x.sin() * m.w], lambda _, ys: ys[0].mul_(2)),
        (lambda m, x: [(x + m.w).unbind()[0].clone()], lambda _, ys: ys[0].mul_(2)),
        (lambda m, x: [x.clone() * m.w], lambda x, _: x.zero_()),
    ],
    ids=["result", "operand", "repeated op", "one of several views", "input"],
)
def test_what_could_be_written_before_the_backward_pass_still_can(function, write):
    model, x = Function(function, w=weight(2, 3)), torch.randn(2, 3)
    result = optimize(model, x).model
    assert_close(gradient_after(write, result, x), gradient_after(write, model, x))


def double_first_output(_, outputs):
    outputs[0].mul_(2)


def assert_first_output_is_writable(result, model, x):
    assert_close(*[gradient_after(double_first_output, call, x) for call in (result, model)])


def test_an_output_of_unknown_strides_stays_writable_when_the_copy_that_an_op_saved_goes():
    def function(m, x):
        y = torch.linalg.cross(rows := x.transpose(1, 2), rows.sin())
        shuffled = y.reshape(2, 2, 2, 3).transpose(1, 2).reshape(2, 4, 3)
        return [y, nn.functional.layer_norm(shuffled, [3], m.w).permute(0, 2, 1)]

    model, x = Function(function, w=weight(3)), torch.randn(2, 3, 4)
    assert_first_output_is_writable(optimize(model, x).model, model, x)


def test_an_output_stays_writable_when_an_op_in_place_saves_what_it_was_a_copy_of():
    def function(m, x):
        return [(x * m.w).repeat_interleave(2).relu_().clone().permute(0)]

    model, x = Function(function, w=weight(3)), torch.randn(2, 3)
    assert_first_output_is_writable(optimize(model, x).model, model, x)


def test_an_output_stays_writable_where_a_mask_without_a_gradient_chooses_the_kernel():
    def function(m, x):
        q = x * m.w
        y = torch.nn.functional.scaled_dot_product_attention(q, q, q, torch.zeros(3, 3))
        return [y.transpose(1, 2).clone().transpose(1, 2)]

    model, x = Function(function, w=weight(4)), torch.randn(2, 2, 3, 4)
    assert_first_output_is_writable(optimize(model, x).model, model, x)


def test_an_example_that_requires_a_gradient_counts_for_a_graph_that_knows_its_types():
    x = torch.randn(2, 3)
    model = make_fx(lambda x: [x.t().tanh().clone().t()])(x)
    assert_first_output_is_writable(optimize(model, x.clone().requires_grad_()).model, model, x)


def test_a_layer_of_torchs_own_may_write_a_weight_that_the_graph_reads():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding.from_pretrained(torch.arange(12.0).view(4, 3), max_norm=1)

        def forward(self, words):
            return self.table(words) @ self.table.weight.t()

    words = torch.tensor([1, 3])
    assert_close(optimize(fx.symbolic_trace(Tied()), words).model(words), Tied()(words))


@pytest.mark.parametrize("change", [torch.Tensor.t_, torch.Tensor.detach_])
def test_a_module_may_count_on_contiguous_giving_the_same_tensor(change):
    model = Function(lambda _, x: (y := x * 2, change(y.contiguous()))[0] + 1)
    x = torch.randn(3, 3)
    assert_close(optimize(model, x).model(x), model(x))


def test_outputs_that_share_memory_only_at_size_one_still_do():
    def function(x):
        y = x.transpose(0, 1).tril()
        return y, y.transpose(0, 1).contiguous().transpose(0, 1)

    whole, again = traced(function, x := torch.ones(1, 3, 4))(x)
    assert whole.data_ptr() == again.data_ptr()


def test_an_output_does_not_share_the_copy_that_another_outputs_view_needs():
    ops = torch.ops.quantized_decomposed

    def function(m, x):
        rest = m.scale, m.zero, 1, -128, 127, torch.int8
        y = ops.dequantize_per_channel(ops.quantize_per_channel(x.transpose(0, 2), *rest), *rest)
        return y.clone(memory_format=torch.contiguous_format).view(3, 6), y

    model = Function(function, scale=torch.ones(2), zero=torch.zeros(2, dtype=torch.int64))
    x = torch.randn(3, 2, 3)
    graph = make_fx(model, tracing_mode="fake", _allow_non_fake_inputs=True)(x)
    first, second = checked(graph, x).model(x)
    assert first.data_ptr() != second.data_ptr()
