"""What an `include` may ask of a model: the namespaces of its ops, and how it is quantised."""

from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from rewrite_engine.language.target import ARM_GROUPS, GROUPS

from ..lower.groups import is_marked
from ..ops import schemas

_QUANTIZED = ("quantized_decomposed", "torchao")


def traits(model: Any) -> set[str]:
    root = model.graph_module if isinstance(model, ExportedProgram) else model
    if not isinstance(root, fx.GraphModule):
        return set()
    graphs = [module.graph for module in root.modules() if isinstance(module, fx.GraphModule)]
    nodes = [node for graph in graphs for node in graph.nodes if node.op == "call_function"]
    ops = {target: schemas.unwrap(target) for target in {node.target for node in nodes}}
    namespaces = {op.namespace for op in ops.values() if op} - {"aten"}
    found = {f"{namespace}::" for namespace in namespaces}
    bounds = {node for node in nodes if (op := ops[node.target]) and op.namespace in _QUANTIZED}
    # Once other ops compute on their integers, a back end has taken the quantised groups apart.
    if bounds and not any(
        _is_integer(node) and not bounds.isdisjoint([*node.all_input_nodes, *node.users])
        for node in nodes
        if ops[node.target] and node not in bounds
    ):
        found |= {GROUPS, ARM_GROUPS} if any(map(is_marked, nodes)) else {GROUPS}
    return found


def _is_integer(node: fx.Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) in (torch.int8, torch.uint8)
