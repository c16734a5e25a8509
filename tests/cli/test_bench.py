"""`rewrite-engine bench`, with the real runtime and the real Vela."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from rewrite_engine.cli.commands import app

X = torch.linspace(-1, 1, 3 * 16 * 16).view(1, 3, 16, 16)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    pytest.importorskip("executorch")
    monkeypatch.chdir(tmp_path)


def bench(model, *options):
    is_program = isinstance(model, torch.export.ExportedProgram)
    torch.export.save(model if is_program else torch.export.export(model.eval(), (X,)), "m.pt2")
    arguments = "bench", "m.pt2", "--seconds", "0", *options
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def row(text, name):
    return [float(n.replace(",", "")) for n in re.search(f"{name} +(.+)", text)[1].split()]


def test_it_shows_both_sides_and_what_is_left():
    layers = nn.Conv2d(3, 16, 3), nn.GroupNorm(2, 16), nn.Conv2d(16, 4, 1), nn.ELU()
    result = bench(nn.Sequential(*layers), "--target", "xnnpack")
    assert result.exit_code == 0, result.output
    assert row(result.stdout, "partitions") == [2, 1] and row(result.stdout, "ops outside") == [
        2,
        1,
    ]
    assert min(row(result.stdout, "ms a run")) > 0
    assert "1 x elu, outside the delegate" in result.stdout and "Convolution" in result.stdout
    assert result.stdout.endswith("times as fast on one thread; the outputs agree\n")
    assert "Timing both" in result.stderr


def test_other_outputs_fail_the_command():
    Path("wrong.rules").write_text("replace swap: tanh(x) => sigmoid(x)")
    result = bench(nn.Tanh(), "--target", "portable", "--rules", "wrong.rules")
    assert result.exit_code == 1 and "THE OUTPUTS DIFFER" in result.stdout


def test_where_stock_is_wrong_it_says_so():
    result = bench(nn.Sequential(nn.Conv2d(3, 4, 1), nn.Softmax(-1)))
    assert result.exit_code == 0 and "and stock ExecuTorch's do not" in result.stdout


def test_an_ethos_u_gets_velas_cycles():
    from executorch.backends.arm.ethosu import EthosUCompileSpec

    from benchmarks.peers.ethos import quantized

    model = nn.Sequential(nn.Conv2d(3, 12, 1), nn.PixelShuffle(2)).eval()
    result = bench(quantized(model, (X,), EthosUCompileSpec("ethos-u85-256")), "--target=ethos-u85")
    before, after = row(result.stdout, "cycles")
    assert result.exit_code == 0 and "by Vela" in result.stdout and 0 < after < before


class Unrunnable(nn.Module):
    def forward(self, x):
        return x.lgamma()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Tanh(), ["--target", "coreml"], "nothing that runs or times `coreml`"),
        (nn.Tanh(), ["--target", "xnpack"], "unknown target `xnpack`"),
        (nn.Tanh(), ["--seconds", "nan"], "--seconds must be"),
        (Unrunnable(), [], "m.pt2: stock ExecuTorch cannot lower and run it"),
    ],
)
def test_what_cannot_be_measured_is_refused_with_the_cause(model, options, message):
    result = bench(model, *options)
    assert (result.exit_code, result.stdout) == (1, "") and message in result.stderr


def test_a_model_without_examples_is_refused():
    program = torch.export.export(nn.Tanh(), (X,))
    program.example_inputs = None
    assert "saved without example inputs" in bench(program).stderr
