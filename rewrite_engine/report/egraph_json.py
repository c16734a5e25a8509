"""E-graphs in the egraph-serialize format, which other extractors and viewers read."""

import json
import math
from collections.abc import Sequence
from typing import Any

from rewrite_engine.ir.terms import OPAQUE, Op
from rewrite_engine.search.saturated import Saturated

FORBIDDEN_COST = 1e30
"""Stands for an infinite cost, which JSON cannot hold."""


def egraph_json(egraphs: Sequence[Saturated]) -> str:
    """All the e-graphs as one. They share nothing, and each id starts with its e-graph's number."""
    nodes: dict[str, dict[str, Any]] = {}
    roots: list[str] = []
    class_data: dict[str, dict[str, str]] = {}
    for number, egraph in enumerate(egraphs):
        # The format names a child by any one e-node of its e-class.
        members: dict[int, str] = {}
        # An e-class has many shapes. It is shown in the one that is returned, or else made.
        for position in (*egraph.graph.outputs, *range(len(egraph.given))):
            eclass = f"g{number}-c{egraph.given[position].eclass}"
            class_data.setdefault(eclass, {"type": str(egraph.graph.nodes[position].type)})
        for index, node in enumerate(egraph.nodes):
            members.setdefault(node.eclass, f"g{number}-n{index}")
        for index, node in enumerate(egraph.nodes):
            cost = egraph.cost(signature := egraph.signatures[node.signature])
            eclass = f"g{number}-c{node.eclass}"
            nodes[f"g{number}-n{index}"] = {
                "op": _label(signature.op),
                "children": [members[child] for child in node.children],
                "eclass": eclass,
                "cost": cost if math.isfinite(cost) else FORBIDDEN_COST,
                "subsumed": node in egraph.replaced,
            }
            if eclass not in class_data:
                class_data[eclass] = {"type": str(signature.type)}
        outputs = [egraph.given[output] for output in egraph.graph.outputs]
        roots += dict.fromkeys(f"g{number}-c{node.eclass}" for node in outputs)
    document = {"nodes": nodes, "root_eclasses": roots, "class_data": class_data}
    return json.dumps(document, allow_nan=False)


def _label(op: Op) -> str:
    """An opaque op has no parameters, so its last note tells it from the others."""
    if op.variant == OPAQUE and op.notes:
        return f"{op.name} {op.notes[-1]}"
    return repr(op)
