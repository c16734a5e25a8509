"""Work that is shared, between calls or between rules, changes no result."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from rule_helpers import run, spelled, traced, write
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks.models import large_graphs
from rewrite_engine import OpPattern, Rule, RuleError, Var, optimize
from rewrite_engine.frontends.pytorch.ops import fakes
from rewrite_engine.language import evaluate
from rewrite_engine.search import applier, database

x = Var("x")
DOUBLE_NEGATION = Rule("negations", OpPattern("neg", OpPattern("neg", x)), x)


@pytest.fixture(autouse=True)
def no_kept_rules():
    database._idle.clear()


def account(module, rules=None):
    result = optimize(module, rules=rules)
    return result.model.code, result.egraph_json(), result.report.rules


def negations():
    return traced(lambda t: t.neg().neg().t().sin().t(), torch.randn(2, 3))


@pytest.mark.parametrize("room", [400, 45])
def test_earlier_calls_change_nothing_in_a_search(room, monkeypatch):
    monkeypatch.setattr(database, "_MOST_KEPT", room)
    jobs = [
        (large_graphs.transformer(60)[0], ["layout", "matmul"]),
        (large_graphs.ladder(5, rungs=8)[0], None),
        (negations(), [DOUBLE_NEGATION]),
        (large_graphs.wide_cat(60)[0], None),
        (negations(), None),
        (large_graphs.transformer(60)[0], None),
    ]
    # A worker thread keeps nothing.
    with ThreadPoolExecutor(1) as pool:
        cold = list(pool.map(lambda job: account(*job), jobs))
    assert not database._idle
    for index in [5, 5, 4, 3, 3, 2, 2, 1, 1, 0, 0, 1, 2, 3, 4, 5]:
        assert account(*jobs[index]) == cold[index]


def test_what_earlier_calls_worked_out_changes_no_result():
    """Beside a user's rule, nothing is remembered."""
    graphs = [large_graphs.transformer(60)[0], large_graphs.wide_cat(60)[0], negations()]
    unused = Rule("unused", OpPattern("erfinv", OpPattern("erf", x)), x)
    for graph in graphs * 2:
        remembered = optimize(graph, rules=["layout", "matmul"])
        afresh = optimize(graph, rules=["layout", "matmul", unused])
        assert remembered.model.code == afresh.model.code
        assert remembered.report.rules.items() <= afresh.report.rules.items()


def test_only_built_in_rules_on_fixed_sizes_are_remembered(monkeypatch):
    asked, outputs = [], applier.outputs
    monkeypatch.setattr(applier, "outputs", lambda *args: asked.append(1) or outputs(*args))

    def asks_again(module, rules=None):
        optimize(module, rules=rules)
        asked.clear()
        optimize(module, rules=rules)
        return bool(asked)

    symbolic = make_fx(lambda t: t.t().sin().t(), tracing_mode="symbolic")(torch.randn(2, 3))
    assert not asks_again(negations())
    assert asks_again(negations(), ["layout", DOUBLE_NEGATION])
    assert asks_again(symbolic)
    monkeypatch.setattr(evaluate, "_MOST_REMEMBERED", 0)
    assert asks_again(negations())


def test_an_output_in_many_parts_is_built_in_a_first_search():
    module, inputs = large_graphs.wide_cat(60)
    result = optimize(module)
    assert result.report.after.permutes == 0
    torch.testing.assert_close(result.model(*inputs), module(*inputs))


def test_rules_are_compiled_in_the_first_calls_only(monkeypatch):
    queued, queue = [], database.Database.queue
    monkeypatch.setattr(database.Database, "queue", lambda d, c: queued.append(c) or queue(d, c))
    module, counts = negations(), []
    for _ in range(3):
        queued.clear()
        optimize(module)
        counts.append(sum("(rule " in command for command in queued))
    assert counts[0] > 0 == counts[2]


def test_a_rule_may_itself_call_optimize():
    module = negations()
    expected = [account(module) for _ in range(2)][-1]
    inner = []
    nesting = Rule(
        "nesting", DOUBLE_NEGATION.roots, x, when=lambda x: not inner.append(account(module))
    )
    assert spelled(optimize(module, rules=["layout", nesting]).model) == "sin(x)"
    assert inner == [expected] * 2  # Once for each layout.


@pytest.mark.parametrize(
    ("error", "raised"), [(KeyboardInterrupt, KeyboardInterrupt), (ValueError, RuleError)]
)
def test_a_call_that_ends_midway_leaves_nothing_behind(error, raised):
    def fail(x):
        raise error

    module = negations()
    expected = [account(module) for _ in range(2)][-1]
    with pytest.raises(raised):
        optimize(module, rules=["layout", Rule("failing", DOUBLE_NEGATION.roots, x, when=fail)])
    assert account(module) == expected


def test_ops_of_one_form_are_matched_once_whatever_their_variables_are_called():
    seen = []

    def note(value):
        return not seen.append(value.shape)

    a, b = Var("a", where=note), Var("b", where=note)
    rules = [
        Rule("first", OpPattern("relu", OpPattern("abs", a)), OpPattern("abs", a)),
        Rule("second", OpPattern("abs", OpPattern("abs", b)), OpPattern("abs", b)),
    ]
    assert run(rules, lambda t: t.abs().relu()).graph == "abs(x)"
    assert seen == [(2, 3)]


def test_ops_of_one_form_in_one_rule_keep_their_own_operands(tmp_path):
    path = tmp_path / "own.rules"
    path.write_text(
        "version 1\nrule swap:\n    sub(neg(a), neg(b)) => view(sub(q, p), [2, 3])\n"
        "    where p = viewed(a, [6])\n    where q = viewed(b, [6])\n"
    )
    found = run([path], lambda a, b: a.tril().neg() - b.tril().neg(), (2, 3), (2, 3))
    assert found.graph == "view(sub(view(tril(y), [6]), view(tril(x), [6])), [2, 3])"


def test_a_condition_sees_no_op_that_has_a_number_where_the_pattern_nests_an_op(tmp_path):
    path = write(tmp_path, "version 1\nrule even:\n    pow(neg(x), e) => pow(x, e) if e % 2 == 0\n")
    assert run([path], lambda t: ((-t) ** 2, 2**t)).graph == "pow(x, 2), pow(2, x)"


def test_a_rule_that_searches_a_list_adds_nothing_to_the_matches_of_another(tmp_path):
    lean = "rule lean:\n    neg(neg(cat([*_, x, *_, z, *_], d) as c)) => c\n"
    other = "rule other:\n    cat([*_, sin(x), *_, cos(z), *_], d) as c => c\n"

    def matches(text):
        path = write(tmp_path, f"version 1\n{text}")
        found = run([path], lambda t: torch.cat([t.sin(), t.cos(), t, t.abs()]).neg().neg())
        return found.report.rules["lean"].matches

    assert matches(lean + other) == matches(lean) > 0


def test_two_names_for_one_new_term_are_equal(tmp_path):
    path = write(
        tmp_path,
        "version 1\nrule same:\n    sub(neg(a), neg(b)) => sub(b, a)\n"
        "    where p = viewed(a, [6])\n    where q = p\n    if rank(a) == rank(b)\n    if p == q\n",
    )
    assert run([path], lambda a, b: a.neg() - b.neg(), (2, 3), (2, 3)).graph == "sub(y, x)"


def test_remembered_fake_values_are_those_that_torch_would_give():
    def function(counts, t):
        counts, u = counts.t(), t.t()
        sums = [counts + 1, counts + 1.0, counts.neg() + 1, counts.abs() + 1.0]
        return [s.t() for s in (*sums, u.sin().sin().sin(), (u.contiguous() * u).sin())]

    inputs = torch.randint(9, (3, 4)), torch.randn(4, 3).t()
    model = optimize(traced(function, *inputs)).model
    interpreter = torch.fx.Interpreter(model, garbage_collect_values=False)
    interpreter.run(*inputs)
    nodes = [node for node in model.graph.nodes if node.op == "call_function"]
    real, fake = [interpreter.env[node] for node in nodes], [node.meta["val"] for node in nodes]

    def described(values):
        storages = list(map(fakes.storage_of, values))
        layouts = [(value.shape, value.stride(), value.dtype) for value in values]
        return layouts, list(map(storages.index, storages))

    assert described(fake) == described(real)
