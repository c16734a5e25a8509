"""Giving each node of a new program a place among the modules, as `unflatten` needs."""

import itertools
from typing import Any

from torch import fx

_KEY = "nn_module_stack"
_Stack = tuple[tuple[str, Any], ...]
"""The calls that a node is inside, from the outermost."""


def place_in_modules(graph: fx.Graph, old: fx.Graph, keeps_calls: bool) -> None:
    """`keeps_calls` says that some module's signature is preserved, so it must keep its nodes."""
    root = next((stack[:1] for stack in map(_stack, old.nodes) if stack), None)
    if root is None:
        return
    nodes = [node for node in graph.nodes if node.op in ("call_function", "get_attr")]
    for node in reversed(nodes) if keeps_calls else ():
        if user := next(filter(_stack, node.users), None):
            node.meta.setdefault(_KEY, dict(_stack(user)))
    placed = [-1, *(i for i, node in enumerate(nodes) if node.meta.get(_KEY)), len(nodes)]
    for before, after in itertools.pairwise(placed):
        if after > before + 1:
            # Back ends take a layer's nodes for its op, so a node joins none that it can avoid.
            previous = _stack(nodes[before]) if before >= 0 else root
            stack = _common(previous, _stack(nodes[after])) if after < len(nodes) else ()
            for node in nodes[before + 1 : after]:
                node.meta[_KEY] = dict(_outside_layers(stack or root))


def _outside_layers(stack: _Stack) -> _Stack:
    """Less an innermost layer of torch's own. The root must stay, so it loses only its class."""
    call, (path, kind) = stack[-1]
    if not str(kind).startswith("torch.nn.modules.") or ".container." in kind:
        return stack
    return stack[:-1] or ((call, (path, "torch.nn.modules.module.Module")),)


def _stack(node: fx.Node) -> _Stack:
    return () if node.op == "placeholder" else tuple((node.meta.get(_KEY) or {}).items())


def _common(a: _Stack, b: _Stack) -> _Stack:
    pairs = zip(a, b, strict=False)
    return a[: next((i for i, (x, y) in enumerate(pairs) if x != y), min(len(a), len(b)))]
