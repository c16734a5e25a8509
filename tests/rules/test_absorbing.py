"""Weights take in a reordering, and ops that held their layout for no reason let it go."""

import pytest
import torch
import torch.nn.functional as F
from optimizing import Function, calls, checked, export, weight
from traffic import KERNELS, first, last, moved, rewritten, shuffle

from rewrite_engine import optimize

IMAGE = (2, 6, 5, 7)
STATISTICS = {"mean": (6,), "variance": torch.rand(6) + 1, "scale": (6,), "shift": (6,)}
ROWS = torch.tensor([3, -1, 0])


def per_channel(m, x):
    y = F.batch_norm(shuffle(x, 2), m.mean, m.variance, m.scale, m.shift)
    y = F.conv2d(F.prelu(y, m.scale), m.depthwise, m.shift, padding=1, groups=6)
    return shuffle(F.avg_pool2d(y, 2), 3)


def frames(m, clip):
    y = F.group_norm(F.conv1d(clip.transpose(0, 1).flatten(0, 1), m.w), 2)
    y = F.interpolate(F.max_pool1d(y, 2), scale_factor=2.0, mode="linear")
    return y.unflatten(0, clip.shape[1::-1]).transpose(0, 1)


def swapped_attention(m, q, k, v):
    return F.scaled_dot_product_attention(*[x.transpose(0, 1) for x in (q, k, v)]).transpose(0, 1)


NOTHING_LEFT = {
    "flatten": (lambda m, x: F.linear(last(x).flatten(1), m.w), [IMAGE], {"w": (4, 210)}),
    "unflatten": (
        lambda m, x: first(F.linear(x, m.w, m.b).view(2, 3, 4, 5)).relu(),
        [(2, 7)], {"w": (60, 7), "b": (60,)},
    ),
    "both sides": (
        lambda m, x: shuffle(F.conv2d(shuffle(x, 3), m.w, m.b), 2),
        [IMAGE], {"w": (8, 6, 2, 3), "b": (8,)},
    ),
    "transposed": (
        lambda m, x: shuffle(F.conv_transpose2d(shuffle(x, 2), m.w, m.b, (2, 1)), 4),
        [IMAGE], {"w": (6, 12, 2, 3), "b": (12,)},
    ),
    "rows and features": (
        lambda m, x: F.linear(shuffle(x, 2, -1).transpose(0, 1), m.w).transpose(0, 1),
        [(3, 4, 6)], {"w": (5, 6)},
    ),
    "between linears": (
        lambda m, x: F.linear(F.layer_norm(shuffle(F.linear(x, m.a), 2, -1), [6], m.s), m.b),
        [(3, 4)], {"a": (6, 4), "s": (6,), "b": (5, 6)},
    ),
    "per channel": (per_channel, [IMAGE], {**STATISTICS, "depthwise": (6, 1, 3, 3)}),
    "norm of three axes": (
        lambda m, x: first(F.layer_norm(last(x), [5, 7, 6], m.w, m.b)),
        [IMAGE], {"w": (5, 7, 6), "b": (5, 7, 6)},
    ),
    "three spatial axes": (
        lambda m, x: F.conv3d(x.movedim(2, 4), m.w, None, (1, 2, 1), (0, 1, 2)).movedim(4, 2),
        [(2, 3, 4, 5, 6)], {"w": (4, 3, 1, 2, 3)},
    ),
    "swapped pool": (
        lambda m, x: F.interpolate(F.max_pool2d(x.mT, (2, 3), (1, 2)), (5, 4)).mT, [IMAGE], {},
    ),
    "frames": (frames, [(3, 2, 4, 9)], {"w": (6, 4, 2)}),
    "channels-last copy": (
        lambda m, x: last((first(x).relu() + 1).double(memory_format=torch.channels_last)),
        [IMAGE], {},
    ),
}  # fmt: skip


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("name", NOTHING_LEFT)
def test_nothing_is_left_to_move(name, decompose):
    function, shapes, weights = NOTHING_LEFT[name]
    if decompose and name == "frames":
        pytest.skip("a linear resize is decomposed to gathers")
    assert moved(function, *shapes, weights=weights, decompose=decompose) == 0


@pytest.mark.parametrize(
    ("function", "shapes", "left"),
    [
        (swapped_attention, [(2, 3, 4, 5)] * 3, 0),
        (lambda m, a, b: torch.einsum("...ij,jk", a.mT, b.t()).mT, [(2, 4, 3), (5, 4)], 0),
        (lambda m, x: last(F.pixel_shuffle(first(x), 2)), [(2, 3, 5, 8)], 240),
        (lambda m, x: F.pixel_shuffle(F.pixel_unshuffle(x, 2).relu(), 2), [(2, 3, 4, 6)], 0),
        (lambda m, x: first(last(x)[:, ROWS]), [IMAGE], 2 * 6 * 3 * 7),
        (lambda m, x: first(last(x)[:, ROWS[:, None], ROWS]), [IMAGE], 2 * 6 * 3 * 3),
    ],
)
def test_ops_as_they_are_exported(function, shapes, left):
    assert moved(function, *shapes, decompose=False) == left


def test_a_pixel_shuffle_that_merges_with_nothing_stays():
    result, _, _ = rewritten(
        lambda m, x: F.pixel_shuffle(x.mT.mT, 2).relu(), (1, 8, 3, 5), decompose=False
    )
    assert calls(result.model) == ["pixel_shuffle", "relu"]


@pytest.mark.parametrize("look_up", [F.embedding, lambda ids, table: table[ids]])
def test_ids_are_permuted_and_not_what_they_pick(look_up):
    ids = torch.randint(9, (3, 5))
    found = moved(lambda m, i: look_up(i, m.w).transpose(0, 1), ids, weights={"w": (9, 16)})
    assert found == 15 * 16 + 15


@pytest.mark.parametrize(
    "options", [{"fold_constants": False}, {"weights": {"w": (4, 3, 1, 1)}, "groups": 2}]
)
def test_a_shuffle_stays_where_no_stored_weight_can_take_it(options):
    groups, options = options.pop("groups", 1), {"weights": {"w": (4, 6, 1, 1)}} | options
    found = moved(lambda m, x: F.conv2d(shuffle(x, 2), m.w, groups=groups), IMAGE, **options)
    assert found == 420


def test_a_maximum_that_may_train_keeps_the_order_of_its_ties():
    model = Function(lambda m, x: F.max_pool2d((x * m.w).mT, 2).mT, w=weight(1))
    assert calls(optimize(export(model, torch.ones(IMAGE))).model).count("mT") == 2


def test_a_channels_last_copy_before_a_convolution_stays():
    def function(m, x):
        return F.conv2d(x.mT.mT.contiguous(memory_format=torch.channels_last).relu(), m.w)

    x = torch.randn(IMAGE)
    model = checked(export(Function(function, w=torch.randn(4, 6, 2, 2)), x), x).model
    assert model.module()(x).is_contiguous(memory_format=torch.channels_last)


def test_a_channels_last_copy_goes_in_the_edge_dialect_too():
    exir = pytest.importorskip("executorch.exir")
    function, x = NOTHING_LEFT["channels-last copy"][0], torch.randn(IMAGE)
    edge = exir.to_edge(export(Function(function), x)).exported_program()
    assert calls(checked(edge, x).model) == ["relu", "add", "dim_order_ops"]


def test_a_linear_that_became_a_bmm_is_a_linear_again():
    result, program, _ = rewritten(
        lambda m, x: F.linear(x.transpose(0, 1), m.w).transpose(0, 1),
        (5, 3, 4),
        weights={"w": (6, 4)},
    )
    assert "bmm" in calls(program) and calls(result.model)[-3:] == ["view", "mm", "view"]


TWINS = {
    "linear": (
        lambda m, x: first(F.linear(last(F.conv2d(x, m.a)), m.b, m.c).relu()),
        [IMAGE], {"a": (4, 6, 2, 2), "b": (3, 4), "c": (3,)},
    ),
    "convolution": (lambda m, x: last(F.conv2d(first(x), m.w)), [IMAGE], {"w": (4, 7, 1, 1)}),
    "pool": (lambda m, x: last(F.avg_pool2d(first(x), 3, (2, 1), 1)), [IMAGE], {}),
    "pool of tokens": (lambda m, x: F.max_pool1d(x.mT, 2).mT, [(2, 9, 4)], {}),
    "adaptive pool": (lambda m, x: F.adaptive_avg_pool1d(x.mT, 4).mT, [(2, 9, 4)], {}),
    "global pool": (lambda m, x: F.adaptive_avg_pool2d(first(x), 1).flatten(1), [IMAGE], {}),
    "whole window": (lambda m, x: F.avg_pool2d(first(x), (6, 5)).flatten(1), [IMAGE], {}),
    "gate": (
        lambda m, x: torch.mul(*F.gelu(F.linear(x, m.w, m.b)).chunk(2, -1)),
        [(2, 9, 4)], {"w": (16, 4), "b": (16,)},
    ),
}  # fmt: skip


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("name", TWINS)
def test_a_twin_leaves_nothing_to_move(name, decompose):
    function, shapes, weights = TWINS[name]
    assert moved(function, *shapes, weights=weights, decompose=decompose, rules=KERNELS) == 0


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
def test_a_recurrent_layer_takes_its_batch_where_it_is(kind):
    def function(m, x):
        y, state = m.layer(x.transpose(0, 1))
        return y.transpose(0, 1).relu(), state

    layer = kind(4, 3, bidirectional=True).eval()
    found = moved(function, (2, 5, 4), weights={"layer": layer}, decompose=False, rules=KERNELS)
    assert found == 0
