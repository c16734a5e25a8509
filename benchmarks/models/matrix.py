"""ExecuTorch's own matrix of small modules, read from a test file in its wheel."""

import copy
import importlib.util
import sys
from functools import cache
from pathlib import Path
from typing import Any

import torch

from benchmarks.models.architectures import Example

_FILE = "executorch/backends/transforms/test/test_to_contiguous_channels_last_pass.py"


@cache
def cases() -> dict[str, Any]:
    # By path, not by import: 1.6.0 does not ship the file, and may shadow a release that does.
    paths = [path for folder in sys.path if (path := Path(folder, _FILE)).exists()]
    if not paths:
        raise FileNotFoundError(f"{_FILE} is not installed; executorch 1.5.1 ships it")
    spec = importlib.util.spec_from_file_location("executorch_matrix", paths[0])
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        spec.loader.exec_module(module)
    return module.cases


def from_matrix(name: str) -> Example:
    case = cases()[name]
    return copy.deepcopy((case.module, case.inputs))
