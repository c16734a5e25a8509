"""The package as it is installed, away from the checkout."""

import os
import shutil
import site
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
_NOT_SOURCE = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def as_wheel(source):
    """Built from the source distribution, which must therefore be whole too."""
    dist = source.parent / "dist"
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", dist, source, cwd=dist.parent)
    (wheel,) = dist.glob("*.whl")
    return wheel


def as_git_url(source):
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Source"]):
        call(*git, *arguments, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.fixture(scope="module", params=[as_wheel, as_git_url], ids=["wheel", "git"])
def installed(request, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("packaging")
    source, target = scratch / "source", scratch / "installed"
    source.mkdir()
    for entry in ROOT.iterdir():
        if entry.name in ("rewrite_engine", "rules", "frontends", "benchmarks", "tests"):
            shutil.copytree(entry, source / entry.name, symlinks=True, ignore=_NOT_SOURCE)
        elif entry.is_file() and not entry.name.startswith("."):
            shutil.copy(entry, source)
    with pytest.MonkeyPatch.context() as patch:
        # Under a git hook, these would point the commands at the checkout's own repository.
        for name in [name for name in os.environ if name.startswith("GIT_")]:
            patch.delenv(name)
        offline = "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"
        pip = sys.executable, "-m", "pip", "--disable-pip-version-check"
        call(*pip, "install", *offline, "--target", target, request.param(source), cwd=scratch)
    source.rename(scratch / "moved")
    return target


def files_under(folder):
    return {
        Path(parent, name).relative_to(folder)
        for parent, _, names in os.walk(folder, followlinks=True)
        for name in names
        if Path(parent).name != "__pycache__" and not name.startswith(".")
    }


def test_the_demo_runs(installed, tmp_path):
    # With -S no .pth file is read, and so an editable install of the checkout is out of sight.
    path = os.pathsep.join([str(installed), *site.getsitepackages()])
    script = installed / "bin" / "rewrite-engine"
    environment = {**os.environ, "PYTHONPATH": path}
    output = call(sys.executable, "-S", script, "demo", env=environment, cwd=tmp_path)
    assert "fuse_permutes" in output
    assert "largest difference in outputs" in output


def test_every_file_is_shipped(installed):
    shipped = files_under(installed / "rewrite_engine")
    assert shipped == files_under(installed.parent / "moved" / "rewrite_engine")
    assert {Path("py.typed"), Path("rules/layout.rules")} <= shipped


def test_there_is_one_import_name(installed):
    names = {entry.name for entry in installed.iterdir() if entry.suffix != ".dist-info"}
    assert names == {"rewrite_engine", "bin"}


def test_the_metadata_is_whole(installed):
    (distribution,) = metadata.distributions(path=[str(installed)])
    assert distribution.metadata["License-Expression"] == "MIT"
    assert distribution.read_text("licenses/LICENSE") == (ROOT / "LICENSE").read_text()
    assert {"executorch", "bench"} <= set(distribution.metadata.get_all("Provides-Extra"))
    assert {(entry.group, entry.name) for entry in distribution.entry_points} == {
        ("console_scripts", "rewrite-engine"),
        ("torch_dynamo_backends", "rewrite_engine"),
    }
