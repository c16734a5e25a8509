"""`check` on the values that break plausible rules, and on gradients."""

import pytest
import torch
from rule_helpers import write

from rewrite_engine import check

FLOAT = "if is_float(x)"
FLOATS = "if is_float(x) and dtype(y) == dtype(x)"
HALF = 'if dtype(x) == "float16"'
BRAIN = 'if dtype(x) == "bfloat16"'
SINGLE = 'if dtype(x) == "float32"'
PARTS = "and dtype(y) == dtype(x) and is_nonempty(x) and is_nonempty(y)"
RANGE = ("on large values", "on values near the type's limit")

WRONG = {
    "x - x": (f"sub(x, x) => zeros_like(x)  {FLOAT}", ("on infinities", "on NaN")),
    "x == x": (f'eq(x, x) => ones_like(x, dtype="bool")  {FLOAT}', ("on NaN",)),
    "a lost infinity": (f'isinf(x) => zeros_like(x, dtype="bool")  {FLOAT}', ("on infinities",)),
    "an infinity made NaN": (
        f"mul(x, 0.5) => sub(x, mul(x, 0.5))  {FLOAT}",
        ("on infinities",),
    ),
    "a step past float16": (f"mul(x, 0.5) => mul(mul(x, 2), 0.25)  {HALF}", RANGE),
    "a step past bfloat16": (f"mul(x, 0.5) => mul(mul(x, 2), 0.25)  {BRAIN}", RANGE),
    "an exponential": (f"softplus(x) => log1p(exp(x))  {SINGLE}", RANGE),
    "parts that cancel": (
        f"sum(cat([x, y], _)) => add(sum(x), sum(y))  {HALF} {PARTS}",
        RANGE,
    ),
    "an underflow": (
        f"div(div(x, y), y) => div(x, mul(y, y))  {HALF} and dtype(y) == dtype(x)",
        ("on tiny values", *RANGE),
    ),
    "a shared maximum": (
        f"amax(cat([x, y], _)) => maximum(amax(x), amax(y))  {FLOAT} {PARTS}",
        ("on ties, in the gradient of", "on zeros, in the gradient of"),
    ),
    "a kink": (f"relu(x) => maximum(x, zeros_like(x))  {FLOAT}", ("on zeros, in the gradient",)),
    "a stopped gradient": (f"detach(x) => x  {FLOAT}", ("in the gradient of x",)),
}

RIGHT = {
    "a sum in another order": "sum(flip(x, _)) => sum(x)",
    "parts in float32": f"sum(cat([x, y], _)) => add(sum(x), sum(y))  {SINGLE} {PARTS}",
    "no overflow any more": f"mul(mul(x, 4), 0.25) => x  {FLOAT}",
    "a gradient where there was none": f"sqrt(mul(x, x)) => abs(x)  {FLOAT}",
    "a cancellation": f"mul(sub(x, y), 0.3) => div(sub(y, x), -1 / 0.3)  {FLOATS}",
    "a kernel whose tail differs": "flip(fmod(x, y), d) => fmod(flip(x, d), flip(y, d))"
    f"  {SINGLE} and dtype(y) == dtype(x) and shape(y) == shape(x)",
}


def verdict(folder, rule, **options):
    return check(write(folder, f"rule r: {rule}"), **options).verdicts["r"]


@pytest.mark.parametrize("name", WRONG)
def test_the_verdict_names_the_values_that_break_a_rule(name, tmp_path):
    rule, causes = WRONG[name]
    found = verdict(tmp_path, rule)
    assert found.status == "unsound"
    assert found.detail.splitlines()[-1].startswith(causes), found.detail


@pytest.mark.parametrize("name", RIGHT)
def test_rounding_and_improvements_pass(name, tmp_path):
    found = verdict(tmp_path, RIGHT[name])
    assert found.status == "passed", found.detail


def test_a_counterexample_shows_the_extreme_inputs(tmp_path):
    inputs = verdict(tmp_path, WRONG["a lost infinity"][0]).detail.splitlines()[-2]
    assert inputs.startswith("with   x: ") and "inf" in inputs


def test_gradients_are_compared_in_inference_mode_too(tmp_path):
    with torch.inference_mode():
        assert verdict(tmp_path, WRONG["a stopped gradient"][0]).status == "unsound"


def test_a_kernel_that_trusts_its_shapes_is_not_given_wrong_ones(tmp_path):
    rule = "_log_softmax_backward_data(g, y, d, t) as f => f(g, y)"
    assert verdict(tmp_path, rule).status == "passed"


@torch.library.custom_op("extremes::single_exp", mutates_args=())
def single_exp(x: torch.Tensor, limit: float) -> torch.Tensor:
    if x.dtype != torch.float32:
        raise TypeError("float32 only")
    return x.clamp(max=limit).exp()


single_exp.register_fake(lambda x, limit: torch.empty_like(x))


@pytest.mark.parametrize(("limit", "status"), [("1000.0", "passed"), ("30.0", "unsound")])
def test_a_kernel_with_no_derivative_and_no_float64(limit, status, tmp_path):
    found = verdict(tmp_path, f"exp(x) => extremes::single_exp(x, {limit})  {SINGLE}")
    assert found.status == status, found.detail
