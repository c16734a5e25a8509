"""Running a model beside its optimized form, and saying where the two part."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from rewrite_engine.errors import ModelError, VerificationError, first_line
from rewrite_engine.frontend import Orders, Outcome
from rewrite_engine.report.summary import Report

from ..models.inputs import Inputs, flat_inputs
from ..models.part import FxPart
from ..ops import fakes
from ..trace import TracedFunction
from .blame import blame
from .running import Run, run, tensors_of
from .sizes import DynamicSizes
from .values import difference, least_tolerance


def verify_outcome(
    model: Any, outcome: Outcome, part: FxPart, examples: Inputs | None, report: Report
) -> None:
    """Raises `VerificationError` if the two models differ, and `ModelError` if they cannot run."""
    with fakes.for_real():
        pair = _Pair(model, outcome, part, report)
        values = pair.flat_examples(examples)
        try:
            expected = pair.run_original(values)
        except Exception as error:
            message = "cannot verify: the original model fails on its examples"
            raise ModelError(f"{message}: {first_line(error)}") from error
        pair.compare(values, expected, "on the example inputs")

        sizes = DynamicSizes(part.annotated, pair.placeholders, values)
        if isinstance(model, ExportedProgram):
            sizes.ranges.update(model.range_constraints)
        for choice in sizes.choices():
            values = sizes.inputs_for(choice)
            try:
                expected = pair.run_original(values)
            except Exception:
                # A range does not tell all that a model needs, such as an even height.
                continue
            pair.compare(values, expected, f"at other sizes ({sizes.describe(values)})")
            sizes.mark_tested(choice)


class _Pair:
    """Both models as modules that take the same call."""

    def __init__(self, model: Any, outcome: Outcome, part: FxPart, report: Report) -> None:
        self.model, self.outcome, self.part, self.report = model, outcome, part, report
        self.original, self.optimized = _as_module(model), _as_module(outcome.model)
        _require_data(tensors_of(self.original), "the model's")
        self.tolerance = least_tolerance(part.lowered.graph)
        # An exported graph's own inputs come after its weights.
        count = len(self.optimized.graph.find_nodes(op="placeholder"))
        placeholders = part.annotated.placeholders
        self.placeholders = placeholders[len(placeholders) - count :]

    def flat_examples(self, examples: Inputs | None) -> list[Any]:
        """One value for each placeholder."""
        model = self.model
        if examples is None and isinstance(model, ExportedProgram) and model.example_inputs:
            examples = Inputs(*model.example_inputs)
        if isinstance(model, TracedFunction):
            values = list(model.example_inputs())
            if examples is not None:
                given = model._arguments.tensors_of_call(examples.args, examples.kwargs)
                values = model._as_traced([*given, *model.captures])
        elif examples is None:
            raise ModelError("cannot verify: the model has no example inputs, and none are given")
        elif isinstance(model, fx.GraphModule):
            values = flat_inputs(model, examples)
        else:
            try:
                values = self.optimized._in_spec.flatten_up_to(
                    (tuple(examples.args), dict(examples.kwargs))
                )
            except ValueError as error:
                message = f"the example inputs do not fit the model's signature: {error}"
                raise ModelError(message) from None
        _require_data(self._named(values), "the example of input")
        return values

    def _named(self, values: list[Any]) -> dict[str, Any]:
        return {node.name: value for node, value in zip(self.placeholders, values, strict=True)}

    def run_original(self, values: list[Any]) -> Run:
        return run(self.original, self.optimized, values)

    def compare(self, values: list[Any], expected: Run, where: str) -> None:
        reordered = _reordered(values, self.outcome.input_orders)
        explain = functools.partial(
            blame, self.part, values, reordered, self.tolerance, self.report
        )
        try:
            found = run(self.optimized, self.optimized, reordered)
        except Exception as error:
            message = f"the optimized model fails {where}: {first_line(error)}"
            raise VerificationError("\n".join([message, *explain()])) from error
        orders = self.outcome.input_orders, self._output_orders()
        if mismatch := next(self._mismatches(expected, found, *orders), None):
            if drift := next(self._mismatches(expected, self.run_original(values), {}, {}), None):
                message = f"cannot verify: the original model differs from run to run: {drift}"
                raise ModelError(message)
            message = f"the optimized model differs {where}: {mismatch}"
            raise VerificationError("\n".join([message, *explain()]))

    def _output_orders(self) -> Orders:
        """By position among all the outputs: a `GraphModule` counts only those that are nodes."""
        orders = self.outcome.output_orders
        if not isinstance(self.model, fx.GraphModule):
            return orders
        returned = pytree.tree_leaves(self.model.graph.output_node().args[0])
        positions = [i for i, value in enumerate(returned) if isinstance(value, fx.Node)]
        return {positions[slot]: order for slot, order in orders.items()}

    def _mismatches(
        self, expected: Run, found: Run, input_orders: Orders, output_orders: Orders
    ) -> Iterator[str]:
        if len(expected.outputs) != len(found.outputs):
            yield f"it has {len(found.outputs)} outputs, not {len(expected.outputs)}"
            return
        outputs = zip(_reordered(expected.outputs, output_orders), found.outputs, strict=True)
        inputs = zip(_reordered(expected.inputs, input_orders), found.inputs, strict=True)
        pairs = {f"output {position}": pair for position, pair in enumerate(outputs)}
        for name, pair in self._named(list(inputs)).items():
            pairs[f"input `{name}`, after the call,"] = pair
        for name, tensor in expected.state.items():
            if name in found.state:
                pairs[f"buffer `{name}`, after the call,"] = tensor, found.state[name]
        for name, (old, new) in pairs.items():
            if how := difference(old, new, self.tolerance):
                yield f"{name} {how}"


def _as_module(model: Any) -> Any:
    if isinstance(model, ExportedProgram):
        return model.module()
    return model if isinstance(model, nn.Module) else model.graph_module


def _require_data(values: dict[str, Any], whose: str) -> None:
    for name, value in values.items():
        for leaf in pytree.tree_leaves(value):
            if isinstance(leaf, FakeTensor) or (isinstance(leaf, torch.Tensor) and leaf.is_meta):
                kind = "fake" if isinstance(leaf, FakeTensor) else "meta"
                raise ModelError(
                    f"cannot verify: {whose} `{name}` is a {kind} tensor, with no data"
                )


def _reordered(values: list[Any], orders: Orders) -> list[Any]:
    is_moved = {position for position, order in orders.items() if list(order) != sorted(order)}
    return [
        value.permute(orders[position]).contiguous() if position in is_moved else value
        for position, value in enumerate(values)
    ]
