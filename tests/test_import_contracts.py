"""Each contract that `make lint` holds the imports to can be broken."""

import re
import shutil
from pathlib import Path

import pytest
from processes import python

pytest.importorskip("importlinter")

ROOT = Path(__file__).parent.parent
LINT = "from importlinter.cli import lint_imports_command; lint_imports_command()"
STAGES = "A stage imports only earlier stages"
RULES = "Rules import no torch and no frontend"


@pytest.mark.parametrize(
    ("file", "imported", "contract"),
    [
        ("rewrite_engine/search/stray.py", "rewrite_engine.extract", STAGES),
        ("rewrite_engine/layouts/stray.py", "rewrite_engine.language", STAGES),
        ("rewrite_engine/report/stray.py", "rewrite_engine.frontends.pytorch.ops", STAGES),
        ("rewrite_engine/report/stray.py", "rewrite_engine.rules", STAGES),
        ("rewrite_engine/stray.py", "os", STAGES),
        ("rewrite_engine/api/stray.py", "torch.fx", "The engine imports no torch"),
        ("rewrite_engine/extract/stray.py", "egglog.bindings", "Only the search imports egglog"),
        ("frontends/onnx/stray.py", "frontends.pytorch.ops", "The ONNX frontend imports no torch"),
        ("frontends/onnx/certify/stray.py", "rewrite_engine.extract.costs", "The checker imports"),
        ("rewrite_engine/checker/stray.py", "rewrite_engine.layouts", STAGES),
        ("rules/core/stray.py", "torch", RULES),
        ("rules/core/stray.py", "rewrite_engine.frontends.executorch", RULES),
        ("frontends/pytorch/ops/stray.py", "frontends.pytorch.emit", "The PyTorch frontend goes"),
    ],
)
def test_an_import_the_wrong_way_breaks_its_contract(file, imported, contract, tmp_path):
    for folder in ("rewrite_engine", "rules", "frontends"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.pyc"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / file).write_text(f"import {imported}\n")
    done = python("-c", LINT, "--no-cache", cwd=tmp_path)
    (broken,) = re.findall(r"^(.*) BROKEN", done.stdout, re.MULTILINE)
    assert broken.startswith(contract)
    assert done.returncode == 1
