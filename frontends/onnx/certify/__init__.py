"""ONNX models for the checker. It reads both as they stand, and runs neither."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import onnx_ir as ir

from rewrite_engine.checker.cases import Conditions, in_each_case
from rewrite_engine.checker.certificate import Certificate, Claims
from rewrite_engine.checker.comparison import Comparison, placements
from rewrite_engine.checker.ledger import Ledger
from rewrite_engine.checker.symbols import Symbols
from rewrite_engine.checker.tensors import permuted
from rewrite_engine.errors import VerificationError

from ..shapes.analysis import Analysis, transposed_rank
from ..shapes.inference import Inference
from .reading import Names, Reading, place_of
from .sizes import Sizes
from .weights import Recipe, Weights

_Orders = Mapping[int, tuple[int, ...]]


@dataclass
class Record:
    """What the engine says of a model that it wrote."""

    claims: Claims
    recipes: Sequence[Recipe]
    former_names: Names
    input_orders: _Orders = field(default_factory=dict)
    output_orders: _Orders = field(default_factory=dict)


def certify(old: ir.Model, new: ir.Model, record: Record, inference: Inference) -> Certificate:
    if _interface(old) != _interface(new):
        raise VerificationError("the result has other inputs, outputs, opsets or functions")
    given = Analysis(old, {}, inference)
    ranks = {place_of(value): transposed_rank(value) for value in given.facts}

    def told_rank(value: ir.Value) -> int:
        """The Transpose that told it may have gone."""
        graph, name = place = place_of(value)
        return ranks.get((graph, record.former_names.get(place, name))) or transposed_rank(value)

    made = Analysis(new, {}, inference, told_rank)

    def check(symbols: Symbols, conditions: Conditions) -> Certificate:
        certificate, ledger = Certificate(), Ledger()
        shared = ledger, Sizes(symbols, inference.symbols), Weights(record.recipes, certificate)
        before, after = Reading(given, *shared), Reading(made, *shared)
        after.comparison = Comparison(before.side, after.side, record.claims, certificate, ledger)
        after.former_names = record.former_names
        try:
            _compare(before, after, after.comparison, record)
        except VerificationError:
            # Not those of a body or a function, which may never run.
            conditions.equations.extend(before.equations(old.graph))
            raise
        certificate.placements = partial(placements, after.values)
        return certificate

    return in_each_case(check)


def _compare(before: Reading, after: Reading, comparison: Comparison, record: Record) -> None:
    old, new = before.analysis.model, after.analysis.model
    called = [name for name, f in old.functions.items() if f.graph in before.analysis.opsets]
    for name in called:
        if new.functions[name].graph not in after.analysis.opsets:
            raise VerificationError(f"the result never calls the function `{name[1]}`")
    pairs = [(old.functions[name].graph, new.functions[name].graph) for name in called]
    for was, now in [(old.graph, new.graph), *pairs]:
        orders = (record.input_orders, record.output_orders) if was is old.graph else ({}, {})
        inputs = [before.given(value) for value in was.inputs]
        expected = before.read(was, inputs)
        found = after.read(now, _reordered(inputs, orders[0]))
        each = zip(now.outputs, found, was.outputs, _reordered(expected, orders[1]), strict=True)
        for value, *rest in each:
            comparison.require(f"output `{value.name}`", value, *rest)


def _reordered(values: Sequence[Any], orders: _Orders) -> list[Any]:
    return [permuted(x, orders[i]) if i in orders else x for i, x in enumerate(values)]


def _interface(model: ir.Model) -> Any:
    graph = model.graph
    functions = {
        name: (len(f.inputs), len(f.outputs), dict(f.opset_imports), repr([*f.attributes.values()]))
        for name, f in model.functions.items()
    }
    ends = [[(v.name, v.dtype) for v in own] for own in (graph.inputs, graph.outputs)]
    return ends, dict(model.opset_imports), functions
