"""`equal` on two models."""

import pytest
import torch
from optimizing import NCHW, NHWC, Function, export, weight
from rule_helpers import traced, write
from torch import nn

from rewrite_engine import ModelError, equal, optimize

X = torch.randn(2, 3, 3, 3)


def test_a_model_equals_its_optimized_form_with_its_weights_folded():
    def forward(m, x):
        return (m.conv(x).permute(NHWC) * m.scale).relu().permute(NCHW)

    model = Function(forward, conv=nn.Conv2d(3, 3, 1), scale=weight(3, 3, 3))
    program = export(model, X)
    result = optimize(program)
    assert result.report.after.permutes == 0
    for pair in [(program, result.model), (result.model, program)]:
        answer = equal(*pair)
        assert answer.answer == "yes", answer
    assert answer.chain


def test_weights_are_compared_by_what_they_hold():
    a, b, c = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3)
    b.load_state_dict(a.state_dict())
    c.load_state_dict({"weight": a.weight.T, "bias": a.bias})
    assert str(equal(a, b, X)) == "yes, as they stand"
    assert not equal(a, c, X)
    assert not equal(a.to("meta"), b.to("meta"), X.to("meta"))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda x, y: x - y, lambda x, y: y - x),
        (lambda x, y: x.permute(NHWC).sin(), lambda x, y: x.permute(NCHW).sin()),
        (lambda x, y: x.view(6, 9), lambda x, y: x.view(9, 6)),
        (lambda x, y: (x, 3), lambda x, y: (x, 4)),
        (lambda x, y: x + torch.rand_like(x), lambda x, y: x + torch.rand_like(x)),
        (lambda x, y: (y.add_(1), x.sin())[1], lambda x, y: x.sin()),
    ],
)
def test_models_that_may_differ_are_unknown(first, second):
    answer = equal(*[traced(f, X, X.clone()) for f in (first, second)])
    assert answer.answer == "unknown" and answer.reason


def test_the_chain_names_users_rules_and_commutative_ops(tmp_path):
    rules = write(tmp_path, "rule idle: relu(relu(x)) => relu(x)\nrule even: cos(neg(x)) => cos(x)")
    a, b = traced(lambda x: (-x).cos() * x.relu(), X), traced(lambda x: x.relu() * x.cos(), X)
    assert equal(a, b, rules=rules).chain == ("even", "commutative mul")
    assert equal(a, b).reason == "the rules do not join them"


def test_onnx_models_are_compared_too():
    parser = pytest.importorskip("onnx.parser")
    head = '<ir_version: 9, opset_import: ["": 18]> g (float[n, 3] x) => (float[n, 3] y)'
    plain, other = (parser.parse_model(f"{head} {{ y = {op}(x) }}") for op in ("Relu", "Abs"))
    moved = parser.parse_model(f"{head} {{ a = Transpose(x) b = Relu(a) y = Transpose(b) }}")
    assert equal(moved, plain) and not equal(moved, other)
    with pytest.raises(ModelError, match="cannot be compared"):
        equal(plain, nn.ReLU(), X)
