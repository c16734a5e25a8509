"""What an `include` may ask of a model: the namespaces of its ops, and how it is quantised."""

from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from rewrite_engine.language.target import GROUPS

from ..ops import schemas

_QUANTIZED = "quantized_decomposed"


def traits(model: Any) -> set[str]:
    root = model.graph_module if isinstance(model, ExportedProgram) else model
    if not isinstance(root, fx.GraphModule):
        return set()
    graphs = [module.graph for module in root.modules() if isinstance(module, fx.GraphModule)]
    nodes = [node for graph in graphs for node in graph.nodes if node.op == "call_function"]
    ops = {target: schemas.unwrap(target) for target in {node.target for node in nodes}}
    namespaces = {op.namespace for op in ops.values() if op} - {"aten"}
    found = {f"{namespace}::" for namespace in namespaces}
    # Once other ops compute on integers, a back end has taken the quantised groups apart.
    if _QUANTIZED in namespaces and not any(
        getattr(node.meta.get("val"), "dtype", None) in (torch.int8, torch.uint8)
        for node in nodes
        if (op := ops[node.target]) and op.namespace != _QUANTIZED
    ):
        found.add(GROUPS)
    return found
