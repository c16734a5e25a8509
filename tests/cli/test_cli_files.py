"""What the command line does to files, and what it says when its surroundings fail it."""

import os
import signal
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from processes import python
from test_cli import OPTIMIZE, fails, files, folder, program, succeeds  # noqa: F401
from torch.export.pt2_archive._package import load_pt2, package_pt2

from rewrite_engine.cli import commands

COMMANDS = [
    " ".join(OPTIMIZE),
    "demo",
    "rules",
    "check wrong.rules",
    "explain model.pt2 --rule swap --rules wrong.rules",
]


@pytest.fixture
def sources():
    Path("own_package").mkdir()
    Path("own_package/__init__.py").write_text("")
    Path("own_package/ops.py").write_text("import own_helper\n")
    Path("own_helper.py").write_text("")
    Path("own_late.py").write_text("")
    Path("own_ops.py").write_text(
        "from rewrite_engine import register\n"
        "@register\n"
        "def imports_late(x):\n"
        "    import own_late\n"
    )
    with zipfile.ZipFile("own.zip", "w") as archive:
        archive.writestr("own_zipped.py", "")
    sys.path.append(os.path.abspath("own.zip"))
    Path("outer.rules").write_text('include "wrong.rules"\n')
    Path("late.rules").write_text("rule late: tanh(x) => x  if imports_late(x)\n")
    os.link("own_helper.py", "hard")
    os.link("model.pt2", "twin")
    os.symlink("wrong.rules", "soft")
    yield
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    "flags",
    [
        "--import own_helper.py -o own_helper.py",
        "--import own_helper -o own_helper.py",
        "--import own_helper -o hard",
        "--import own_package.ops -o own_package/__init__.py",
        "--import own_package.ops -o out.pt2 --report own_helper.py",
        "--import own_zipped -o own.zip",
        "--import own_ops --rules late.rules -o own_late.py",
        "--rules outer.rules -o wrong.rules",
        "--rules outer.rules -o out.pt2 --egraph soft",
        "--rules soft -o wrong.rules",
        "-o out.pt2 --report twin",
    ],
)
def test_no_output_replaces_an_input(flags, sources):
    assert "also uses it" in fails("optimize", "model.pt2", *flags.split())


def entries(path):
    with zipfile.ZipFile(path) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def test_an_archive_keeps_its_programs_name_and_all_else_it_holds(program):  # noqa: F811
    package_pt2(
        "model.pt2",
        exported_programs={"encoder": program},
        extra_files={"notes/labels.txt": "cat dog"},
        executorch_files={"encoder.pte": b"\xff\0"},
    )
    with zipfile.ZipFile("model.pt2", "a") as archive:
        archive.writestr("model/data/weights/head.bin", b"\xfe")
    succeeds(*OPTIMIZE)
    before, after = entries("model.pt2"), entries("out.pt2")
    assert after.keys() == before.keys()
    for name in ("extra/notes/labels.txt", "data/executorch/encoder.pte", "data/weights/head.bin"):
        assert after[name] == before[name]
    assert "permute" not in str(load_pt2("out.pt2").exported_programs["encoder"].graph)


def test_an_archive_without_checksums_keeps_its_extra_files(program):  # noqa: F811
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.export.save(program, "model.pt2", extra_files={"labels.txt": "cat dog"})
    succeeds(*OPTIMIZE)
    assert entries("out.pt2")["extra/labels.txt"] == b"cat dog"


SIGNALLED = """
import os, signal, sys
import rewrite_engine.api.optimizing
from rewrite_engine.cli import commands

def signalled(function, number):
    return lambda *args, **kwargs: (os.kill(os.getpid(), number), function(*args, **kwargs))[1]

for home, name, number, handler in [
    (os, "fsync", signal.SIGTERM, signal.SIG_DFL),
    (os, "fsync", signal.SIGHUP, signal.SIG_DFL),
    (os, "close", signal.SIGTERM, signal.SIG_DFL),
    (sys.modules["rewrite_engine.search.database"].Database, "run", signal.SIGTERM, signal.SIG_DFL),
    (os, "fsync", signal.SIGHUP, signal.SIG_IGN),
]:
    if not os.fork():
        signal.signal(number, handler)
        setattr(home, name, signalled(getattr(home, name), number))
        commands.main()
    status = os.waitstatus_to_exitcode(os.wait()[1])
    print("ended:", status, os.path.getsize("out.pt2") == len("old"), flush=True)
"""


@pytest.mark.long
def test_a_signal_ends_a_run_and_leaves_no_temporary_file():
    Path("temporary").mkdir()
    before = files().keys()
    environment = {"TMPDIR": os.path.abspath("temporary")}
    done = python("-c", SIGNALLED, *OPTIMIZE, environment=environment)
    term, hang_up = (f"ended: {-number} True" for number in (signal.SIGTERM, signal.SIGHUP))
    endings = [line for line in done.stdout.splitlines() if line.startswith("ended:")]
    assert endings == [term, hang_up, term, term, "ended: 0 False"], done.stderr
    assert files().keys() == before
    # Torch keeps a cache there.
    assert [name for name in os.listdir("temporary") if "torchinductor" not in name] == []


@pytest.mark.parametrize("command", [*COMMANDS, "--help", "optimize --help"])
def test_a_full_disk_under_stdout_is_an_error(command, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["rewrite-engine", *command.split()])
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        with pytest.raises(SystemExit, match=r"^1$"):
            commands.main()
    assert capsys.readouterr().err == "error: cannot write to stdout: No space left on device\n"


def test_a_closed_pipe_or_stdout_is_an_error():
    reader, writer = os.pipe()
    os.close(reader)
    broken = python("-m", "rewrite_engine", "--help", stdout=writer)
    os.close(writer)
    assert (broken.returncode, broken.stderr) == (1, "error: cannot write to stdout: Broken pipe\n")
    shut = python("-m", "rewrite_engine", "demo", before=["sh", "-c", 'exec "$@" >&-', "sh"])
    assert (shut.returncode, shut.stderr) == (1, "error: cannot write to stdout: it is closed\n")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_deleted_working_folder_is_an_error(command):
    leave = "sh", "-c", 'mkdir gone && cd gone && rmdir ../gone && exec "$@"', "sh"
    done = python("-m", "rewrite_engine", *command.split(), before=leave)
    assert (done.returncode, done.stderr) == (1, "error: the working folder has been deleted\n")


def test_a_working_folder_deleted_during_the_work_is_an_error(monkeypatch):
    Path("own_remover.py").write_text("import os\nos.rmdir(os.getcwd())\n")
    arguments = "optimize", os.path.abspath("model.pt2"), "-o", "out.pt2"
    remover = os.path.abspath("own_remover.py")
    Path("gone").mkdir()
    monkeypatch.chdir("gone")
    assert "the working folder has been deleted" in fails(*arguments, "--import", remover)
