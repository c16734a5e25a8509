"""The command line, as a user meets it."""

import io
import json
import os
import pickle
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export.pt2_archive._package import package_pt2
from typer.testing import CliRunner

from rewrite_engine.api import optimizing
from rewrite_engine.api.rule_sets import rule_set
from rewrite_engine.cli import terminal as cli_terminal
from rewrite_engine.cli.commands import app

ROOT = Path(__file__).parents[2]
OPTIMIZE = ("optimize", "model.pt2", "-o", "out.pt2")
X = torch.arange(24.0).reshape(2, 3, 4) / 24


class Biased(nn.Module):
    def __init__(self, last=torch.tanh):
        super().__init__()
        self.bias = nn.Parameter(torch.arange(24.0).reshape(4, 2, 3) / 100)
        self.last = last

    def forward(self, x):
        return self.last((x.permute(2, 0, 1) + self.bias).permute(1, 2, 0))


@pytest.fixture(scope="module")
def program():
    return torch.export.export(Biased(), (X,))


def saved(save, *args, **kwargs):
    buffer = io.BytesIO()
    save(*args, buffer, **kwargs)
    return buffer.getvalue()


@pytest.fixture(autouse=True)
def folder(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    torch.export.save(program, "model.pt2", extra_files={"labels.txt": "cat dog"})
    Path("out.pt2").write_bytes(b"old")
    Path("wrong.rules").write_text("replace swap: tanh(x) => sigmoid(x)\n")
    return tmp_path


def run(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def succeeds(*arguments):
    result = run(*arguments)
    assert result.exit_code == 0, result.output
    return result


def files():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def fails(*arguments, status=1):
    """The message of a command that must fail cleanly, and change no file."""
    before = files()
    result = run(*arguments)
    assert (result.exit_code, result.stdout) == (status, ""), result.output
    assert "Traceback" not in result.stderr
    assert files() == before
    return result.stderr


def python(*arguments):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_optimize_writes_everything_asked_for():
    result = succeeds(*OPTIMIZE, "--verify", "--report", "out.html", "--egraph", "out.json")
    assert re.search(r"^permutes +2 +0$", result.stdout, re.MULTILINE)
    assert result.stdout.endswith("both models agree; wrote out.pt2, out.html, out.json\n")
    assert result.stderr == ""
    extra = {"labels.txt": ""}
    optimized = torch.export.load("out.pt2", extra_files=extra)
    torch.testing.assert_close(optimized.module()(X), Biased()(X))
    assert extra == {"labels.txt": "cat dog"}
    assert "<html" in Path("out.html").read_text("utf-8")
    assert json.loads(Path("out.json").read_text("utf-8"))["nodes"]
    assert not list(Path().glob(".*"))


def test_the_output_cannot_pass_for_an_executorch_program():
    assert "RewritePass" in fails("optimize", "model.pt2", "-o", "model.pte")


def test_the_output_loads_without_this_package():
    succeeds(*OPTIMIZE)
    script = """
import sys, torch
sys.modules["rewrite_engine"] = None
old, new = torch.export.load("model.pt2"), torch.export.load("out.pt2")
assert "permute" not in str(new.graph)
args, _ = new.example_inputs
torch.testing.assert_close(new.module()(*args), old.module()(*args))
print("equal")
"""
    assert python("-c", script).stdout == "equal\n"


def test_help_does_not_import_torch():
    done = python("-X", "importtime", "-m", "rewrite_engine", "--help")
    for command in ("optimize", "demo", "rules", "check", "explain"):
        assert re.search(rf"^ +{command} ", done.stdout, re.MULTILINE)
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "egglog", "numpy"}


def test_json_is_all_that_stdout_holds(capfd):
    Path("chatty.py").write_text("import os\nprint('python')\nos.write(1, b'native')\n")
    app([*OPTIMIZE, "--json", "--import", "chatty.py"], standalone_mode=False)
    out, err = capfd.readouterr()
    assert json.loads(out)["after"]["permutes"] == 0
    assert "python" in err and "native" in err


@pytest.mark.parametrize(
    ("flag", "reason"),
    [
        ("--max-iterations", "iteration_limit"),
        ("--max-nodes", "node_limit"),
        ("--max-seconds", "time_limit"),
        ("--max-layouts", "layout_limit"),
    ],
)
def test_limits_are_flags(flag, reason):
    assert json.loads(succeeds(*OPTIMIZE, "--json", flag, "0").stdout)["stop_reason"] == reason


def test_constants_can_stay_unfolded():
    succeeds(*OPTIMIZE)
    assert "bias" not in torch.export.load("out.pt2").state_dict
    succeeds(*OPTIMIZE, "--no-fold-constants")
    assert list(torch.export.load("out.pt2").state_dict) == ["bias"]


def test_a_model_can_be_replaced_in_place():
    succeeds("optimize", "model.pt2", "-o", "./model.pt2")
    assert "permute" not in str(torch.export.load("model.pt2").graph)


def test_a_link_and_its_files_mode_survive():
    Path("out.pt2").chmod(0o640)
    Path("link.pt2").symlink_to("out.pt2")
    succeeds("optimize", "model.pt2", "-o", "link.pt2")
    assert Path("link.pt2").is_symlink()
    assert zipfile.is_zipfile("out.pt2")
    assert Path("out.pt2").stat().st_mode & 0o777 == 0o640


def test_a_mismatch_writes_nothing():
    message = fails(*OPTIMIZE, "--rules", "layout", "--rules", "wrong.rules", "--verify")
    assert "first value that differs: `tanh`" in message
    assert "rules behind it: swap" in message


def zipped(entries):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def edited(data, old, new):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return zipped({name: archive.read(name).replace(old, new) for name in archive.namelist()})


def two_programs(program):
    buffer = io.BytesIO()
    package_pt2(buffer, exported_programs={"a": program, "b": program})
    return buffer.getvalue()


WEIGHTS = Biased().bias.detach().numpy().tobytes()
BAD_MODELS = {
    "is empty": lambda good, program: b"",
    "truncated": lambda good, program: good[: len(good) // 2],
    "checksum": lambda good, program: good.replace(WEIGHTS, WEIGHTS[::-1]),
    "not a .pt2": lambda good, program: b"import torch\n",
    "state_dict": lambda good, program: saved(torch.save, Biased().state_dict()),
    "pickle": lambda good, program: pickle.dumps({"bias": 1}),
    "TorchScript": lambda good, program: zipped({"m/data.pkl": "", "m/constants.pkl": ""}),
    ".pte": lambda good, program: b"\x20\0\0\0ET12" + bytes(64),
    "no exported program": lambda good, program: zipped({"notes.txt": "hello"}),
    "2 programs": lambda good, program: two_programs(program),
    "JSONDecodeError": lambda good, program: edited(good, b'"graph_module"', b"?"),
    "op nobody.tanh.default is unknown": lambda good, _: edited(good, b"aten.tanh", b"nobody.tanh"),
}


@pytest.mark.parametrize("cause", BAD_MODELS)
def test_a_bad_model_file_is_named_with_its_cause(cause, program):
    Path("bad.pt2").write_bytes(BAD_MODELS[cause](Path("model.pt2").read_bytes(), program))
    message = fails("optimize", "bad.pt2", "-o", "out.pt2")
    assert message.startswith("error: cannot load bad.pt2: ")
    assert cause in message
    assert message.count("\n") == 1


def test_verifying_needs_example_inputs():
    program = torch.export.load("model.pt2")
    program.example_inputs = None
    torch.export.save(program, "model.pt2")
    assert "model.pt2: it was saved without example inputs" in fails(*OPTIMIZE, "--verify")
    succeeds(*OPTIMIZE)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("optimize absent.pt2 -o out.pt2", "cannot read absent.pt2: No such file"),
        ("optimize . -o out.pt2", "cannot read .: Is a directory"),
        ("explain absent.pt2 --rule silu", "cannot read absent.pt2"),
        ("explain model.pt2 --rule sillu", "sillu"),
        ("optimize model.pt2 -o out.pt2 --rules layuot", "`layuot`; did you mean `layout`"),
        ("optimize model.pt2 -o out.pt2 --rules absent.rules", "absent.rules: No such file"),
        ("optimize model.pt2 -o out.pt2 --rules model.pt2", "model.pt2:"),
        ("optimize model.pt2 -o out.pt2 --max-rank -1", "limit `rank`"),
        ("optimize model.pt2 -o out.pt2 --max-seconds nan", "limit `seconds`"),
        ("rules nothing", "unknown rule set `nothing`"),
        ("check absent.rules", "absent.rules"),
        ("rules --import not_a_module", "cannot import not_a_module: ModuleNotFoundError"),
        ("rules --import absent.py", "cannot import absent.py: FileNotFoundError"),
    ],
)
def test_a_bad_argument_is_named_with_its_cause(arguments, cause):
    assert cause in fails(*arguments.split())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("rule broken: tanh(x) =>> x", "bad.rules:1:"),
        ('include "bad.rules"', "cycle: bad.rules -> bad.rules"),
        ("rule deep: neg(x) => " + "neg(" * 5000 + "x" + ")" * 5000, "bad.rules:1:"),
        ("#" * 2**24, "bad.rules"),
        ("rule shape: tanh(x) => sum(x)", "rule shape"),
        ("cost tanh(x) = -1", "-1"),
    ],
    ids=["syntax", "cycle", "nesting", "size", "shape", "cost"],
)
def test_a_bad_rule_file_is_named_with_its_cause(text, cause):
    Path("bad.rules").write_text(text + "\n")
    assert cause in fails(*OPTIMIZE, "--rules", "bad.rules")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-o absent/out.pt2", "absent/out.pt2: there is no folder"),
        ("-o .", "it is a folder"),
        ("-o pipe", "pipe: it is not a regular file"),
        ("-o out.pt2/inner.pt2", "inner.pt2: Not a directory"),
        ("-o out.pt2 --report absent/out.html", "absent/out.html: there is no folder"),
        ("-o out.pt2 --report out.pt2", "also uses it"),
        ("-o out.pt2 --egraph model.pt2", "also uses it"),
        ("-o wrong.rules --rules wrong.rules", "also uses it"),
        pytest.param(
            "-o locked.pt2",
            "locked.pt2: it is read-only",
            marks=pytest.mark.skipif(os.geteuid() == 0, reason="root may write any file"),
        ),
    ],
)
def test_an_unwritable_output_is_found_before_the_work(flags, cause, monkeypatch):
    os.mkfifo("pipe")
    Path("locked.pt2").touch(0o444)
    monkeypatch.delattr(optimizing, "optimize")
    assert cause in fails("optimize", "model.pt2", *flags.split())


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (OSError(28, "No space left on device"), 1, "cannot write out.html: No space left"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_a_failure_while_writing_leaves_the_old_files(error, status, message, monkeypatch):
    synced = []

    def fail_on_the_second(descriptor):
        synced.append(descriptor)
        if len(synced) == 2:
            raise error

    monkeypatch.setattr(os, "fsync", fail_on_the_second)
    assert message in fails(*OPTIMIZE, "--report", "out.html", status=status)


def test_names_stay_plain_text():
    name = "[bold]x[/red]:smile:\x1b[2J.pt2"
    assert "[bold]x[/red]:smile:\\x1b[2J.pt2" in fails("optimize", name, "-o", "out.pt2")


def test_progress_shows_at_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with cli_terminal.working("Reading [/red].pt2") as step:
        step("Optimizing")
    assert "Reading [/red].pt2" in terminal.getvalue()
    assert "Optimizing" in terminal.getvalue()


def test_import_registers_functions_for_rules():
    Path("cli_functions.py").write_text(
        "from rewrite_engine import register\n"
        "@register\n"
        "def cli_is_tall(x):\n"
        "    raise ValueError('too short')\n"
    )
    Path("tall.rules").write_text("rule tall: tanh(x) => x  if cli_is_tall(x)\n")
    assert "cli_is_tall" in fails(*OPTIMIZE, "--rules", "tall.rules")
    message = fails(*OPTIMIZE, "--rules", "tall.rules", "--import", "cli_functions")
    assert all(part in message for part in ("rule tall", "`tanh`", "too short"))


def test_import_registers_custom_ops():
    Path("cli_ops.py").write_text(
        "import torch\n"
        "@torch.library.custom_op('cli_test::tanh', mutates_args=())\n"
        "def tanh(self: torch.Tensor) -> torch.Tensor:\n"
        "    return self.tanh().contiguous()\n"
        "tanh.register_fake(lambda self: self.new_empty(self.shape))\n"
    )
    model = Path("model.pt2")
    model.write_bytes(edited(model.read_bytes(), b"ops.aten.tanh", b"ops.cli_test.tanh"))
    assert "--import" in fails(*OPTIMIZE)
    succeeds(*OPTIMIZE, "--import", "cli_ops.py", "--verify")
    assert "cli_test.tanh" in str(torch.export.load("out.pt2").graph)


def test_rules_lists_each_rule_once_as_written():
    listed = re.findall(r"^  (?:rule|replace) (\w+):", succeeds("rules").stdout, re.MULTILINE)
    built_in = rule_set(["layout", "matmul", "kernels", "fusion", "finite"]).rules
    assert sorted(listed) == sorted({rule.name for rule in built_in})
    Path("mine.rules").write_text("# Why.\nrule twice:\n    neg(neg(x)) => x\n\nfixed relu\n")
    expected = "mine.rules: 1 rule\n\n  # Why.\n  rule twice:\n      neg(neg(x)) => x\n"
    assert succeeds("rules", "mine.rules").stdout == expected


def test_check_fails_on_a_wrong_rule_only():
    Path("right.rules").write_text("rule twice: neg(neg(x)) => x\n")
    succeeds("check", "right.rules")
    result = run("check", "wrong.rules")
    assert result.exit_code == 1
    assert "swap" in result.stdout


def test_explain_prints_the_explanation():
    from rewrite_engine.api.explaining import explain

    expected = explain(torch.export.load("model.pt2"), rule="swap", rules=["wrong.rules"])
    result = succeeds("explain", "model.pt2", "--rule", "swap", "--rules", "wrong.rules")
    assert result.stdout == f"{expected}\n"


def test_the_demo_cancels_most_permutes():
    output = succeeds("demo").stdout
    before, after = map(int, re.search(r"^permutes +(\d+) +(\d+)$", output, re.MULTILINE).groups())
    assert after * 4 <= before
    assert float(re.search(r"largest difference in outputs: (\S+)", output)[1]) < 1e-5
