"""Where the engine, the built-in rules and the torch frontend meet."""

import functools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rewrite_engine.api.collector import collector_paused
from rewrite_engine.errors import OptionError
from rewrite_engine.extract.costs import CostFunction
from rewrite_engine.frontends.pytorch.models.caller import undisturbed
from rewrite_engine.frontends.pytorch.models.job import Job, Outcome, as_inputs
from rewrite_engine.frontends.pytorch.models.kinds import optimize_model
from rewrite_engine.frontends.pytorch.models.rewriting import Rewritten
from rewrite_engine.frontends.pytorch.ops.dialect import TorchDialect
from rewrite_engine.ir.terms import Graph
from rewrite_engine.language.loader import Loader
from rewrite_engine.language.registry import FUNCTIONS
from rewrite_engine.language.rule import Rule, RuleSet, did_you_mean
from rewrite_engine.limits import Limits
from rewrite_engine.pipeline import Pipeline
from rewrite_engine.report.summary import Report
from rewrite_engine.rules import BOUNDARY, FOLDER, PRELUDE, SETS

RuleSource = str | os.PathLike[str] | Rule
Rules = RuleSource | Iterable[RuleSource] | None


@dataclass(frozen=True)
class Result:
    model: Any
    """The kind that went in; an `nn.Module` comes back as a `GraphModule`."""
    report: Report
    input_orders: dict[int, tuple[int, ...]]
    """For each freed input: the model now takes `x.permute(order)`."""
    output_orders: dict[int, tuple[int, ...]]
    """For each freed output: the model now returns `y.permute(order)`."""
    _outcome: Outcome = field(repr=False, compare=False)
    _pipeline: Pipeline = field(repr=False, compare=False)

    def to_html(self) -> str:
        """The report as one page that needs no other file."""
        from rewrite_engine.report.page import report_page

        return report_page(self.report, _graphs(self._outcome.rewritten))

    def egraph_json(self) -> str:
        """The saturated e-graph, in the egraph-serialize format."""
        from rewrite_engine.report.egraph_json import egraph_json

        return egraph_json(self._pipeline.egraphs)

    def _repr_html_(self) -> str:
        from rewrite_engine.report.page import report_fragment

        return report_fragment(self.report, _graphs(self._outcome.rewritten))


def _graphs(rewritten: Rewritten) -> list[tuple[Graph, Graph, list[str]]]:
    names = [source.name for source in rewritten.lowered.sources]
    inner = [graphs for child in rewritten.children for graphs in _graphs(child)]
    return [(rewritten.lowered.graph, rewritten.graph, names), *inner]


def optimize(
    model: Any,
    example_inputs: Any = None,
    *,
    rules: Rules = None,
    cost: CostFunction | None = None,
    limits: Limits | None = None,
    fold_constants: bool = True,
    verify: bool = False,
    free_inputs: Sequence[int] = (),
    free_outputs: Sequence[int] = (),
) -> Result:
    """The cheapest model that the rules can show to equal `model`, which is left as it is.

    Args:
        model: An `ExportedProgram`, a `GraphModule`, an `nn.Module` or a traced function.
        example_inputs: A tuple of arguments or a dict of keyword arguments. Needed where the
            model does not know its inputs' types.
        rules: Names of built-in sets, paths of rule files, and `Rule`s. By default `["layout"]`.
        cost: Prices a `Term`, or returns `None` to leave it the default price.
        limits: Bounds on the search.
        fold_constants: Whether permutes and views of weights are done now and stored.
        verify: Whether to run both models and raise `VerificationError` if they differ.
        free_inputs: Positions, among the flattened inputs, of those that may change layout.
        free_outputs: The same for outputs.
    """
    pipeline = new_pipeline(rules, cost, limits, bool(free_inputs or free_outputs))
    job = Job(pipeline, as_inputs(example_inputs), fold_constants, free_inputs, free_outputs)
    return run(model, job, verify)


def run(model: Any, job: Job, verify: bool) -> Result:
    pipeline = job.pipeline
    with undisturbed(), collector_paused():
        outcome = optimize_model(model, job)
    if verify:
        from rewrite_engine.frontends.pytorch.verify import verify_outcome

        with undisturbed(), pipeline.phase("verify"):
            verify_outcome(model, outcome, job.examples, pipeline.report)
    orders = outcome.input_orders, outcome.output_orders
    return Result(outcome.model, pipeline.report, *orders, outcome, pipeline)


def new_pipeline(
    rules: Rules, cost: CostFunction | None, limits: Limits | None, frees_layouts: bool = False
) -> Pipeline:
    if cost is not None and not callable(cost):
        raise OptionError(f"cost must be a function of a term, not {cost!r}")
    if limits is not None and not isinstance(limits, Limits):
        raise OptionError(f"limits must be a `Limits`, not {limits!r}")
    chosen = listed_rules(rules) + [BOUNDARY] * frees_layouts
    return Pipeline(rule_set(chosen), cost, limits or Limits())


def rule_set(rules: Rules) -> RuleSet:
    """The chosen rules, checked, with the built-in declarations about ops."""
    key = tuple(map(_resolved, listed_rules(rules))), tuple(FUNCTIONS.values())
    if any(_stamp(file) != stamp for file, stamp in _cached_rules(*key)[1]):
        _cached_rules.cache_clear()
    return _cached_rules(*key)[0]


def listed_rules(rules: Rules) -> list[Any]:
    if rules is None:
        return ["layout"]
    return list(rules) if isinstance(rules, Iterable) and not isinstance(rules, str) else [rules]


def _resolved(source: Any) -> Rule | Path:
    if isinstance(source, Rule):
        return source
    if not isinstance(source, str | os.PathLike):
        raise OptionError(f"rules are set names, paths and `Rule`s, not {source!r}")
    if source in SETS:
        return SETS[str(source)]
    if isinstance(source, str) and source.isidentifier() and not os.path.isfile(source):
        advice = did_you_mean(source, SETS) or f"; the built-in ones are {', '.join(SETS)}"
        raise OptionError(f"unknown rule set `{source}`{advice}")
    return Path(source).absolute()


def _loader(rules: RuleSet) -> Loader:
    return Loader(rules, TorchDialect(rules), SETS, FOLDER)


@functools.cache
def _prelude() -> RuleSet:
    loader = _loader(RuleSet())
    for path in PRELUDE:
        loader.add_file(path)
    return loader.rules


@functools.lru_cache(maxsize=64)
def _cached_rules(
    sources: tuple[Rule | Path, ...], _functions: object
) -> tuple[RuleSet, list[tuple[str, bytes | None]]]:
    """Also what the user's files held: they, like the functions, may change between calls."""
    loader = _loader(_prelude().copy())
    for source in sources:
        if isinstance(source, Rule):
            loader.add_rule(source)
        else:
            loader.add_file(source)
    built_in = FOLDER.resolve()
    own = [file for file in loader.rules.files if not Path(file).is_relative_to(built_in)]
    return loader.rules, [(file, _stamp(file)) for file in own]


def _stamp(file: str) -> bytes | None:
    try:
        return Path(file).read_bytes()
    except OSError:
        return None
