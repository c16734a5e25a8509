"""The engine's `Frontend` for an `onnx.ModelProto` or an `onnx_ir.Model`."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from rewrite_engine.checker.certificate import Certificate
from rewrite_engine.errors import ModelError, OptionError
from rewrite_engine.frontend import Claiming, Options, Outcome, Phase
from rewrite_engine.language.rule import RuleSet
from rewrite_engine.report.summary import Report

from . import reading
from .building import Names
from .certify import certify
from .examples import as_feed
from .graphs import graphs_of
from .lowering import Freed
from .ops.dialect import OnnxDialect
from .part import OnnxPart
from .records import Written
from .shapes.analysis import Analysis


class OnnxFrontend:
    def __init__(self, model: Any, options: Options) -> None:
        if not isinstance(model, reading.Model):
            kinds = "an `onnx.ModelProto` or an `onnx_ir.Model`"
            raise ModelError(f"an ONNX model is {kinds}, not {type(model).__name__}")
        self.model, self.options = model, options
        self.parts: list[OnnxPart] = []
        self._is_left_whole = isinstance(model, onnx.ModelProto) and not reading.fits_onnx_ir(model)

    @staticmethod
    def dialect(rules: RuleSet) -> OnnxDialect:
        return OnnxDialect(rules)

    @staticmethod
    def traits(model: Any) -> set[str]:
        return set()

    @contextlib.contextmanager
    def opened(self, phase: Phase) -> Iterator[None]:
        with phase("lower"):
            self._read()
        yield

    def _read(self) -> None:
        options = self.options
        self._copy = reading.working_copy(self.model)
        main = self._copy.graph
        self._feed = as_feed(options.example_inputs, main)
        analysis, names = Analysis(self._copy, self._feed or {}), Names(self._copy)
        if any(node.graph is main for node in analysis.faults):
            reading.check_types(self._copy)
        freed = Freed(
            _positions(options.free_inputs, main.inputs, "input"),
            _positions(options.free_outputs, main.outputs, "output"),
        )
        # A body comes before its graph, which must keep all that the new body reads of it.
        graphs = [graph for graph in graphs_of(self._copy) if graph in analysis.opsets][::-1]
        self.parts = [
            OnnxPart(
                graph, analysis, names, freed if graph is main else Freed(), options.fold_constants
            )
            for graph in graphs
        ]
        for part in self.parts if self._is_left_whole else ():
            part.hold("the model has sparse tensors or training graphs, which onnx-ir would drop")
        self._weights_in_use = [
            value
            for graph in graphs
            for value in graph.initializers.values()
            if value.uses() and not value.is_graph_input()
        ]

    def assemble(self) -> Outcome:
        for value in self._weights_in_use:
            if not value.uses() and not value.is_graph_output() and value.graph is not None:
                del value.graph.initializers[value.name or ""]
        self._written = Written(self._copy, self.parts)
        model: Any = self._copy
        if isinstance(self.model, onnx.ModelProto):
            model = (
                ir.serde.serialize_model(model) if self.is_changed else copy.deepcopy(self.model)
            )
        return Outcome(model, self.parts[-1].input_orders, self.parts[-1].output_orders)

    @property
    def is_changed(self) -> bool:
        return any(part.is_changed for part in self.parts)

    @property
    def exported(self) -> tuple[Any, Any]:
        """Both as an `onnx_ir.Model`."""
        return self._original, self._copy

    @functools.cached_property
    def _original(self) -> ir.Model:
        return reading.copy_of(self.model)

    def verify(self, outcome: Outcome, report: Report) -> None:
        from .verifying import verify

        # Such a model comes back byte for byte.
        if not self._is_left_whole:
            verify(*self.exported, self._feed, outcome, report)

    def certify(self, outcome: Outcome, claiming: Claiming, model: Any = None) -> Certificate:
        old, new = self.exported if model is None else map(_read_anew, (model, outcome.model))
        record = self._written.record(new, claiming)
        record.input_orders, record.output_orders = outcome.input_orders, outcome.output_orders
        return certify(old, new, record, self.parts[-1].analysis.inference)


def _read_anew(model: Any) -> ir.Model:
    if not isinstance(model, reading.Model):
        raise ModelError(f"the result's model is a {type(model).__name__}, and no ONNX model")
    return reading.working_copy(model)


def _positions(positions: Sequence[int], values: Sequence[Any], what: str) -> list[int]:
    for position in positions:
        if type(position) is not int or not 0 <= position < len(values):
            count = len(values)
            raise OptionError(f"free_{what}s has {position!r}, but the model has {count} {what}s")
    return list(positions)
