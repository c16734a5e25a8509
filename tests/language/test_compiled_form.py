"""The search finds what `unification` finds, and no more, on random patterns and graphs."""

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from rule_helpers import traced
from unification import unify

from rewrite_engine import OpPattern, Rule, RuleError, Term, Value, Var, matches, optimize
from rewrite_engine.api.rule_sets import rule_set
from rewrite_engine.frontends.pytorch.ops.dialect import TorchDialect
from rewrite_engine.ir.terms import DType, Type
from rewrite_engine.language import unify as compiled
from rewrite_engine.language.logic import bind_all
from rewrite_engine.language.patterns import Star, names

SETTINGS = settings(deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
NUMBERS = st.sampled_from([1, 1.0, True, 2, 0.0, -0.0])
ANY, ROOT = Var("_"), Var("root")
# A callable sees types and not tensors, so each input has a shape of its own.
SHAPES = [(2, 3), (1, 3), (2, 1)]
INPUTS = [Value(Type(shape, DType("float32", 4), "cpu")) for shape in SHAPES]


@st.composite
def terms(draw, depth=2):
    if depth < 2 and (not depth or draw(st.booleans())):
        return draw(st.sampled_from(INPUTS))
    x, y = draw(terms(depth - 1)), draw(terms(depth - 1))
    calls = [
        ("neg", [x], {}),
        ("abs", [x], {}),
        ("mul", [x, draw(st.sampled_from([x, y]) | NUMBERS)], {}),
        ("add", [x, y], draw(st.sampled_from([{}, {"alpha": 2}, {"alpha": 1.0}]))),
        ("cumsum", [x, draw(st.integers(-2, 1))], {}),
        ("flip", [x, draw(st.sampled_from([(0,), (0, 1), (1, 0)]))], {}),
        ("cat", [(x, x, y if y.shape == x.shape else x), 0], {}),
    ]
    name, args, kwargs = draw(st.sampled_from(calls))
    if name in ("add", "mul") and y.shape[0] not in (1, x.shape[0]) and x.shape[0] > 1:
        name, args, kwargs = calls[0]
    return TorchDialect(rule_set([])).build(name, args, kwargs)


VARIABLES = st.sampled_from(
    [
        ANY,
        *map(Var, "xxyzuv"),
        Var("x", shape=[2, None]),
        Var("_", value=1),
        Var("y", constant=True),
    ]
)
STARS = st.sampled_from([Star(ANY), Star(Var("xs")), Star(Var("ys"))])


@st.composite
def near(draw, value, is_root=False):
    """A pattern that is like the value, and now and then differs from it."""

    def rarely():
        return draw(st.integers(0, 5)) == 5

    if not is_root and (type(value) is Value or rarely() or rarely()):
        return draw(VARIABLES)
    if type(value) is tuple:
        return tuple(draw(STARS if rarely() or rarely() else near(item)) for item in value)
    if not isinstance(value, Term):
        return draw(NUMBERS | st.just(-1)) if rarely() else value
    name, arguments = value.name, dict(value.arguments)
    if name in ("add", "mul") and rarely():
        arguments["self"], arguments["other"] = arguments["other"], arguments["self"]
    parts = [(key, draw(near(argument))) for key, argument in arguments.items()]
    count = draw(st.integers(0, len(parts)))
    args, kwargs = [p for _, p in parts[:count]], {k: p for k, p in parts[count:] if not rarely()}
    if rarely():
        args, kwargs = [Star(ANY), draw(near(value.operands[0])), draw(STARS)], {}
    if rarely():
        kwargs["rank"] = draw(near(2))
    op = draw(st.sampled_from(["pointwise", ["neg", "abs"], ["add", "mul"]])) if rarely() else name
    return OpPattern(op, *args, *[...] * rarely(), **kwargs)


def computed(value, inputs):
    if type(value) is tuple:
        return [computed(item, inputs) for item in value]
    if not isinstance(value, Term):
        return inputs[INPUTS.index(value)] if isinstance(value, Value) else value
    arguments = {key: computed(item, inputs) for key, item in value.arguments.items()}
    alpha = {"alpha": arguments.pop("alpha")} if "alpha" in arguments else {}
    args = [argument for argument in arguments.values() if argument is not None]
    return getattr(getattr(torch.ops.aten, value.name), value.op.variant)(*args, **alpha)


def subterms(value):
    if isinstance(value, Term):
        yield value
        for operand in value.operands:
            yield from subterms(operand)


def seen(value):
    """What a rule can tell of a value."""
    if type(value) is tuple:
        return tuple(map(seen, value))
    return str(value.type) if isinstance(value, Value) else repr(value)


def compare_with_the_search(data, outcomes):
    term = data.draw(terms())
    pattern = data.draw(near(term, is_root=True)).named(ROOT)
    wanted, found = sorted(names(pattern)), set()

    def record(**bindings):
        found.add((bindings["root"].op, seen(tuple(map(bindings.get, wanted)))))

    model = traced(lambda *inputs: computed(term, inputs), *map(torch.randn, SHAPES))
    try:
        optimize(model, rules=Rule("r", pattern, record))
    except RuleError as error:
        # Loading refuses a pattern that no op of its name could match.
        if "argument" in error.message:
            return
        raise
    expected = set()
    for part in subterms(term):
        answers = list(matches(pattern, part)({}))
        assert (unify(pattern, part, {}) is False) == (not answers)
        expected |= {(part.op, seen(tuple([a[Var(n)] for n in wanted]))) for a in answers}
    assert found == expected
    outcomes.append(bool(found))


def test_the_search_agrees_with_the_library():
    outcomes = []

    @settings(SETTINGS, max_examples=300)
    @given(st.data())
    def agrees(data):
        compare_with_the_search(data, outcomes)

    agrees()
    assert min(outcomes.count(True), outcomes.count(False)) > 40


@pytest.mark.parametrize(
    ("target", "fault"),
    [
        ("language.unify.same", lambda a, b: a == b),
        ("language.matching.unmentioned", lambda *_: None),
    ],
)
@pytest.mark.long
def test_a_fault_in_the_compiled_form_is_caught(monkeypatch, target, fault):
    monkeypatch.setattr(f"rewrite_engine.{target}", fault)

    @settings(SETTINGS, max_examples=1000, phases=[Phase.generate], report_multiple_bugs=False)
    @given(st.data())
    def agrees(data):
        compare_with_the_search(data, [])

    with pytest.raises(AssertionError):
        agrees()


LISTS = st.recursive(
    NUMBERS | st.sampled_from(INPUTS), lambda items: st.lists(items, max_size=4).map(tuple)
)


@settings(SETTINGS, max_examples=500)
@given(st.data(), LISTS, st.dictionaries(st.sampled_from(["x", "xs"]), LISTS))
def test_lists_unify_as_in_the_library(data, value, bindings):
    pattern = data.draw(near(value))
    ours, theirs = (
        sorted(repr(sorted(answer.items())) for answer in unified(pattern, value, bindings))
        for unified in (compiled.unify, bind_all)
    )
    assert ours == theirs
