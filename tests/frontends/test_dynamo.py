"""The torch.compile back end."""

import copy
import logging
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._dynamo.backends.debugging import boxed_nop
from torch._dynamo.exc import BackendCompilerFailed
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch.testing import assert_close

from rewrite_engine import Limits, OptionError

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Graphs(list):
    """A next compiler that keeps what it is given."""

    def __call__(self, module, example_inputs):
        self.append(module)
        return module

    def count(self, *targets):
        return [sum(node.target in targets for node in module.graph.nodes) for module in self]

    def permutes(self):
        return self.count(aten.permute.default, aten.transpose.int)


def compiled(model, dynamic=None, **options):
    graphs = Graphs()
    options = {"then": graphs, **options}
    return torch.compile(model, backend="rewrite_engine", dynamic=dynamic, options=options), graphs


def there_and_back(x):
    return x.permute(1, 2, 0).sin().permute(2, 0, 1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 1)
        self.norm = nn.BatchNorm2d(4)
        self.scale = nn.Parameter(torch.randn(4))
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        y = self.norm(self.conv(x)).permute(0, 2, 3, 1)
        y = (y * self.scale).tanh().permute(0, 3, 1, 2)
        return self.linear(y.flatten(2).transpose(1, 2)).softmax(1)


def assert_trains_alike(model, fast, reference, shape):
    x = torch.randn(shape, requires_grad=True)
    found, expected = fast(x), reference(x)
    assert_close(found, expected)
    assert found.stride() == expected.stride()
    seed = torch.randn_like(expected)
    assert_close(
        torch.autograd.grad(found, [x, *model.parameters()], seed),
        torch.autograd.grad(expected, [x, *reference.parameters()], seed),
    )
    assert_close(model.state_dict(), reference.state_dict())


def test_the_name_needs_no_import(tmp_path):
    script = (
        "import torch\n"
        "f = torch.compile(lambda x: x.t().neg().t(), backend='rewrite_engine')\n"
        "assert f(torch.tensor([[1., 2.], [3., 4.]])).tolist() == [[-1, -2], [-3, -4]]"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize(("options", "left"), [({}, 0), ({"rules": []}, 2)])
def test_permutes_are_removed_by_the_chosen_rules(options, left):
    fast, graphs = compiled(there_and_back, **options)
    x = torch.randn(3, 3, 3)
    assert_close(fast(x), x.sin())
    assert graphs.permutes() == [left]


def test_the_backward_graph_is_rewritten_too():
    fast, graphs = compiled(lambda x: (x.permute(1, 2, 0) * 3).permute(2, 0, 1))
    x, seed = torch.randn(3, 3, 3, requires_grad=True), torch.randn(3, 3, 3)
    fast(x).backward(seed)
    assert_close(x.grad, seed * 3)
    assert graphs.permutes() == [0, 0]


@pytest.mark.parametrize("rules", [["layout"], ["layout", "matmul", "fusion"]])
def test_training_gives_the_same_values_gradients_and_statistics(rules):
    model = Block()
    reference = copy.deepcopy(model)
    fast, graphs = compiled(model, rules=rules)
    for _ in range(2):
        assert_trains_alike(model, fast, reference, (4, 3, 4, 4))
    assert len(graphs) == 2


def test_dynamic_shapes_are_compiled_once():
    model = Block()
    reference = copy.deepcopy(model)
    fast, graphs = compiled(model, dynamic=True)
    for shape in [(2, 3, 5, 6), (7, 3, 2, 9), (4, 3, 4, 4)]:
        assert_trains_alike(model, fast, reference, shape)
    assert len(graphs) == 2


def test_permutes_of_dynamic_shapes_are_removed():
    fast, graphs = compiled(there_and_back, dynamic=True)
    for shape in [(2, 3, 4), (5, 5, 2)]:
        x = torch.randn(shape)
        assert_close(fast(x), x.sin())
    assert graphs.permutes() == [0]


def test_each_side_of_a_graph_break_is_rewritten():
    def broken(x):
        y = there_and_back(x).permute(2, 0, 1)
        torch._dynamo.graph_break()
        return there_and_back(y).permute(1, 2, 0).view(-1)

    fast, graphs = compiled(broken)
    x = torch.randn(2, 3, 4)
    assert_close(fast(x), broken(x))
    assert len(graphs) == 2
    assert max(graphs.permutes()) <= 1


def test_weights_may_change_between_calls():
    model, x = Block().eval(), torch.randn(2, 3, 4, 4)
    fast, graphs = compiled(model, rules=["layout", "fusion"])
    with torch.no_grad():
        before = fast(x)
        model.linear.weight.normal_()
        model.norm.running_var.uniform_(1, 2)
        model.scale = nn.Parameter(torch.randn(4))
        assert_close(fast(x), model(x))
        assert not torch.allclose(fast(x), before)
    assert len(graphs) == 1


def test_an_input_is_written_through_a_view():
    def writing(x):
        before = there_and_back(x)
        x.permute(1, 2, 0)[0].mul_(2)
        return before + there_and_back(x), x.transpose(0, 1)

    x = torch.randn(3, 3, 3)
    twin = x.clone()
    found = compiled(writing)[0](x)
    assert_close((found, x), (writing(twin), twin))
    assert found[1].data_ptr() == x.data_ptr()


@pytest.mark.parametrize("dynamic", [False, True])
def test_outputs_keep_their_strides_and_their_own_memory(dynamic):
    def function(x, y):
        same = x.transpose(0, 1).transpose(0, 1).clone()
        return same, x.permute(1, 2, 0).contiguous().sin().permute(2, 0, 1), y.mT.cos().mT

    x, y = torch.randn(2, 3, 4), torch.randn(4, 3, 2).permute(2, 0, 1)
    found = compiled(function, dynamic)[0](x, y)
    assert_close(found, function(x, y), check_stride=True)
    assert found[0].data_ptr() != x.data_ptr()


def test_cost_and_limits_reach_the_search(caplog):
    def no_sine_in_place(term):
        return float("inf") if term.name == "sin" and term.shape == (2, 3, 4) else None

    fast, graphs = compiled(there_and_back, cost=no_sine_in_place, limits=Limits(iterations=1))
    with caplog.at_level(logging.INFO, "rewrite_engine"):
        fast(torch.randn(2, 3, 4))
    assert graphs.permutes() == [2]
    assert "after 1 iterations" in caplog.text


@pytest.mark.long
def test_inductor_compiles_the_rewritten_graphs(caplog):
    def function(x):
        y = there_and_back(x)
        return y * y.sigmoid()

    fast, _ = compiled(function, dynamic=True, then="inductor", rules=["layout", "fusion"])
    with caplog.at_level(logging.INFO, "rewrite_engine"):
        for shape in [(2, 3, 4), (5, 2, 6)]:
            x = torch.randn(shape, requires_grad=True)
            found, expected = fast(x), function(x)
            assert_close(found, expected)
            assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, expected)))
    reports = [r.args[0] for r in caplog.records if r.name.startswith("rewrite_engine")]
    assert len(reports) == 2
    assert reports[0].after.permutes < reports[0].before.permutes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"rule": "layout"}}, "unknown option `rule`.*`rules`"),
        ({"options": {"max_autotune": True}}, "the options are rules, cost, limits, then"),
        ({"options": {"rules": "layuot"}}, "unknown rule set `layuot`"),
        ({"options": {"rules": iter(["layout"])}}, "give a list"),
        ({"options": {"limits": 3}}, "limits must be a `Limits`"),
        ({"options": {"then": "inductr"}}, "unknown back end `inductr`.*`inductor`"),
        ({"options": {"then": 3}}, "a back end's name or a function"),
        ({"options": {"then": lambda module, inputs: None}}, "must return the compiled function"),
        ({"mode": "max-autotune"}, "no modes"),
    ],
)
def test_a_bad_option_is_named(arguments, message):
    fast = torch.compile(there_and_back, backend="rewrite_engine", **arguments)
    with pytest.raises(BackendCompilerFailed, match=message) as caught:
        fast(torch.randn(2, 3, 4))
    assert isinstance(caught.value.inner_exception, OptionError)


def test_the_gradients_of_different_selections_stay_apart():
    def function(x):
        return x[1] * 2 + x[:, 1] + x[..., 1] * 3

    x = torch.randn(3, 3, 3, requires_grad=True)
    assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (compiled(function)[0], function)))


@pytest.mark.parametrize(
    "function", [lambda x: x.flatten(1)[:, 2:3].t(), lambda x: x[1:, :1].permute(1, 2, 0)]
)
def test_a_view_of_an_input_is_that_view_at_every_size(function):
    fast, _ = compiled(function, dynamic=True)
    for batch in (4, 5):
        x = torch.randn(batch, 2, 3)
        assert_close(fast(x), function(x))
        assert fast(x).data_ptr() == function(x).data_ptr()


@pytest.mark.parametrize("then", [boxed_nop, lambda graph, _: make_boxed_func(graph), "aot_eager"])
def test_the_next_compiler_may_take_its_arguments_in_a_list(then):
    def function(x, y):
        return there_and_back(x) * y

    x, y = torch.randn(2, 2, 3, 4, requires_grad=True)
    found, expected = compiled(function, then=then)[0](x, y), function(x, y)
    assert_close(*(torch.autograd.grad(z.sum(), (x, y)) for z in (found, expected)))


def test_an_output_that_was_no_view_may_be_written_in_training():
    def function(x, y):
        return x.t() + y.t()

    x, y = torch.randn(2, 3, requires_grad=True), torch.randn(2, 3)
    fast, graphs = compiled(function)
    assert_close(torch.autograd.grad(fast(x, y).mul_(2).sum(), x)[0], torch.full((2, 3), 2.0))
    assert graphs.count(aten.t.default, aten.permute.default)[0] == 1
