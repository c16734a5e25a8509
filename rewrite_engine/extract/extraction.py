"""From a saturated e-graph to the cheapest graph in it."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from rewrite_engine.extract.problem import Option, Problem, components
from rewrite_engine.extract.solve import Extraction, solve
from rewrite_engine.ir.terms import Graph, Node, Signature, record
from rewrite_engine.search.saturation import Saturated

_BIAS_SHARE = 2.0**-16
"""A unit of bias, as a share of the smallest real cost."""
_NEW = 1.25
"""Of two equal choices, the one that the graph came with wins."""
_UNSTORED = 64.0
"""A costly conversion of a constant that folding cannot do is put off to the stored tensor."""


class Extracted(NamedTuple):
    graph: Graph
    """The very graph that was saturated, if none is better."""
    is_optimal: bool
    gap: float
    ran_out_of_time: bool


def extract(
    saturated: Saturated,
    cost: Callable[[Signature], float],
    conversions: Collection[str],
    rank_limit: int,
    deadline: float,
) -> Extracted:
    problem = _pose(saturated, cost, conversions, rank_limit)
    extraction = solve(problem, deadline)
    before = _totals(problem, saturated.given)
    if extraction.cost >= before[0] and extraction.is_optimal:
        extraction = _without_idle_moves(problem, extraction, deadline)
    gap = 1 - extraction.bound / extraction.cost if extraction.cost else 0.0
    is_better = _totals(problem, extraction.choice.values()) < before
    graph = _rebuild(saturated, problem, extraction) if is_better else saturated.graph
    return Extracted(graph, extraction.is_optimal, gap, extraction.ran_out_of_time)


def _totals(problem: Problem, indices: Collection[int]) -> tuple[float, float]:
    options = [problem.options[index] for index in indices]
    return math.fsum([o.cost for o in options]), math.fsum([o.bias for o in options])


def _without_idle_moves(problem: Problem, extraction: Extraction, deadline: float) -> Extraction:
    """Where no cost is saved, costly conversions stay as they are, so that a second run is idle."""
    given = set(problem.given)
    moves = {i for i, o in enumerate(problem.options) if o.is_conversion and o.cost} - given
    if moves.isdisjoint(extraction.choice.values()):
        return extraction
    options = [
        o._replace(cost=math.inf) if i in moves else o for i, o in enumerate(problem.options)
    ]
    return solve(dataclasses.replace(problem, options=options), deadline)


def _pose(
    saturated: Saturated,
    cost: Callable[[Signature], float],
    conversions: Collection[str],
    rank_limit: int,
) -> Problem:
    signatures, nodes = saturated.signatures, saturated.nodes
    classes = 1 + max([node.eclass for node in nodes], default=0)
    converts = [s.op.name in conversions and len(s.operands) == 1 for s in signatures]
    costs = saturated.costs = list(map(cost, signatures))
    unit = _BIAS_SHARE * min((c for c in costs if 0 < c < math.inf), default=1.0)
    # A conversion on a narrower type is preferred even where it is free.
    biases = [
        unit * (4 + signature.type.dtype.itemsize if is_conversion else 1)
        for signature, is_conversion in zip(signatures, converts, strict=True)
    ]
    too_high = [
        (rank := len(s.type.shape)) > rank_limit and all(rank > len(t.shape) for t in s.operands)
        for s in signatures
    ]
    given_count = len(set(saturated.given))
    given_classes = {node.eclass for node in nodes[:given_count]}
    # Forbidden nodes stay possible where nothing else is, and any other cost weighs less.
    own_costs = (costs[nodes[index].signature] for index in saturated.given)
    penalty = 1e3 * max(sum(c for c in own_costs if c < math.inf), unit / _BIAS_SHARE)
    stored = _stored_classes(saturated, converts, classes)
    options = []
    for index, (number, children, eclass) in enumerate(nodes):
        price, bias = costs[number], biases[number]
        if converts[number] and signatures[number].type.constant:
            if stored[eclass]:
                bias = unit / 2
            elif cost(_at_run_time(signatures[number])):
                price = _UNSTORED * unit
        if index in saturated.replaced:
            price = penalty
        if index < given_count:
            price = min(price, penalty)
        else:
            bias *= _NEW
            if too_high[number] and eclass not in given_classes:
                price = math.inf
        options.append(record(Option, (eclass, children, price, bias, converts[number])))
    roots = [nodes[saturated.given[output]].eclass for output in saturated.graph.outputs]
    return Problem(options, classes, roots, saturated.given, unit)


def _at_run_time(signature: Signature) -> Signature:
    operands = tuple([type._replace(constant=False) for type in signature.operands])
    return Signature(signature.op, operands, signature.type._replace(constant=False))


def _stored_classes(saturated: Saturated, converts: list[bool], classes: int) -> list[bool]:
    """Whether each e-class is a layout of a constant that needs no computing."""
    results, operands, leaves = [], [], []
    for number, children, eclass in saturated.nodes:
        signature = saturated.signatures[number]
        if signature.type.constant:
            if converts[number]:
                results.append(eclass)
                operands.append(children[0])
            elif signature.type.stored:
                leaves.append(eclass)
    value = components(classes, results, operands, "weak")
    stored = {value[leaf] for leaf in leaves}
    return [number in stored for number in value]


def _rebuild(saturated: Saturated, problem: Problem, extraction: Extraction) -> Graph:
    """The chosen nodes, as nearly in the order of those they stand in for as can be."""
    choice, graph = extraction.choice, saturated.graph
    origins = _origins(saturated, problem, extraction)
    given_count = len(set(saturated.given))
    equals = {
        saturated.nodes[index].eclass: node.equals
        for node, index in zip(graph.nodes[::-1], saturated.given[::-1], strict=True)
    }
    positions: dict[int, int] = {}
    built: dict[object, int] = {}
    nodes: list[Node] = []
    # A new conversion has no place of its own: it comes just before its first reader.
    placed = [
        eclass
        for eclass, index in choice.items()
        if index < given_count or not problem.options[index].is_conversion
    ]
    pending = [*problem.roots, *sorted(placed, key=origins.__getitem__, reverse=True)]
    while pending:
        eclass = pending[-1]
        number, children, _ = saturated.nodes[choice[eclass]]
        inputs: Any = tuple(map(positions.get, children))
        if None in inputs:
            pending += [child for child in reversed(children) if child not in positions]
            continue
        if pending.pop() in positions:
            continue
        op, _, type = saturated.signatures[number]
        positions[eclass] = built.setdefault((op.identity(), inputs), len(nodes))
        if positions[eclass] == len(nodes):
            stood_for = graph.nodes[origins[eclass]]
            is_given = choice[eclass] < given_count
            rules = stood_for.rules if is_given else saturated.makers.get(number, ("",))
            nodes.append(Node(op, inputs, type, stood_for.origin, rules, equals.get(eclass)))
    return Graph(nodes, tuple([positions[root] for root in problem.roots]))


def _origins(saturated: Saturated, problem: Problem, extraction: Extraction) -> dict[int, int]:
    """For each chosen e-class, the node of the graph that it is or stands in for."""
    nodes, value = saturated.graph.nodes, extraction.value
    first_node: dict[int, int] = {}
    of_value = defaultdict(list)
    for position, index in enumerate(saturated.given):
        first_node.setdefault(index, position)
        of_value[value[saturated.nodes[index].eclass]].append(position)
    origins: dict[int, int] = {}
    pending = list(zip(problem.roots, saturated.graph.outputs, strict=True))
    while pending:
        eclass, reader = pending.pop()
        if eclass in origins:
            continue
        index = extraction.choice[eclass]
        if index in first_node:
            origin = first_node[index]
        else:
            name = saturated.signatures[saturated.nodes[index].signature].op.name
            own = of_value.get(value[eclass], [])
            candidates = own or [reader, *nodes[reader].inputs]
            fallback = own[0] if own and nodes[own[0]].inputs else reader
            origin = next((i for i in candidates if nodes[i].op.name == name), fallback)
        origins[eclass] = origin
        for child in problem.options[index].children:
            pending.append((child, origin))
    return origins
