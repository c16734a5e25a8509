"""Copies of a module that share its weights, so that nothing done to them reaches the caller."""

import collections
import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from . import fakes


def private_copies(
    changing: Iterable[torch.Tensor], tensors: Iterable[torch.Tensor]
) -> dict[int, torch.Tensor]:
    """Copies, by `id`, of the `tensors` in changing memory. They share it as the originals do."""
    storages = {fakes.storage_of(tensor) or id(tensor) for tensor in changing}
    copies: dict[int, torch.Tensor] = {}
    memo: dict[Any, Any] = {}
    for tensor in tensors if storages else ():
        if (fakes.storage_of(tensor) or id(tensor)) in storages and id(tensor) not in copies:
            with fakes.for_real():
                copied = copy.deepcopy(tensor.detach(), memo)
                if isinstance(tensor, nn.Parameter):
                    copied = nn.Parameter(copied, tensor.requires_grad)
            copies[id(tensor)] = copied
    return copies


def shell_of(module: nn.Module, copies: dict[int, Any], memo: dict[int, nn.Module]) -> nn.Module:
    """A copy of a module tree that holds the same tensors, but for those that have `copies`."""
    if id(module) in memo:
        return memo[id(module)]
    shell = memo[id(module)] = object.__new__(type(module))
    for name, value in vars(module).items():
        is_container = type(value) in (dict, collections.OrderedDict, set)
        vars(shell)[name] = value.copy() if is_container else copies.get(id(value), value)
    for tensors in (vars(shell)["_parameters"], vars(shell)["_buffers"]):
        tensors.update({name: copies[id(t)] for name, t in tensors.items() if id(t) in copies})
    for name, child in shell._modules.items():
        shell._modules[name] = None if child is None else shell_of(child, copies, memo)
    return shell
