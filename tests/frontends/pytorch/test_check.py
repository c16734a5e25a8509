import pytest
import torch

from rewrite_engine import OpPattern, OpStep, OptionError, Rule, Var
from rewrite_engine.api.checking import check
from rewrite_engine.api.rule_sets import rule_set
from rewrite_engine.language.subsumption import subsumed


@torch.library.custom_op("checked::running_total", mutates_args=())
def running_total(x: torch.Tensor, along: int, gain: float = 1.0) -> torch.Tensor:
    return x.cumsum(along, dtype=x.dtype) * gain if x.is_floating_point() else x.clone()


@torch.library.custom_op("checked::excess", mutates_args=())
def excess(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.relu(a - b)


running_total.register_fake(lambda x, along, gain=1.0: torch.empty_like(x))
excess.register_fake(lambda a, b: torch.relu(a - b))


@pytest.fixture
def written(tmp_path):
    def write(text):
        path = tmp_path / "mine.rules"
        path.write_text(text)
        return path

    return write


@pytest.mark.parametrize("name", ["layout", "matmul", "fusion", "finite"])
def test_every_built_in_rule_is_instantiated_and_sound(name):
    report = check(name, instances=25)
    assert report.ok, str(report)
    assert list(report.verdicts) == list(dict.fromkeys(rule.name for rule in rule_set(name).rules))
    assert all(v.instances > 0 and not v.subsumed_by for v in report.verdicts.values())


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        pytest.param(
            "permute(x, p) => view(x, permuted(shape(x), p))",
            "permute(x, p) => view(x, permuted(shape(x), p))  if keeps_order(shape(x), p)",
            id="a view for a permute",
        ),
        pytest.param(
            "permute(permute(x, p), p) => x",
            "permute(permute(x, p), q) => x  if q == inverse(p)",
            id="a permutation for its inverse",
        ),
        pytest.param(
            "sub(x, y, ...) => add(x, neg(y))  if dtype(y) == dtype(x) and is_float(x)",
            "sub(x, y, a) => add(x, neg(y), alpha=a)  if dtype(y) == dtype(x) and is_float(x)",
            id="a dropped alpha",
        ),
        pytest.param(
            "checked::running_total(x, d, _) => cumsum(x, d)  if is_float(x)",
            "checked::running_total(x, d, g) => mul(cumsum(x, d), g)  if is_float(x)",
            id="a custom op",
        ),
        pytest.param(
            "hardtanh(x, 0, 6) => relu(x)  if is_float(x)",
            "hardtanh(x, 0, 6) => relu6(x)  if is_float(x)",
            id="a dropped threshold",
        ),
        pytest.param(
            "convolution(x, w, b, s, p, d, t, o, _) => convolution(x, w, b, s, p, d, t, o, 1)",
            "convolution(x, w, b, s, p, d, t, o, g) => convolution(x, w, b, s, p, d, t, o, g)",
            id="dropped groups",
        ),
        pytest.param(
            "avg_pool2d(x, k, s, p, c, _) => avg_pool2d(x, k, s, p, c)",
            "avg_pool2d(x, k, s, [0, 0], c, _) => avg_pool2d(x, k, s, [0, 0], c)",
            id="padding counted in a mean",
        ),
    ],
)
def test_a_mistake_is_caught_and_its_repair_passes(written, wrong, right):
    report = check(written(f"rule wrong: {wrong}\nrule right: {right}\n"), instances=60)
    assert [v.status for v in report.verdicts.values()] == ["unsound", "passed"], str(report)
    assert not report.ok


def test_a_counterexample_is_small_and_fills_the_rule_in(written):
    path = written("\nrule flat: permute(x, p) => view(x, permuted(shape(x), p))")
    text = str(check(path))
    assert f"unsound   flat  {path}:2:1" in text
    assert "left:  permute(x, [1, 0])\n    right: view(x, [2, 2])" in text
    assert "[2, 2] = [[" in text
    assert "at [0, 1] the left is" in text


def test_a_rule_without_an_instance_is_no_pass(written):
    report = check(written("rule never: relu(x) => x  if rank(x) > 99"), instances=5)
    assert not report.ok
    assert report.verdicts["never"].status == "untested"
    assert "could not be instantiated" in str(report)
    assert "rank(x) > 99" in str(report)


def test_numbers_and_shapes_are_taken_from_the_conditions(written):
    text = "rule r: mul(x, c) => div(x, 8)  if number(c) == 0.125 and shape(x) == [7, 11]"
    assert check(written(text + " and dtype(x) == 'float32'".replace("'", '"')), instances=5).ok


def test_both_directions_of_a_two_way_rule(written):
    text = "rule r: add(x, neg(y)) <=> sub(x, y)  if is_float(x) and dtype(x) == dtype(y)"
    verdict = check(written(text), instances=10).verdicts["r"]
    assert verdict.status == "passed"
    assert verdict.instances == 20


def test_a_rule_that_raises_or_changes_a_type():
    x = Var("x")
    raising = Rule("raising", OpPattern("relu", x), lambda x: x.shape[1] and x)
    retyping = Rule("retyping", OpPattern("mul", x, 1.0), x)
    verdicts = check([raising, retyping], instances=60).verdicts
    assert [verdict.status for verdict in verdicts.values()] == ["unsound", "unsound"]
    assert "in place of float32" in verdicts["retyping"].detail


def test_chains_and_starred_lists(written):
    x = Var("x")
    steps = [OpStep("relu"), OpStep("abs", optional=True)]
    rules = [
        Rule("chain", OpPattern.chain(x, steps), OpPattern("relu", x)),
        written("rule order: cat([a, *rest], d) => cat([*rest, a], d)"),
    ]
    verdicts = check(rules, instances=20).verdicts
    assert [verdict.status for verdict in verdicts.values()] == ["unsound", "unsound"]
    assert "relu(abs(x))" in verdicts["chain"].detail


@pytest.mark.parametrize(
    ("declaration", "name", "status"),
    [
        (
            "op checked::running_total(x: tensor, along: axis)",
            "op checked::running_total",
            "passed",
        ),
        ("op checked::running_total(x: tensor)", "op checked::running_total", "unsound"),
        ("family pointwise = checked::excess", "op checked::excess", "passed"),
        ("family pointwise = checked::running_total", "op checked::running_total", "unsound"),
        ("op checked::excess(a: tensor, b: fixed)", "op checked::excess", "unsound"),
        ("commutative checked::excess", "commutative checked::excess", "unsound"),
        ("commutative hypot", "commutative hypot", "passed"),
    ],
)
def test_declarations(written, declaration, name, status):
    report = check(written(declaration), instances=20)
    assert {key: v.status for key, v in report.verdicts.items()} == {name: status}, str(report)


def test_a_seed_decides_the_report_and_nothing_else_is_disturbed(written, capfd):
    path = written("rule r: var(x, d, ...) as y => y(x, d, correction=0)")
    state = torch.get_rng_state()
    first, again, other = (str(check(path, seed=seed, instances=20)) for seed in (1, 1, 2))
    assert first == again != other
    assert torch.equal(state, torch.get_rng_state())
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("options", [{"instances": 0}, {"instances": 1.5}, {"seed": "one"}])
def test_bad_options(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        check("matmul", **options)


@pytest.mark.parametrize(
    ("general", "special", "is_subsumed"),
    [
        ("neg(neg(x)) => x", "neg(neg(relu(y))) => relu(y)", True),
        ("neg(neg(x)) => x", "neg(neg(relu(y) as z)) => relu(y)  if rank(y) == 2", True),
        ("neg(neg(x)) => x", "neg(neg(y)) => y", True),
        ("(abs | relu)(abs(x)) => abs(x)", "relu(abs(x)) => abs(x)", True),
        ("abs(x) => x  if is_float(x)", "abs(y) => y  if rank(y) == 1 and is_float(y)", True),
        ("abs(x) => x  if is_float(x)", "abs(y) => y  if rank(y) == 1", False),
        ("neg(neg(x)) => x", "neg(neg(x)) => clone(x)", False),
        ("maximum(x, x) => x", "maximum(x, relu(x)) => x", False),
        ("mul(x, 1) => x", "mul(x, 1.0) => x", False),
        ("maximum(x, x) => x", "maximum(neg(y), neg(y)) => neg(y)", True),
        ("maximum(x, x) => x", "maximum(flip(y, ...) as z, flip(y, ...)) => z", False),
        ("add(x, 0, ...) => x", "add(x, 0) => x", True),
        ("cat([*xs, x], d) => cat([x, *xs], d)", "cat([a, *b, c], 0) => cat([c, a, *b], 0)", True),
        ("cat([*xs, x], d) => cat([x, *xs], d)", "cat([a, *b], 0) => cat([*b, a], 0)", False),
        ("(cos | abs)(neg(x)) as f => f(x)", "cos(neg(y)) as g => g(y)", True),
        ("cat(xs) => cat([neg(x) for x in xs])", "cat(ys) => cat([neg(y) for y in ys])", True),
        ("abs(x) => y  where y = neg(x)", "abs(a) => b  where b = relu(a)", False),
        ("cat([x, _], d) => x", "cat([x, *rest], 0) => x", False),
        ("relu(abs(x)) => abs(x)", "(abs | relu)(abs(x)) => abs(x)  if rank(x) == 1", False),
    ],
)
def test_subsumption(written, general, special, is_subsumed):
    rules = rule_set(written(f"rule general: {general}\nrule special: {special}")).rules
    assert subsumed(rules) == ({"special": "general"} if is_subsumed else {})


def test_a_subsumed_rule_is_flagged_and_still_ok(written):
    text = "rule narrow: neg(neg(abs(x))) => abs(x)\nrule wide: neg(neg(x)) => x"
    report = check(written(text), instances=5)
    assert report.ok
    assert report.verdicts["narrow"].subsumed_by == "wide"
    assert "subsumed by wide" in str(report)


def test_a_built_in_set_is_checked_only_if_it_is_named(written):
    path = written('include "matmul"\nrule silu: neg(neg(x)) => x')
    assert list(check(path, instances=5).verdicts) == ["silu"]
    assert len(check([path, "matmul"], instances=5).verdicts) == len(rule_set(path).rules)


@torch.library.custom_op("checked::lenient_mm", mutates_args=())
def lenient_mm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a.mm(b) if a.numel() or a.dim() == b.dim() == 2 else a.clone()


lenient_mm.register_fake(lambda a, b: a.mm(b))


def test_nonsense_that_a_kernel_takes_only_when_empty_is_no_counterexample(written):
    report = check(written("rule r: checked::lenient_mm(a, b) => mm(a, b)"))
    assert report.ok, str(report)
