"""Proving rules: all their paths, rank by rank, with torch to confirm what the solver finds."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from random import Random

from rewrite_engine.ir.dialect import IllTyped
from rewrite_engine.language.applying import RuleFailed
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.query import compile_rule
from rewrite_engine.language.rule import Rule
from rewrite_engine.limits import Limits
from rewrite_engine.proofs import helpers, solver
from rewrite_engine.proofs.paths import Path, Unprovable, all_paths
from rewrite_engine.report.verdicts import Proof, Verdict

from ...checking.instances import Instance
from ..check import RuleChecker, quietly
from ..check.judging import Problem, Sides
from .arguments import longest_list
from .cases import Case, answers_to, fitted, roots_of
from .forms import Form, ProofContext, forms_of
from .instances import Outline, matches
from .replay import Replay
from .shortcuts import SHORTCUTS

_HIGHEST_RANK = Limits().rank
_LEAST_RANK = 4
"""That of a batch of images. Below it, what has been shown is not called a proof."""
_MOST_KINDS = 2000
_MOST_DOUBTS = 12
"""That torch does not confirm. One is enough to end the proof, but a later one may be real."""
_SHARE_OF_PROBES = 0.03
"""Of the cases, for each rank that they do not suffice for."""
_MOST_PROBES = 600


class _TooRough(Exception):
    """A rough case has left a doubt."""


class _Refuted(Exception):
    """The argument is the counterexample, as text."""


@dataclass
class _Kind:
    """One way of taking a rule's steps, with one kind of call at each."""

    outline: Outline
    forms: Sequence[Form]
    counts: list[int] = field(default_factory=list)
    """The paths of each rank that has been gone through."""
    answers: int = 0
    may_be_rough: bool = True

    @property
    def estimate(self) -> float:
        """Of the paths of the next rank."""
        *_, before, last = 1, 1, *self.counts
        return last * max(last / before, 2) * 1.25


class RuleProver(RuleChecker):
    def proof(self, rules: Sequence[Rule], sampled: Verdict, cases: int) -> Verdict:
        """On the directions of one rule, which sampling has found no fault in."""
        with helpers.adapted(SHORTCUTS):
            return quietly(lambda: _Attempt(self, rules, cases).verdict(sampled))

    def refutation(self, case: Case, instance: Instance) -> tuple[int, str | None]:
        """How many answers the rule gives for a real instance, and what is wrong with one."""
        query, context, count = case.outline.query, Context(self.rules, self.dialect), 0

        def shown(answer: Sequence[object], problem: Problem) -> tuple[int, str | None]:
            found = self._counterexample(query, instance, answer, problem)  # type: ignore[arg-type]
            return count, found.text if found else None

        try:
            fits = {pnode: fitted(pnode, instance, context) for pnode in query.pnodes}
            for bindings in matches(fits, query):
                roots = roots_of(query, instance, bindings)
                for answer in answers_to(query, roots, bindings, context):
                    count += 1
                    if problem := Sides(roots, answer, instance.resolve, Random(0)).as_generated():
                        return shown(answer, problem)
        except RuleFailed as error:
            return shown((), Problem(f"the rule fails: {error}"))
        return count, None


class _Attempt:
    def __init__(self, prover: RuleProver, rules: Sequence[Rule], cases: int) -> None:
        self._prover, self._rules, self._budget = prover, rules, cases
        self._paths = self._witnesses = 0
        self._doubts: list[str] = []
        self._assumed: set[str] = set()
        self._has_lists = self._has_index_maps = False

    def verdict(self, sampled: Verdict) -> Verdict:
        try:
            proof = self._proof()
        except _Refuted as refuted:
            return replace(sampled, status="unsound", detail=refuted.args[0])
        except Unprovable as obstacle:
            return sampled.unproved(self._doubts[0] if self._doubts else obstacle.args[0])
        return replace(sampled, status="proved", detail=str(proof), proof=proof)

    def _proof(self) -> Proof:
        kinds = list(itertools.islice(self._kinds(), _MOST_KINDS + 1))
        if len(kinds) > _MOST_KINDS:
            raise Unprovable("it matches too many kinds of call")
        rank = self._highest_rank(kinds)
        self._probe(kinds, rank)
        if self._doubts:
            raise Unprovable(self._doubts[0])
        if rank < _LEAST_RANK:
            shown = f"no fault up to rank {rank}, but " * (rank >= 0)
            raise Unprovable(f"{shown}rank {rank + 1} takes more than {self._budget:,} cases")
        if not self._witnesses or not any(kind.answers for kind in kinds):
            raise Unprovable(f"no instance of it was found up to rank {rank}")
        cases = sum([sum(kind.counts[: rank + 1]) for kind in kinds])
        bounds = [f"lists have up to {longest_list(rank)} items"] * self._has_lists
        bounds += [f"index maps have up to {rank} atoms"] * self._has_index_maps
        return Proof(rank, cases, (*bounds, *sorted(self._assumed)))

    def _kinds(self) -> Iterator[_Kind]:
        context = ProofContext(self._prover.rules, self._prover.dialect)
        for rule in self._rules:
            if rule.reads_graph:
                raise Unprovable("it looks at the graph around what it matches")
            for query in compile_rule(rule, has_views=False):
                outline = Outline(query)
                each = [forms_of(p, query, context, self._prover.calls) for p in outline.pnodes]
                yield from (_Kind(outline, forms) for forms in itertools.product(*each))

    def _highest_rank(self, kinds: Sequence[_Kind]) -> int:
        """Goes through one rank after the other, and gives the last that the cases sufficed for."""
        for rank in range(_HIGHEST_RANK + 1):
            estimate = sum([kind.estimate for kind in kinds])
            is_hopeless = rank > _LEAST_RANK and self._paths + estimate > self._budget
            if is_hopeless or not all(map(self._next_rank, kinds)):
                return rank - 1
        return _HIGHEST_RANK

    def _next_rank(self, kind: _Kind) -> bool:
        # A witness is best looked for among exact cases.
        start, answers, is_rough = self._paths, 0, kind.may_be_rough and self._witnesses > 0
        for path in all_paths():
            if self._paths == self._budget:
                return False
            self._paths += 1
            try:
                answers += self._run(kind, path, len(kind.counts), answers, is_rough)
            except _TooRough:
                kind.may_be_rough = False
                return self._next_rank(kind)
        kind.counts.append(self._paths - start)
        kind.answers += answers
        return True

    def _probe(self, kinds: Sequence[_Kind], done: int) -> None:
        """Random paths of the higher ranks prove nothing, but may find a fault."""
        random = Random(f"{self._prover.seed} {self._rules[0].name}")
        for rank in range(done + 1, _HIGHEST_RANK + 1) if kinds else ():
            for _ in range(min(int(self._budget * _SHARE_OF_PROBES), _MOST_PROBES)):
                self._run(random.choice(kinds), Path([], random), rank, -1, is_rough=False)

    def _run(self, kind: _Kind, path: Path, rank: int, earlier_answers: int, is_rough: bool) -> int:
        case = Case(kind.outline, kind.forms, self._prover.rules, path, rank, is_rough)
        try:
            if not case.run():
                return 0
        except Unprovable as obstacle:
            raise _TooRough if is_rough else obstacle from None
        self._has_lists |= case.maker.arguments.has_lists
        self._has_index_maps |= case.maker.arguments.has_index_maps
        self._assumed |= case.dialect.assumed
        if case.doubt:
            self._follow_up(case)
        elif case.answers and (not earlier_answers or not self._witnesses):
            self._witness(case)
        return case.answers

    def _follow_up(self, case: Case) -> None:
        assert case.doubt is not None
        facts, reason = case.dialect.facts, case.doubt.reason
        if solver.ask(statements := facts.everything()) is solver.Answer.NONE:
            return  # No numbers lead along this path.
        if facts.is_rough:
            raise _TooRough
        if (statement := case.doubt.statement) is not None:
            statements.append(statement._replace(parts=(facts.normal(statement.parts[0]),)))
        if (solution := solver.small_solution(statements)) is None:
            reason = "the solver could not decide a case"
        else:
            try:
                instance = Replay(case, solution, self._prover.dialect).instance()
                if text := self._prover.refutation(case, instance)[1]:
                    raise _Refuted(text)
            except IllTyped as error:
                reason = f"{reason}, where {error}" if "too large" in str(error) else reason
        self._doubts.append(reason)
        if len(self._doubts) == _MOST_DOUBTS:
            raise Unprovable(reason)

    def _witness(self, case: Case) -> None:
        """Holds the run on unknowns to a real one."""
        if (solution := solver.small_solution(case.dialect.facts.everything())) is None:
            return
        try:
            instance = Replay(case, solution, self._prover.dialect).instance()
        except IllTyped:
            return
        count, text = self._prover.refutation(case, instance)
        if text:
            raise _Refuted(text)
        self._witnesses += bool(count and case.answers)
