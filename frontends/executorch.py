"""`optimize` as a pass for ExecuTorch's pass managers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch import fx
from torch.export import ExportedProgram
from torch.fx.passes.infra.pass_base import PassResult

from rewrite_engine.api import Rules, _listed, new_pipeline, optimize
from rewrite_engine.cost import CostFunction
from rewrite_engine.errors import ModelError
from rewrite_engine.frontends.fx import schemas
from rewrite_engine.limits import Limits
from rewrite_engine.report import Report

__all__ = ["RewritePass"]


class RewritePass(ExportedProgramPassBase):  # type: ignore[misc]
    """Optimizes an edge program, or a bare graph module. The options are those of `optimize`.

    Attributes:
        report: The last run's report, or `None` before the first.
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
        self._rules = _listed(rules)
        # A pass manager buries a pass's errors under its own, so bad options are refused here.
        new_pipeline(self._rules, cost, limits)
        self._options: dict[str, Any] = {
            "cost": cost,
            "limits": limits,
            "fold_constants": fold_constants,
            "verify": verify,
            "free_inputs": free_inputs,
            "free_outputs": free_outputs,
        }
        self.report: Report | None = None
        self.input_orders: dict[int, tuple[int, ...]] = {}
        self.output_orders: dict[int, tuple[int, ...]] = {}

    def __call__(self, model: ExportedProgram | fx.GraphModule) -> Any:
        if isinstance(model, fx.GraphModule):
            return PassResult(*self._run(model))
        if not isinstance(model, ExportedProgram):
            raise ModelError(
                f"a pass takes an ExportedProgram or a GraphModule, not {type(model).__name__}; "
                "for an EdgeProgramManager, use its `transform([RewritePass()])`"
            )
        return super().__call__(model)

    def call(self, exported_program: ExportedProgram) -> Any:
        return ExportedProgramPassResult(*self._run(exported_program))

    def _run(self, model: Any) -> tuple[Any, bool]:
        # The user's rules come last, so that their descriptions and costs win.
        result = optimize(model, rules=[*_delegation_rules(model), *self._rules], **self._options)
        self.report = result.report
        self.input_orders, self.output_orders = result.input_orders, result.output_orders
        is_changed = result._outcome.rewritten.is_changed
        return (result.model if is_changed else model), is_changed


def _delegation_rules(model: ExportedProgram | fx.GraphModule) -> list[Path]:
    """What keeps ops in the forms that partitioners look for."""
    root = model.graph_module if isinstance(model, ExportedProgram) else model
    graphs = [module.graph for module in root.modules() if isinstance(module, fx.GraphModule)]
    ops = {schemas.unwrap(node.target) for graph in graphs for node in graph.nodes}
    namespaces = {op.namespace for op in ops if op}
    if "channels_last" in namespaces:
        # A back end has chosen its own layout, and wants the other ops to follow.
        return []
    names = ["delegation"] + ["delegation_quantized"] * ("quantized_decomposed" in namespaces)
    return [Path(__file__).with_name(f"{name}.rules") for name in names]
