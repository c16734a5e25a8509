"""The `coreml` target, by the transposes in the ML program that coremltools makes."""

import pytest
import torch
import torch.nn.functional as F
from optimizing import Function, calls, checked, export
from torch import nn

from rewrite_engine import optimize

pytest.importorskip("executorch")
pytest.importorskip("coremltools")

from benchmarks.suites.coreml import converted


def windows(m, x):
    """Attention within windows, written in rank 6."""
    y = x.view(2, 2, 3, 2, 3, 8).permute(0, 1, 3, 2, 4, 5).reshape(8, 9, 8)
    q, k, v = m.qkv(y).view(8, 9, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind()
    y = ((q @ k.mT).softmax(-1) @ v).transpose(1, 2).reshape(2, 2, 2, 3, 3, 8)
    return y.permute(0, 1, 3, 2, 4, 5).reshape(2, 6, 6, 8)


def pixel_shuffle(m, x):
    return x.view(2, 3, 2, 2, 4, 5).permute(0, 1, 4, 2, 5, 3).reshape(2, 3, 8, 10)


def six_axes(m, x):
    return x.view(2, 3, 4, 5, 2, 3).permute(5, 3, 1, 4, 2, 0).reshape(15, 48)


def channel_shuffle(m, x):
    y = torch.cat([x.relu(), x.sigmoid()], 1)
    return y.view(1, 2, 4, 3, 5).transpose(1, 2).reshape(1, 8, 3, 5)


def merged_patches(m, x):
    return torch.cat([x[:, i::2, j::2] for j in (0, 1) for i in (0, 1)], -1).mT.relu().mT


def softmax_between_permutes(m, x):
    return F.silu(x.permute(0, 2, 3, 1)).softmax(-1).permute(0, 3, 1, 2)


def moved_off_its_product(m, x):
    """The transpose is smaller before the repeat, but after it is only a flag of the product."""
    return x.repeat(1, 1, 4).mT @ x


def program_of(function, shape):
    x = torch.randn(shape)
    return export(Function(function, qkv=nn.Linear(8, 24)).eval(), x), x


def figures(function, shape, route="exported"):
    plain, _ = converted(program_of(function, shape)[0], route, rewrites=False)
    ours, report = converted(program_of(function, shape)[0], route, rewrites=True)
    assert ours["bytes"] <= plain["bytes"] and ours["partitions"] == plain["partitions"] == 1
    return (plain["transposes"], ours["transposes"]), (plain["ops"], ours["ops"]), report


@pytest.mark.parametrize(
    ("function", "shape", "route", "expected"),
    [
        (windows, (2, 6, 6, 8), "exported", (4, 4)),
        (pixel_shuffle, (2, 12, 4, 5), "exported", (1, 1)),
        (merged_patches, (2, 4, 6, 3), "exported", (0, 0)),
        (six_axes, (24, 30), "exported", (6, 2)),
        (softmax_between_permutes, (2, 3, 4, 5), "edge", (2, 0)),
    ],
)
def test_transposes_do_not_grow_and_rank_6_goes(function, shape, route, expected):
    transposes, _, report = figures(function, shape, route)
    assert transposes == expected
    assert [verdict.is_kept for verdict in report.target.verdicts] == [True]
    assert report.forbidden == []


def test_a_channel_shuffle_stays_one_interleaving_concat():
    transposes, (ops_before, ops_after), _ = figures(channel_shuffle, (1, 4, 3, 5))
    assert transposes == (0, 0) and ops_after == ops_before


def test_the_judge_undoes_what_the_prices_get_wrong():
    program, x = program_of(moved_off_its_product, (2, 3, 4))
    result = checked(program, x, target="coreml")
    assert "the rewrite was undone: by the judge, transposes 0 -> 1" in str(result.report)
    assert calls(result.model) == calls(program)


def test_a_model_that_converts_only_below_rank_6_is_brought_there():
    def function(m, x):
        return x.view(2, 3, 2, 2, 4, 5).relu().permute(0, 1, 4, 2, 5, 3).reshape(2, 3, 8, 10)

    program, x = program_of(function, (2, 12, 4, 5))
    (verdict,) = checked(program, x, target="coreml").report.target.verdicts
    assert verdict.is_kept and "only as it is rewritten" in verdict.grounds


def test_the_judge_is_silent(capfd):
    program, _ = program_of(softmax_between_permutes, (2, 3, 4, 5))
    assert "judge" in optimize(program, target="coreml").report.seconds
    assert capfd.readouterr() == ("", "")
