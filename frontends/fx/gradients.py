"""Which memory autograd keeps for the backward pass, so that nobody may write it until then."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from rewrite_engine.frontends.fx import fakes
from rewrite_engine.frontends.fx.calls import tensors_in
from rewrite_engine.frontends.fx.memory import Memory

Run = Callable[[fx.Node, dict[fx.Node, Any]], Any]
"""Calls a node on these fake operands."""


def is_saved(node: fx.Node, memory: Memory, run: Run) -> bool:
    """Whether the op that makes the node's memory, or one that reads it, saves it."""
    group = [memory.trail(node).home]
    if group[0].op.startswith("call") and _saves(group[0], group[0], memory, run):
        return True
    for member in group:
        for user in member.users:
            if member in memory.link(user).operands and memory.link(user).is_traced:
                group.append(user)
            elif user.op.startswith("call") and _saves(user, member, memory, run):
                return True
    return False


def _saves(call: fx.Node, subject: fx.Node, memory: Memory, run: Run) -> bool:
    """`subject` is an operand of the call, or the call itself for its result."""
    values = memory.graph.values
    if not tensors_in(values.get(call)):
        return False
    if call is subject and call not in memory.graph.calls and len(call.all_input_nodes) == 1:
        # One of several results.
        (whole,) = call.all_input_nodes
        if not torch.is_tensor(values[whole]) and whole.op.startswith("call"):
            return _saves(whole, whole, memory, run)
    saved: list[torch.Tensor] = []

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        saved.append(tensor)
        return tensor

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
        given = {
            source: pytree.tree_map_only(torch.Tensor, _tracked, values[source])
            for source in call.all_input_nodes
        }
        try:
            given[call] = run(call, given)
        except Exception:
            return True
    storages = set(map(fakes.storage_of, tensors_in(given[subject])))
    return any(fakes.storage_of(tensor) in storages for tensor in saved)


def _tracked(fake: torch.Tensor) -> torch.Tensor:
    """Like it, with a gradient, and no leaf, which could not be written in place."""
    if not (fake.is_floating_point() or fake.is_complex()):
        return fake
    return fake.detach().requires_grad_().clone()
