"""miniKanren relations, by themselves and inside rules."""

import itertools

import kanren
import pytest
import torch
from rule_helpers import run, write
from unification import var

from rewrite_engine import Goal, OpPattern, Rule, RuleError, Var, register
from rewrite_engine.rules.core.relations import composed, inverses, moves_axis

p, q, r, x = map(Var, "pqrx")
PERMUTATIONS = list(itertools.permutations(range(3)))


def answers(relation, *arguments):
    """`None` marks an unknown."""
    terms = [var() if argument is None else argument for argument in arguments]
    unknown = tuple(t for t, argument in zip(terms, arguments, strict=True) if argument is None)
    return sorted(kanren.run(0, unknown, relation(*terms)))


def test_composition_is_solved_for_any_argument():
    cube = torch.empty(2, 3, 4)
    for first, second in itertools.product(PERMUTATIONS, repeat=2):
        both = tuple(size - 2 for size in cube.permute(first).permute(second).shape)
        assert answers(composed, first, second, None) == [(both,)]
        assert answers(composed, first, None, both) == [(second,)]
        assert answers(composed, None, list(second), both) == [(first,)]


def test_one_known_permutation_gives_every_pair():
    for arguments in set(itertools.permutations([(1, 2, 0), None, None])):
        assert len(set(answers(composed, *arguments))) == 6


def test_a_permutation_may_be_partly_known():
    axis = var()
    assert kanren.run(0, axis, composed((1, 2, 0), (1, axis, 0), (2, 0, 1))) == (2,)


@pytest.mark.parametrize(
    "goal",
    [
        (composed, (1, 0), (0, 1, 2), None),
        (composed, (1, 0), (1, 0), (1, 0)),
        (composed, None, None, None),
        (composed, (0, 0), (0, 1), None),
        (composed, 3, (0, 1), None),
        (inverses, (1, 2, 0), (1, 2, 0)),
        (inverses, (0, 5), None),
        (moves_axis, (1, 0), 2, None),
    ],
)
def test_no_answer(goal):
    assert answers(*goal) == []


def test_inverses_and_axes_go_both_ways():
    assert (
        answers(inverses, (1, 2, 0), None) == answers(inverses, None, (1, 2, 0)) == [((2, 0, 1),)]
    )
    assert answers(moves_axis, (1, 2, 0), 0, None) == [(2,)]
    assert answers(moves_axis, (1, 2, 0), None, 0) == [(1,)]
    assert answers(moves_axis, (1, 2, 0), None, None) == [(0, 2), (1, 0), (2, 1)]


@pytest.mark.parametrize("spelling", ["file", "python"])
def test_a_relation_as_a_condition(tmp_path, spelling):
    twice = OpPattern("permute", OpPattern("permute", x, p), q)
    rule = Rule("r", twice, OpPattern("permute", x, r), when=Goal(composed, p, q, r))
    if spelling == "file":
        text = "rule r: permute(permute(x, p), q) => permute(x, r) where composed(p, q, r)"
        rule = write(tmp_path, text)
    graph = run(rule, lambda x: x.permute(1, 2, 0).permute(0, 2, 1), (2, 3, 4)).graph
    assert graph == "permute(x, [1, 0, 2])"


@pytest.mark.parametrize("keyword", ["if", "where"])
def test_a_relation_with_no_unknown_is_a_test(tmp_path, keyword):
    rule = write(tmp_path, f"rule r: permute(permute(x, p), q) => x {keyword} inverses(p, q)")
    graph = run(rule, lambda x: x.permute(1, 2, 0).permute(2, 0, 1).sin(), (2, 2, 2)).graph
    assert graph == "sin(x)"
    other = run(rule, lambda x: x.permute(1, 2, 0).permute(1, 2, 0).sin(), (2, 2, 2))
    assert other.graph.count("permute") == 2


def test_a_relation_makes_a_rule_two_way(tmp_path):
    text = """rule r: permute(logcumsumexp(x, a), p) <=> logcumsumexp(permute(x, p), b)
        where moves_axis(p, a, b)"""
    rule = write(tmp_path, text)

    def cost(axis):
        return lambda term: 1e9 if term.name == "logcumsumexp" and term["dim"] == axis else None

    down = run(rule, lambda x: x.logcumsumexp(0).permute(1, 2, 0), (2, 3, 4), cost=cost(0))
    assert down.graph.startswith("logcumsumexp(") and down.graph.endswith(", 2)")
    up = run(rule, lambda x: x.permute(1, 2, 0).logcumsumexp(2), (2, 3, 4), cost=cost(2))
    assert "permute(logcumsumexp(x, 0), [1, 2, 0])" in up.graph


@register(relation=True)
def doubles(x, result):
    forms = [OpPattern("mul", x, 2), OpPattern("add", x, x)]
    return kanren.membero(result, forms)


@pytest.mark.parametrize("spelling", ["file", "python"])
@pytest.mark.parametrize(("dear", "graph"), [("add", "mul(x, 2)"), ("mul", "add(x, x)")])
def test_each_answer_of_a_goal_as_the_output_is_a_candidate(tmp_path, spelling, dear, graph):
    rule = Rule("r", OpPattern("sub", x, OpPattern("neg", x)), Goal(doubles, x, Var("result")))
    if spelling == "file":
        rule = write(tmp_path, "rule r: sub(x, neg(x)) => doubles(x, result)")
    assert (
        run(rule, lambda x: x - -x, cost=lambda t: 600 if t.name == dear else None).graph == graph
    )


def test_a_goal_answers_with_the_tensors_of_its_own_match():
    rule = Rule("r", OpPattern("sub", x, OpPattern("neg", x)), Goal(doubles, x, Var("result")))
    graph = run(rule, lambda x, y: (x - -x, y - -y), (2,), (2,)).graph
    assert graph == "mul(x, 2), mul(y, 2)"


def test_endless_answers_are_cut_off():
    def naturals(n):
        return lambda state: (s for i in itertools.count() for s in kanren.eq(n, i)(state))

    pattern = OpPattern("neg", OpPattern("neg", x))
    rule = Rule("r", pattern, x, when=Goal(naturals, Var("n")))
    assert run(rule, lambda x: x.neg().neg().sin()).graph == "sin(x)"


def test_a_goal_that_is_none_is_refused():
    rule = Rule("r", OpPattern("neg", x), x, when=Goal(lambda x: True, x))
    with pytest.raises(RuleError, match="rule r: at node `neg`"):
        run(rule, lambda x: -x)
