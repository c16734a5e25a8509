"""A graph from `symbolic_trace` takes any input. Its result is right for it, or refuses it."""

import pytest
import torch
from optimizing import NCHW, NHWC, assert_equivalent, calls, checked
from torch import fx, nn

from rewrite_engine import optimize


def optimized(function, *examples):
    module = fx.symbolic_trace(function)
    return module, optimize(module, examples).model


@pytest.mark.parametrize("batch", [1, 2])
def test_other_sizes_and_strides_work_and_only_the_rank_is_asserted(batch):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)

        def forward(self, x):
            y = self.norm(self.conv(x)).permute(NHWC).relu().permute(NCHW).contiguous()
            return y.view(y.size(0), -1)

    module, x = fx.symbolic_trace(Net().eval()), torch.randn(batch, 3, 6, 6)
    model = checked(module, x, examples=x).model
    assert "permute" not in calls(model)
    unread = [node.args[-1] for node in list(model.graph.nodes)[:-1] if not node.users]
    assert unread == ["input x must have 4 axes: the model was optimized for that"]
    assert_equivalent(model, module, torch.randn(40, 3, 5, 9))
    assert_equivalent(model, module, torch.randn(1, 3, 3, 3))
    assert_equivalent(model, module, torch.randn(3, 7, 5, 3).permute(NCHW))


@pytest.mark.parametrize(
    ("function", "example", "good", "bad"),
    [
        (lambda x: x.t()[:, :5].t().relu(), (3, 4), (4, 9), (8, 4)),
        (lambda x: x.t()[:, :2].t().relu(), (3, 4), (9, 1), (1, 4)),
        (lambda x: x.t().squeeze().t().relu(), (3, 4), (5, 2), (1, 4)),
        (lambda x: x.t().relu() + 1, (3, 1), (5, 1), (3, 2)),
        (lambda x: (x.t().relu().t() + x.t()).t().t(), (3, 3), (4, 4), (1, 3)),
        (lambda x: x.mT.cumsum(-1).mT, (3, 4), (5, 2), (2, 3, 4)),
    ],
    ids=["whole slice", "part slice", "squeeze", "unit axis", "equal axes", "rank"],
)
def test_sizes_that_a_rewrite_counted_on_are_asserted(function, example, good, bad):
    module, model = optimized(function, torch.randn(example))
    assert "permute" not in calls(model) or example == (3, 3)
    assert_equivalent(model, module, torch.randn(good))
    module(torch.randn(bad))
    with pytest.raises(AssertionError, match="the model was optimized for that"):
        model(torch.randn(bad))
    assert calls(optimize(model, torch.randn(example)).model) == calls(model)


def test_a_graph_that_is_not_rewritten_assumes_nothing():
    module, model = optimized(lambda x: x.sum(1) / x.size(1), torch.randn(3, 1))
    assert calls(model) == calls(module)
    assert_equivalent(model, module, torch.randn(3, 5))


def test_a_view_that_is_no_term_still_gets_a_contiguous_operand():
    x = torch.randn(2, 3)
    module, model = optimized(lambda x, rows: x.contiguous().relu().view(rows, -1), x, 3)
    strided = torch.randn(3, 2).t()
    torch.testing.assert_close(model(strided, 3), module(strided, 3))


def test_as_strided_sees_the_strides_of_run_time():
    module, model = optimized(
        lambda x: x.t().t().relu().as_strided((2, 2), (1, 2)), torch.ones(2, 3)
    )
    assert_equivalent(model, module, torch.rand(3, 2).t())


def test_tensors_inside_a_list_are_asserted_too():
    module, model = optimized(lambda xs: xs[0].t().squeeze().relu().t(), [torch.ones(2, 3)])
    assert "permute" not in calls(model)
    torch.testing.assert_close(model([x := torch.randn(2, 3)]), module([x]))
    with pytest.raises(AssertionError, match=r"axis 0 of input xs\[0\] must be 2"):
        model([torch.randn(1, 3)])


def test_an_output_that_is_a_copy_for_some_strides_still_is():
    module, model = optimized(lambda x: x.t().t().contiguous(), torch.ones(2, 3))
    assert_equivalent(model, module, torch.rand(3, 2).t())


def test_a_hook_leaves_nothing_on_the_callers_module():
    linear = nn.utils.weight_norm(nn.Linear(3, 3))
    weight = linear.weight
    optimized(nn.Sequential(linear), torch.randn(2, 3))
    assert linear.weight is weight


def test_a_number_that_may_set_a_shape_is_asserted():
    x = torch.randn(2, 3, 3)
    module, model = optimized(lambda x, axis, k: x.sum(axis).t().relu().t() * k, x, 0, 2)
    torch.testing.assert_close(model(x, 0, 5), module(x, 0, 5))
    with pytest.raises(AssertionError, match="input axis must be 0"):
        model(x, 1, 2)


def test_the_dtype_is_asserted_where_a_cast_may_have_gone():
    _, model = optimized(lambda x: x.to(torch.float32).t().relu().t(), torch.randn(2, 3))
    with pytest.raises(AssertionError, match=r"input x must be torch\.float32"):
        model(torch.randn(2, 3).double())
