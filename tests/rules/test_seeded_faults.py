"""Mistakes put in on purpose, to show that the checker and the OpInfo samples can fail."""

import itertools

import pytest
from opinfo_samples import cases_of, run_case

from rewrite_engine.api.checking import check
from rewrite_engine.api.rule_sets import rule_set
from rewrite_engine.frontends.pytorch.check import RuleChecker
from rewrite_engine.rules.core import moves

WRONG_RULES = {
    "composed backwards": "permute(permute(x, p), q) => permute(x, compose(q, p))",
    "not inverted": "x => permute(y, p)  given permute(x, p) as y",
    "equal sizes": "permute(x, p) => x  if permuted(shape(x), p) == shape(x)",
    "a crop and a pad": "constant_pad_nd(x, _, _) as y => x  if shape(y) == shape(x)",
    "expand for repeat": "repeat(x, _) as y => expand(x, shape(y))",
    "factors not swapped": "mm(a, b) => transposed(mm(transposed(a), transposed(b)))",
    "beta dropped": "addmm(c, a, b, ...) => add(mm(a, b), c)",
    "cat across any axis": "view(cat([a, b], _), [n]) => cat([view(a, [-1]), view(b, [-1])], 0)",
    "any sigmoid": "mul(x, sigmoid(y)) as z => silu(x)  if is_float(x) and shape(z) == shape(x)"
    " and dtype(y) == dtype(x)",
    "the other gelu": 'gelu(x, approximate="tanh") => gelu(x)',
    "norm of any axis": "mul(x, rsqrt(add(mean(pow(x, 2), _, True), eps)))"
    " => rms_norm(x, [shape(x)[-1]], None, number(eps))  if is_float(x) and not is_tensor(eps)",
}

WRONG_DESCRIPTIONS = {
    "cumsum": "op cumsum(self: tensor, dim: fixed)",
    "flip": "op flip(self: tensor, dims: fixed)",
    "roll": "op roll(self: tensor, dims: reduced)",
    "tril": "op tril(self: rows)",
    "constant_pad_nd": "op constant_pad_nd(self: tensor)",
    "gather": "op gather(self: tensor, dim: axis, index: fixed)",
    "argmax": "op argmax(self: tensor, dim: reduced)",
    "prelu": "op prelu(self: tensor, weight: fixed)",
    "layer_norm": "op layer_norm(input: tensor, *: fixed)",
}


@pytest.mark.parametrize("name", WRONG_RULES)
def test_the_checker_catches_a_wrong_rule(name, tmp_path):
    (tmp_path / "wrong.rules").write_text(f"rule wrong: {WRONG_RULES[name]}")
    report = check(tmp_path / "wrong.rules")
    assert report.verdicts["wrong"].status == "unsound", str(report)


@pytest.mark.parametrize("op", WRONG_DESCRIPTIONS)
def test_the_checker_catches_a_wrong_description(op, tmp_path):
    (tmp_path / "wrong.rules").write_text(WRONG_DESCRIPTIONS[op])
    report = check(tmp_path / "wrong.rules")
    assert report.verdicts[f"op {op}"].status == "unsound", str(report)


@pytest.mark.parametrize("op", WRONG_DESCRIPTIONS)
def test_the_samples_catch_a_wrong_description(op, tmp_path):
    (tmp_path / "wrong.rules").write_text(WRONG_DESCRIPTIONS[op])
    for case in itertools.islice(cases_of(op), 30):
        try:
            run_case(case, ["layout", tmp_path / "wrong.rules"])
        except Exception:
            run_case(case)  # With the built-in description, the same case passes.
            return
    pytest.fail("no sample noticed")


def test_the_checker_catches_a_fault_in_a_function_that_rules_call(monkeypatch):
    rules = rule_set("layout")
    movement = [rule for rule in rules.rules if "described" in repr(rule.roots)]
    monkeypatch.setattr(moves, "inverse", lambda p: p)
    assert RuleChecker(rules, seed=0, instances=100).verdict(movement).status == "unsound"
