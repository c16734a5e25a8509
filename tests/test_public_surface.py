"""What is promised to users. A name may be added here, but none may change or go."""

import inspect
import json
import re
from pathlib import Path

import torch
import typer
from graphs import captured, nchw

import rewrite_engine
from rewrite_engine.cli.commands import app
from rewrite_engine.frontends.executorch import RewritePass
from rewrite_engine.language.registry import FUNCTIONS, ROLES
from rewrite_engine.rules import SETS

ROOT = Path(__file__).parent.parent
PINNED = json.loads((ROOT / "tests" / "public_surface.json").read_text())


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def outline(value):
    if isinstance(value, dict):
        return {key: outline(item) for key, item in value.items()}
    return list(map(outline, value)) if isinstance(value, list) else type(value).__name__


def documented_functions():
    """Those in the tables of "Built-in functions". The other helpers of rule files may change."""
    manual = (ROOT / "docs" / "reference" / "rules.md").read_text(encoding="utf-8")
    section = manual.partition("### Built-in functions")[2].partition("\n### ")[0]
    cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    return sorted(re.findall(r"`(\w+)\(", " ".join(cells)))


def surface():
    public = {name: getattr(rewrite_engine, name) for name in rewrite_engine.__all__}
    errors = [n for n, v in public.items() if inspect.isclass(v) and issubclass(v, Exception)]
    received = ["Report", "Result", "Term", "TracedFunction", "Value"]
    called = {n: v for n, v in public.items() if n not in errors + received}
    report = rewrite_engine.optimize(captured(nchw, torch.randn(2, 3, 5, 4))).report
    fields = json.loads(report.to_json())
    fields["rules"] = fields["rules"]["fuse_permutes"]
    return {
        "errors": errors,
        "names": rewrite_engine.__all__,
        "signatures": {n: signature(v) for n, v in (called | {"RewritePass": RewritePass}).items()},
        "commands": {
            name: [flag for parameter in command.params for flag in parameter.opts]
            for name, command in typer.main.get_command(app).commands.items()
        },
        "report": outline(fields),
        "sets": list(SETS),
        "roles": sorted(ROLES),
        "functions": {name: signature(FUNCTIONS[name].function) for name in documented_functions()},
    }


def test_the_public_surface_is_the_pinned_one():
    assert surface() == PINNED


def test_every_error_is_a_rewrite_error():
    for name in PINNED["errors"]:
        assert issubclass(getattr(rewrite_engine, name), rewrite_engine.RewriteError)


def test_every_public_name_and_flag_is_in_the_manual():
    manual = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
    flags = [f for flags in PINNED["commands"].values() for f in flags if f.startswith("--")]
    assert [name for name in PINNED["names"] + flags if name not in manual] == []
