"""An op means what its description says. Without one, nothing is taken for granted."""

import pytest
import torch
from graphs import captured
from optimizing import Function, calls, checked, export
from rule_helpers import run, write
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from rewrite_engine import optimize

aten = torch.ops.aten

TWINS = {
    "axes of the result": lambda x: [aten.select_backward(x[0, 0], [3, 3], d, 1) for d in (0, 1)],
    "an ordered list": lambda x: [torch.linalg.matrix_norm(x, -1, d) for d in ((1, 2), (2, 1))],
    "the broadcast shape": lambda x: [torch.linalg.vecdot(x[0], x, dim=d) for d in (0, 2)],
    "shifts by axis": lambda x: [x.roll((1, 2), d) for d in ((0, 1), (1, 0))],
    "the last axis halved": lambda x: [torch.fft.rfftn(x, dim=d) for d in ((0, 1), (1, 0))],
}


@pytest.mark.parametrize("kind", TWINS)
def test_calls_that_differ_in_their_axes_stay_apart(kind):
    x, model = torch.randn(3, 3, 3), Function(lambda _, x: TWINS[kind](x.mT.mT))
    result = optimize(model, x)
    assert result.report.after.permutes == 0
    assert_close(result.model(x), model(x))


def test_spellings_of_one_axis_merge_once_the_op_is_described(tmp_path):
    def function(x):
        return x.renorm(2, 1, 1.0) + x.renorm(2, -1, 1.0)

    described = ["layout", write(tmp_path, "op renorm(self: tensor, dim: axis)")]
    for rules, count in ((["layout"], 2), (described, 1)):
        assert (
            calls(optimize(captured(function, torch.randn(2, 3)), rules=rules).model).count(
                "renorm"
            )
            == count
        )


def test_a_pattern_counts_a_described_axis_from_either_end(tmp_path):
    path = write(tmp_path, "replace r: flip(flip(x, [-1]), [1]) => neg(neg(x))")
    assert run(path, lambda x: x.flip(1).flip(-1)).graph == "neg(neg(x))"


@pytest.mark.parametrize(
    "write_to",
    [
        lambda y: y.pow_(3),
        lambda y: y.float_power_(2) if y.dtype == torch.float64 else y.pow_(y.abs()).nan_to_num_(),
        lambda y: y.div_(2, rounding_mode="floor"),
        lambda y: y.clamp_(max=0.5).lerp_(y.cos(), 0.25),
        lambda y: y.abs_().polygamma_(2),
        lambda y: y.masked_fill_(y > 0, 1.5).round_(decimals=1),
    ],
)
def test_an_op_in_place_is_not_taken_for_its_namesake(write_to):
    x, model = torch.randn(2, 3), Function(lambda _, x: write_to(x.t() * 2).t())
    checked(export(model, x), x)


@pytest.mark.parametrize(
    "indices",
    [
        lambda: torch.randperm(3),
        lambda: torch.randint(3, (3,)),
        lambda: torch.tril_indices(2, 2)[0],
    ],
)
def test_an_op_may_have_a_default_dtype(indices):
    x, model = torch.randn(3, 2), Function(lambda _, x: x.t().relu().t()[indices()])
    assert "permute" not in calls(checked(export(model, x), x).model)


def test_a_custom_op_with_an_effect_runs_in_its_turn():
    log = []

    @torch.library.custom_op("meanings::note", mutates_args=())
    def note(x: torch.Tensor, word: str) -> list[torch.Tensor]:
        log.append(word)
        return [x.clone(), x.clone()]

    note.register_fake(lambda x, word: [x.clone(), x.clone()])
    note.register_effect(torch._library.effects.EffectType.ORDERED)

    def function(_, x):
        note(x, "unread")
        first, second = note(x.t().t(), "first")[0], note(x, "second")[1]
        return second.t().t() + first

    model = optimize(export(Function(function), torch.ones(2, 3))).model.module()
    log.clear()
    model(torch.ones(2, 3))
    assert log == ["unread", "first", "second"]


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.squeeze(),
        lambda x: x.squeeze((0, 1)).transpose(0, -1).relu().transpose(0, -1).sum(-1),
        lambda x: x[:2].mT.sin().mT.reshape(-1),
    ],
)
def test_a_dynamic_size_may_be_one_at_run_time(function, decompose):
    model, sizes = Function(lambda _, x: function(x.mT.relu().mT)), (({0: Dim.AUTO},),)
    program = export(model, torch.randn(4, 2, 3), dynamic_shapes=sizes, decompose=decompose)
    result = optimize(program)
    assert result.report.after.permutes < result.report.before.permutes
    for batch in (5, 1):
        x = torch.randn(batch, 2, 3)
        try:
            expected = program.module()(x)
        except (AssertionError, RuntimeError):
            assert batch == 1  # Export has frozen the size itself.
        else:
            assert_close(result.model.module()(x), expected)


def test_a_size_that_the_data_decide_is_not_frozen_by_tracing_on_real_tensors():
    def function(x):
        return x[x[:, 0] > 0].t().sin().t().contiguous().view(-1, 1, 3).squeeze(1).t().t()

    model = optimize(make_fx(function)(torch.tensor([[1.0, 2, 3], [-1, 2, 3], [1, 1, 1]]))).model
    assert_close(model(torch.ones(3, 3)), function(torch.ones(3, 3)))


@pytest.mark.parametrize(
    "function",
    [
        lambda z: torch.view_as_real(z.mH.contiguous()),
        lambda z: z.conj().imag.clone().view(torch.int32),
        lambda z: z.clone().conj(),
    ],
)
def test_a_lazy_conjugate_or_negation_is_still_resolved(function):
    z = torch.randn(2, 3, dtype=torch.complex64)
    model = Function(lambda _, z: function(z.t().t()))
    found = optimize(model, z).model(z)
    assert_close(found, model(z))
    assert found.data_ptr() != z.data_ptr()
