"""ExecuTorch's permute passes, in three pipelines, set up to their best advantage."""

from collections.abc import Callable
from functools import cache
from typing import Any

import executorch.backends.transforms.channels_last_ops  # noqa: F401
import torch
from executorch.backends.transforms.canonicalize_view_copy_permute_pass import (
    CanonicalizeViewCopyPermutePass,
)
from executorch.backends.transforms.fuse_view_copy import FuseViewCopyTransform
from executorch.backends.transforms.propagate_view_copy_permute_pass import (
    PropagateViewCopyPermuteDownPass,
    PropagateViewCopyPermuteUpPass,
)
from executorch.backends.transforms.remove_permutes_around_elementwise_ops import (
    RemovePermutesAroundElementwiseOps,
)
from executorch.exir.dialects._ops import ops as exir_ops
from torch import fx
from torch.export import ExportedProgram

_EDGE = exir_ops.edge


def prepare(program: ExportedProgram, pipeline: str) -> Callable[[], fx.GraphModule]:
    """Do what is not timed, in place, and return the call that is."""
    module = program.graph_module
    for node in list(module.graph.nodes):
        if node.target == _EDGE.channels_last.permute_copy.default:
            node.target = _EDGE.aten.permute_copy.default
        elif node.target == _EDGE.aten.clone.default:
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)
    module.recompile()
    passes = [step for stage in _PIPELINES[pipeline] for step in stage(program)]

    def apply() -> fx.GraphModule:
        result = module
        for step in passes:
            result = step(result).graph_module
        return result

    return apply


def _remove(program: ExportedProgram) -> list[Any]:
    targets = {node.target for node in program.graph.nodes if node.op == "call_function"}
    return [
        CanonicalizeViewCopyPermutePass(),
        RemovePermutesAroundElementwiseOps(set(filter(_is_pointwise, targets))),
        CanonicalizeViewCopyPermutePass(),
    ]


def _propagate(program: ExportedProgram) -> list[Any]:
    return [
        FuseViewCopyTransform(),
        PropagateViewCopyPermuteDownPass(exported_program=program),
        PropagateViewCopyPermuteUpPass(exported_program=program),
        CanonicalizeViewCopyPermutePass(),
        FuseViewCopyTransform(),
    ]


@cache
def _is_pointwise(target: Any) -> bool:
    return torch.Tag.pointwise in getattr(getattr(target, "_op", None), "tags", ())


_PIPELINES = {
    "remove": (_remove,),
    "propagate": (_propagate,),
    "both": (_remove, _propagate, _remove),
}
