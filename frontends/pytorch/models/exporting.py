"""Exporting an `nn.Module`, so that the program takes what the module took."""

import contextlib
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from rewrite_engine.errors import ModelError, first_line

from .inputs import Inputs

_CONTIGUOUS = torch.ops.aten.contiguous.default


def export(module: nn.Module, examples: Inputs | None) -> ExportedProgram:
    if examples is None:
        raise ModelError(f"{type(module).__name__} is an nn.Module, so it needs example inputs")
    # What was made in inference mode can be written only there.
    is_frozen = any(t.is_inference() for t in (*module.parameters(), *module.buffers()))
    try:
        with torch.inference_mode() if is_frozen else contextlib.nullcontext():
            return _keeping_contiguous(module, examples) or _exported(module, examples)
    except Exception as error:
        message = f"{type(module).__name__} cannot be exported with these example inputs"
        raise ModelError(f"{message}: {first_line(error)}") from error


def _exported(module: nn.Module, examples: Inputs) -> ExportedProgram:
    # Export takes one tensor that is passed twice for one input.
    args, kwargs = pytree.tree_map_only(torch.Tensor, _own_tensor, tuple(examples))
    return torch.export.export(module, args, kwargs)


def _own_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _keeping_contiguous(module: nn.Module, examples: Inputs) -> ExportedProgram | None:
    """`None` if the module counts on `contiguous` giving the very same tensor, as `t_` may."""
    try:
        with _KeepingContiguous() as mode:
            program = _exported(module, examples)
    except Exception:
        if mode.has_added:
            return None
        raise
    tags = [tag for node in program.graph.nodes for tag in getattr(node.target, "tags", ())]
    return None if mode.has_added and torch.Tag.inplace_view in tags else program


class _KeepingContiguous(TorchFunctionMode):
    """Export records no `contiguous` of a tensor that already is, though the next may not be."""

    has_added = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.Tensor.contiguous, _CONTIGUOUS) and args[0].is_contiguous(**kwargs):
            self.has_added = True
            # Export follows tensors by identity, so a copy that may be made needs one of its own.
            return _CONTIGUOUS(torch.ops.aten.alias.default(args[0]), **kwargs)
        return func(*args, **kwargs)
