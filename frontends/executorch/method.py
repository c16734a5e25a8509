"""One method on its way through `rewrite_and_lower`: its target, its rewriting and its report."""

import dataclasses
import functools
import logging
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch import fx
from torch.export import ExportedProgram

from rewrite_engine.api.optimizing import new_pipeline
from rewrite_engine.api.rule_sets import Rules, TargetName, rule_set, target_file
from rewrite_engine.extract.costs import CostFunction
from rewrite_engine.frontend import Orders
from rewrite_engine.limits import Limits
from rewrite_engine.pipeline import Pipeline
from rewrite_engine.report.device import DeviceFigures, TargetReport
from rewrite_engine.report.summary import Report
from rewrite_engine.rules import LIBRARIES

from . import delegation, edges
from .rewrite_pass import RewritePass

if TYPE_CHECKING:
    from .arm_seam import ArmSeam, ArmSurvey

_log = logging.getLogger("rewrite_engine")
NO_DELEGATE = "portable"
ETHOS_U = "EthosUPartitioner"
_INSIDE_ARM = Limits(seconds=180)
"""Asking Vela takes time. More is seldom of use: what is not solved by then is far from it."""


class Settings(NamedTuple):
    target: TargetName
    rules: Rules
    cost: CostFunction | None
    limits: Limits | None
    free_inputs: Sequence[int]
    free_outputs: Sequence[int]


def target_for(partitioner: Any) -> str | None:
    """Where several targets have its class, the one whose name begins that of its device."""
    classes = _class_names(partitioner)
    targets = LIBRARIES["aten"].targets
    names = [name for name, path in targets.items() if rule_set(path).target.partitioner in classes]
    if len(names) > 1:
        device = str(getattr(getattr(partitioner, "compile_spec", None), "target", "")).lower()
        names = [name for name in names if device.startswith(name)]
    if not names:
        _log.warning("no target is known for %s, so the safe default is used", classes[0])
    return next(iter(names), None)


def _class_names(partitioner: Any) -> list[str]:
    return [kind.__name__ for kind in type(partitioner).__mro__]


class Method(ExportedProgramPassBase):  # type: ignore[misc]
    """As a pass, it is the last before partitioning."""

    def __init__(
        self,
        program: ExportedProgram,
        partitioners: list[Any],
        settings: Settings,
        rewriter: type[RewritePass],
    ) -> None:
        self._freed = settings.free_inputs, settings.free_outputs
        self._present_orders = edges.present_orders(program, *self._freed)
        self._partitioners, self._settings = partitioners, settings
        self._targets = [settings.target or target_for(p) for p in partitioners]
        self._with_seam = [
            index
            for index, partitioner in enumerate(partitioners)
            if self._targets[index] and ETHOS_U in _class_names(partitioner)
        ]
        self.seams: list[ArmSeam] = []
        self._surveys: list[ArmSurvey] = []
        if self._with_seam:
            from . import arm_seam

            self.seams = [
                arm_seam.ArmSeam(partitioners[i], self._search(i)) for i in self._with_seam
            ]
        # What suits one device must not take an op from another.
        targets = set(self._targets or [settings.target or NO_DELEGATE])
        target = targets.pop() if len(targets) == 1 else settings.target
        options = settings._replace(target=target)
        if self.seams:
            options = options._replace(free_inputs=(), free_outputs=())
        self._rewrites = [rewriter(**options._asdict())]
        self._is_priced = bool(
            target and not self.seams and rule_set(target_file(target)).target.boundary
        )
        """Whether the target weighs for itself what falls off the device."""
        if self._is_priced:
            # A partitioner may have been set up to take less than its target knows of.
            self._rewrites.append(rewriter(**options._replace(target=None)._asdict()))
        self._report, self._is_changed = Report(), False
        self._stock: delegation.Delegation | None = None

    def _search(self, index: int, is_freed: bool = False) -> Callable[[], Pipeline]:
        """Pipelines for TOSA's ops, whose costs are asked under the partitioner's own flags."""
        settings, spec = self._settings, self._partitioners[index].compile_spec
        search = settings.rules, settings.cost, settings.limits or _INSIDE_ARM, is_freed
        like = new_pipeline(*search, self._targets[index], ["tosa::"])
        rules = like.rules.copy()
        rules.is_built_in = like.rules.is_built_in
        rules.target = dataclasses.replace(rules.target, flags=" ".join(spec.compiler_flags))
        return functools.partial(Pipeline, rules, like.cost, like.limits, spec.target)

    def surveys(self) -> Sequence["ArmSurvey"]:
        """The seams of a trial lowering, if one is needed to choose the freed layouts."""
        if self.seams and any(freed := self._freed):
            from . import arm_seam

            self._surveys = [
                arm_seam.ArmSurvey(
                    self._partitioners[index], self._search(index, is_freed=True), *freed
                )
                for index in self._with_seam
            ]
        return self._surveys

    def partitioners(self, seams: Sequence["ArmSeam"]) -> list[Any]:
        own = {index: seam.partitioner for index, seam in zip(self._with_seam, seams, strict=True)}
        return [own.get(index, partitioner) for index, partitioner in enumerate(self._partitioners)]

    def call(self, program: ExportedProgram) -> Any:
        inputs, outputs = self._present_orders
        self._stock = self._delegation(program)
        result, found = self._rewritten(program, self._stock)
        if self._surveys:
            result = self._with_freed_edges(result, found)
            for seam, survey in zip(self.seams, self._surveys, strict=True):
                seam.stock = survey.stock
        report = self._report
        report.input_orders = inputs | report.input_orders
        report.output_orders = outputs | report.output_orders
        self._is_changed = result is not program
        return ExportedProgramPassResult(result, self._is_changed)

    def withdraw(self) -> bool:
        """From now on it leaves the program alone. False if it did, or if a seam has had a say."""
        if not self._is_changed or self.seams:
            return False
        self._rewrites, self._report = [], self._report.declined()
        return True

    def _rewritten(
        self, program: ExportedProgram, stock: delegation.Delegation
    ) -> tuple[ExportedProgram, delegation.Delegation]:
        """The first rewrite that the partitioners bear out, and what they make of it."""
        # With a seam, the only gain out here is a permute or a view that is not delegated.
        is_asked = not self.seams or self._settings.rules is not None
        for rewrite in self._rewrites if is_asked or stock.leaves_conversions else ():
            answer = rewrite.call(program)
            after = self._delegation(answer.exported_program) if answer.modified else stock
            (report,) = rewrite.reports
            if self._is_priced and report.target:
                # Only the whole graph tells which transposes the delegate adds.
                is_cheaper = report.target.after.cost <= report.target.before.cost
                is_kept = is_cheaper and after.is_foreseen(report.target.after, stock)
            else:
                is_kept = after.is_no_worse(stock) and (is_asked or not stock.is_no_worse(after))
            if is_kept or not self._partitioners:
                self._report = report
                return answer.exported_program, after
            self._report = report.declined()
        return program, stock

    def _delegation(self, program: ExportedProgram) -> delegation.Delegation:
        return delegation.predicted(program, self._partitioners)

    def _with_freed_edges(
        self, program: ExportedProgram, before: delegation.Delegation
    ) -> ExportedProgram:
        inputs: Orders = {i: o for s in self._surveys for i, o in s.input_orders.items()}
        outputs: Orders = {i: o for s in self._surveys for i, o in s.output_orders.items()}
        entries, exits = edges.quantized_edges(program, list(inputs), list(outputs))
        inputs, outputs = {i: inputs[i] for i in entries}, {i: outputs[i] for i in exits}
        result = edges.reordered(program, inputs, outputs)
        if not self._delegation(result).is_no_worse(before):
            return program
        self._report.input_orders, self._report.output_orders = inputs, outputs
        return result

    def report(self, lowered: ExportedProgram) -> Report:
        report = self._report
        estimate = report.target or TargetReport(self._device_name(), "cost")
        if inside := [report for seam in self.seams for report in seam.reports]:
            report = functools.reduce(operator.add, inside)
            report.input_orders = self._report.input_orders
            report.output_orders = self._report.output_orders
        target, after = report.target or estimate, delegation.of_lowered(lowered)
        stock = sum([survey.stock for survey in self._surveys], DeviceFigures())
        reason = functools.partial(self._reason, estimate)
        report.target = dataclasses.replace(
            target,
            before=_placed(stock if self._surveys else target.before, self._stock or after, reason),
            after=_placed(target.after, after, reason),
        )
        return report

    def _device_name(self) -> str:
        pairs = zip(self._targets, self._partitioners, strict=True)
        names = dict.fromkeys(str(target or type(p).__name__) for target, p in pairs)
        return " and ".join(names) or "no delegate"

    def _reason(self, estimate: TargetReport, node: fx.Node) -> str:
        name = delegation.op_name(node)
        if delegation.is_quantizing(node):
            return "it converts at the edge of a partition"
        given = [seam.reasons.get(node.name) for seam in self.seams]
        given += [e.reason for e in estimate.after.off_device if e.op == name]
        return next(filter(None, given), "no partitioner took it")


def _placed(
    figures: DeviceFigures, found: delegation.Delegation, reason: Callable[[fx.Node], str]
) -> DeviceFigures:
    """The estimates of `figures`, with the partitions that were really made."""
    made = found.figures(reason)
    return dataclasses.replace(figures, partitions=made.partitions, off_device=made.off_device)
