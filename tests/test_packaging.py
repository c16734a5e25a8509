"""The package as it is installed, away from the checkout."""

import os
import shutil
import site
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parent.parent
_FOLDERS = {"rewrite_engine", "rules", "frontends", "benchmarks", "docs", "tests"}
_FOLDERS |= {"editors", "examples"}
_NOT_SOURCE = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
PIP_INSTALL = (
    *(sys.executable, "-m", "pip", "--disable-pip-version-check", "install"),
    *("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"),
)


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_checkout(source):
    source.mkdir()
    for entry in ROOT.iterdir():
        if entry.name in _FOLDERS:
            shutil.copytree(entry, source / entry.name, ignore=_NOT_SOURCE)
        elif entry.is_file() and not entry.name.startswith("."):
            shutil.copy(entry, source)


def build(source, *options):
    dist = source.parent / "dist"
    command = sys.executable, "-m", "build", "--no-isolation", *options
    call(*command, "--outdir", dist, source, cwd=source.parent)
    return dist


def without_checkout(folder):
    """For Python with -S, which reads no .pth file and so sees no editable install."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), *site.getsitepackages()])}


def as_wheel(source):
    """Built from the source distribution, which must therefore be whole too."""
    dist = build(source)
    (wheel,) = dist.glob("*.whl")
    return wheel


def as_git_url(source):
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Source"]):
        call(*git, *arguments, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.fixture(
    scope="module",
    params=[as_wheel, pytest.param(as_git_url, marks=pytest.mark.long)],
    ids=["wheel", "git"],
)
def installed(request, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("packaging")
    source, target = scratch / "source", scratch / "installed"
    copy_checkout(source)
    with pytest.MonkeyPatch.context() as patch:
        # Under a git hook, these would point the commands at the checkout's own repository.
        for name in [name for name in os.environ if name.startswith("GIT_")]:
            patch.delenv(name)
        call(*PIP_INSTALL, "--target", target, request.param(source), cwd=scratch)
    source.rename(scratch / "moved")
    return target


def files_under(folder):
    return {
        Path(parent, name).relative_to(folder)
        for parent, _, names in os.walk(folder)
        for name in names
        if Path(parent).name != "__pycache__" and not name.startswith(".")
    }


def test_the_demo_runs(installed, tmp_path):
    script = installed / "bin" / "rewrite-engine"
    output = call(
        sys.executable, "-S", script, "demo", env=without_checkout(installed), cwd=tmp_path
    )
    assert "fuse_permutes" in output
    assert "largest difference in outputs" in output


def test_torch_compile_finds_the_back_end(installed, tmp_path):
    script = (
        "import torch, rewrite_engine; x = torch.randn(2, 3);"
        "compiled = torch.compile(lambda x: x.t().relu().t(), backend='rewrite_engine');"
        "print(torch.equal(compiled(x), x.relu()), rewrite_engine.frontends.dynamo.__file__)"
    )
    output = call(sys.executable, "-S", "-c", script, env=without_checkout(installed), cwd=tmp_path)
    assert output.startswith(f"True {installed}")


def test_every_file_is_shipped(installed):
    shipped = files_under(installed / "rewrite_engine")
    source = installed.parent / "moved"
    beside = {name / file for name in ("rules", "frontends") for file in files_under(source / name)}
    assert shipped == files_under(source / "rewrite_engine") | beside
    assert {Path("py.typed"), Path("rules/aten/layout.rules")} <= shipped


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
        ("pygments.lexers", "rules"),
        ("torch_dynamo_backends", "rewrite_engine"),
    }


@pytest.mark.long
def test_the_source_distribution_runs_its_tests(tmp_path):
    copy_checkout(source := tmp_path / "source")
    expected = files_under(source)
    (sdist,) = build(source, "--sdist").iterdir()
    shutil.unpack_archive(sdist, tmp_path / "unpacked")
    (unpacked,) = (tmp_path / "unpacked").iterdir()
    assert expected - files_under(unpacked) == set()
    tests = "tests/report/test_report.py", "tests/test_docs.py::test_links_lead_to_files"
    # As `make test` does: only an install makes `rules` and `frontends` part of the package.
    call(*PIP_INSTALL, "--target", tmp_path / "site", "--editable", unpacked)
    script = f"import site, sys, pytest; site.addsitedir({str(tmp_path / 'site')!r}); "
    command = sys.executable, "-S", "-c", script + "sys.exit(pytest.main())", *tests
    assert " passed" in call(*command, env=without_checkout(tmp_path / "site"), cwd=unpacked)


def test_the_requirements_for_onnx_alone_are_all_but_torch():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {*project["dependencies"], *project["optional-dependencies"]["onnx"]}
    listed = (ROOT / "requirements-onnx.txt").read_text().splitlines()[1:]
    assert [Requirement(line).name for line in declared.difference(listed)] == ["torch"]
    assert declared.issuperset(listed)


def test_the_lowest_versions_tested_are_the_lowest_declared():
    def versions(lines, operators):
        return {
            requirement.name: Version(clause.version)
            for requirement in map(Requirement, lines)
            for clause in requirement.specifier
            if clause.operator in operators
        }

    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    lines = (ROOT / "constraints-lowest.txt").read_text().splitlines()
    tested = versions([line for line in lines if not line.startswith("#")], ("==", "==="))
    assert tested == versions(declared, (">=",))
    assert len(tested) == len(declared)
