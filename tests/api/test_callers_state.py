"""Neither the caller's modes nor its other threads reach the result."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from optimizing import Function, export, weight
from torch import fx, nn
from torch.export import Dim
from torch.testing import assert_close

from rewrite_engine import check, optimize

MODES = {
    "autocast": lambda: torch.autocast("cpu"),
    "inference": torch.inference_mode,
    "no_grad": torch.no_grad,
    "meta device": lambda: torch.device("meta"),
    "no hooks": lambda: torch.autograd.graph.disable_saved_tensors_hooks("none"),
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.matrix = weight(3, 2), weight(3, 3)

    def forward(self, x):
        return ((x.t() * self.scale).t() @ self.matrix).t().t()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "form", [lambda model, _: model, export, lambda model, _: fx.symbolic_trace(model)]
)
def test_a_mode_around_the_call_stays_outside(mode, form):
    model, x = Model(), torch.randn(2, 3, requires_grad=True)
    given = form(model, x)
    with MODES[mode]():
        state = torch.is_autocast_enabled("cpu"), torch.is_grad_enabled()
        result = optimize(given, x, verify=True)
        assert state == (torch.is_autocast_enabled("cpu"), torch.is_grad_enabled())
    assert result.report.after.permutes == 0
    module = result.model if isinstance(result.model, nn.Module) else result.model.module()
    assert_close(module(x), model(x))
    assert_close(*(torch.autograd.grad(m(x).sum(), x) for m in (module, model)))
    assert all(p.requires_grad and not p.is_inference() for p in module.parameters())


@contextlib.contextmanager
def switching_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def test_threads_may_share_a_program_while_others_export():
    def function(_, x):
        for _ in range(4):
            x = x.mT.softmax(1).mT.flatten(1).view(x.shape) + x
        return x

    model, x = Function(function), torch.randn(2, 3, 4)
    program = export(model, x, dynamic_shapes=(({0: Dim("batch")},),))
    with switching_often(), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda m: optimize(m, x).model, [program, program, model] * 3))
    for result in results:
        assert_close((result if isinstance(result, nn.Module) else result.module())(x), model(x))


def test_a_model_may_be_made_and_optimized_in_inference_mode():
    def function(m, x):
        m.calls.add_(1)
        return (x.t() * m.scale).t()

    with torch.inference_mode():
        model, x = Function(function, scale=weight(3, 1), calls=torch.zeros(())), torch.randn(2, 3)
        for given in (model, export(model, x)):
            result = optimize(given, x, verify=True)
            assert result.report.after.permutes == 0


def test_check_judges_a_rule_alike_under_autocast():
    with torch.autocast("cpu"), torch.inference_mode():
        assert check("matmul", instances=5).ok


def test_a_traced_graph_keeps_a_cast_that_only_autocast_needs():
    traced = fx.symbolic_trace(lambda x: (x @ x).float().t().exp().t())
    result = optimize(traced, x := torch.randn(3, 3)).model
    with torch.autocast("cpu"):
        assert_close(result(x), traced(x))
