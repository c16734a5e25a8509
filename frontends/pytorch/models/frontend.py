"""The engine's `Frontend` for each kind of PyTorch model."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from torch import fx, nn
from torch.export import ExportedProgram

from rewrite_engine.errors import ModelError, OptionError
from rewrite_engine.frontend import Options, Outcome, Phase
from rewrite_engine.language.rule import RuleSet
from rewrite_engine.report.summary import Report

from ..lower.boundary import Boundary
from ..ops import fakes
from ..ops.dialect import TorchDialect
from ..trace import TracedFunction
from .caller import undisturbed
from .exporting import export
from .graph_module import ModuleModel
from .inputs import as_inputs, check_program_inputs
from .part import FxPart
from .program import ProgramModel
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
        if isinstance(self._read, ProgramModel):
            self.exported = self._read.program, outcome.model
        if isinstance(self.model, TracedFunction):
            return outcome._replace(model=self.model.with_graph(outcome.model))
        if isinstance(self.model, ExportedProgram | fx.GraphModule):
            return outcome
        return outcome._replace(model=outcome.model.module())

    def verify(self, outcome: Outcome, report: Report) -> None:
        from ..verify import verify_outcome

        with undisturbed():
            verify_outcome(self.model, outcome, self.parts[0], self.examples, report)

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
