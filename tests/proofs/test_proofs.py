"""`check(prove=True)`: what is proved, what is refuted, and the reason where it is neither."""

import importlib.util

import pytest
from rule_helpers import write
from typer.testing import CliRunner

from benchmarks.suites import proofs
from rewrite_engine import OptionError, check
from rewrite_engine.cli.commands import app
from rewrite_engine.language.registry import register
from rewrite_engine.rules.core import moves

pytest.importorskip("z3")

QUICK = ["drop_clone", "drop_pad", "drop_cat", "channel_shuffle_is_rearrangement"]
QUICK += ["index_by_a_list"]
SLOW = ["drop_view", "drop_slice", "pixel_shuffle_is_rearrangement"]
SLOW += ["pixel_unshuffle_is_rearrangement", "roll_as_slices", "gather_by_one_index"]
SLOW += ["view_through_pointwise", "view_before_pointwise", "merge_axes", "fuse_rolls"]


def verdict(folder, text, cases=600):
    report = check([write(folder, f"rule mine: {text}")], prove=True, instances=5, cases=cases)
    return report.verdicts["mine"]


@pytest.mark.parametrize("name", QUICK + [pytest.param(n, marks=pytest.mark.long) for n in SLOW])
def test_built_in_rules_are_proved(name):
    entry = next(entry for entry in proofs.MOVING if entry[1] == name)
    assert proofs.verdict(entry, 20_000)["status"] == "proved"


@pytest.mark.parametrize("entry", proofs.wrong_rules(), ids=lambda entry: entry[1])
def test_a_wrong_rule_is_refuted_by_a_run(entry):
    found = proofs.verdict(entry, 20_000)
    assert found["status"] == "unsound"
    assert "left:" in found["detail"]


def test_the_solver_finds_what_sampling_misses(tmp_path):
    text = "roll(x, [n], [d]) => x  if n * n == 1369 * n or n == 0"
    assert check([write(tmp_path, f"rule mine: {text}")], instances=5).ok
    found = verdict(tmp_path, text)
    assert found.status == "unsound" and "roll(x, [1369]" in found.detail


def test_a_verdict_says_how_far_the_proof_goes(tmp_path):
    text = "permute(permute(x, p), q) => permute(x, compose(p, q))"
    found = verdict(tmp_path, text, cases=3500)
    assert (found.status, found.proof.rank) == ("proved", 4)
    assert "at ranks up to 4" in found.detail
    found = verdict(tmp_path, text, cases=300)
    assert found.status == "passed" and "rank 4 takes more than 300 cases" in found.detail


def test_a_description_gives_an_ops_symmetry(tmp_path):
    text = "softmax(permute(x, p), d) => permute(softmax(x, p[d]), p)  if rank(x) > 0"
    found = verdict(tmp_path, text, cases=3000)
    assert found.status == "proved" and "fits its description" in found.detail


@pytest.mark.parametrize(("odd_size", "status"), [(0, "proved"), (1234, "unsound")])
def test_a_helper_function_is_run_as_it_is(odd_size, status, tmp_path):
    def is_short(x, axis):
        return x.rank > 0 and (x.shape[axis] <= 1 or x.shape[axis] == odd_size)

    is_short.__name__ = f"is_short_or_{odd_size}"
    register(is_short)
    assert verdict(tmp_path, f"flip(x, [d]) => x  if {is_short.__name__}(x, d)").status == status


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("neg(neg(x)) => x", "it rests on what `neg` computes"),
        ("Neg(Neg(x)) => x", "only PyTorch's ops have a meaning given"),
        ("clone(x) as y => x  if length(readers(y)) < 2", "it looks at the graph around"),
    ],
)
def test_without_a_proof_there_is_a_reason(text, reason, tmp_path):
    found = verdict(tmp_path, text)
    assert found.status == "passed" and f"no proof: {reason}" in found.detail


def test_a_property_that_the_proof_needs_is_asked_after_all(tmp_path):
    text = "flip(x, [d], flips_something=False) => x"

    @register
    def flips_something(y):
        return y.rank > 0 and y.shape[y["dims"][0]] > 1

    assert verdict(tmp_path, text).status == "proved"


def test_a_fault_in_a_layout_helper_is_refuted(tmp_path, monkeypatch):
    path = write(tmp_path, "rule mine: cumsum(x, d) as f => compacted(f, f)")
    assert proofs.verdict((path, "mine"), 800)["status"] == "proved"
    monkeypatch.setattr(moves, "_renamed", lambda *_: 0)
    assert proofs.verdict((path, "mine"), 800)["status"] == "unsound"


def test_an_index_that_is_no_mask_is_named_as_a_condition(tmp_path):
    found = verdict(tmp_path, "index(x, [i]) as y => y(x, [i])  if rank(i) == 0")
    assert "no index is a mask" in found.proof.conditions


def test_the_command_line(tmp_path):
    path = write(tmp_path, "rule twice: flip(flip(x, [d]), [d]) => x")
    done = CliRunner().invoke(app, ["check", str(path), "--prove", "--cases", "300"])
    assert done.exit_code == 0 and done.stdout.startswith("proved    twice")


def test_without_the_solver_the_error_names_the_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(OptionError, match="the `prove` extra"):
        check(prove=True)


def test_a_literal_is_not_taken_for_the_dtype_of_a_shorter_overload(tmp_path):
    found = verdict(
        tmp_path, "index_select(x, d, arange(0, n, 1)) => slice(x, d, 0, n)  if rank(x) > 0"
    )
    assert found.status != "unsound", found.detail
