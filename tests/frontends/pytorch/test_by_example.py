import pytest
import torch
import torch.nn.functional as F

from rewrite_engine import RuleError, TensorSpec, optimize, trace
from rewrite_engine.api.checking import check
from rewrite_engine.frontends.pytorch.by_example import rule_from_example


def example(before, after, *shapes, replace=True):
    specs = [TensorSpec(shape, torch.float32) for shape in shapes]
    return rule_from_example("r", trace(before, *specs), trace(after, *specs), replace=replace)


def fires(rule, function, *inputs):
    result = optimize(trace(function, *inputs), rules=[rule])
    torch.testing.assert_close(result.model(*inputs), function(*inputs))
    return result.report.rules["r"].kept > 0


def swish(x):
    return x * torch.sigmoid(x)


def test_a_pointwise_rule_holds_for_any_shape_of_its_dtype():
    rule = example(swish, lambda x: F.silu(x), (2, 3), replace=False)
    assert fires(rule, swish, torch.randn(4, 5, 6))
    assert fires(rule, lambda x: torch.sigmoid(x) * x, torch.randn(7))
    assert not fires(rule, swish, torch.arange(6).reshape(2, 3))
    assert not fires(rule, lambda x, y: x * torch.sigmoid(y), torch.randn(3), torch.randn(3))
    assert check(rule, instances=10).ok


def test_a_pointwise_rule_is_not_stretched_to_broadcasting():
    def before(x, y):
        return x + y - y

    rule = example(before, lambda x, y: x.clone(), (3,), (3,))
    assert fires(rule, before, torch.randn(2, 2), torch.randn(2, 2))
    assert not fires(rule, before, torch.randn(2), torch.randn(3, 2))


def test_a_rule_that_may_depend_on_a_size_keeps_to_the_example():
    def before(x):
        return x.sum(1) / 4

    rule = example(before, lambda x: x.mean(1), (2, 4))
    assert fires(rule, before, torch.randn(2, 4))
    assert not fires(rule, before, torch.randn(2, 5))
    assert not fires(rule, before, torch.randn(2, 4, 3))
    assert not fires(rule, lambda x: x.sum(0) / 4, torch.randn(2, 4))
    assert check(rule, instances=5).ok


def test_it_applies_to_an_exported_module():
    class Model(torch.nn.Module):
        def forward(self, x):
            return swish(x + 1)

    rule = example(swish, lambda x: F.silu(x), (2,))
    x = torch.randn(2, 3)
    result = optimize(Model(), (x,), rules=[rule])
    assert torch.ops.aten.silu.default in [node.target for node in result.model.graph.nodes]
    torch.testing.assert_close(result.model(x), Model()(x))


def test_shared_values_and_several_results():
    def before(x, w):
        product = x @ w
        return product + product, product.max(1).values

    def after(x, w):
        product = (w.t() @ x.t()).t()
        return product * 2, product.max(1).values

    rule = example(before, after, (2, 3), (3, 4))
    assert fires(rule, before, torch.randn(2, 3), torch.randn(3, 4))
    assert check(rule, instances=5).ok


def test_a_new_tensor_on_the_right():
    rule = example(lambda x: x - x, lambda x: torch.zeros(2, 3), (2, 3))
    assert fires(rule, lambda x: x - x, torch.randn(2, 3))


def test_an_argument_that_the_example_leaves_at_its_default_is_not_lost():
    rule = example(lambda x: x + x, lambda x: x * 2, (3,))
    assert fires(rule, lambda x: x + x, torch.randn(3))
    assert not fires(rule, lambda x: torch.add(x, x, alpha=3), torch.randn(3))


def test_check_finds_a_false_example():
    rule = example(lambda x: x.t().contiguous(), lambda x: x.reshape(3, 2), (2, 3))
    assert check(rule, instances=5).verdicts["r"].status == "unsound"


WEIGHT = torch.ones(3)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (lambda x, y: x + y, lambda x, y: (x + y).sum(), "differ in their results"),
        (lambda x, y: x + y, lambda x, y: [x + y], "differ in their results"),
        (lambda x, y: x * 2, lambda x, y: x + y, "`after` reads `y.*`, and `before` does not"),
        (lambda x, y: x, lambda x, y: x * 1, "`before` returns an argument"),
        (lambda x, y: x * WEIGHT, lambda x, y: x * 1, "`before` uses a tensor that is not among"),
        (lambda x, y: x + y, lambda x, y: x.add_(y), "`after` holds `add_`"),
        (lambda x, y: x + torch.rand_like(y), lambda x, y: x + y, "`before` holds `rand_like`"),
    ],
)
def test_refusals(before, after, message):
    with pytest.raises(RuleError, match=message):
        example(before, after, (3,), (3,))


def test_mismatched_arguments_are_shown():
    before, after = trace(swish, torch.ones(2)), trace(swish, torch.ones(5))
    with pytest.raises(RuleError, match=r"(?s)differ in their arguments.*\[2\].*\[5\]"):
        rule_from_example("r", before, after)
    with pytest.raises(RuleError, match="must come from `trace`, and one is a function"):
        rule_from_example("r", before, swish)
