"""What only Python can say in a rule: callables, and the ways to get them wrong."""

import pytest
import torch
import unification
from rule_helpers import run, write

from rewrite_engine import Call, OpPattern, Rule, RuleError, Var, register

aten = torch.ops.aten
Op = OpPattern
a, b, f, x, y, xs = map(Var, [*"abfxy", "xs"])


@pytest.mark.parametrize("op", ["neg", "aten.neg", "aten::neg", aten.neg, aten.neg.default])
def test_spellings_of_an_op(op):
    rule = Rule("r", Op("sin", Op(op, x)), Op(op, Op("sin", x)), replace=True)
    assert run(rule, lambda x: x.neg().sin()).graph == "neg(sin(x))"


def test_variables_of_unification():
    v = unification.var("v")
    assert (
        run(Rule("r", Op("neg", Op("neg", v)), v), lambda x: x.neg().neg().sin()).graph == "sin(x)"
    )


def test_callable_output_builds_or_declines():
    def merged(x, a, b):
        return None if a * b == 6 else Op("mul", x, a * b)

    rule = Rule("r", Op("mul", Op("mul", x, a), b), merged)
    assert run(rule, lambda x: x * 2 * 4).graph == "mul(x, 8)"
    declined = run(rule, lambda x: x * 2 * 3)
    assert declined.graph == "mul(mul(x, 2), 3)"
    assert declined.report.rules["r"].outcome == "never matched"


@pytest.mark.parametrize(
    ("output", "graph"),
    [
        (lambda x: x, "sin(x)"),
        (lambda **bound: x, "sin(x)"),
        (lambda **bound: bound["x"], "sin(x)"),
        (lambda x, unused=3: Op("mul", x, 1), "sin(mul(x, 1))"),
        (Op("mul", x, Call(lambda value: value.rank - 1, x)), "sin(mul(x, 1))"),
    ],
)
def test_forms_of_a_callable_output(output, graph):
    assert (
        run(Rule("r", Op("neg", Op("neg", x)), output), lambda x: x.neg().neg().sin()).graph
        == graph
    )


@pytest.mark.parametrize(
    ("output", "complaint"),
    [
        (lambda x: 1 / 0, "ZeroDivisionError"),
        (lambda x: Op("sum", x), r"gave float32\[\] in place of float32\[2, 3\]"),
        (lambda x: Op("_to_copy", x, dtype=torch.float64), r"gave float64\[2, 3\] in place of"),
        (lambda x: "x", "no term"),
        (lambda x: torch.zeros(2, 3), "no term"),
        (lambda x: (x, x), "2 values for 1"),
        (lambda x: Op("nge", x), "nge"),
        (lambda x: Op("neg", Var("nowhere")), "`nowhere`, which is not its parameter"),
        (lambda x: Op("mm", x, x), "cannot take"),
        (lambda x: Op("rand_like", x), "random"),
    ],
)
def test_a_bad_callable_is_named_with_its_node(output, complaint):
    with pytest.raises(RuleError, match=f"(?s)rule bad: at node `sin`.*{complaint}"):
        run(Rule("bad", Op("sin", x), output), lambda x: x.sin())


def test_a_condition_that_raises_is_named_with_its_node():
    for rule in (
        Rule("bad", Op("sin", x), x, when=lambda x: x.nothing),
        Rule("bad", Op("sin", Var("x", where=lambda x: x.nothing)), x),
    ):
        with pytest.raises(RuleError, match=r"rule bad: at node `sin`.*AttributeError"):
            run(rule, lambda x: x.sin())


@register
def twice_over(number):
    return 2 * number if isinstance(number, int) else None


def test_registered_function(tmp_path):
    rules = write(tmp_path, "rule r: add(add(x, c), c) => add(x, twice_over(c))")
    assert run(rules, lambda x: x + 2 + 2).graph == "add(x, 4)"
    assert run(rules, lambda x: x + 2.5 + 2.5).graph == "add(add(x, 2.5), 2.5)"


def test_python_is_called_once_for_each_key_that_fits():
    seen = []

    def output(x):
        seen.append(x.shape)
        return x

    def function(x, y):
        for _step in range(20):
            x, y = x.flip(0).flip(0).sin(), y.flip(0).flip(0).flip(1).sin()
        return x, y

    result = run(Rule("r", Op("flip", Op("flip", x, [0]), [0]), output), function, (2, 3), (4, 5))
    assert sorted(seen) == [(2, 3), (4, 5)]
    assert result.report.rules["r"].python_calls == 2
    assert result.report.rules["r"].matches >= 40
    assert result.graph.count("flip") == 20


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda: Rule("r", Op("neg", x), y), "`y` is not bound"),
        (lambda: Rule("r", Op("neg", xs), lambda x: x), "`x` is not bound.*did you mean `xs`"),
        (lambda: Rule("r", Op("neg", x), x, when=lambda y: True), "`y` is not bound"),
        (lambda: Rule("r", x, x), "must be an op"),
        (lambda: Rule("r", "neg(x)", x), "must be an op"),
        (lambda: Rule("r", Op("nge", x), x), "unknown op `nge`; did you mean"),
        (lambda: Rule("r", Op("neg", x, dimm=1), x), "no argument `dimm`"),
        (lambda: Rule("r", Op("neg", x), None), "output"),
        (lambda: Rule("r", Op("neg", x), "x"), "output"),
        (lambda: Rule("r", Op("neg", x), x, when="x > 1"), "condition"),
        (lambda: Rule(Op("neg", x), x, x), "name"),
        (lambda: Rule("r", Op("neg", x), lambda x: x, two_way=True), "must be patterns"),
        (lambda: Rule("r", Op("neg", x), Op("neg", x), two_way=True, replace=True), "two-way"),
        (lambda: Rule("r", [Op("neg", x), Op("abs", y)], [x, y]), "shares no variable"),
        (lambda: Rule("r", [Op("neg", x), Op("abs", x)], x), "needs 2 outputs"),
        (lambda: Rule("r", Op("add", x, torch.ones(2)), x), "tensor"),
        (lambda: Rule("r", Op([], x), x), "names no op"),
        (lambda: Rule("r", Op(f, x), x), "variable"),
        (lambda: Rule("r", Op("neg", Var("x", shape=3)), x), "shape"),
        (lambda: [Rule("r", Op("neg", x), x), Rule("r", Op("abs", x), x)], "already a rule `r`"),
    ],
)
def test_a_malformed_python_rule_is_refused_before_it_matches(build, complaint):
    with pytest.raises(RuleError, match=complaint):
        run(build(), lambda x: x.sin())


@pytest.mark.parametrize(
    ("length", "graph"), [(0, "cos(neg(view(x, [6])))"), (1, "cos(view(x, [6]))")]
)
def test_a_starred_wildcard_with_a_condition_is_shown_its_items(length, graph):
    sizes = [*Var("_", where=lambda items: len(items) == length)]
    viewed = OpPattern("view", Var("x"), sizes).named("y")
    rule = Rule("even", OpPattern("cos", OpPattern("neg", viewed)), OpPattern("cos", Var("y")))
    assert run([rule], lambda t: t.view(6).neg().cos()).graph == graph
