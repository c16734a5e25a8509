"""Terms of a user's own ops. The start and goal terms of egg's tests are facts of algebra."""

import functools
import re
from pathlib import Path
from random import Random

import pytest
from rule_helpers import write

from rewrite_engine import (
    Algebra,
    Limits,
    ModelError,
    OpPattern,
    OptionError,
    Rule,
    RuleError,
    Var,
    equal,
)

EXAMPLES = Path(__file__).parents[2] / "examples" / "algebras"
CALCULUS, LOGIC = EXAMPLES / "calculus.rules", EXAMPLES / "logic.rules"

algebra = Algebra()
_BINARY = {"+": "add", "-": "sub", "*": "mul", "/": "div", "pow": "pow", "d": "d", "i": "i"}
_BINARY |= {"&": "both", "|": "either", "->": "implies"}
_UNARY = {"~": "negation", **{name: name for name in ("ln", "sqrt", "sin", "cos")}}
OPS = {sign: algebra.op(name, "a", "b") for sign, name in _BINARY.items()}
OPS |= {sign: algebra.op(name, "a") for sign, name in _UNARY.items()}
num, truth = algebra.op("num", value=...), algebra.op("truth", value=...)
sym, add = algebra.op("sym", name=...), OPS["+"]


def term(text):
    stack = [[]]
    for word in re.findall(r"[()]|[^\s()]+", text):
        if word == "(":
            stack.append([])
        elif word == ")":
            op, *operands = stack.pop()
            stack[-1].append(op(*operands))
        elif not stack[-1] and stack[1:]:
            stack[-1].append(OPS[word])
        elif word in ("true", "false"):
            stack[-1].append(truth(word == "true"))
        else:
            stack[-1].append(num(float(word)) if word.isdigit() else sym(word))
    return stack[0][0]


@pytest.mark.parametrize(
    ("start", "goal"),
    [
        ("(+ x (+ x (+ x x)))", "(* 4 x)"),
        ("(* (pow 2 x) (pow 2 y))", "(pow 2 (+ x y))"),
        ("(+ 1 (- a (* (- 2 1) a)))", "1"),
        ("(/ 1 (- (/ (+ 1 (sqrt five)) 2) (/ (- 1 (sqrt five)) 2)))", "(/ 1 (sqrt five))"),
        ("(* (+ x 3) (+ x 1))", "(+ (+ (* x x) (* 4 x)) 3)"),
        ("(d x x)", "1"),
        ("(d x y)", "0"),
        ("(d x (+ 1 (* 2 x)))", "2"),
        ("(d x (+ 1 (* y x)))", "y"),
        ("(d x (ln x))", "(/ 1 x)"),
        ("(d x (pow x 3))", "(* 3 (pow x 2))"),
        ("(d x (- (pow x 3) (* 7 (pow x 2))))", "(* x (- (* 3 x) 14))"),
        ("(i 1 x)", "x"),
        ("(i (cos x) x)", "(sin x)"),
        ("(i (pow x 1) x)", "(/ (pow x 2) 2)"),
        ("(i (* x (cos x)) x)", "(+ (* x (sin x)) (cos x))"),
        ("(i (* (cos x) x) x)", "(+ (* x (sin x)) (cos x))"),
        ("(i (ln x) x)", "(- (* x (ln x)) x)"),
    ],
)
def test_eggs_goals_in_mathematics_are_reached(start, goal):
    answer = equal(term(start), term(goal), rules=CALCULUS)
    assert answer, answer
    assert answer.chain


@pytest.mark.parametrize(
    ("start", "goal"),
    [("(+ x y)", "(/ x y)"), ("(d x (pow x 3))", "(* 2 (pow x 2))"), ("(- x x)", "1")],
)
def test_what_is_false_stays_unknown(start, goal):
    answer = equal(term(start), term(goal), rules=CALCULUS, limits=Limits(nodes=2000))
    assert (bool(answer), answer.answer, answer.chain) == (False, "unknown", ())


_PREMISES = "(& (-> x y) (-> y z))"


@pytest.mark.parametrize(
    ("start", "goal"),
    [
        ("(-> x y)", "(| (~ x) y)"),
        ("(-> x y)", "(| (~ x) (~ (~ y)))"),
        ("(-> x y)", "(| (~ (~ y)) (~ x))"),
        ("(-> x y)", "(-> (~ y) (~ x))"),
        (_PREMISES, "(& (-> (~ y) (~ x)) (-> y z))"),
        (_PREMISES, "(& (-> y z) (-> (~ y) (~ x)))"),
        ("(| (& false true) (& true false))", "false"),
    ],
)
def test_eggs_goals_in_logic_are_reached(start, goal):
    assert equal(term(start), term(goal), rules=LOGIC)


@pytest.mark.parametrize("goal", ["(| z (~ x))", "(| (~ x) z)", "(-> x z)"])
def test_eggs_conclusions_follow_from_their_premises_but_do_not_equal_them(goal):
    assert equal(term(_PREMISES), term(f"(& {_PREMISES} {goal})"), rules=LOGIC)
    assert not equal(term(_PREMISES), term(goal), rules=LOGIC)
    a, b, c = map(Var, "abc")
    premises = OpPattern("both", OpPattern("implies", a, b), OpPattern("implies", b, c))
    as_in_egg = Rule("conclude", premises, OpPattern("implies", a, c))
    assert equal(term(_PREMISES), term(goal), rules=[LOGIC, as_in_egg])


def test_the_chain_has_only_the_rules_that_it_takes_in_their_order():
    answer = equal(term("(d x (+ 1 (sin x)))"), term("(cos x)"), rules=CALCULUS)
    assert str(answer) == (
        "yes, by add_commutes, then derive_sum, then derive_number, then derive_sine, then add_zero"
    )
    assert str(equal(sym("x"), sym("x"))) == "yes, as they stand"


AC = "rule swap: add(a, b) => add(b, a)\nrule regroup: add(a, add(b, c)) <=> add(add(a, b), c)\n"


@pytest.mark.parametrize("count", [6, 7, 12, 200])
def test_a_long_sum_equals_itself_in_any_order(tmp_path, count):
    terms, rules = [sym(n) for n in range(count)], write(tmp_path, AC)
    shuffled = Random(0).sample(terms, count)
    start, goal = functools.reduce(add, terms), functools.reduce(lambda a, b: add(b, a), shuffled)
    assert algebra.saturate(start, rules=rules).stop_reason == "saturated"
    assert equal(start, goal, rules=rules)
    assert not equal(start, add(goal.operands[1], sym("other")), rules=rules)


def test_other_rules_reach_any_two_terms_of_a_long_sum(tmp_path):
    rules = write(tmp_path, AC + "rule fold: add(num(a), num(b)) => num(a + b)")
    start = functools.reduce(add, [x for n in range(6) for x in (num(n), sym(n))])
    best = repr(algebra.saturate(start, rules=rules).extract(start))
    assert re.findall(r"num\(\d+\)", best) == ["num(15)"] and best.count("sym") == 6


def test_extraction_follows_the_cost_function_then_the_cost_lines(tmp_path):
    rule, start = "rule twice: add(a, a) <=> mul(a, num(2.0))\n", term("(+ x x)")
    egraph = algebra.saturate(start, rules=write(tmp_path, rule))
    assert egraph.extract(start) is start
    assert egraph.extract(start, lambda t: 5 if t.name == "sym" else None) is term("(* x 2)")
    priced = algebra.saturate(start, rules=write(tmp_path, rule + "cost add(_, _) = 2"))
    assert repr(priced.extract(start)) == "mul(sym('x'), num(2.0))"


def test_replacements_phases_and_lists_work_on_own_ops(tmp_path):
    own = Algebra()
    total, leaf = own.op("total", "*items"), own.op("leaf", name=...)
    inverse, scale = own.op("inverse", "a"), own.op("scale", "a", by=1)
    text = """
        phase 2
        replace last: scale(a, -1) => inverse(a)
        phase 1
        replace pull: total([scale(x, by) for x in xs]) => scale(total(xs), by)
    """
    start = total([scale(leaf(n), by=-1) for n in range(4)])
    found = own.saturate(start, rules=write(tmp_path, text)).extract(start)
    assert found is inverse(total([leaf(n) for n in range(4)]))


def test_a_deep_term_needs_no_recursion(tmp_path):
    start = functools.reduce(lambda x, _: OPS["~"](x), range(3001), sym("x"))
    rules = write(tmp_path, "rule r: negation(negation(a)) => a")
    assert algebra.saturate(start, rules=rules).extract(start) is term("(~ x)")
    assert repr(start).count("negation") == 3001


@pytest.mark.parametrize(
    ("action", "kind", "message"),
    [
        (lambda: add(sym("x")), ModelError, r"`add` takes \(a, b\)"),
        (lambda: add(sym("x"), 1), ModelError, "`b` of `add` takes a term, not 1"),
        (lambda: num(sym("x")), ModelError, "`value` of `num` is a number"),
        (lambda: num(object()), ModelError, "`value` of `num` is a number"),
        (lambda: add(sym("x"), Algebra().op("x")()), ModelError, "no term of this algebra"),
        (lambda: equal(sym("x"), 3), ModelError, "3 is no term of this algebra"),
        (lambda: algebra.op("add"), OptionError, "already an op `add`"),
        (lambda: algebra.op("+", "a"), OptionError, "'\\+' is none"),
        (lambda: algebra.op("f", "a", a=1), OptionError, "have one name"),
        (lambda: algebra.saturate(num(1), rules=[]).extract(num(2)), OptionError, "not among"),
        (lambda: algebra.saturate(num(1), rules="layout"), RuleError, "cannot read rule file"),
        (lambda: equal(num(1), num(2), rules=Rule("r", OpPattern("ad"), 1)), RuleError, "r"),
    ],
)
def test_bad_input_is_named(action, kind, message):
    with pytest.raises(kind, match=message):
        action()
