"""The report counts all data that only moves, in the graph that is really returned."""

import pytest
import torch
import torch.nn.functional as F
from graphs import captured, op_names
from rule_helpers import write

from benchmarks.measure import run
from rewrite_engine import optimize


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight = torch.nn.Parameter(torch.randn(4, 4, 6))

    def forward(self, x):
        return self.function(x, self.weight)


def writes_a_part(x, _):
    blank = torch.zeros(4, 4, 6)
    blank[:2] = x[2:]
    return blank.flip(0)


X = torch.randn(4, 4, 6)
WHOLE = X.nbytes
# With the bytes moved, as a multiple of the input's.
CASES = {
    "arithmetic": (lambda x, _: x.sin().sum(0), 0),
    "permute": (lambda x, _: x.permute(2, 0, 1), 1),
    "slice": (lambda x, _: x[:, 2:], 0.5),
    "select": (lambda x, _: x[1], 0.25),
    "two slices": (lambda x, _: x[2:, :2], 0.75),
    "split": (lambda x, _: x.split(2), 1),
    "cat": (lambda x, w: torch.cat([x, w]), 2),
    "stack": (lambda x, w: torch.stack([x, w]), 2),
    "index": (lambda x, _: x[torch.arange(4).flip(0)], 1),
    "roll": (lambda x, _: x.roll(1, 0), 1),
    "flip": (lambda x, _: x.flip(0), 1),
    "pad": (lambda x, _: F.pad(x, (3, 3)), 2),
    "expand": (lambda x, _: x.expand(3, 4, 4, 6), 3),
    "repeat": (lambda x, _: x.repeat(2, 1, 1), 2),
    "pixel shuffle": (lambda x, _: F.pixel_shuffle(x, 2), 1),
    "channel shuffle": (lambda x, _: F.channel_shuffle(x, 2), 1),
    "clone": (lambda x, _: x.clone(), 1),
    "forced copy": (lambda x, _: x.to(torch.float32, copy=True), 1),
    "cast": (lambda x, _: x.to(torch.int32), 0),
    "idle": (lambda x, _: x.expand(1, 4, 4, 6).narrow(1, 0, 4).reshape(-1).contiguous(), 0),
    "reshape as a view": (lambda x, _: x.transpose(0, 1).reshape(4, 4, 2, 3), 1),
    "reshape as a copy": (lambda x, _: x.transpose(0, 1).reshape(-1), 2),
    "contiguous": (lambda x, _: x.transpose(0, 1).contiguous(), 2),
    "weights": (lambda x, w: x + w.flip(0).transpose(0, 1).as_strided((6,), (1,)), 0),
    "opaque": (lambda x, _: x.as_strided((4, 6), (24, 1)), 0.25),
}


@pytest.mark.parametrize("name", CASES)
def test_the_report_and_a_real_run_count_alike(name):
    function, share = CASES[name]
    program = torch.export.export(Model(function), (X,))
    result = optimize(program)
    assert result.report.before.moved_bytes == run(program, (X,))[1].moved_bytes == share * WHOLE
    assert result.report.after.moved_bytes == run(result.model, (X,))[1].moved_bytes


def test_memory_that_an_input_is_written_to_depends_on_it():
    report = optimize(Model(writes_a_part), X).report
    # Two slices and a copy of a half each, and the flip.
    assert report.before.moved_bytes == report.after.moved_bytes == 2.5 * WHOLE


def test_python_calls_count():
    traced = torch.fx.symbolic_trace(lambda x: (x[2:, :2], x[None, :, None], x.flip(0).chunk(2)[0]))
    report = optimize(traced, X).report
    assert report.before.moved_bytes == report.after.moved_bytes == 2.25 * WHOLE


def test_a_copy_that_is_put_back_counts():
    result = optimize(captured(lambda x: x.transpose(0, 1).clone().transpose(0, 1), X))
    assert op_names(result.model) == ["clone"]
    assert (result.report.after.permuted_bytes, result.report.after.moved_bytes) == (0, WHOLE)


def test_a_shuffle_that_becomes_a_cat_still_moves_its_data():
    def shuffle(a, b):
        return torch.cat([a.tril(), b.tril()], 1).view(4, 2, 4, 6).transpose(1, 2).reshape(4, 8, 6)

    result = optimize(captured(shuffle, X, X.clone()))
    fields = result.report.to_dict()["after"]
    assert (fields["permuted_bytes"], fields["moved_bytes"]) == (0, 2 * WHOLE)
    assert ["moved", "bytes", "2,304", "768"] in map(str.split, str(result.report).splitlines())
    assert "Moved bytes" in result.to_html()


def test_a_rule_file_adds_to_the_ops_that_move(tmp_path):
    program, rules = captured(torch.triu, X), write(tmp_path, "family moves_data = triu")
    assert optimize(program).report.after.moved_bytes == 0
    assert optimize(program, rules=["layout", rules]).report.after.moved_bytes == WHOLE
