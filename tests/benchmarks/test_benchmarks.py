"""The harness must count truly and must never pass off a wrong result as a good one."""

import gc
import os
import pkgutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from benchmarks import display, models, ours
from benchmarks.isolation import CrashError, forked, isolated
from benchmarks.measure import Counts, Outcome, describe, disagreement, run
from benchmarks.models import large_graphs
from benchmarks.models.weights import randomize
from benchmarks.release import with_engine
from benchmarks.suites import permutes, scaling
from benchmarks.suites.permutes import contenders, results, speed, summary, tables
from benchmarks.suites.permutes.results import RowResult
from benchmarks.suites.permutes.targets import verdicts
from rewrite_engine import Limits, optimize


def here(probe, *args):
    """In place of a process of its own, which would not see what a test has patched."""
    try:
        return probe(*args)
    except Exception as error:
        raise CrashError(describe(error)) from error
    finally:
        gc.unfreeze()


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(contenders, "forked", here)
        patch.setattr(models, "CACHE", tmp_path_factory.mktemp("programs"))
        yield contenders.Case.of(models.Row("warm_up", "nhwc"))


def test_only_ops_on_inputs_are_counted():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(5, 2))

        def forward(self, x):
            return (x.transpose(0, 1) @ self.weight.t()).view(-1).relu()

    inputs = (torch.randn(2, 3),)
    _, counts = run(torch.export.export(Model(), inputs), inputs)
    assert counts == Counts(
        permutes=1, permuted_bytes=24, other_ops=2, other_bytes=120, moved_bytes=24
    )


def test_agreement_is_relative_to_the_scale_of_the_output():
    tiny = torch.arange(6.0).view(2, 3) * 1e-9
    assert not disagreement([tiny * (1 + 1e-6)], [tiny])
    assert not disagreement([tiny * 1e15 + 1], [tiny * 1e15])
    for wrong in ([tiny.flip(0)], [tiny.t()], [tiny.double()], [tiny * torch.nan], []):
        assert disagreement(wrong, [tiny])
    assert disagreement([torch.tensor([10**6 + 1])], [torch.tensor([10**6])])


def test_no_constant_stays_uniform():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.LayerNorm(5)).eval()
    randomize(model, (torch.randn(1, 3, 5, 5),))
    values = torch.cat([v.flatten() for v in model.state_dict().values() if v.is_floating_point()])
    assert len(values.unique()) == len(values)


def test_a_cached_program_is_the_exported_one(case):
    module, inputs = models.build(case.row.name)
    fresh, cached = models.edge_program(module, inputs, "nhwc"), case.program()
    assert cached.graph_module.code == fresh.graph_module.code
    assert cached.graph_signature == fresh.graph_signature
    for old, new in list(zip(fresh.graph.nodes, cached.graph.nodes, strict=True))[:-1]:
        assert old.meta.keys() == new.meta.keys()
        assert old.meta["val"].shape == new.meta["val"].shape
        assert old.meta["val"].stride() == new.meta["val"].stride()
    assert not disagreement(case.expected, [module(*inputs)])


def test_a_change_to_one_loaded_program_does_not_reach_the_next(case):
    for weight in case.program().state_dict.values():
        weight.data.zero_()
    assert not disagreement(run(case.program(), case.inputs)[0], case.expected)


def test_executorch_removes_permutes_and_keeps_the_outputs(case):
    outcome = contenders.compete(case, ["et-remove"])["et-remove"]
    assert outcome.status == "ok"
    assert 0 < outcome.counts.permutes < case.counts.permutes


def test_wrong_and_crashed_results_are_shown_as_such(case, monkeypatch):
    def spoil(program):
        for weight in program.state_dict.values():
            weight.data.neg_()
        return program

    def crash(*args, **kwargs):
        raise RecursionError("too deep")

    monkeypatch.setattr(ours, "optimize_greedily", spoil)
    monkeypatch.setattr(ours, "optimize", crash)
    outcomes = contenders.compete(case, ["ours", "greedy"])
    assert outcomes["greedy"].status == "wrong"
    assert outcomes["ours"] == Outcome("crashed", note="RecursionError: too deep")


def outcome(size, other=100, seconds=1.0, status="ok", moved=1000):
    details = {"optimal": True, "with_a_cause": 1}
    times = {"cold": seconds + 1, "primed": seconds * 2, "warm": seconds}
    return Outcome(status, Counts(1, size, 1, other, moved), details=details, times=times)


def row(mine, name="model"):
    outcomes = {"input": outcome(2000), "et-remove": outcome(1000, seconds=10.0)}
    return RowResult("main", name, "native", outcomes | {"ours": mine, "ours+matmul": mine})


def test_the_peer_figure_is_the_best_correct_pipeline():
    outcomes = {
        "et-remove": outcome(1, status="wrong"),
        "et-propagate": outcome(5, seconds=2.0),
        "et-both": outcome(5, seconds=3.0),
    }
    assert contenders.best_pipeline(outcomes) == "et-propagate"


@pytest.mark.parametrize(
    ("mine", "met"),
    [
        (outcome(600), [True] * 6),
        (outcome(700), [True, False, True, True, True, True]),
        (outcome(1001, seconds=1.1), [False, False, True, False, True, True]),
        (outcome(600, seconds=10.5), [True, True, True, False, False, False]),
        (outcome(0, other=111), [False, False, True, True, True, True]),
        (outcome(0, status="wrong"), [False] * 6),
        (Outcome("crashed"), [False] * 6),
    ],
)
def test_targets(mine, met):
    assert [verdict.met for verdict in verdicts([row(mine)])] == met


def verdict_on(words, rows):
    (found,) = [verdict for verdict in verdicts(rows) if words in verdict.target]
    return found


@pytest.mark.parametrize(("seconds", "met"), [(0.09, True), (0.11, False)])
def test_only_a_quick_row_may_be_slower_than_the_peer(seconds, met):
    slower = row(outcome(1, seconds=seconds))
    slower.outcomes["et-remove"] = outcome(1, seconds=0.05)
    assert verdict_on("is slower", [row(outcome(1)), slower]).met == met


def beside_released(name, theirs):
    result = row(outcome(1), name)
    result.outcomes |= {"released": outcome(1), "released+matmul": theirs}
    return result


@pytest.mark.parametrize(
    ("theirs", "met"),
    [(outcome(1), True), (outcome(1, moved=999), False), (Outcome("crashed"), False)],
)
def test_no_row_may_move_more_than_under_the_released_engine(theirs, met):
    rows = [beside_released("a", outcome(1, moved=10**6)), beside_released("b", theirs)]
    assert verdict_on("ours moves no more", rows).met
    assert verdict_on("ours+matmul moves no more", rows).met == met


def test_each_attention_model_must_outrun_the_released_engine():
    seconds = {"swin_t": 40, "swinv2_tiny": 3.9, "bert": 2, "resnet18": 1}
    rows = [beside_released(name, outcome(1, seconds=taken)) for name, taken in seconds.items()]
    swins = verdict_on("Swin-T", rows)
    assert (swins.met, swins.evidence.endswith("swinv2_tiny 3.90")) == (False, True)
    assert verdict_on("other attention", rows).met
    assert {name for name, _ in models.rows("main") + models.rows("sweep")} > models.ATTENTION


def test_one_row_at_zero_cannot_carry_the_mean():
    mean = list(verdicts([row(outcome(0)), *[row(outcome(1000))] * 4]))[1]
    assert not mean.met
    assert mean.evidence.startswith("0.631")


def test_the_means_show_what_one_model_carries_and_what_still_moves():
    rows = [*[row(outcome(0, moved=500), "lucky")] * 2, *(row(outcome(1000), n) for n in "abc")]
    rows[-1].outcomes["ours"] = outcome(1000, moved=2000)
    lines = summary.markdown(summary.means(rows)).splitlines()
    assert lines[2:] == [
        "| Suite | Bytes | Figure | `layout` | `layout`, `matmul` |",
        "|---|---|---|--:|--:|",
        "| main | permuted | Mean | 0.40 | 0.40 |",
        "| main | permuted | Mean without the best model | 1.00 (lucky) | 1.00 (lucky) |",
        "| main | permuted | Median | 1.00 | 1.00 |",
        "| main | permuted | Rows above 1 | 0 of 5 | 0 of 5 |",
        "| main | moved | Mean | 0.87 | 0.76 |",
        "| main | moved | Mean without the best model | 1.26 (lucky) | 1.00 (lucky) |",
        "| main | moved | Median | 1.00 | 1.00 |",
        "| main | moved | Rows above 1 | 1 of 5 | 0 of 5 |",
    ]


def test_each_state_is_compared_with_the_same_state():
    text = summary.markdown(summary.speed_ups([row(outcome(1))]))
    assert "| main: all 1 rows | 5.50 | 10.00 | 10.00 | 5.50 | 10.00 | 10.00 |" in text


def test_primed_is_the_first_call_after_the_primers_and_warm_the_best_repeat(monkeypatch):
    # A program here is the seconds that a call on it takes, by a clock that only this test moves.
    spent = []
    monkeypatch.setattr(speed, "time", SimpleNamespace(process_time=lambda: sum(spent)))

    def prepare(program):
        spent.append(100)
        return partial(spent.append, program)

    _, times = here(speed.primed_and_warm, prepare, [7, 8], iter([1, 3, 2]).__next__, 2)
    assert times == {"primed": 1, "warm": 2}
    assert spent[1::2] == [7, 8, 1, 3, 2]


def test_both_sides_are_timed_in_one_way(case, monkeypatch):
    monkeypatch.setattr(models, "PRIMERS", [("warm_up", "native")])
    outcomes = contenders.compete(case, ["ours", "et-remove", "et-propagate"], repeats=1)
    timed = [name for name, outcome in outcomes.items() if tuple(outcome.times) == speed.STATES]
    assert timed == ["ours", contenders.best_pipeline(outcomes)]


@pytest.mark.parametrize(("limits", "met"), [(None, True), (Limits(seconds=0), False)])
def test_a_permute_without_a_cause_misses_the_target(case, limits, met, monkeypatch):
    monkeypatch.setattr(
        "rewrite_engine.optimize", lambda *a, **k: optimize(*a, **k | {"limits": limits})
    )
    outcomes = contenders.compete(case, ["ours"])
    (causes,) = verdicts([RowResult("main", *case.row, outcomes)])
    assert (outcomes["ours"].status, causes.met) == ("ok", met)
    assert ("explains" in causes.evidence) != met


def test_results_survive_json_and_compare(tmp_path):
    rows = [row(outcome(5)), RowResult("main", "other", "nhwc", {"input": Outcome("crashed")})]
    display.write_json(tmp_path / "run.json", {"rows": rows})
    earlier = results.read_rows(tmp_path / "run.json")
    assert earlier == rows
    assert tables.comparison(rows, earlier).row_count == 0
    assert tables.comparison([row(outcome(6))], earlier).row_count == 2


def test_a_slow_row_does_not_outweigh_the_others_in_the_shares_of_phases():
    def row(**seconds):
        timed = Outcome("ok", details={"phases": seconds})
        return RowResult("main", "model", "native", {"input": Outcome("ok"), "ours": timed})

    table = tables.phases([row(lower=1, saturate=1), row(lower=10, saturate=70, emit=20)])
    assert {column.header: list(column.cells) for column in table.columns} == {
        "contender": ["ours"],
        "lower": ["30%"],
        "saturate": ["60%"],
        "emit": ["10%"],
    }


def test_choice_of_rows_and_contenders():
    assert len(permutes.select_rows([], [])) == 17
    assert len({name for name, _ in models.rows("sweep")}) == 30
    assert permutes.select_rows(["main"], ["swin*:nhwc"]) == [("main", ("swin_t", "nhwc"))]
    assert permutes.select_contenders(["executorch", "ours"], peers=False) == ["ours"]
    with pytest.raises(ValueError, match="no model matches 'swim'"):
        permutes.select_rows(["main"], ["swim"])
    with pytest.raises(ValueError, match="unknown contender 'tvm'"):
        permutes.select_contenders(["tvm"], peers=True)


@pytest.mark.parametrize("kind", large_graphs.KINDS)
def test_large_graphs_have_the_size_asked_and_true_metadata(kind):
    module, inputs = large_graphs.KINDS[kind](200)
    assert 200 <= len(module.graph.nodes) < 240
    interpreter = torch.fx.Interpreter(module, garbage_collect_values=False)
    assert interpreter.run(*inputs)[0].isfinite().all()
    for node in list(module.graph.nodes)[:-1]:
        value, fake = interpreter.env[node], node.meta["val"]
        assert (value.shape, value.stride()) == (fake.shape, fake.stride())


def test_growth_must_be_linear_uncut_and_in_no_more_memory_than_released():
    (check,) = scaling.select(["growth:cat"], [2000, 20000], 5.0)
    small = {"seconds": 1.0, "memory": 10**7, "stop_reason": "saturated"}
    large = small | {"seconds": 12.0, "memory": 10**8}
    large["released"] = dict(large)
    assert scaling.verdict(check, [small, large]).met
    for change in (
        *({"seconds": 16.0}, {"memory": 10**9}, {"stop_reason": "time"}, {"wrong": "x"}),
        *({"released": large | {"memory": 10**8 - 1}}, {"released": {"error": "died"}}),
    ):
        assert not scaling.verdict(check, [small, large | change]).met


def test_a_process_that_dies_is_a_result():
    assert isolated(os._exit, 3) == {"error": "the process died with status 3"}


def test_a_forked_process_gets_the_engine_that_it_asks_for_or_fails(tmp_path):
    with pytest.raises(CrashError, match="rewrite_engine came from"):
        forked(with_engine, tmp_path, pkgutil.resolve_name, "rewrite_engine:__name__")
    (tmp_path / "rewrite_engine").mkdir()
    (tmp_path / "rewrite_engine" / "__init__.py").write_text("import torch; MARK = torch.ones(2)")
    mark = forked(with_engine, tmp_path, pkgutil.resolve_name, "rewrite_engine:MARK")
    assert mark.tolist() == [1, 1]
