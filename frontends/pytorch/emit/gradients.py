"""Which memory autograd keeps for the backward pass, so that nobody may write it until then."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._C._autograd import CreationMeta, _get_creation_meta
from torch.utils import _pytree as pytree

from ..ops import fakes
from ..ops.calls import is_item, tensors_in
from .memory import Memory

Run = Callable[[fx.Node, dict[fx.Node, Any]], Any]
"""Calls a node on these fake operands."""


def is_writable(node: fx.Node, memory: Memory, run: Run, is_doubted: bool) -> bool:
    """Whether autograd lets a caller write the node: no op that makes or reads it saves it.

    If `is_doubted`, a call whose strides are not known is taken for a view, whatever its fake is.
    """
    return all(saves is False for saves in _verdicts(node, memory, run, is_doubted))


def is_surely_saved(node: fx.Node, memory: Memory, run: Run) -> bool:
    """On the traced strides."""
    return any(_verdicts(node, memory, run, is_doubted=False))


def _verdicts(node: fx.Node, memory: Memory, run: Run, is_doubted: bool) -> Iterator[bool | None]:
    """For each call around the node's memory, whether it saves that. `None` if it cannot run."""

    def viewed(view: fx.Node) -> list[fx.Node]:
        link = memory.link(view)
        is_view = link.is_traced if is_doubted else not memory.copies_when_traced(view)
        return link.operands if is_view else []

    while operands := viewed(node):
        if is_item(node, memory.graph.values):
            yield _is_locked(node, memory, run)
        node = operands[0]
    if node.op.startswith("call"):
        yield _saves(node, node, memory, run)
    group = [node]
    for member in group:
        for user in member.users:
            if member in viewed(user):
                group.append(user)
                if (call := memory.graph.calls.get(user)) and call.op._schema.is_mutable:
                    yield _saves(user, user, memory, run)
            elif user.op.startswith("call"):
                yield _saves(user, member, memory, run)


def _is_locked(item: fx.Node, memory: Memory, run: Run) -> bool | None:
    """Autograd forbids a write to one of the views of `split`, but not of `tensor_split`."""
    call = item.all_input_nodes[0]
    try:
        with torch.enable_grad():
            views = tensors_in(run(call, _operands(call, memory, {*call.all_input_nodes})))
        return any(_get_creation_meta(view) != CreationMeta.DEFAULT for view in views)
    except Exception:
        return None


def _saves(call: fx.Node, subject: fx.Node, memory: Memory, run: Run) -> bool | None:
    """`subject` is an operand of the call, or the call itself for its result."""
    values = memory.graph.values
    if not tensors_in(values.get(call)):
        return False
    if call is subject and is_item(call, values):
        return _saves(call.all_input_nodes[0], call.all_input_nodes[0], memory, run)
    operands = call.all_input_nodes
    verdict = _saves_if_tracked({*operands}, call, subject, memory, run)
    # The kernel may depend on which operands have gradients, as attention's does on its mask.
    if verdict is False and operands[1:]:
        return bool(_saves_if_tracked({operands[0]}, call, subject, memory, run))
    return verdict


def _saves_if_tracked(
    tracked: set[fx.Node], call: fx.Node, subject: fx.Node, memory: Memory, run: Run
) -> bool | None:
    saved: list[torch.Tensor] = []

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        saved.append(tensor)
        return tensor

    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
            given = _operands(call, memory, tracked)
            given[call] = run(call, given)
    except Exception:
        return None
    storages = set(map(fakes.storage_of, tensors_in(given[subject])))
    return any(fakes.storage_of(tensor) in storages for tensor in saved)


def _operands(call: fx.Node, memory: Memory, tracked: set[fx.Node]) -> dict[fx.Node, Any]:
    return {
        source: pytree.tree_map_only(
            torch.Tensor,
            partial(_like, has_gradient=source in tracked),
            memory.graph.values[source],
        )
        for source in call.all_input_nodes
    }


def _like(fake: Any, has_gradient: bool) -> Any:
    """No leaf, which could not be written in place."""
    if not (fake.is_floating_point() or fake.is_complex()):
        return fake
    with fakes.faking(fake.fake_mode):
        return fake.detach().requires_grad_(has_gradient).clone()
