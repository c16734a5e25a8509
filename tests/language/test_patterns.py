"""Each feature of a pattern, in a rule file and in Python."""

import pytest
import torch
from graphs import captured
from rule_helpers import run, write

from rewrite_engine import OpPattern, Rule, Var, optimize

aten = torch.ops.aten
Op = OpPattern
a, b, c, d, f, x, y, xs, ys = map(Var, [*"abcdfxy", "xs", "ys"])


@pytest.fixture(params=["file", "python"])
def either(request, tmp_path):
    """Picks one of two spellings of the same rules."""
    return lambda text, *rules: [write(tmp_path, text)] if request.param == "file" else list(rules)


def test_ops_nest(either):
    rules = either("rule r: neg(neg(x)) => x", Rule("r", Op("neg", Op("neg", x)), x))
    assert run(rules, lambda x: x.sin().neg().neg()).graph == "sin(x)"
    assert run(rules, lambda x: x.neg().sin().neg()).graph == "neg(sin(neg(x)))"


def three_functions(x, y):
    return (-x).cos(), (-x).abs(), (-y).sin()


def test_alternative_ops_and_reuse(either):
    rules = either(
        "rule even: (cos | abs)(neg(x)) as f => f(x)",
        Rule("even", Op(["cos", "abs"], Op("neg", x)).named(f), Op(f, x)),
    )
    assert run(rules, three_functions, (2,), (2,)).graph == "cos(x), abs(x), sin(neg(y))"


def test_declared_family(tmp_path):
    rules = write(tmp_path, "family even = cos family even = abs rule r: even(neg(x)) as f => f(x)")
    assert run(rules, three_functions, (2,), (2,)).graph == "cos(x), abs(x), sin(neg(y))"


def test_family_of_a_torch_tag(either):
    rules = either(
        "rule r: slice(pointwise(x) as f, d, a, b) => f(slice(x, d, a, b)) if shape(x) == shape(f)",
        Rule(
            "r",
            Op("slice", Op("pointwise", x).named(f), d, a, b),
            Op(f, Op("slice", x, d, a, b)),
            when=lambda x, f: x.shape == f.shape,
        ),
    )
    assert run(rules, lambda x: x.clamp(0, 1)[:1]).graph == "clamp(slice(x, 0, 0, 1), 0, 1)"
    assert run(rules, lambda x: x.cumsum(0)[:1]).graph == "slice(cumsum(x, 0), 0, 0, 1)"


def test_parameters_by_name_and_negative_axes(either):
    rules = either(
        "rule r: log(_softmax(x, dim=-1, half_to_float=h)) => _log_softmax(x, -1, h)",
        Rule(
            "r",
            Op("log", Op("_softmax", x, dim=-1, half_to_float=a)),
            Op("_log_softmax", x, -1, a),
        ),
    )
    assert run(rules, lambda x: x.softmax(1).log()).graph == "_log_softmax(x, 1, False)"
    assert run(rules, lambda x: x.softmax(0).log()).graph == "log(_softmax(x, 0, False))"


def test_derived_property(either):
    inner = Op("permute", x, is_matrix_transpose=True)
    rules = either(
        """rule r: permute(tril(permute(x, is_matrix_transpose=True)), is_matrix_transpose=True)
           => triu(x)""",
        Rule("r", Op("permute", Op("tril", inner), is_matrix_transpose=True), Op("triu", x)),
    )
    assert run(rules, lambda x: x.mT.tril().mT, (3, 3, 3)).graph == "triu(x)"
    other = run(rules, lambda x: x.transpose(0, 1).tril().transpose(0, 1), (3, 3, 3))
    assert other.report.rules["r"].outcome == "never matched"


def test_patterns_inside_parameters(either):
    rules = either(
        "rule r: flip(flip(x, [a, b]), [b]) => flip(x, [a])",
        Rule("r", Op("flip", Op("flip", x, [a, b]), [b]), Op("flip", x, [a])),
    )
    assert run(rules, lambda x: x.flip(0, 1).flip(1)).graph == "flip(x, [0])"
    assert run(rules, lambda x: x.flip(0, 1).flip(0)).graph == "flip(flip(x, [0, 1]), [0])"
    assert run(rules, lambda x: x.flip(1).flip(1)).graph == "flip(flip(x, [1]), [1])"


def test_a_tensor_variable_used_twice(either):
    rules = either("rule r: maximum(x, x) => x", Rule("r", Op("maximum", x, x), x))
    assert run(rules, lambda x: x.sin().maximum(x.sin())).graph == "sin(x)"
    assert run(rules, lambda x, y: x.maximum(y), (2,), (2,)).graph == "maximum(x, y)"


def test_a_variable_used_twice_sees_what_other_rules_proved(tmp_path):
    rules = write(tmp_path, "rule r: maximum(x, x) => x  rule s: neg(neg(x)) => x")
    assert run(rules, lambda x: x.maximum(x.neg().neg()).sin()).graph == "sin(x)"


@pytest.mark.parametrize(("second", "fires"), [(2, True), (2.0, False), (3, False)])
def test_a_parameter_used_twice_is_the_same_number(either, second, fires):
    rules = either("rule r: sub(add(x, c), c) => x", Rule("r", Op("sub", Op("add", x, c), c), x))
    assert (run(rules, lambda x: (x + 2 - second).sin()).graph == "sin(x)") == fires


@pytest.mark.parametrize(
    ("condition", "variable", "fires"),
    [
        ("shape(x) == [2, 3]", Var("x", shape=[2, 3]), True),
        ("rank(x) == 2 and shape(x)[-1] == 3", Var("x", shape=(None, 3)), True),
        ("rank(x) == 1", Var("x", shape=[None]), False),
        ("dtype(x) == 'float32'", Var("x", dtype=torch.float32), True),
        ("dtype(x) in ['float16']", Var("x", dtype="float16"), False),
        ("constant(x)", Var("x", constant=True), False),
        ("not constant(x)", Var("x", constant=False), True),
        ("numel(x) % 2 == 1 or rank(x) > 2", Var("x", where=lambda x: x.rank > 2), False),
    ],
)
def test_constraints(either, condition, variable, fires):
    rules = either(
        f"rule r: cos(neg(x)) => cos(x) if {condition}",
        Rule("r", Op("cos", Op("neg", variable)), Op("cos", x)),
    )
    assert run(rules, lambda x: x.neg().cos()).graph == ("cos(x)" if fires else "cos(neg(x))")


def test_constraint_on_a_value(either):
    rules = either(
        "rule r: mul(x, c) => x if number(c) == 1", Rule("r", Op("mul", x, Var("c", value=1)), x)
    )
    assert run(rules, lambda x: (x * 1.0).sin()).graph == "sin(x)"
    assert run(rules, lambda x: (x * torch.full((), 1.0)).sin()).graph == "sin(x)"
    assert run(rules, lambda x: (x * 2).sin()).graph == "sin(mul(x, 2))"


@pytest.mark.parametrize("width", [1, 2, 3, 7, 300])
def test_lists_of_any_length(either, width):
    rules = either(
        "replace r: neg(cat(xs, d)) => cat([neg(x) for x in xs], d)",
        Rule(
            "r",
            Op("neg", Op("cat", xs, d)),
            lambda xs, d: Op("cat", [Op("neg", x) for x in xs], d),
            replace=True,
        ),
    )
    graph = run(rules, lambda x: -torch.cat([x + i for i in range(width)], 1)).graph
    assert graph == f"cat([{', '.join(f'neg(add(x, {i}))' for i in range(width))}], 1)"


@pytest.mark.parametrize(("before", "after"), [(0, 0), (0, 2), (3, 0), (40, 57)])
def test_an_op_anywhere_in_a_list(either, before, after):
    rules = either(
        "rule r: cat([*xs, cat(a, d), *ys], d) => cat([*xs, *a, *ys], d)",
        Rule("r", Op("cat", [*xs, Op("cat", a, d), *ys], d), Op("cat", [*xs, *a, *ys], d)),
    )

    def function(x, y, z):
        return torch.cat([*[x] * before, torch.cat([y, z], 1), *[x] * after], 1)

    parts = ", ".join("x" * before + "yz" + "x" * after)
    assert run(rules, function, (2, 1), (2, 2), (2, 3)).graph == f"cat([{parts}], 1)"


def test_a_list_used_twice(either):
    rules = either(
        "rule r: maximum(cat(xs, d), stack(xs, d)) => stack(xs, d)",
        Rule("r", Op("maximum", Op("cat", xs, d), Op("stack", xs, d)), Op("stack", xs, d)),
    )

    def function(x, y):
        return torch.cat([x]).maximum(torch.stack([x])), torch.cat([x]).maximum(torch.stack([y]))

    assert run(rules, function, (3,), (3,)).graph == "stack([x]), maximum(cat([x]), stack([y]))"


def test_commutative_ops_match_in_either_order(either):
    rules = either(
        "rule r: add(x, neg(y)) => sub(x, y)",
        Rule("r", Op("add", x, Op("neg", y)), Op("sub", x, y)),
    )
    assert run(rules, lambda x, y: x + -y, (3,), (3,)).graph == "sub(x, y)"
    assert run(rules, lambda x, y: -y + x, (3,), (3,)).graph == "sub(x, y)"


def test_only_declared_ops_commute(tmp_path):
    rule = "rule r: fmax(x, neg(x)) => abs(x)"
    assert run(write(tmp_path, rule), lambda x: (-x).fmax(x)).graph == "fmax(neg(x), x)"
    assert (
        run(write(tmp_path, f"{rule} commutative fmax"), lambda x: (-x).fmax(x)).graph == "abs(x)"
    )


def test_an_unmentioned_argument_must_have_its_default(either):
    rules = either(
        "rule r: add(x, neg(y)) => sub(x, y)",
        Rule("r", Op("add", x, Op("neg", y)), Op("sub", x, y)),
    )
    graph = run(rules, lambda x, y: x.add(-y, alpha=2), (3,), (3,)).graph
    assert graph == "add(x, neg(y), alpha=2)"


def test_a_bound_argument_keeps_operands_in_order(either):
    rules = either(
        "rule r: add(x, neg(y), alpha=a) => sub(x, y, alpha=a)",
        Rule("r", Op("add", x, Op("neg", y), alpha=a), Op("sub", x, y, alpha=a)),
    )
    graph = run(rules, lambda x, y: (x.add(-y, alpha=2), (-x).add(y, alpha=2)), (3,), (3,)).graph
    assert graph == "sub(x, y, alpha=2), add(neg(x), y, alpha=2)"


def test_a_reused_op_carries_its_arguments_over(either):
    rules = either(
        "rule r: var(neg(x)) as f => f(x)", Rule("r", Op("var", Op("neg", x)).named(f), Op(f, x))
    )
    graph = run(rules, lambda x: (-x).var(1, correction=0, keepdim=True)).graph
    assert graph == "var(x, [1], correction=0, keepdim=True)"


def test_a_named_op_that_is_not_reused_loses_no_argument(either):
    rules = either(
        "rule r: add(x, neg(y)) as f => sub(x, y) if rank(f) == 1",
        Rule("r", Op("add", x, Op("neg", y)).named(f), Op("sub", x, y), when=lambda f: f.rank == 1),
    )
    assert "alpha=2" in run(rules, lambda x, y: x.add(-y, alpha=2), (3,), (3,)).graph


def test_an_op_that_is_kept_is_matched_with_its_defaults_too(tmp_path):
    rules = write(tmp_path, "replace r: sub(y, x) => neg(d) given add(x, neg(y)) as d")

    def function(alpha):
        return lambda x, y: (y - x, x.add(-y, alpha=alpha))

    assert run(rules, function(1), (3,), (3,)).graph.startswith("neg(add(")
    assert run(rules, function(2), (3,), (3,)).graph.startswith("sub(y, x)")


def test_a_reduction_without_axes_is_one_over_all(tmp_path):
    rules = write(tmp_path, "rule r: sum(flip(x, _)) => sum(x)")
    assert "flip" not in run(rules, lambda x: x.flip(0).sum()).graph
    assert "flip" in run(rules, lambda x: x.flip(0).sum(1)).graph


def test_multi_output_ops(either):
    rules = either(
        "rule r: getitem(max(x, d, k), 0) => amax(x, [d], k)",
        Rule("r", Op("getitem", Op("max", x, d, a), 0), Op("amax", x, [d], a)),
    )
    assert run(rules, lambda x: x.max(1).values).graph == "amax(x, [1])"
    assert run(rules, lambda x: x.max(1).indices).graph == "getitem(max(x, 1), 1)"


def test_several_roots(either):
    both = Op("aminmax", x, dim=d)
    rules = either(
        """rule r: amin(x, [d]), amax(x, [d])
           => getitem(aminmax(x, dim=d), 0), getitem(aminmax(x, dim=d), 1)""",
        Rule(
            "r",
            [Op("amin", x, [d]), Op("amax", x, [d])],
            [Op("getitem", both, 0), Op("getitem", both, 1)],
        ),
    )
    graph = run(rules, lambda x: x.amax(1) - x.amin(1)).graph
    assert graph == "sub(getitem(aminmax(x, dim=1), 1), getitem(aminmax(x, dim=1), 0))"
    assert "aminmax" not in run(rules, lambda x: x.amax(1) - x.amin(0), (3, 3)).graph
    assert "aminmax" not in run(rules, lambda x, y: x.amax(0) - y.amin(0), (3,), (3,)).graph


def test_given(either):
    rules = either(
        "rule r: sigmoid(neg(x)) => rsub(s, 1) given sigmoid(x) as s",
        Rule("r", Op("sigmoid", Op("neg", x)), Op("rsub", y, 1), given=Op("sigmoid", x).named(y)),
    )
    assert run(rules, lambda x: (x.sigmoid(), (-x).sigmoid())).graph.endswith("rsub(sigmoid(x), 1)")
    assert run(rules, lambda x: (-x).sigmoid()).graph == "sigmoid(neg(x))"


def test_two_way_rule_goes_the_cheaper_way(either):
    rules = either(
        "rule r: mul(x, sigmoid(x)) <=> silu(x)",
        Rule("r", Op("mul", x, Op("sigmoid", x)), Op("silu", x), two_way=True),
    )
    assert run(rules, lambda x: x * x.sigmoid()).graph == "silu(x)"
    dear = run(rules, aten.silu.default, cost=lambda term: 1e9 if term.name == "silu" else None)
    assert dear.graph == "mul(x, sigmoid(x))"


def test_two_way_rule_keeps_its_constraints_both_ways():
    vector = Var("x", shape=[None])
    rule = Rule("r", Op("mul", vector, Op("sigmoid", x)), Op("silu", x), two_way=True)
    assert run(rule, aten.silu.default, (2,)).report.rules["r"].matches
    assert not run(rule, aten.silu.default, (2, 2)).report.rules["r"].matches


def test_two_way_rule_reuses_an_op_in_both_directions(either):
    rules = either(
        "rule r: flip(leaky_relu(x) as f, d) <=> f(flip(x, d))",
        Rule(
            "r",
            Op("flip", Op("leaky_relu", x).named(f), d),
            Op(f, Op("flip", x, d)),
            two_way=True,
        ),
    )

    def function(x):
        return aten.leaky_relu(x.flip(0), 0.5), aten.leaky_relu(x, 0.5)

    assert run(rules, function).graph == "flip(leaky_relu(x, 0.5), [0]), leaky_relu(x, 0.5)"


@pytest.mark.parametrize("replace", [False, True])
def test_only_a_replacement_takes_a_dearer_form(either, replace):
    rules = either(
        f"{'replace' if replace else 'rule'} r: silu(x) => mul(x, sigmoid(x))",
        Rule("r", Op("silu", x), Op("mul", x, Op("sigmoid", x)), replace=replace),
    )
    graph, report = run(rules, aten.silu.default)
    assert graph == ("mul(x, sigmoid(x))" if replace else "silu(x)")
    assert report.rules["r"].outcome == ("kept" if replace else "matched, not chosen")
    assert run(rules, aten.relu.default).report.rules["r"].outcome == "never matched"


def test_a_replacement_is_not_undone_by_an_equality(tmp_path):
    rules = write(tmp_path, "replace lower: silu(x) => mul(x, sigmoid(x))")
    assert run([rules, "fusion"], aten.silu.default).graph == "mul(x, sigmoid(x))"


def test_replacements_follow_each_other(tmp_path):
    text = """replace first: silu(x) => mul(x, sigmoid(x))
              replace second: sigmoid(x) => reciprocal(add(exp(neg(x)), 1))"""
    graph = run(write(tmp_path, text), aten.silu.default).graph
    assert graph == "mul(x, reciprocal(add(exp(neg(x)), 1)))"


def test_where_binds_and_takes_apart(tmp_path):
    text = "replace r: sum(x) => sum(view(x, [n])) where [rows, columns] = shape(x)"
    rules = write(tmp_path, f"{text} where n = rows * columns")
    assert run(rules, lambda x: (x @ x.t()).sum()).graph.startswith("sum(view(mm(x, t(x)), [4])")
    assert run(rules, lambda x: x.sum(), (2, 3, 4)).graph == "sum(x)"


def test_python_hears_only_of_matches_whose_shared_parameters_agree():
    rule = Rule("undo", Op("sub", Op("add", x, a), a), x)

    def function(x):
        return [x + a - b for a in range(1, 4) for b in range(1, 4)]

    report = optimize(captured(function, torch.arange(3)), rules=[rule]).report.rules["undo"]
    assert report.python_calls == 3
    assert report.matches < 9
