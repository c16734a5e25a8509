"""Rules that name ONNX ops: in `optimize`, `check` and `explain`."""

import os

import numpy as np
import pytest
from onnx_models import ops, optimized, parsed
from unification import unify

from rewrite_engine import OpPattern, Rule, RuleError, Var, check, explain, optimize
from rewrite_engine.api.rule_sets import rule_set
from rewrite_engine.frontends.onnx.ops.dialect import OnnxDialect
from rewrite_engine.language.loader import Loader
from rewrite_engine.language.rule import RuleSet
from rewrite_engine.rules import FOLDER, LIBRARIES

SWISH = "rule swish: Mul(x, HardSigmoid(x, alpha=0.16666667, beta=0.5)) => HardSwish(x)"
GATED = "(float[2,3] x) => (float[2,3] y) { g = HardSigmoid<alpha=%s, beta=0.5>(x) y = Mul(g, x) }"


@pytest.fixture
def written(tmp_path):
    def write(text):
        (tmp_path / "own.rules").write_text(text)
        return [tmp_path / "own.rules"]

    return write


def test_the_layout_algebra_is_that_of_pytorch():
    files = {rule.name: rule.location.file for rule in rule_set("layout", (), "onnx").rules}
    assert os.path.samefile(files["lift_permute"], FOLDER / "core" / "movement.rules")


@pytest.mark.parametrize(("opset", "left"), [(13, {"HardSigmoid", "Mul"}), (14, {"HardSwish"})])
def test_a_rule_builds_only_what_the_opset_has(written, opset, left):
    assert (
        set(ops(optimized(parsed(GATED % 0.16666667, opset), rules=written(SWISH)).model)) == left
    )


@pytest.mark.parametrize("opset", [11, 18])
def test_one_rule_serves_every_opset(written, opset):
    rule = """replace mean: Div(ReduceSum(x, [-1], keepdims=k), n)
        => ReduceMean(x, [-1], keepdims=k)
        if number(n) == shape(x)[-1]"""
    total = "ReduceSum<axes=[1]>(x)" if opset < 13 else "ReduceSum(x, axes)"
    text = f"(float[2,3] x) => (float[2,1] y) {{ s = {total} y = Div(s, n) }}"
    model = parsed(text, opset, axes=np.int64([1]), n=np.float32(3))
    assert ops(optimized(model, rules=written(rule)).model) == {"ReduceMean": 1}


def test_numbers_stand_for_constants_on_either_side(written):
    text = "(float[2,3] x) => (float[2,3] y) { a = Mul(tenth, x) r = Relu(a) y = Min(r, six) }"
    rules = written("rule clip: Min([Relu(Mul(x, 0.1)), 6]) => Clip(Div(x, 10), 0, 6)")
    model = parsed(text, tenth=np.float32(0.1), six=np.float32(6))
    assert ops(optimized(model, rules=rules).model) == {"Div": 1, "Clip": 1}
    other = parsed(text, tenth=np.float32(0.2), six=np.float32(6))
    assert optimize(other, rules=rules).model == other


def test_transpose_and_reshape_are_permute_and_view():
    x, p, q = Var("x"), Var("p"), Var("q")
    twice = OpPattern("Transpose", OpPattern("Transpose", x, p), q)
    rule = Rule("back", twice, x, when=[lambda p, q: p == q == (1, 0)])
    model = parsed("(float[2,3] x) => (float[2,3] y) { t = Transpose(x) y = Transpose(t) }")
    assert ops(optimized(model, rules=[rule]).model) == {"Identity": 1}


def test_terms_of_onnx_unify():
    terms = {}
    optimize(parsed(GATED % 0.25), cost=lambda term: terms.update({term.name: term}))
    pattern = OpPattern("HardSigmoid", Var("x"), alpha=Var("a"), beta=0.5)
    assert unify(pattern, terms["HardSigmoid"], {})[Var("a")] == 0.25


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rule r: Rellu(x) => x", "unknown op `Rellu`; did you mean `Relu`"),
        ("rule r: Softmax(x, dim=1) => x", "`Softmax` has no argument `dim`"),
        ("rule r: Flatten(x) => x", "rules see `Flatten` as `view`"),
        ("rule r: Mul(a, b) => MatMul(a, b)", "`MatMul` cannot take"),
    ],
)
def test_a_faulty_rule_is_refused_with_its_place(written, text, message):
    with pytest.raises(RuleError, match=f"own.rules:1:.*{message}"):
        optimize(parsed(GATED % 0.25), rules=written(text))


def test_explain_names_the_argument_that_differs(written):
    missed = explain(parsed(GATED % 0.25), rule="swish", rules=written(SWISH))
    assert missed.outcome == "never matched"
    assert "0.25" in str(missed) and "at `y`" in str(missed)
    assert explain(parsed(GATED % 0.16666667), rule="swish", rules=written(SWISH)).outcome == "kept"


def test_check_tells_sound_rules_from_wrong_ones(written):
    wrong = """
        rule odd: Relu(Neg(x)) => Neg(Relu(x))
        rule finite_only: Sub(Add(x, y), y) as z => x  if shape(x) == shape(z)
        op InstanceNormalization(input: tensor, *: fixed)
        commutative Sub"""
    verdicts = check(written(SWISH + wrong), instances=10).verdicts
    assert verdicts.pop("swish").status == "passed"
    assert [verdict.status for verdict in verdicts.values()] == ["unsound"] * 4
    assert "left:  Relu(Neg(x))" in verdicts["odd"].detail
    assert "on infinities" in verdicts["finite_only"].detail


@pytest.mark.fuzz
def test_the_built_in_rules_pass_check():
    report = check(
        ["layout", "matmul"], ir="onnx", instances=100 if "FUZZ_EXAMPLES" in os.environ else 2
    )
    assert report.ok and len(report.verdicts) > 20, str(report)


def test_the_built_in_declarations_pass_the_checks_that_a_users_meet(tmp_path):
    library = LIBRARIES["onnx"]
    loader = Loader(rules := RuleSet(), OnnxDialect(rules), library.sets, tmp_path)
    for path in [*library.prelude, *library.targets.values(), *library.sets.values()]:
        loader.add_file(path)
    assert rules.families == rule_set(["onnxruntime", "layout"], (), "onnx").families
