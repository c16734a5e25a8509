"""Why a rule did not fire, why its match was not chosen, or where it was kept."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rewrite_engine.ir.dialect import Dialect
from rewrite_engine.ir.sizes import Shape
from rewrite_engine.ir.terms import OPAQUE, Graph, Signature, Term, Value
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.matching import Matched
from rewrite_engine.language.query import Query, queries
from rewrite_engine.language.rule import Rule, RuleSet
from rewrite_engine.limits import StopReason
from rewrite_engine.report.near_misses import Attempt, NearMisses, wanted
from rewrite_engine.report.summary import Report
from rewrite_engine.search.saturated import ENode, Match, Saturated

_SHOWN = 3
"""Findings of one kind. The rest are counted."""


@dataclass(frozen=True)
class Explanation:
    """What became of one rule on one model. `str` tells the whole of it."""

    rule: str
    outcome: str
    """"kept", "matched, not chosen" or "never matched"."""
    chain: tuple[str, ...]
    """For a kept rule, those that it takes to keep it, in the order in which they first apply."""
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text


class Subject(NamedTuple):
    """One graph of the model. The functions take a node's origin."""

    egraphs: list[Saturated]
    result: Graph
    dialect: Dialect
    describe: Callable[[int], str]
    source_line: Callable[[int], str]


class _Finding(NamedTuple):
    progress: float
    is_match: bool
    is_near: bool
    """Whether most of the pattern matched."""
    node: str
    lines: tuple[str, ...]


def explain_rule(
    name: str, rule_set: RuleSet, report: Report, subjects: Sequence[Subject], chain: list[str]
) -> Explanation:
    """The subjects have been rewritten with this rule watched."""
    rules = [rule for rule in rule_set.rules if rule.name == name]
    compiled = queries(rules, watched=name)
    tally = report.rules[name]
    best: dict[tuple[int, str], _Finding] = {}
    tried: set[Rule] = set()
    for number, subject in enumerate(subjects):
        context = Context(rule_set, subject.dialect)
        for saturated in subject.egraphs:
            inquiry = _Inquiry(saturated, subject, context)
            tried.update(query.rule for query in compiled if inquiry.has_root(query))
            for finding in inquiry.findings(compiled):
                rival = best.get((number, finding.node))
                if rival is None or finding.progress > rival.progress:
                    best[number, finding.node] = finding
    findings = sorted(best.values(), key=lambda finding: -finding.progress)
    matches = [finding for finding in findings if finding.is_match]
    outcome = "kept" if tally.kept else "matched, not chosen" if matches else "never matched"
    # Where the rule did match, most other nodes of its outermost op are simply something else.
    misses = [f for f in findings if not f.is_match and (f.is_near or outcome == "never matched")]
    lines = [f"rule {name}: {outcome}"]
    if rules[0].location:
        lines.append(f"  defined at {rules[0].location}")
    if tally.kept:
        # A rule that only removes leaves no node to point at.
        bare = [match._replace(lines=tuple(filter(_is_fact, match.lines))) for match in matches]
        lines += _section("In the result:", list(_kept(name, subjects)) or bare)
        lines += ["", f"Chain of rules: {', then '.join(chain)}"]
    else:
        lines += _section("Matches, and what they cost:", matches)
    # The misses of a two-way rule may all be those of its other side.
    untried = [query for query in compiled if query.rule not in tried]
    if untried and outcome == "never matched":
        lines += _absent(untried, subjects)
    lines += _section("Nearest misses:", misses)
    if report.stop_reason is not StopReason.SATURATED and not tally.kept:
        stopped = "this rule" if name in report.stopped_rules else "the search"
        lines += ["", f"A limit stopped {stopped} early ({report.stop_reason}); see `Limits`."]
    return Explanation(name, outcome, tuple(chain), "\n".join(lines))


def _section(title: str, findings: Sequence[_Finding]) -> list[str]:
    """Findings that say the same, as those of a model's repeated blocks do, are shown once."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for finding in findings:
        groups.setdefault(finding.lines, []).append(finding.node)
    lines = ["", title] if groups else []
    for text, nodes in list(groups.items())[:_SHOWN]:
        more = f" (and {len(nodes) - 1} more like it)" if len(nodes) > 1 else ""
        lines += [f"  at {nodes[0]}{more}", *(f"    {line}" for line in text)]
    hidden = sum(map(len, list(groups.values())[_SHOWN:]))
    return lines + [f"  and {hidden} more"] * bool(hidden)


def _kept(name: str, subjects: Sequence[Subject]) -> Iterator[_Finding]:
    for subject in subjects:
        for node in subject.result.nodes:
            if name in node.rules:
                built = f"built     `{subject.result.signature(node).term()}`"
                lines = (built, *_source(subject, node.origin))
                yield _Finding(0, True, True, subject.describe(node.origin), lines)


def _is_fact(line: str) -> bool:
    return not line.startswith("so ")


def _source(subject: Subject, origin: int) -> list[str]:
    line = subject.source_line(origin)
    return [f"source    {line}"] if line else []


def _absent(compiled: Sequence[Query], subjects: Sequence[Subject]) -> list[str]:
    ops = " or ".join(dict.fromkeys(wanted(query.pnodes[0]) for query in compiled))
    nodes = [node for subject in subjects for node in subject.egraphs[0].graph.nodes]
    calls = [node.op for node in nodes if node.inputs or node.op.variant != OPAQUE]
    lines = ["", f"  expected  {ops}"]
    for label, is_opaque in (("found     only", False), ("hidden    from all rules:", True)):
        counts = Counter(op.name for op in calls if (op.variant == OPAQUE) == is_opaque)
        if counts:
            lines.append(f"  {label} {', '.join(f'{op} ({n})' for op, n in counts.most_common())}")
    return lines


class _Inquiry:
    """Puts the attempts of a rule at the nodes of one e-graph into words."""

    def __init__(self, saturated: Saturated, subject: Subject, context: Context) -> None:
        self.saturated = saturated
        self.subject = subject
        self.cost = saturated.cost
        self.misses = misses = NearMisses(saturated, context, self._name)
        self.origins: dict[Hashable, int] = {}
        """By e-node, layout and e-class. A new one has that of the nearest that it is made of."""
        for node, given in zip(saturated.graph.nodes, saturated.given, strict=True):
            for key in (given, misses.result(given), given.eclass):
                self.origins.setdefault(key, node.origin)
        reached = list(dict.fromkeys(given.eclass for given in saturated.given))
        for eclass in reached:
            for reader in misses.readers[eclass]:
                if reader.eclass not in self.origins:
                    self.origins[reader.eclass] = self.origins[eclass]
                    reached.append(reader.eclass)

    def _name(self, eclass: int, shape: Shape) -> str:
        return self.subject.describe(self.origins.get((eclass, shape), self.origins.get(eclass, 0)))

    def _origin(self, node: ENode) -> int:
        return self.origins.get(node, self.origins.get(node.eclass, 0))

    def has_root(self, query: Query) -> bool:
        return any(self.misses.has_op(query.pnodes[0], node) for node in self.misses.nodes)

    def findings(self, compiled: Sequence[Query]) -> Iterator[_Finding]:
        """At the model's own nodes and, if it matches at none, at those that rules made."""
        shortest_first = sorted(compiled, key=lambda query: len(query.pnodes))
        has_match = False
        for node in self.misses.nodes:
            is_given = node in self.misses.given
            if has_match and not is_given:
                return
            fitting = [q for q in shortest_first if self.misses.has_op(q.pnodes[0], node)]
            if not fitting:
                continue
            attempts = [self.misses.best(query, node) for query in fitting]
            attempt = max(attempts, key=lambda attempt: (bool(attempt.outputs), attempt.progress))
            match, is_match = attempt.match, bool(attempt.outputs)
            has_match |= is_match
            is_near = is_given and 2 * len(match.nodes) > len(match.query.pnodes)
            lines = self._costs(attempt) if is_match else self._miss(attempt)
            source = _source(self.subject, self._origin(attempt.culprit or node))
            lines += source or _source(self.subject, self._origin(node))
            # The model's own nodes win ties.
            progress = attempt.progress + 2 * is_match + is_given / 1000
            name = self.subject.describe(self._origin(node))
            yield _Finding(progress, is_match, is_near, name, tuple(lines))

    def _miss(self, attempt: Attempt) -> list[str]:
        return [
            f"matched   {len(attempt.match.nodes)} of {len(attempt.match.query.pnodes)} ops",
            f"expected  {attempt.expected}",
            f"found     {attempt.found}",
        ]

    def _costs(self, attempt: Attempt) -> list[str]:
        built: dict[int, Signature] = {}
        reused: set[str] = set()
        pending: list[Value] = list(attempt.outputs)
        for value in pending:
            if isinstance(value, Matched):
                reused.add(value.owner)
            elif isinstance(value, Term) and id(value) not in built:
                built[id(value)] = value.signature()
                pending += value.operands
        removed, shared = self._removed(attempt.match, reused)
        old, new = (math.fsum(map(self.cost, side)) for side in (removed, built.values()))
        lines = [
            f"removes   {self._bill(removed)}",
            f"adds      {self._bill(list(built.values()))}",
        ]
        if shared:
            lines.append(f"leaves    {', '.join(shared)}, which other nodes read too")
        if new == math.inf:
            return [*lines, "so        the output holds a forbidden op"]
        if new > old:
            return [*lines, "so        the output costs more; `replace` would take it regardless"]
        if new == old:
            return [*lines, "so        both cost the same, and the model's own form wins a tie"]
        return [*lines, "so        it saves by itself; other rules may have saved as much or more"]

    def _removed(self, match: Match, reused: set[str]) -> tuple[list[Signature], list[str]]:
        """The matched ops that nothing would need any more, and the names of those shared."""
        misses, pnodes = self.misses, list(zip(match.query.pnodes, match.nodes, strict=True))
        gone = [node for pnode, node in pnodes if pnode.is_root]
        inner = [node for pnode, node in pnodes if pnode.owner not in reused]
        shared = []
        for node in gone:
            for operand in [other for other in inner if other.eclass in node.children]:
                made = misses.result(operand)
                inside = sum(made in misses.operands(n) for n in {*match.nodes} & misses.given)
                if misses.users.get(made, 0) > max(inside, 1):
                    shared.append(self._name(*made))
                elif operand not in gone:
                    gone.append(operand)
        signatures = [self.saturated.signatures[node.signature] for node in gone]
        return signatures, list(dict.fromkeys(shared))

    def _bill(self, signatures: Sequence[Signature]) -> str:
        items = [f"{signature.op.name} {self.cost(signature):,.0f}" for signature in signatures]
        total = f" = {math.fsum(map(self.cost, signatures)):,.0f}" if len(items) > 1 else ""
        return " + ".join(items) + total or "nothing"
