"""`optimize` as a pass for ExecuTorch's pass managers."""

import functools
import operator
from collections.abc import Collection, Sequence
from typing import Any

from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult, ExportPass
from torch import fx
from torch.export import ExportedProgram
from torch.fx.passes.infra.pass_base import PassResult

from rewrite_engine.api.optimizing import new_pipeline, run
from rewrite_engine.api.rule_sets import Rules, TargetName, listed_rules
from rewrite_engine.errors import ModelError
from rewrite_engine.extract.costs import CostFunction
from rewrite_engine.frontend import Options
from rewrite_engine.limits import Limits
from rewrite_engine.pipeline import Pipeline
from rewrite_engine.report.summary import Report
from rewrite_engine.rules import ANY_DELEGATE

from ..pytorch.lower.boundary import Boundary
from ..pytorch.models.frontend import TorchFrontend


# Some back ends list their passes by class, and accept only an `ExportPass`.
class RewritePass(ExportedProgramPassBase, ExportPass):  # type: ignore[misc]
    """Optimizes an edge program, or a bare graph module. The options are those of `optimize`.

    Attributes:
        input_orders: The last run's order for each freed input.
        output_orders: The same for outputs.
    """

    _boundary = Boundary(shares_buffers=True)

    def __init__(
        self,
        *,
        target: TargetName = None,
        rules: Rules = None,
        cost: CostFunction | None = None,
        limits: Limits | None = None,
        fold_constants: bool = True,
        verify: bool = False,
        free_inputs: Sequence[int] = (),
        free_outputs: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self._rules, self._target = listed_rules(rules), target
        self._cost, self._limits, self._verify = cost, limits, verify
        self._fold_constants, self._freed = fold_constants, (free_inputs, free_outputs)
        self._reports: list[Report] = []
        self._is_read = False
        self.input_orders: dict[int, tuple[int, ...]] = {}
        self.output_orders: dict[int, tuple[int, ...]] = {}
        # A pass manager buries a pass's errors under its own, so bad options are refused here.
        self._pipeline(())

    def _pipeline(self, traits: Collection[str]) -> Pipeline:
        # The user's rules come last, so that their descriptions and costs win.
        rules = [*[ANY_DELEGATE] * (self._target is None), *self._rules]
        return new_pipeline(rules, self._cost, self._limits, any(self._freed), self._target, traits)

    @property
    def reports(self) -> list[Report]:
        """One for each run of the latest series. A run after a report was read starts a new one."""
        self._is_read = True
        return self._reports

    @property
    def report(self) -> Report | None:
        """The sum of `reports`, and so of all the methods that one lowering went through."""
        return functools.reduce(operator.add, self.reports) if self.reports else None

    def __call__(self, model: ExportedProgram | fx.GraphModule) -> Any:
        # A program's base class may reach into it before `call`, and a graph module is none.
        return super().__call__(model) if isinstance(model, ExportedProgram) else self.call(model)

    def call(self, model: ExportedProgram | fx.GraphModule) -> Any:
        """An `ExportedProgramPassResult` for a program, and a `PassResult` for a graph module."""
        if not isinstance(model, ExportedProgram | fx.GraphModule):
            raise ModelError(
                f"a pass takes an ExportedProgram or a GraphModule, not {type(model).__name__}; "
                "for an EdgeProgramManager, use its `transform([RewritePass()])`"
            )
        pipeline = self._pipeline(TorchFrontend.traits(model))
        options = Options(None, self._fold_constants, *self._freed)
        frontend = TorchFrontend(model, options, self._boundary)
        result = run(frontend, pipeline, self._verify)
        self._reports = [*([] if self._is_read else self._reports), result.report]
        self._is_read = False
        self.input_orders, self.output_orders = result.input_orders, result.output_orders
        is_changed = frontend.is_changed
        answer: Any = (
            ExportedProgramPassResult if isinstance(model, ExportedProgram) else PassResult
        )
        return answer(result.model if is_changed else model, is_changed)


class OnlyMethodPass(RewritePass):
    """For a method with no other beside it that could write its buffers."""

    _boundary = Boundary()
