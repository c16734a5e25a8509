"""`unification` and `kanren` on patterns and terms."""

import kanren
import pytest
import torch
from kanren.constraints import neq
from rule_helpers import run, write
from unification import isvar, reify, unify, var
from unification.core import isground, unground_lvars

from rewrite_engine import OpPattern, OpStep, Rule, RuleError, Term, Value, Var, matches
from rewrite_engine.api.rule_sets import rule_set
from rewrite_engine.frontends.pytorch.ops.dialect import TorchDialect
from rewrite_engine.ir.terms import DType, Type

aten, Op = torch.ops.aten, OpPattern
a, b, f, g, x, y, xs, ys, _ = map(Var, [*"abfgxy", "xs", "ys", "_"])
S, T = (Value(Type((2, 3), DType("float32", 4), "cpu")) for _ in range(2))
FLOAT = Var("x", dtype=torch.float32)


def term(name, *args, **kwargs):
    return TorchDialect(rule_set([])).build(name, args, kwargs)


NEG = term("neg", S)
SCALED = term("add", NEG, T, alpha=2)
CAT = term("cat", (S, T, NEG), 1)

CASES = [
    (Op("add", Op("neg", x), y, alpha=a), SCALED, {x: S, y: T, a: 2}),
    (Op("add", other=y, alpha=2, self=x), SCALED, {x: NEG, y: T}),
    (Op("add", Op("abs", x), y, alpha=a), SCALED, False),
    (Op("add", x, y), SCALED, False),
    (Op("add", x, y), term("add", S, T), {x: S, y: T}),
    (Op("add", x, ...), SCALED, {x: NEG}),
    (Op("add", _, _, alpha=_), SCALED, {}),
    (Op("add", _, _, alpha=2.0), SCALED, False),
    (Op("add", _, _, alpha=True), term("add", S, T), False),
    (Op("add", _, a, alpha=a), term("add", S, 1.0), False),
    (Op("add", x, x), term("add", S, T), False),
    (Op("add", x, x), term("add", NEG, term("neg", S)), {x: NEG}),
    (Op("add", x, Op("neg", y)), term("add", NEG, T), {x: T, y: S}),
    (Op("add", x, Op("neg", y), ...), SCALED, False),
    (Op(["abs", aten.neg.default], x).named(f), NEG, {f: NEG, x: S}),
    (Op(aten.neg, x), NEG, {x: S}),
    (Op("pointwise", *xs, ...), SCALED, {xs: (NEG, T)}),
    (Op(f, x), NEG, {f: "neg", x: S}),
    (Op("neg", x, y), NEG, False),
    (Op("neg", x, rank=a), NEG, {x: S, a: 2}),
    (Op("neg", x, nonsense=a), NEG, False),
    (Op("neg", x), S, False),
    (Op("cat", [x, *xs], -1), CAT, {x: S, xs: (T, NEG)}),
    (Op("cat", [*xs, Op("neg", x)], a), CAT, {xs: (S, T), x: S, a: 1}),
    (Op("cat", [x, y], a), CAT, False),
    (Op("cat", [*xs, *xs], 0), term("cat", (S, T, S, T)), {xs: (S, T)}),
    (Op("_to_copy", x, dtype=torch.int8), term("_to_copy", S, dtype="int8"), {x: S}),
    (Op("neg", FLOAT), NEG, {x: S}),
    (Op("neg", Var("x", shape=[None, 4])), NEG, False),
    (Op("neg", Var("_", constant=True)), NEG, False),
    (Op("cat", [_, *Var("xs", where=lambda items: len(items) == 1)], 1), CAT, False),
    (Var("a", value=2), 3, False),
    (_, 3, {}),
    (SCALED, term("add", term("neg", S), T, alpha=2), {}),
    (SCALED, term("add", term("neg", T), T, alpha=2), False),
    (SCALED, term("add", NEG, T, alpha=2.0), False),
    (NEG, term("abs", S), False),
    (Term(NEG.op, (x,), NEG.type), NEG, {x: S}),
    (Op("cumsum", x, dim=0), Op(aten.cumsum, S, a), {x: S, a: 0}),
    (Op("add", S, T), Op("add", S, T, alpha=a), {a: 1}),
    (Op("add", S, ...), Op("add", x, T, alpha=2), {x: S}),
    (Op("max", x), Op("max", S, a, b), False),
    (Op(["neg", "abs"], x), Op(["abs", "cos"], S), {x: S}),
    (Op("neg", x), Op("abs", x), False),
    (Op("mul", x, 1), Op("mul", x, 1.0), False),
    (Op("cat", [*xs, S], 0), Op("cat", [T, T, x], 0), {xs: (T, T), x: S}),
    (Op("made_up", x, 2), Op("made_up", 1, y), {x: 1, y: 2}),
]


@pytest.mark.parametrize(("left", "right", "expected"), CASES)
def test_unify_in_either_order(left, right, expected):
    assert unify(left, right, {}) == expected
    back = unify(right, left, {})
    assert back is False if expected is False else back.keys() == expected.keys()
    if expected is not False:
        assert unify(reify(left, expected), reify(right, expected), {}) is not False


def test_variables_of_the_library_mix_in():
    fresh, numbered = var(), var(7)
    assert isvar(x) and x == var("x") and var("x") == x and x != y
    found = unify((Op("add", fresh, numbered, alpha=x), var("x")), (SCALED, 2), {})
    assert (found[fresh], found[numbered], found[x]) == (NEG, T, 2)
    assert kanren.run(0, fresh, kanren.eq(y, Op("neg", fresh)), kanren.eq(y, NEG)) == (S,)
    assert unify(fresh, _, {}) == {}


@pytest.mark.parametrize(("value", "answers"), [(S, (S,)), (1, ())])
def test_a_constraint_waits_for_a_value(value, answers):
    v, w = var(), var()
    goals = [kanren.eq(v, FLOAT), kanren.eq(w, v), kanren.eq(Var("y", shape=[2, 3]), w)]
    for last in (v, w, x, y):
        for order in (goals, goals[::-1]):
            assert kanren.run(0, x, *order, kanren.eq(v, w), kanren.eq(last, value)) == answers


def test_two_patterns_reify_to_one():
    left, right = Op("cat", [*xs, Op("neg", x)], 0).named(f), Op("cat", [S, *ys, y], a).named(g)
    found = unify(left, right, {})
    assert reify(left, found).args[0][:2] == reify(right, found).args[0][:2] == (S, *ys)
    assert repr(reify(f, found)) == repr(reify(g, found)) == f"cat([{S}, *ys, neg(x)], 0)"


def test_reify():
    pattern = Op("cat", [*xs, Op("neg", x)], dim=a)
    assert unground_lvars(pattern, {x: S}) == {xs, a}
    found = unify(pattern, CAT, {})
    assert isground(pattern, found)
    (*items, last), dim = (ground := reify(pattern, found)).args[0], ground.kwargs["dim"]
    assert (items, last.args, dim) == ([S, T], (S,), 1) and pattern.kwargs == {"dim": a}
    assert reify(SCALED, found) is SCALED
    assert reify(Term(NEG.op, (y,), NEG.type), {y: T}).operands == (T,)
    again = reify(Op(f, T), unify(Op("add", ...).named(f), SCALED, {}))
    assert unify(again, term("add", T, T, alpha=2), {}) == {}
    assert unify(again, term("add", T, T), {}) is False


def test_a_callable_unifies_what_it_is_given_and_returns_what_it_reifies():
    def halved(f):
        found = unify(Op("mul", x, 0.5), f, {})
        return reify(Op("div", x, 2), found) if found else None

    rule = Rule("r", Op("mul", ...).named(f), halved, replace=True)
    assert run(rule, lambda x: x * 0.5 * 3).graph == "mul(div(x, 2), 3)"


def test_the_goal_gives_every_answer():
    both = matches(Op("mul", x, y), term("mul", S, T))
    assert kanren.run(0, x, both) == (S, T)
    assert kanren.run(0, x, neq(x, S), both) == (T,)
    assert kanren.run(0, x, matches(Op("cat", [*_, x, *_], 1), CAT)) == (S, T, NEG)
    many = tuple(range(5000))
    assert kanren.run(0, x, matches([[*xs, _], [*xs, x]], [many, many])) == (4999,)


def test_the_goal_takes_the_declarations_of_rule_files(tmp_path):
    path = write(tmp_path, "family mine = hypot | neg  commutative hypot")
    pattern, hypot = Op("mine", x, _), term("hypot", S, T)
    assert kanren.run(0, x, matches(pattern, hypot, path)) == (S, T)
    assert unify(pattern, hypot, {}) is False


@pytest.mark.parametrize(
    "pattern", [Op("neg", x, single_user=True), Op.chain(x, [OpStep("neg", optional=True)])]
)
def test_what_needs_a_graph_is_refused(pattern):
    with pytest.raises(RuleError, match="for rules only"):
        unify(pattern, NEG, {})
