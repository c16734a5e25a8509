"""What a run found, chose and cost."""

import copy
import dataclasses
import json
import math
import textwrap
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, TypeVar

from rewrite_engine.checker.certificate import TrustedStep
from rewrite_engine.layouts.permutations import inverse, is_identity
from rewrite_engine.limits import StopReason
from rewrite_engine.report.device import TargetReport

FORMAT_VERSION = 1
_LISTED = 60
"""Enough names for all the built-in rules, and for a user's after them."""


@dataclass
class Census:
    """A graph's figures. Only values that depend on an input count as permuted or moved."""

    permutes: int = 0
    permuted_bytes: int = 0
    nodes: int = 0
    cost: float = 0.0
    moved_bytes: int = 0
    """Written by permutes, and by every other op that only moves data."""


@dataclass
class RuleReport:
    matches: int = 0
    python_calls: int = 0
    kept: int = 0
    """Nodes of the result that the rule built, and nodes of the input that it removed."""

    @property
    def outcome(self) -> str:
        if self.kept:
            return "kept"
        return "matched, not chosen" if self.matches else "never matched"


_Counts = TypeVar("_Counts", Census, RuleReport)


@dataclass(frozen=True)
class RemainingPermute:
    """A permute that is left, between an op that makes one layout and ops that need another."""

    node: str
    bytes: int
    producer: str
    """Empty if no op on that side needs a layout; and so are `consumers`."""
    consumers: tuple[str, ...]
    source: str
    obstacle: str = ""
    """Why no rule may touch it, if that is so."""

    @property
    def has_cause(self) -> bool:
        return bool(self.obstacle or (self.producer and self.consumers))


@dataclass
class Report:
    before: Census = field(default_factory=Census)
    after: Census = field(default_factory=Census)
    rules: dict[str, RuleReport] = field(default_factory=dict)
    remaining: list[RemainingPermute] = field(default_factory=list)
    forbidden: list[str] = field(default_factory=list)
    """Nodes of infinite cost that are left, since no rule offers another form of them."""
    enodes: int = 0
    eclasses: int = 0
    iterations: int = 0
    stop_reason: StopReason = StopReason.SATURATED
    stopped_rules: list[str] = field(default_factory=list)
    """Rules that matched too often, and were stopped so that the others could finish."""
    optimal: bool = True
    """Whether saturation ran to its end, and no graph that it reached costs less."""
    gap: float = 0.0
    """The share of the result's cost that the rules could at most still save; 1 if unknown."""
    seconds: dict[str, float] = field(default_factory=dict)
    extraction_gap: float = 0.0
    """The same of the graphs in the e-graph, however far saturation got."""
    target: TargetReport | None = None
    input_orders: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """For each freed input: the model now takes `x.permute(order)`."""
    output_orders: dict[int, tuple[int, ...]] = field(default_factory=dict)
    needs: dict[str, str] = field(default_factory=dict)
    """What the ops on either side of a permute that is left ask of a layout."""
    certified: bool = False
    """Whether the checker has shown the result to have the input's values, trusting no step."""
    trusted: list[TrustedStep] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    """What the checker had no data to compare."""

    def copy(self) -> "Report":
        """One that shares nothing that a run changes."""
        fields = {name: copy.copy(value) for name, value in vars(self).items()}
        fields["rules"] = {name: RuleReport(**vars(rule)) for name, rule in self.rules.items()}
        return Report(**fields)

    def __add__(self, other: "Report") -> "Report":
        """The report of two graphs, or of two methods, taken together."""
        total = self.copy()
        total.before, total.after = _sum(self.before, other.before), _sum(self.after, other.after)
        for name, rule in other.rules.items():
            total.rules[name] = _sum(total.rules.get(name, RuleReport()), rule)
        for name in ("remaining", "forbidden", "enodes", "eclasses", "iterations", "stopped_rules"):
            setattr(total, name, getattr(self, name) + getattr(other, name))
        for name, seconds in other.seconds.items():
            total.seconds[name] = total.seconds.get(name, 0.0) + seconds
        total.stop_reason = self.stop_reason.joined(other.stop_reason)
        total.optimal = self.optimal and other.optimal
        total.certified = self.certified and other.certified
        total.trusted += other.trusted
        total.caveats = list(dict.fromkeys(self.caveats + other.caveats))
        total.gap = max(self.gap, other.gap)
        total.extraction_gap = max(self.extraction_gap, other.extraction_gap)
        if other.target:
            total.target = self.target + other.target if self.target else other.target
        total.needs |= other.needs
        total.input_orders |= other.input_orders
        total.output_orders |= other.output_orders
        return total

    def then(self, later: "Report") -> "Report":
        """The report of this run and of one on its result."""
        total = self + later
        total.before, total.after = self.before, later.after
        total.remaining, total.forbidden = later.remaining, later.forbidden
        if self.target and later.target:
            total.target = dataclasses.replace(self.target, after=later.target.after)
        return total

    def declined(self) -> "Report":
        """The report of this run, had its result not been taken."""
        report = self.copy()
        report.after, report.remaining, report.optimal, report.gap = self.before, [], False, 1.0
        report.input_orders, report.output_orders = {}, {}
        report.target = self.target and dataclasses.replace(self.target, after=self.target.before)
        for rule in report.rules.values():
            rule.kept = 0
        return report

    def to_dict(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        parts = [fields, fields["target"]] if self.target else [fields]
        for census in [part[side] for part in parts for side in ("before", "after")]:
            # JSON has no infinity, which is the cost of a graph with a forbidden node.
            census["cost"] = census["cost"] if math.isfinite(census["cost"]) else None
        for entry, permute in zip(fields["remaining"], self.remaining, strict=True):
            entry["has_cause"] = permute.has_cause
        return {"version": FORMAT_VERSION, **fields}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def __str__(self) -> str:
        lines = [f"{'':16}{'before':>16}{'after':>16}"]
        lines += [*self.target.lines(), ""] if self.target else []
        cost = [] if self.target else ["cost"]
        for name in ("permutes", "permuted_bytes", "moved_bytes", "nodes", *cost):
            before, after = getattr(self.before, name), getattr(self.after, name)
            lines.append(f"{name.replace('_', ' '):16}{before:>16,.0f}{after:>16,.0f}")
        lines += ["", *feeding(self)] if feeding(self) else []
        stopped = f" (stopped {', '.join(self.stopped_rules)})" if self.stopped_rules else ""
        phases = ", ".join(f"{name} {seconds:.3f}" for name, seconds in self.seconds.items())
        lines += [
            "",
            f"e-graph     {self.enodes:,} e-nodes in {self.eclasses:,} e-classes",
            f"saturation  {self.stop_reason} after {self.iterations:,} iterations{stopped}",
            f"extraction  {proof(self)}",
            f"seconds     {phases}",
            *(f"forbidden   {node}" for node in self.forbidden),
            *(f"certificate {line}" for line in certification(self)),
        ]
        return "\n".join(lines + self._rule_lines() + self._remaining_lines())

    def _rule_lines(self) -> list[str]:
        width = max(map(len, ["rule", *self.rules])) + 2
        lines = ["", f"{'rule':{width}}{'matches':>9}{'calls':>8}{'kept':>7}"]
        for name, rule in self.rules.items():
            if rule.matches:
                figures = f"{rule.matches:>9,}{rule.python_calls:>8,}{rule.kept:>7,}"
                lines.append(f"{name:{width}}{figures}{'' if rule.kept else f'  {rule.outcome}'}")
        unmatched = [name for name, rule in self.rules.items() if not rule.matches]
        if unmatched:
            more = f", and {len(unmatched) - _LISTED} more" if len(unmatched) > _LISTED else ""
            text = f"never matched: {', '.join(unmatched[:_LISTED])}{more}"
            lines += textwrap.wrap(text, 100, subsequent_indent="  ", break_long_words=False)
        return lines

    def _remaining_lines(self) -> list[str]:
        counts: Counter[str] = Counter()
        sizes: Counter[str] = Counter()
        for permute in self.remaining:
            before, after = sides(permute)
            cause = f"between {before} and {after}"
            cause += f": {note}" if (note := remark(permute)) else ""
            counts[cause] += 1
            sizes[cause] += permute.bytes
        lines = [f"{counts[c]:>5} x {c} ({size:,} bytes)" for c, size in sizes.most_common()]
        for text in reasons(self):
            lines += textwrap.wrap(text, 100, initial_indent="  ", subsequent_indent="    ")
        return ["", "permutes left", *lines] if lines else []


def reasons(report: Report) -> list[str]:
    """Why the permutes that are left stay, op by op."""
    named = [name for left in report.remaining for name in (left.producer, *left.consumers)]
    return [f"{op} needs {report.needs[op]}." for op in dict.fromkeys(named) if op in report.needs]


def certification(report: Report) -> list[str]:
    """What the checker found. Nothing if it did not run."""
    if not report.certified and not report.trusted:
        return []
    verdict = "certified" if report.certified else "not certified, since steps were trusted"
    return [verdict, *[f"trusted {step}" for step in report.trusted], *report.caveats]


def feeding(report: Report) -> list[str]:
    """How to call a model whose inputs or outputs were freed, and how to read what it gives."""
    lines = [
        f"input {position}: pass x.permute{order}.contiguous() in place of x"
        for position, order in report.input_orders.items()
        if not is_identity(order)
    ]
    return lines + [
        f"output {position}: y.permute{inverse(order)} is what the model gave before"
        for position, order in report.output_orders.items()
        if not is_identity(order)
    ]


def sides(permute: RemainingPermute) -> tuple[str, str]:
    nothing = "no op that needs a layout"
    return permute.producer or nothing, ", ".join(permute.consumers) or nothing


def remark(permute: RemainingPermute) -> str:
    return permute.obstacle if permute.has_cause else "no cause found"


def _sum(a: _Counts, b: _Counts) -> _Counts:
    return type(a)(**{name: value + getattr(b, name) for name, value in vars(a).items()})


def proof(report: Report) -> str:
    """What is known of the result. Only a proof has the words "proved optimal" in it."""
    if report.optimal:
        return "proved optimal"
    if report.gap < 1:
        return f"within {report.gap:.2%} of optimal"
    gap = report.extraction_gap
    best = f"within {gap:.2%} of the best found" if 0 < gap < 1 else "the best found"
    return f"{best}; a cheaper graph may exist"
