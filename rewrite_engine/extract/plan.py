"""The chosen forms with the conversions between them, and the graph that they make."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from rewrite_engine.extract.choices import Solution
from rewrite_engine.extract.conversions import Conversions
from rewrite_engine.extract.problem import NEW, Option, Problem
from rewrite_engine.ir.terms import SEARCH_NOTES, AxisNote, Graph, Node, Op

Plan = dict[int, Option]
"""For each layout that is computed, how. Operands come before their readers."""


def plan(problem: Problem, conversions: Conversions, solution: Solution) -> Plan | None:
    """`None` if some conversion cannot be had at the price that the solution took it for."""
    value = problem.value
    options: Plan = {}
    wanted: dict[int, dict[int, None]] = {}
    made: dict[int, list[Option]] = {}
    pending = list(problem.roots)
    for layout in pending:
        if (number := value[layout]) not in wanted:
            wanted[number] = {}
            made[number] = solution.forms.get(number) or problem.forms[number][:1]
            for form in made[number]:
                options.setdefault(form.layout, form)
                pending += form.operands
        wanted[number][layout] = None
    is_whole = True
    for number, layouts in wanted.items():
        if not options.keys() >= layouts.keys():
            sources = [form.layout for form in made[number]]
            steps = conversions.route(number, sources, sorted(layouts), solution.via)
            options.update({step.layout: step for step in steps or ()})
            is_whole &= steps is not None
    return _in_order(options, problem.roots) if is_whole else None


def _in_order(options: dict[int, Option], last: list[int]) -> Plan | None:
    """Those that the `last` need, taken from the end of that list. `None` if there is a cycle."""
    ordered: Plan = {}
    pending, opened = list(last), set()
    while pending:
        if (layout := pending[-1]) not in ordered:
            option = options[layout]
            if missing := [operand for operand in option.operands if operand not in ordered]:
                if layout in opened:
                    return None
                opened.add(layout)
                pending += reversed(missing)
                continue
            ordered[layout] = option
        pending.pop()
    return ordered


def as_graph(problem: Problem, chosen: Plan) -> Graph:
    """The nodes come as nearly in the order of those they stand in for as can be."""
    old, origins = problem.saturated.graph.nodes, _origins(problem, chosen)
    equals = {option.layout: old[option.position].equals for option in reversed(problem.given)}
    # A new conversion has no place of its own: it comes just before its first reader.
    placed = [
        layout
        for layout, option in chosen.items()
        if option.position != NEW or option.signature.op.name not in problem.conversions
    ]
    last = [*problem.roots, *sorted(placed, key=origins.__getitem__)[::-1]]
    positions: dict[int, int] = {}
    built: dict[object, int] = {}
    nodes: list[Node] = []
    for layout, option in (_in_order(chosen, last) or {}).items():
        op, _, type = option.signature
        inputs: Any = tuple(map(positions.__getitem__, option.operands))
        positions[layout] = built.setdefault((op.identity(), inputs), len(nodes))
        if positions[layout] == len(nodes):
            if type.constant and not all(nodes[index].type.constant for index in inputs):
                type = type._replace(constant=False, number=None)
            nodes.append(
                Node(
                    op, inputs, type, old[origins[layout]].origin, option.rules, equals.get(layout)
                )
            )
    return Graph(nodes, tuple(map(positions.__getitem__, problem.roots)))


def _origins(problem: Problem, chosen: Plan) -> dict[int, int]:
    """For each chosen layout, the node of the graph that it is or stands in for."""
    nodes, value = problem.saturated.graph.nodes, problem.value
    of_value = defaultdict(list)
    for position, option in enumerate(problem.given):
        of_value[value[option.layout]].append(position)
    # A node inherits its origin's metadata, which the notes stand for.
    noted = {_own_notes(node.op): position for position, node in enumerate(nodes) if node.op.notes}
    origins: dict[int, int] = {}
    readers = dict(zip(problem.roots, problem.saturated.graph.outputs, strict=True))
    for layout, option in reversed(chosen.items()):
        if (origin := option.position) == NEW:
            op, own, reader = option.signature.op, of_value.get(value[layout]), readers[layout]
            fallback = own[0] if own and nodes[own[0]].inputs else reader
            candidates = own or [reader, *nodes[reader].inputs]
            if (key := _own_notes(op))[1:] and key in noted:
                candidates = [i for i in candidates if _own_notes(nodes[i].op) == key]
                candidates.append(noted[key])
            origin = next((i for i in candidates if nodes[i].op.name == op.name), fallback)
        origins[layout] = origin
        for operand in option.operands:
            readers[operand] = origin
    return origins


def _own_notes(op: Op) -> tuple[Hashable, ...]:
    """Its name, and the notes that no rule adds or changes."""
    notes = [n for n in op.notes if n not in SEARCH_NOTES and type(n) is not AxisNote]
    return op.name, *notes
