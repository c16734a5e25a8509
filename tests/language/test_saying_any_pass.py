"""List patterns, arithmetic, readers, contents, named patterns, phases and long sums."""

import functools

import pytest
import torch
from optimizing import Function, calls, export
from rule_helpers import run, traced, write

from rewrite_engine import check, explain, optimize


@pytest.fixture
def applied(tmp_path):
    return lambda text, *args, **options: run(write(tmp_path, text), *args, **options).graph


_NEGATIONS = "rule r: cat([neg(x) for x in xs], d) => neg(cat(xs, d))"


@pytest.mark.parametrize("count", [2, 300])
def test_a_list_pattern_takes_any_number_of_items(applied, count):
    found = applied(_NEGATIONS, lambda x: torch.cat([-(x + n) for n in range(count)]))
    assert found.startswith("neg(cat([add(x, 0), add(x, 1)") and found.count("neg") == 1


@pytest.mark.parametrize(
    ("text", "function", "expected"),
    [
        (_NEGATIONS, lambda x: torch.cat([-x, x.sin()]), "cat([neg(x), sin(x)])"),
        (
            "replace r: cat([mul(x, n) for x in xs], d) => mul(cat(xs, d), n)",
            lambda x: (torch.cat([x * 2, x.sin() * 2]), torch.cat([x * 3, x * 4])),
            "mul(cat([x, sin(x)]), 2), cat([mul(x, 3), mul(x, 4)])",
        ),
        (
            "replace r: cat([a, *[neg(x) for x in xs]]) => neg(cat([neg(a), *xs]))  if xs[1:]",
            lambda x: torch.cat([x.sin(), -x, -x.cos()]),
            "neg(cat([neg(sin(x)), x, cos(x)]))",
        ),
        (
            "replace r: cat([neg(x) or mul(x, -1) for x in xs]) => neg(cat(xs))",
            lambda x: torch.cat([-x, x.sin() * -1]),
            "neg(cat([x, sin(x)]))",
        ),
        (
            "replace r: cat([cat([x for x in xs]) for xs in rows])"
            " => cat([x for xs in rows for x in xs])",
            lambda x: torch.cat([torch.cat([x, x.sin()]), torch.cat([x.cos(), x])]),
            "cat([x, sin(x), cos(x), x])",
        ),
        (
            "replace r: stack([*unbind(x, d)], d) => x",
            lambda x: torch.stack(x.sin().unbind(1), 1).max(),
            "max(sin(x))",
        ),
        (
            "replace r: [add(x, n) for n in ns] => [sub(x, -n) for n in ns]",
            lambda x: (x + 1, x + 2, x.sin() + 3),
            "sub(x, -1), sub(x, -2), add(sin(x), 3)",
        ),
        (
            "replace r: exp(x) as y => abs(y)  given not (abs | relu)(y)",
            lambda x: (x.exp().relu(), x.sin().exp().cos()),
            "relu(exp(x)), cos(abs(exp(sin(x))))",
        ),
        (
            'replace r: neg(x) as y => x  if all(op_name(r) in ["abs", "cos"] for r in readers(y))',
            lambda x: ((y := -x.sin()).abs(), y.cos(), (z := -x).abs(), z),
            "abs(sin(x)), cos(sin(x)), abs(neg(x)), neg(x)",
        ),
        (
            "pattern squared(x) = mul(x, x) or pow(x, 2)\nreplace r: sqrt(squared(a)) => abs(a)",
            lambda x: ((x * x).sqrt(), (x.sin() ** 2).sqrt(), (x.abs() ** 3).sqrt()),
            "abs(x), abs(sin(x)), sqrt(pow(abs(x), 3))",
        ),
        (
            "pattern scaled(x, n) = mul(x, n)  if n > 0\n"
            "replace r: relu(scaled(a, k)) => mul(relu(a), k)",
            lambda x: ((x * 2).relu(), (x * -2).relu()),
            "mul(relu(x), 2), relu(mul(x, -2))",
        ),
        (
            "phase 2 replace c: mul(x, -1) => div(x, -1)\nphase 1 replace a: neg(x) => mul(x, -1)\n"
            "phase 0 replace early: div(x, -1) => neg(x)",
            lambda x: x / -1,
            "div(x, -1)",
        ),
        (
            "phase 1 replace late: neg(x) => mul(x, -1)\nphase 0 rule first: neg(neg(x)) => x",
            lambda x: x.sin().neg().neg().neg(),
            "mul(sin(x), -1)",
        ),
    ],
)
def test_the_rule_gives(applied, text, function, expected):
    assert applied(text, function) == expected


@pytest.mark.parametrize(
    "expression",
    [
        "2 ** 3 ** 2 - -2 ** 2",
        "abs(-3) + round(2.6) + int(7 / 2) + 7 // 2 % 2",
        "sum([3, 1, 2][1:]) + min([4, 5]) * max(1, 2, 3)",
        "[3, 1, 2, 5][::-1][0] + [3, 1, 2, 5][1::2][-1] + len([3, 1, 2][:-1])",
        "sum(a * b for a, b in zip([1, 2], reversed([3, 4])))",
        "sum([i for i, n in enumerate(sorted([9, 2, 4])) if n not in range(3)])",
        "(1 if 1 < 2 <= 2 != 3 else 2) + (4 if None is not None else 8 if any([0, 1]) else 16)",
        "len([1] * 3 + [2]) + sum(a for n in range(4) for a in range(n))",
    ],
)
def test_arithmetic_is_pythons(tmp_path, expression):
    rules = write(tmp_path, f"replace r: neg(x) => add(x, {expression})")
    model = optimize(traced(torch.neg, torch.zeros(1)), rules=rules).model
    assert model(torch.zeros(1)).item() == eval(expression)


def test_a_condition_reads_a_weight_unless_it_may_train(tmp_path):
    text = (
        "rule r: mul(x, w) as y => x  if all(n == 1 for n in contents(w)) and shape(y) == shape(x)"
    )
    rules = write(tmp_path, text + " and dtype(y) == dtype(x)")
    ones = {"a": torch.ones(3), "b": torch.arange(3.0), "c": torch.nn.Parameter(torch.ones(3))}
    model = Function(lambda m, x: (x * m.a).sin() * m.b * m.c, **ones)
    assert calls(optimize(export(model, torch.ones(3)), rules=rules).model) == ["sin", "mul", "mul"]
    assert check(rules, instances=5).ok


@pytest.mark.parametrize(
    "text",
    [
        "rule r: cat([neg(x) for x in xs], d) => neg(cat(reversed(xs), d))",
        "rule r: cat([relu(x) for x in xs], d) => cat([relu(xs[0]), *xs[1:]], d)",
        "rule r: [add(x, y) for y in ys] => [add(x, ys[0]) for y in ys]",
        "rule r: [weight(shape=s, dtype=t) as w for w in ws] => [ws[0] for w in ws]",
        "rule r: relu(x) as y => x  given not neg(y)",
        "rule r: add(x, w) => x  if all(n == 1 for n in contents(w))",
    ],
)
def test_check_finds_a_wrong_one(tmp_path, text):
    assert check(write(tmp_path, text), instances=20).verdicts["r"].status == "unsound"


def test_explain_says_which_list_did_not_fit(tmp_path):
    model = traced(lambda x: torch.cat([-x, x.sin()]), torch.ones(2))
    text = str(explain(model, rule="r", rules=write(tmp_path, _NEGATIONS)))
    assert "expected  `[neg(x) for x in xs]`" in text and "sin(" in text


def test_explain_gives_the_chain_that_led_to_a_kept_rewrite(tmp_path):
    text = """
        rule last: relu(relu(x)) => relu(x)
        rule aside: cos(neg(x)) => cos(x)
        rule second: neg(neg(x)) => x
        rule first: mul(x, -1) => neg(x)
    """
    model = traced(lambda x: (x.relu() * -1).neg().relu() + x.neg().cos(), torch.ones(2))
    found = explain(model, rule="last", rules=write(tmp_path, text))
    assert found.chain == ("first", "second", "last")
    assert "Chain of rules: first, then second, then last" in str(found)


@pytest.mark.parametrize("op", ["add", "mul"])
@pytest.mark.parametrize("swap", ["", "rule swap: {0}(a, b) => {0}(b, a)"])
def test_twelve_terms_are_regrouped_within_the_default_limits(tmp_path, op, swap):
    text = f"{swap}\nrule regroup: {{0}}({{0}}(a, b), c) <=> {{0}}(a, {{0}}(b, c))".format(op)
    inputs = [torch.rand(64 if n % 3 else (64, 64), dtype=torch.float64) for n in range(12)]
    found = run(
        write(tmp_path, text), lambda *xs: functools.reduce(getattr(torch, op), xs), *inputs
    )
    assert (found.report.stop_reason, found.report.optimal) == ("saturated", False)
    # The eight vectors meet first, which leaves four ops on matrices of eleven.
    assert found.report.after.cost < 0.55 * found.report.before.cost
