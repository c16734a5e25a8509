"""Calling a model so that no trace of the call is left."""

import contextlib
import copy
import inspect
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx, nn
from torch.fx.graph import _PyTreeCodeGen
from torch.utils import _pytree as pytree

from ..models.inputs import Inputs

Copier = Callable[[torch.Tensor], torch.Tensor]


class Run(NamedTuple):
    """What a call returned, and what it left in its inputs and in the model."""

    outputs: list[Any]
    inputs: list[Any]
    state: dict[str, torch.Tensor]


def run(module: nn.Module, signature: fx.GraphModule, values: list[Any]) -> Run:
    """`values` are for the placeholders of `signature`, which is called as `module` is."""
    inputs, before = copied(values), tensors_of(module)
    args, kwargs = _as_call(signature, inputs)
    with isolated(module):
        outputs = pytree.tree_leaves(module(*args, **kwargs))
        after = tensors_of(module)
    # Most copies are of weights that did not change, and need not be kept.
    same = {n: old for n, old in before.items() if n in after and _is_unchanged(old, after[n])}
    return Run(outputs, inputs, after | same)


def copied(values: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), values)


def tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters, buffers, and tensors that are plain attributes."""
    return {
        f"{path}.{name}".lstrip("."): value
        for path, part in module.named_modules(remove_duplicate=False)
        for table in _tables(part)
        for name, value in table.items()
        if isinstance(value, torch.Tensor)
    }


@contextlib.contextmanager
def isolated(module: nn.Module) -> Iterator[Copier]:
    """Inside, the module holds copies of its tensors. All that a call can change is put back."""
    copy_of = _copier()
    saved = [(table, dict(table.items())) for part in module.modules() for table in _tables(part)]
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.random.fork_rng(devices=_accelerators()))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        # Without gradients, `nn.Transformer` takes a path that gives other values at padding.
        mha = torch.backends.mha
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        for table, entries in saved:
            stack.callback(_restore, table, entries)
            for name, value in entries.items():
                if isinstance(value, torch.Tensor):
                    table[name] = copy_of(value)
        yield copy_of


def _copier() -> Copier:
    """Tensors that share memory get copies that do."""
    copies: dict[int, torch.Tensor] = {}
    memo: dict[int, Any] = {}

    def copy_of(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = copy.deepcopy(tensor.detach(), memo)
        return copies[id(tensor)]

    return copy_of


def _tables(module: nn.Module) -> tuple[dict[str, Any], ...]:
    return vars(module), module._parameters, module._buffers


def _restore(table: dict[str, Any], entries: dict[str, Any]) -> None:
    for name in set(table.keys()) - set(entries):
        del table[name]
    for name, value in entries.items():
        table[name] = value


def _accelerators() -> list[int]:
    """Reading a device's random state would start the device, so only if that has been done."""
    backend = torch.get_device_module()
    is_started = getattr(backend, "is_initialized", lambda: backend is not torch.cpu)()
    return list(range(backend.device_count())) if is_started and backend is not torch.cpu else []


def _is_unchanged(old: torch.Tensor, new: torch.Tensor) -> bool:
    is_comparable = old.layout == new.layout == torch.strided and old.dtype == new.dtype
    return is_comparable and torch.equal(old, new)


def _as_call(module: fx.GraphModule, values: list[Any]) -> Inputs:
    codegen = module.graph._codegen
    if not isinstance(codegen, _PyTreeCodeGen):
        signature = inspect.signature(module.forward)
        bound = signature.bind_partial()
        bound.arguments.update(zip(signature.parameters, values, strict=True))
        return Inputs(bound.args, bound.kwargs)
    spec = codegen.pytree_info.in_spec
    tree = pytree.tree_unflatten(values, spec)
    has_keywords = spec.type is tuple and [c.type for c in spec.children()] == [tuple, dict]
    return Inputs(*tree) if has_keywords else Inputs(tuple(tree), {})
