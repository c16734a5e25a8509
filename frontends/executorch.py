"""`optimize` as a pass for ExecuTorch's pass managers."""

import functools
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult, ExportPass
from torch import fx
from torch.export import ExportedProgram
from torch.fx.passes.infra.pass_base import PassResult

from rewrite_engine.api.optimizing import new_pipeline, run
from rewrite_engine.api.rule_sets import Rules, listed_rules
from rewrite_engine.errors import ModelError
from rewrite_engine.extract.costs import CostFunction
from rewrite_engine.frontend import Options
from rewrite_engine.limits import Limits
from rewrite_engine.report.summary import Report
from rewrite_engine.rules import TARGETS

from .pytorch.lower.boundary import Boundary
from .pytorch.models.frontend import TorchFrontend
from .pytorch.ops import schemas

__all__ = ["RewritePass"]

_QUANTIZED = "quantized_decomposed"


# Some back ends list their passes by class, and accept only an `ExportPass`.
class RewritePass(ExportedProgramPassBase, ExportPass):  # type: ignore[misc]
    """Optimizes an edge program, or a bare graph module. The options are those of `optimize`.

    Attributes:
        input_orders: The last run's order for each freed input.
        output_orders: The same for outputs.
    """

    def __init__(
        self,
        *,
        rules: Rules = None,
        cost: CostFunction | None = None,
        limits: Limits | None = None,
        fold_constants: bool = True,
        verify: bool = False,
        free_inputs: Sequence[int] = (),
        free_outputs: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self._rules = listed_rules(rules)
        # A pass manager buries a pass's errors under its own, so bad options are refused here.
        new_pipeline(self._rules, cost, limits)
        self._cost, self._limits, self._verify = cost, limits, verify
        self._fold_constants, self._freed = fold_constants, (free_inputs, free_outputs)
        self._reports: list[Report] = []
        self._is_read = False
        self.input_orders: dict[int, tuple[int, ...]] = {}
        self.output_orders: dict[int, tuple[int, ...]] = {}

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
        # The user's rules come last, so that their descriptions and costs win.
        rules = [*_delegation_rules(model), *self._rules]
        pipeline = new_pipeline(rules, self._cost, self._limits, any(self._freed))
        options = Options(None, self._fold_constants, *self._freed)
        frontend = TorchFrontend(model, options, Boundary(shares_buffers=True))
        result = run(frontend, pipeline, self._verify)
        self._reports = [*([] if self._is_read else self._reports), result.report]
        self._is_read = False
        self.input_orders, self.output_orders = result.input_orders, result.output_orders
        is_changed = frontend.is_changed
        answer: Any = (
            ExportedProgramPassResult if isinstance(model, ExportedProgram) else PassResult
        )
        return answer(result.model if is_changed else model, is_changed)


def _delegation_rules(model: ExportedProgram | fx.GraphModule) -> list[Path]:
    """What keeps ops in the forms that partitioners look for."""
    root = model.graph_module if isinstance(model, ExportedProgram) else model
    graphs = [module.graph for module in root.modules() if isinstance(module, fx.GraphModule)]
    calls = [
        (op, node.meta.get("val"))
        for graph in graphs
        for node in graph.nodes
        if (op := schemas.unwrap(node.target))
    ]
    namespaces = {op.namespace for op, _ in calls}
    if "channels_last" in namespaces:
        # A back end has chosen its own layout, and wants the other ops to follow.
        return []
    # Once other ops compute on integers, a back end has taken the quantised groups apart.
    has_groups = _QUANTIZED in namespaces and not any(
        op.namespace != _QUANTIZED and getattr(value, "dtype", None) in (torch.int8, torch.uint8)
        for op, value in calls
    )
    names = ["delegation", "delegation_quantized"] if has_groups else ["delegation"]
    return [TARGETS / f"{name}.rules" for name in names]
