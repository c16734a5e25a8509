"""ExecuTorch's own two routes to a `.pte`: as it comes, and with the passes that it recommends."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.utils.configs import get_transform_passes
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from executorch.exir.passes.constant_prop_pass import constant_prop_pass
from torch.export import ExportedProgram

from benchmarks import models

ROUTES = ("plain", "tuned")


class _PropagateConstants(ExportedProgramPassBase):
    def call(self, program: ExportedProgram) -> Any:
        return ExportedProgramPassResult(constant_prop_pass(program), True)


def partitioners(target: str) -> list[Any]:
    return [XnnpackPartitioner()] if target == "xnnpack" else []


def pte_path(name: str, target: str, route: str) -> Path:
    recipe = models.cache_path(name, f"{target}-{route}-{version('executorch')}")
    return recipe.with_suffix(".pte")


def cached_pte(name: str, target: str, route: str, example: models.Example) -> bytes:
    """Lowered once, since that takes far longer than anything that is measured."""
    path = pte_path(name, target, route)
    if not path.exists():
        passes = [*get_transform_passes(), _PropagateConstants()] if route == "tuned" else []
        program = torch.export.export(*example)
        lowered = to_edge_transform_and_lower(program, passes, partitioners(target))
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_bytes(lowered.to_executorch().buffer)
        partial.replace(path)
    return path.read_bytes()
