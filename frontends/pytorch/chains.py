"""Matching a chain of ops on a plain FX graph, from its last node backwards."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from rewrite_engine.language.steps import OpStep

from .ops.schemas import unwrap

ChainEntry = fx.Node | list[fx.Node] | None


def walk_back(
    node: fx.Node, steps: Iterable[OpStep], debug: bool = False
) -> tuple[fx.Node, list[ChainEntry]] | None:
    """Match `steps` in order, from `node` towards the graph's inputs.

    Returns the node that feeds the chain and one entry per step: the step's node, `None`
    if an optional step was skipped, or a list for a repeated step. Steps are greedy and
    never give a node back. Returns `None` if a step fails or the walk reaches an argument
    that is no node. With `debug`, prints what each step took, or why it took nothing.
    """
    entries: list[ChainEntry] = []
    here: object = node
    for number, step in enumerate(steps):
        if not isinstance(here, fx.Node):
            break
        taken: list[fx.Node] = []
        objection = None
        while isinstance(here, fx.Node) and (objection := _objection(step, here)) is None:
            taken.append(here)
            here = here.args[step.arg_index]
            if not step.repeat:
                break
        if debug:
            outcome = f"took {', '.join(map(str, taken))}" if taken else f"{here} {objection}"
            print(f"walk_back: step {number}: {outcome}")
        if step.repeat:
            entries.append(taken)
        elif taken:
            entries.append(taken[0])
        elif step.optional:
            entries.append(None)
        else:
            return None
    if isinstance(here, fx.Node):
        return here, entries
    if debug:
        print(f"walk_back: reached {here!r}, which is no node")
    return None


def _objection(step: OpStep, node: fx.Node) -> str | None:
    """Why the step refuses the node, or `None` if it accepts it."""
    if step.op is not None:
        if not _calls(node, step.op):
            return f"is {node.target}, expected {step.op}"
    elif step.predicate is None:
        return "cannot match a step with neither op nor predicate"
    elif not step.predicate(node):
        return "fails the predicate"
    if step.require_single_user and len(node.users) != 1:
        return f"has {len(node.users)} users, expected one"
    if not step.accepts_argument_count(len(node.args)):
        return (
            f"has {len(node.args)} positional arguments, "
            f"expected nargs={step.nargs} and arg_index={step.arg_index}"
        )
    if not step.accepts_keywords(node.kwargs):
        return f"has undeclared keywords {sorted(set(node.kwargs).difference(step.kwargs))}"
    return None


def _calls(node: fx.Node, op: Any) -> bool:
    if node.op == "call_method":
        return isinstance(op, str) and node.target == op
    if node.op != "call_function":
        return False
    target = unwrap(node.target) or node.target
    spellings = (target, _view_behind_copy(target))
    if isinstance(op, str):
        return any(op in _names(spelling) for spelling in spellings)
    return (unwrap(op) or op) in spellings


def _view_behind_copy(target: Any) -> Any:
    """`permute` for `permute_copy`. The tag leaves out look-alikes such as `index_copy`."""
    if not isinstance(target, OpOverload) or torch.Tag.view_copy not in target.tags:
        return target
    name = target.overloadpacket.__name__.removesuffix("_copy")
    return getattr(getattr(torch.ops.aten, name, None), target._overloadname, target)


def _names(target: Any) -> tuple[str, ...]:
    """The strings that name a target. Only ATen's ops may leave out their namespace."""
    if not isinstance(target, OpOverload):
        return (getattr(target, "__name__", ""),)
    qualified = (target._schema.name, f"{target._schema.name}.{target._overloadname}")
    return (*qualified, *(name.removeprefix("aten::") for name in qualified))
