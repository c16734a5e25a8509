"""The engine's `Frontend` for each kind of PyTorch model."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from torch import fx, nn
from torch.export import ExportedProgram

from rewrite_engine.checker.certificate import Certificate
from rewrite_engine.errors import ModelError, OptionError
from rewrite_engine.frontend import Claiming, Options, Outcome, Phase
from rewrite_engine.language.rule import RuleSet
from rewrite_engine.report.summary import Report

from ..certify import certify
from ..lower.boundary import Boundary
from ..ops import fakes
from ..ops.calls import Annotated, tensors_in
from ..ops.dialect import TorchDialect
from ..trace import TracedFunction
from .caller import undisturbed
from .exporting import export
from .graph_module import ModuleModel, annotate_module
from .inputs import as_inputs, check_program_inputs
from .part import FxPart
from .program import ProgramModel, annotate_program
from .records import Written
from .traits import traits


class TorchFrontend:
    def __init__(self, model: Any, options: Options, boundary: Boundary | None = None) -> None:
        """`boundary` has what a compiler or a pass manager knows of the model's surroundings."""
        self.model, self.options = model, options
        self.examples = as_inputs(options.example_inputs)
        self.boundary = dataclasses.replace(
            boundary or Boundary(),
            folds_constants=options.fold_constants,
            is_frozen=options.is_frozen,
            has_gradients=any(tensor.requires_grad for tensor in tensors_in(self.examples)),
        )
        self.parts: list[FxPart] = []
        self.exported: tuple[ExportedProgram, ExportedProgram] | None = None

    @staticmethod
    def dialect(rules: RuleSet) -> TorchDialect:
        return TorchDialect(rules)

    @staticmethod
    def traits(model: Any) -> set[str]:
        return traits(model)

    @contextlib.contextmanager
    def opened(self, phase: Phase) -> Iterator[None]:
        with undisturbed():
            model = self.model
            if isinstance(model, nn.Module) and not isinstance(model, fx.GraphModule):
                with phase("export"):
                    model = export(model, self.examples)
            with phase("lower"):
                self._read = self._reading(model)
                self.parts = self._read.part.with_bodies()
            with fakes.for_real():
                yield

    def _reading(self, model: Any) -> ProgramModel | ModuleModel:
        options, boundary = self.options, self.boundary
        if isinstance(model, ExportedProgram):
            if model is self.model and self.examples is not None:
                check_program_inputs(model, self.examples)
            return ProgramModel(model, options, boundary)
        if isinstance(model, fx.GraphModule):
            return ModuleModel(model, self.examples, options, boundary)
        if not isinstance(model, TracedFunction):
            raise ModelError(
                "a model is an ExportedProgram, a GraphModule, an nn.Module or a traced function, "
                f"not {type(model).__name__}{_advice(model)}"
            )
        if options.free_inputs or options.free_outputs:
            raise OptionError(
                "a traced function keeps its signature, so its layouts cannot be freed"
            )
        # A call lays its arguments out as they were traced.
        as_traced = dataclasses.replace(boundary, is_guarded=True)
        return ModuleModel(model.graph_module, None, options, as_traced)

    def assemble(self) -> Outcome:
        outcome = self._read.assemble()
        model = outcome.model
        if isinstance(self._read, ProgramModel):
            self.exported = self._read.program, model
        if isinstance(self.model, TracedFunction):
            model = self.model.with_graph(model)
        elif not isinstance(self.model, ExportedProgram | fx.GraphModule):
            model = model.module()
        self._written = Written(self._read.part, outcome.model, model)
        return outcome._replace(model=model)

    def verify(self, outcome: Outcome, report: Report) -> None:
        from ..verify import verify_outcome

        with undisturbed():
            verify_outcome(self.model, outcome, self.parts[0], self.examples, report)

    def certify(self, outcome: Outcome, claiming: Claiming, model: Any = None) -> Certificate:
        with undisturbed():
            annotated, new = self._read.part.annotated, outcome.model
            new = new.graph_module if isinstance(new, TracedFunction) else new
            if model is None:
                old, new = self.exported or (annotated.module, new)
            else:
                old, annotated = self._read_anew(model)
            if not isinstance(
                new, ExportedProgram if old is not annotated.module else fx.GraphModule
            ):
                kinds = f"{type(new).__name__}, and was not made of a {type(model).__name__}"
                raise ModelError(f"the result's model is a {kinds}")
            record = self._written.record(self.exported and self.exported[0], new, claiming)
            if model is None:
                record.claims.edited = tuple
            record.input_orders, record.output_orders = outcome.input_orders, outcome.output_orders
            return certify(old, annotated, new, record)

    def _read_anew(self, old: Any) -> tuple[Any, Annotated]:
        """A program or a module, as the result of `old` would be, and its types."""
        examples = self.examples
        if isinstance(old, TracedFunction):
            old, examples = old.graph_module, None
        elif isinstance(old, nn.Module) and not isinstance(old, fx.GraphModule):
            old, examples = export(old, examples).module(), None
        if isinstance(old, ExportedProgram):
            return old, annotate_program(old)[0]
        if not isinstance(old, fx.GraphModule):
            raise ModelError(f"the result was not made of a {type(old).__name__}")
        return old, annotate_module(old, examples)

    @property
    def is_changed(self) -> bool:
        return any(part.is_changed for part in self.parts)


def _advice(model: Any) -> str:
    if hasattr(model, "exported_program"):
        return "; pass its `exported_program()`"
    if isinstance(model, dict):
        return "; a state_dict holds weights but no graph"
    if isinstance(model, str | os.PathLike):
        return "; read a `.pt2` file with `torch.export.load`"
    return "; give a plain function to `trace` first" if callable(model) else ""
