"""`optimize`: the chosen rules and the model's frontend, handed to the pipeline."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from rewrite_engine.api.claims import claims
from rewrite_engine.api.collector import collector_paused
from rewrite_engine.api.frontends import ATEN, frontend_for, ir_of
from rewrite_engine.api.judging import judged
from rewrite_engine.api.options import checked_cost, checked_limits
from rewrite_engine.api.rule_sets import Rules, TargetName, listed_rules, rule_set, target_file
from rewrite_engine.checker.certificate import Certificate
from rewrite_engine.errors import ModelError, OptionError
from rewrite_engine.extract.costs import CostFunction
from rewrite_engine.frontend import Frontend, Options, Outcome, Part
from rewrite_engine.ir.terms import Graph
from rewrite_engine.limits import Limits
from rewrite_engine.pipeline import Pipeline
from rewrite_engine.report.device import Verdict
from rewrite_engine.report.summary import Report
from rewrite_engine.rules import BOUNDARY


@dataclass(frozen=True)
class Result:
    model: Any
    """The kind that went in; an `nn.Module` comes back as a `GraphModule`."""
    report: Report
    input_orders: dict[int, tuple[int, ...]]
    """For each freed input: the model now takes `x.permute(order)`."""
    output_orders: dict[int, tuple[int, ...]]
    """For each freed output: the model now returns `y.permute(order)`."""
    _parts: Sequence[Part] = field(repr=False, compare=False)
    _pipeline: Pipeline = field(repr=False, compare=False)
    _frontend: Frontend = field(repr=False, compare=False)

    def to_html(self) -> str:
        """The report as one page that needs no other file."""
        from rewrite_engine.report.page import report_page

        return report_page(self.report, list(map(_graphs, self._parts)), self._pipeline.rules.rules)

    def egraph_json(self) -> str:
        """The saturated e-graph, in the egraph-serialize format."""
        from rewrite_engine.report.egraph_json import egraph_json

        return egraph_json(self._pipeline.egraphs)

    def _repr_html_(self) -> str:
        from rewrite_engine.report.page import report_fragment

        return report_fragment(self.report, list(map(_graphs, self._parts)))


def _graphs(part: Part) -> tuple[Graph, Graph, list[str]]:
    before = part.lowered.graph
    return before, part.graph, list(map(part.lowered.name, range(len(before.nodes))))


def optimize(
    model: Any,
    example_inputs: Any = None,
    *,
    target: TargetName = None,
    rules: Rules = None,
    cost: CostFunction | None = None,
    limits: Limits | None = None,
    fold_constants: bool = True,
    verify: bool = False,
    certify: bool = False,
    free_inputs: Sequence[int] = (),
    free_outputs: Sequence[int] = (),
) -> Result:
    """The cheapest model that the rules can show to equal `model`, which is left as it is.

    Args:
        model: An `ExportedProgram`, a `GraphModule`, an `nn.Module`, a traced function, an
            `onnx.ModelProto` or an `onnx_ir.Model`.
        example_inputs: A tuple of arguments or a mapping of keyword arguments. Needed where the
            model does not know its inputs' types.
        target: The device to optimize for: a built-in target's name, or a rule file's path.
        rules: Names of built-in sets, paths of rule files, and `Rule`s. By default `["layout"]`.
        cost: Prices a `Term`, or returns `None` to leave it the default price.
        limits: Bounds on the search.
        fold_constants: Whether work on constants is done now and stored.
        verify: Whether to run both models and raise `VerificationError` if they differ.
        certify: Whether to have the checker compare both, as `rewrite_engine.certify` does.
        free_inputs: Positions, among the flattened inputs, of those that may change layout.
        free_outputs: The same for outputs.
    """
    kind, is_freed = frontend_for(ir := ir_of(model)), bool(free_inputs or free_outputs)
    pipeline = new_pipeline(rules, cost, limits, is_freed, target, kind.traits(model), ir)
    options = Options(example_inputs, fold_constants, free_inputs, free_outputs)
    return run(kind(model, options), pipeline, verify, certify)


def certify(model: Any, result: Result) -> Certificate:
    """Checks `result.model`, as it now stands, against `model`. It runs neither.

    The verdict goes in `result.report` too. Raises `VerificationError`, which names the node,
    unless the two agree but for the steps that the certificate names as trusted.
    """
    if not isinstance(result, Result):
        raise OptionError(f"certify takes the `Result` of `optimize`, not {type(result).__name__}")
    if model is None or frontend_for(ir_of(model)) is not type(result._frontend):
        raise ModelError(f"the result was not made of a {type(model).__name__}")
    return _certified(result, model)


def _certified(result: Result, model: Any = None) -> Certificate:
    report, outcome = (
        result.report,
        Outcome(result.model, result.input_orders, result.output_orders),
    )
    report.certified, report.trusted, report.caveats = False, [], []
    report.seconds.pop("certify", None)
    with collector_paused(), result._pipeline.phase("certify"):
        found = result._frontend.certify(outcome, partial(claims, result._pipeline), model)
    report.certified, report.trusted, report.caveats = bool(found), found.trusted, found.caveats
    return found


def run(
    frontend: Frontend, pipeline: Pipeline, verify: bool = False, certify: bool = False
) -> Result:
    start = pipeline.checkpoint()
    with collector_paused():
        outcome = pipeline.run(frontend)
    if verdict := _verdict(frontend, pipeline):
        if not verdict.is_kept:
            pipeline.roll_back(start)
            with collector_paused():
                outcome = pipeline.run(frontend, "the target's judge found the rewrite worse")
        if target := pipeline.report.target:
            pipeline.report.target = replace(target, verdicts=(verdict,))
    orders = outcome.input_orders, outcome.output_orders
    result = Result(outcome.model, pipeline.report, *orders, frontend.parts, pipeline, frontend)
    if certify:
        _certified(result)
    if verify:
        with pipeline.phase("verify"):
            frontend.verify(outcome, pipeline.report)
    return result


def _verdict(frontend: Frontend, pipeline: Pipeline) -> Verdict | None:
    if pipeline.rules.judge is None or not frontend.is_changed:
        return None
    if frontend.exported is None:
        return Verdict(True, "the judge takes only exported programs, so the costs decided")
    with pipeline.phase("judge"):
        return judged(pipeline.rules.judge, *frontend.exported)


def new_pipeline(
    rules: Rules,
    cost: CostFunction | None,
    limits: Limits | None,
    frees_layouts: bool = False,
    target: TargetName = None,
    traits: Collection[str] = (),
    ir: str = ATEN,
) -> Pipeline:
    cost, limits = checked_cost(cost), checked_limits(limits)
    files = [] if target is None else [target_file(target, ir)]
    # The user's rules come after the target's, so that their descriptions and costs win.
    chosen = rule_set([*files, *listed_rules(rules), *[BOUNDARY] * frees_layouts], traits, ir)
    return Pipeline(chosen, cost, limits, files[0].stem if files else "")
