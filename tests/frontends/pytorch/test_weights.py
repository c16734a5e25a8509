"""A weight keeps its identity: its name, its tags, its gradient and its place in a module."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from fuzzing import checks
from optimizing import Function, calls, export, weight
from torch import fx, nn
from torch.export.experimental import _export_forward_backward
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.utils.source_matcher_utils import get_source_partitions
from torch.testing import assert_close

from rewrite_engine import optimize


def test_a_name_stands_for_one_tensor_in_all_programs_that_share_the_weight():
    w, x, stored = weight(3, 3, 3), torch.randn(3, 3, 3), {}
    uses = [lambda w, order=order: w.permute(order) for order in itertools.permutations(range(3))]
    uses += [
        lambda w: w.view(9, 3).t().reshape(3, 3, 3),
        lambda w: w.view(3, 9).t().reshape(3, 3, 3),
    ]
    for use in uses * 2:
        program = export(Function(lambda m, x, use=use: x + use(m.w), w=w), x)
        for name, tensor in optimize(program).model.state_dict.items():
            assert torch.equal(stored.setdefault(name, tensor), tensor), name
    assert len(stored) <= len(uses)


def test_a_transposed_matrix_is_named_after_its_weight():
    program = export(nn.Sequential(nn.Linear(3, 4)), torch.randn(2, 3), decompose=True)
    assert list(optimize(program).model.state_dict) == ["0.bias", "0.weight_folded"]


@pytest.mark.parametrize("unlift", [False, True])
def test_tags_follow_a_weight_that_is_folded(unlift):
    program = export(Function(lambda m, x: x @ m.w.t(), w=weight(4, 3)), torch.randn(2, 3))
    model = program.module() if unlift else program
    old = next(node for node in model.graph.nodes if node.name in ("w", "p_w"))
    old.meta["custom"] = {"store": "external"}
    (new,) = [node for node in optimize(model).model.graph.nodes if "folded" in node.name]
    assert new.meta["custom"] == {"store": "external"}
    assert new.meta["custom"] is not old.meta["custom"]


def test_a_joint_graph_gives_the_gradients_of_its_own_parameters():
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    model, x = Function(lambda m, x: m.net(x.t().t()).sum(), net=net), torch.randn(3, 4)
    joint = _export_forward_backward(export(model, x))
    result = optimize(joint)
    assert result.report.after.permutes < result.report.before.permutes
    assert result.model.state_dict.keys() == joint.state_dict.keys()
    flat = [*joint.state_dict.values(), x]
    assert_close(result.model.graph_module(*flat), joint.graph_module(*flat))


def test_a_result_unflattens_into_the_modules_that_it_had():
    def block():
        inner = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
        return Function(lambda m, x: m.inner(x.transpose(0, 1)).transpose(0, 1), inner=inner)

    model, x = nn.Sequential(block(), nn.ReLU(), block()), torch.randn(2, 3, 4)
    result = optimize(export(model, x, decompose=True))
    assert result.report.after.permutes < result.report.before.permutes
    unflattened = torch.export.unflatten(result.model)
    assert_close(unflattened(x), model(x))
    assert {"0.inner.1", "1", "2.inner.1"} <= dict(unflattened.named_modules()).keys()


def test_a_model_that_is_one_layer_is_no_longer_taken_for_it():
    result = optimize(export(nn.Linear(3, 3), torch.randn(2, 3), decompose=True)).model
    assert not get_source_partitions(result.graph, [nn.Linear])
    assert torch.export.unflatten(result)(torch.randn(2, 3)).shape == (2, 3)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x):
        return (self.layer(x).t() * self.layer.weight).t()


def two_names():
    embedding, head = nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False)
    head.weight = embedding.weight
    return Function(lambda m, x: (m.a(x).t() + m.b.weight).t(), a=embedding, b=head)


@pytest.mark.parametrize(
    "make",
    [
        Tied,
        lambda: fx.symbolic_trace(Tied()),
        two_names,
        lambda: Function(lambda m, x: x @ m.w.view(3, 3) + m.w.view(3, 3).t(), w=weight(9)),
    ],
    ids=["used twice", "inside a called module", "two names", "two folded forms"],
)
def test_a_parameter_trains_as_one(make):
    def after_a_step(module):
        module(x).square().sum().backward()
        torch.optim.SGD(module.parameters(), lr=0.05).step()
        return module(x)

    model, x = make(), torch.randn(3, 3)
    result = optimize(copy.deepcopy(model), x).model
    assert_close(after_a_step(result), after_a_step(model))


def test_a_weight_that_is_deployed_may_be_stored_twice():
    from executorch.exir import to_edge

    result = optimize(to_edge(export(Tied(), torch.randn(3, 3))).exported_program()).model
    assert "permute" not in calls(result)
    assert all("weight_folded" in name for name, t in result.state_dict.items() if t.dim() == 2)


@pytest.mark.parametrize("unlift", [False, True])
def test_without_folding_no_rule_counts_on_a_buffers_number(unlift):
    x = torch.randn(2, 3)
    model = Function(
        lambda m, x: x * m.factor * (1 + torch.erf(x / 2**0.5)), factor=torch.tensor(0.5)
    )
    program = export(model, x).module() if unlift else export(model, x)
    assert calls(optimize(program, rules="fusion").model) == ["gelu"]
    result = optimize(program, rules="fusion", fold_constants=False).model
    checks.weights(result)["factor"].fill_(1.0)
    assert_close(checks.runnable(result)(x), 2 * F.gelu(x))


def test_a_parameter_keeps_its_gradient_hook():
    model, x = Function(lambda m, x: x @ m.w.t(), w=weight(4, 3)), torch.randn(2, 3)
    model.w.register_hook(torch.zeros_like)
    result = optimize(model, x).model
    result(x).sum().backward()
    assert [p.grad.any().item() for p in result.parameters()] == [False]


def test_a_called_module_keeps_its_backward_hook():
    model, x = nn.Sequential(nn.ReLU()), torch.rand(2, 3, requires_grad=True)
    model[0].register_full_backward_pre_hook(lambda _, gradients: (gradients[0] * 3,))
    traced = fx.symbolic_trace(model)
    assert_close(torch.autograd.grad(optimize(traced, x).model(x).sum(), x)[0], x * 0 + 3)


def test_a_part_of_tensor_split_can_still_be_written_before_the_backward_pass():
    def function(m, x):
        y = x.softmax(1)
        return torch.cat([y[:1], y[1:]]).tensor_split(2)[0]

    x = torch.randn(4, 3, requires_grad=True)
    optimized = optimize(export(Function(function), x)).model.module()
    found, expected = (
        torch.autograd.grad(y.mul_(2).square().sum(), x) for y in (optimized(x), function(None, x))
    )
    assert_close(found, expected)


def test_asking_what_autograd_saves_leaves_no_guard():
    def function(m, x, z):
        y = torch.einsum("...b,z->...zb", x.t(), m.w).permute(1, 2, 0).transpose(0, 1)
        pooled = F.avg_pool2d(torch.einsum("abc,bz->bcza", y, z.t()), [2, 7], [2, 1], [1, 2])
        return pooled.transpose(0, -1), y, pooled

    trace = make_fx(
        Function(function, w=weight(2)), tracing_mode="symbolic", _allow_non_fake_inputs=True
    )
    model = trace(torch.randn(7, 2, requires_grad=True), torch.randn(2, 2, requires_grad=True))
    before = checks.snapshot(model)
    optimize(model)
    assert checks.snapshot(model) == before


def test_an_empty_weight_is_not_folded_to_a_symbolic_shape():
    class Empty(nn.Module):
        def __init__(self):
            super().__init__()
            self.empty = nn.Parameter(torch.randn(0, 3, 2), requires_grad=False)

        def forward(self, x):
            wide = self.empty.expand(x.size(0), 0, 3, 2)
            return wide.clone(memory_format=torch.contiguous_format).view(0).neg()

    model = optimize(fx.symbolic_trace(Empty()), torch.randn(7, 2), rules="fusion").model
    assert model(torch.randn(5, 2)).shape == (0,)
