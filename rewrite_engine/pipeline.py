"""The stages that each graph of a model goes through, and the report that is kept on the way."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rewrite_engine.extract.costs import CostFunction, CostModel
from rewrite_engine.extract.extraction import extract
from rewrite_engine.frontend import Frontend, Lowered, Outcome, Part
from rewrite_engine.ir.terms import Graph
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.passes import most_searches, only_read, passes
from rewrite_engine.language.query import queries
from rewrite_engine.language.replacing import endless
from rewrite_engine.language.rule import Rule, RuleSet
from rewrite_engine.limits import Limits, StopReason
from rewrite_engine.report.device import TargetReport, survey, with_held_ops
from rewrite_engine.report.summary import Report, RuleReport
from rewrite_engine.search.additions import Additions
from rewrite_engine.search.saturated import Saturated
from rewrite_engine.search.saturation import saturate


class Checkpoint(NamedTuple):
    report: Report
    egraphs: tuple[Saturated, ...]


class Pipeline:
    def __init__(
        self, rules: RuleSet, cost: CostFunction | None, limits: Limits, target: str = ""
    ) -> None:
        self.rules = rules
        self.cost = cost
        self.limits = limits
        self.report = Report(rules={rule.name: RuleReport() for rule in rules.rules})
        self.report.target = TargetReport(target, rules.target.unit) if target else None
        self.egraphs: list[Saturated] = []
        self._surveys: list[TargetReport] = []
        """One for each attempt at the present graph."""
        self.watched = ""
        """The rule whose near misses the e-graphs keep."""

    def run(self, frontend: Frontend, reason_to_hold: str = "") -> Outcome:
        with frontend.opened(self.phase):
            for part in frontend.parts:
                if reason_to_hold:
                    part.hold(reason_to_hold)
                mark = self.checkpoint()
                while not self._attempt(part):
                    self.roll_back(mark)
                with self.phase("emit"):
                    part.count(self.report)
                if self.report.target:
                    self.report.target += with_held_ops(self._surveys[-1], self._surveys[0])
                    self._surveys.clear()
            with self.phase("emit"):
                outcome = frontend.assemble()
        self.report.input_orders, self.report.output_orders = outcome[1:]
        return outcome

    def _attempt(self, part: Part) -> bool:
        """Lower, saturate, extract, emit. False if the frontend wants another, with nodes held."""
        with self.phase("lower"):
            lowered = part.lower(self.rules)
        graph, before, after = self.rewritten(lowered)
        with self.phase("emit"):
            return part.emit(graph, before, after)

    def rewritten(self, lowered: Lowered) -> tuple[Graph, float, float]:
        """The graph after all passes, and the costs before and after."""
        graph, describe, first = lowered.graph, lowered.describe, len(self.egraphs)
        context = Context.continued(self.rules, lowered.dialect, self.cost is not None)
        context.cost = cost = CostModel(context, self.cost)
        for rules in passes(self.rules):
            graph = self._pass(graph, rules, cost, describe)
        before, after = self._record_costs(self.egraphs[first], graph, cost, describe)
        if self.report.target:
            self._surveys.append(survey(self.report.target, lowered.graph, graph, cost))
        context.finish()
        return graph, before, after

    def _pass(
        self, graph: Graph, rules: list[Rule], cost: CostModel, describe: Callable[[int], str]
    ) -> Graph:
        """What is matched on the graph as given sees its own outputs only in another search."""
        for count in range(most_searches(rules)):
            if graph is (graph := self._search(graph, rules, cost, describe, count > 0)):
                return graph
            if not (self.egraphs[-1].is_regrouped or any(rule.reads_graph for rule in rules)):
                return graph
        for rule in rules:
            if rule.replace and rule.name in self.egraphs[-1].answered:
                raise endless(rule)
        return graph

    def _search(
        self,
        graph: Graph,
        rules: list[Rule],
        cost: CostModel,
        describe: Callable[[int], str],
        is_repeated: bool,
    ) -> Graph:
        """Saturate and extract. The very same graph if these rules have no better."""
        start, left, context = time.monotonic(), self._seconds_left(), cost.context
        compiled, halfway = queries(rules, self.watched), start + left / 2
        with self.phase("saturate"):
            additions = Additions(graph, context, self.limits.rank)
            additions.find(compiled, halfway, describe, self.watched)
            if (is_repeated or only_read(rules)) and not (additions.equal or self.watched):
                self.report.stop_reason = self.report.stop_reason.joined(additions.stop_reason)
                return graph
            saturated = saturate(
                additions, compiled, context, self.limits, halfway, describe, self.watched
            )
        with self.phase("extract"):
            rank = min(self.limits.rank, self.rules.target.new_rank)
            graph, gap, ran_out_of_time = extract(
                saturated, cost, self.rules.conversions, rank, start + left
            )
        self.egraphs.append(saturated)
        self._record(saturated, graph)
        self._record_extraction(saturated, gap, ran_out_of_time)
        return graph

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        seconds = self.report.seconds
        seconds[name] = seconds.get(name, 0.0) + time.perf_counter() - start

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.report.copy(), tuple(self.egraphs))

    def roll_back(self, mark: Checkpoint) -> None:
        """Forgets all since `mark` but the time that it took. `report` stays the same object."""
        vars(self.report).update(vars(mark.report.copy()), seconds=self.report.seconds)
        self.egraphs[:] = mark.egraphs

    def _seconds_left(self) -> float:
        spent = sum(self.report.seconds.get(name, 0.0) for name in ("saturate", "extract"))
        return self.limits.seconds - spent

    def _record_costs(
        self, egraph: Saturated, result: Graph, cost: CostModel, describe: Callable[[int], str]
    ) -> tuple[float, float]:
        """What the graph that `egraph` began as costs, and what `result` does."""
        before = [cost(egraph.signatures[node.signature]) for node in egraph.given]
        is_same = result is egraph.graph
        after = before if is_same else [cost(result.signature(n)) for n in result.nodes]
        self.report.before.cost += math.fsum(before)
        self.report.after.cost += math.fsum(after)
        self.report.forbidden += [
            f"{node.op.name} at node {describe(node.origin)}"
            for node, price in zip(result.nodes, after, strict=True)
            if price == math.inf
        ]
        for name, count in Counter(name for node in result.nodes for name in node.rules).items():
            if name in self.report.rules:
                self.report.rules[name].kept += count
        return math.fsum(before), math.fsum(after)

    def _record_extraction(self, saturated: Saturated, gap: float, ran_out_of_time: bool) -> None:
        report, is_whole = self.report, saturated.stop_reason is StopReason.SATURATED
        if ran_out_of_time:
            report.stop_reason = StopReason.TIME_LIMIT
        # The solver's bound says nothing of the graphs that an unfinished e-graph lacks.
        is_whole &= not saturated.is_regrouped
        report.optimal &= is_whole and not gap and not ran_out_of_time
        report.gap = max(report.gap, gap if is_whole else 1.0)
        report.extraction_gap = max(report.extraction_gap, gap)

    def _record(self, saturated: Saturated, result: Graph) -> None:
        report = self.report
        report.enodes += len(nodes := saturated.nodes)
        report.eclasses += len({node[2] for node in nodes})
        report.iterations += saturated.iterations
        report.stopped_rules += saturated.stopped_rules
        report.stop_reason = report.stop_reason.joined(saturated.stop_reason)
        for name, count in saturated.matches.items():
            report.rules[name].matches += count if name in saturated.answered else 0
            report.rules[name].python_calls += saturated.calls[name]
        survivors = {(node.origin, node.op.name) for node in result.nodes}
        for node, given in zip(saturated.graph.nodes, saturated.given, strict=True):
            remover = saturated.removers.get(given.signature)
            if remover and (node.origin, node.op.name) not in survivors:
                report.rules[remover].kept += 1
        if saturated.mergers:
            pairs = list(zip(saturated.graph.nodes, saturated.given, strict=True))
            kept = {e.eclass: e.signature for n, e in pairs if (n.origin, n.op.name) in survivors}
            for node, (signature, _, eclass) in pairs:
                merger = saturated.mergers.get((signature, kept.get(eclass, -1)))
                if merger and (node.origin, node.op.name) not in survivors:
                    report.rules[merger].kept += 1
