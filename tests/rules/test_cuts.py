"""Slices, splits, concatenations and gathers merge; and rank comes down where it must."""

import pytest
import torch
import torch.nn.functional as F
from optimizing import assert_equivalent, calls
from rule_helpers import write
from traffic import KERNELS, first, last, moved, rank_limit, rewritten

SHAPE, SIZE = (2, 6, 6, 12), 864


def corners(x, stride):
    return [x[:, :, i::stride, j::stride] for j in range(stride) for i in range(stride)]


def turned(x, count):
    return torch.cat([x[:, count:], x[:, :count]], 1)


def windows(x):
    return x.view(2, 2, 3, 2, 3, 12).transpose(2, 3).reshape(8, 9, 12)


LEFT = {
    "split, cat": (lambda x: torch.cat(x.split([1, 2, 3], 1), 1), 0),
    "unbind, stack": (lambda x: torch.stack(x.unbind(2), 2), 0),
    "stack elsewhere": (lambda x: torch.stack(x.unbind(1), 3), SIZE),
    "some parts": (lambda x: torch.cat(x.chunk(3, 1)[1:], 1), SIZE * 2 // 3),
    "permuted parts": (lambda x: first(torch.cat([last(p) for p in x.chunk(2, 1)], 3)), 0),
    "corners": (lambda x: torch.cat(corners(x, 2), 1), SIZE),
    "nine corners": (lambda x: torch.cat(corners(x, 3), -1), SIZE),
    "interleaved": (lambda x: torch.stack([x[..., ::2], x[..., 1::2]], -1).flatten(-2), 0),
    "tiles": (lambda x: torch.cat([torch.cat(h.chunk(2, 3), 3) for h in x.chunk(3, 2)], 2), 0),
    # A view straight after it would need a copy, since a new cat's strides are not known.
    "cat of cat": (lambda x: torch.cat([x, torch.cat([x, x.cos()], 1)], 1).cumsum(1), 3 * SIZE),
    "part of cat": (lambda x: torch.cat([x.sin(), x.cos()], 1)[:, 6:], 0),
    "parts of cat": (lambda x: torch.cat([x, x.sin(), x.cos()], 2)[:, :, 6:], 2 * SIZE),
    "part of stack": (lambda x: torch.stack([x.sin(), x.cos()], 2)[:, :, 1], 0),
    "slice of slice": (lambda x: first(last(x[..., 1:])[:, :, 1::2]), SIZE * 5 // 12),
    "turned back": (lambda x: turned(turned(x, 2), 4), 0),
    "rolled back": (lambda x: x.roll((1, 2), (1, 2)).roll((-1, -2), (1, 2)), 0),
    "rolled twice": (lambda x: x.roll(1, 1).roll(2, 1), SIZE),
}


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("name", LEFT)
def test_what_is_left_to_move(name, decompose):
    function, left = LEFT[name]
    assert (
        moved(lambda m, x: function(x.tanh()).flatten().cumsum(0), SHAPE, decompose=decompose)
        == left
    )


@pytest.mark.parametrize("decompose", [False, True])
def test_a_roll_and_a_rearrangement_are_one_gather(decompose):
    def function(m, x):
        return windows(x.roll((-1, -2), (1, 2))).softmax(1)

    assert moved(function, SHAPE, decompose=decompose) == SIZE


def test_corners_join_for_any_batch():
    result, program, _ = rewritten(
        lambda m, x: torch.cat(corners(x, 2), 1).relu(),
        SHAPE,
        dynamic=({0: torch.export.Dim("n")},),
    )
    assert "slice" not in calls(result.model)
    assert_equivalent(result.model, program, torch.randn(5, *SHAPE[1:]))


def test_a_users_rule_sees_the_cuts_as_they_are_given(tmp_path):
    mine = write(tmp_path, "rule mine: cat([cat([x, x], d), x], d) => repeat(x, [3]) if d == 0")
    result, _, _ = rewritten(
        lambda m, x: torch.cat([torch.cat([x, x]), x]), (4,), rules=["layout", mine]
    )
    assert calls(result.model) == ["repeat"]


def test_a_product_that_is_read_whole_too_is_not_done_twice():
    def function(m, x):
        y = F.linear(x, m.w)
        return y.relu(), y[:, :32].sin()

    result, _, _ = rewritten(function, (50, 1), weights={"w": (64, 1)}, rules=KERNELS)
    assert calls(result.model).count("mm") == 1


def normalised_groups(m, x):
    y = x.view(2, 3, 2, 6, 12)
    return (y - y.mean((2, 3, 4), keepdim=True)).view(SHAPE)


HIGH = {
    "groups": normalised_groups,
    "softmax": lambda m, x: x.view(2, 3, 2, 6, 12).softmax(3).view(SHAPE),
    "six atoms": lambda m, x: x.view(2, 3, 2, 3, 4, 6).permute(5, 3, 1, 4, 2, 0).reshape(SHAPE),
    "heads": lambda m, x: torch.mul(*x.view(2, 6, 2, 3, 12).permute(2, 0, 3, 1, 4)).reshape(
        2, 18, 12
    ),
}


@pytest.mark.parametrize("rank", [3, 4])
@pytest.mark.parametrize("name", HIGH)
def test_rank_comes_down(name, rank):
    result, _, _ = rewritten(
        lambda m, x: HIGH[name](m, x).flatten(1).relu(), (2, 432), cost=rank_limit(rank)
    )
    values = [node.meta.get("val") for node in result.model.graph.nodes]
    assert max(value.dim() for value in values if torch.is_tensor(value)) <= rank
    assert not result.report.forbidden


def test_a_target_brings_it_down_too(tmp_path):
    target = write(tmp_path, 'target "NPU" (rank=4)')
    result, _, _ = rewritten(HIGH["six atoms"], SHAPE, target=target)
    assert calls(result.model).count("permute") > 1 and not result.report.forbidden
