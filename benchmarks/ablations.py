"""The default rules with one part of the engine taken away, to show what that part is worth."""

import itertools
from typing import Any

from torch.export import ExportedProgram

from rewrite_engine import Call, Limits, OpPattern, Rule, Var, optimize
from rewrite_engine.api.rule_sets import rule_set
from rewrite_engine.language.patterns import mapped, walk

# Enough to take a permute across an op or two, fuse it with the next and tidy up.
_SHORT_MOVES = Limits(iterations=3)


def optimize_greedily(program: ExportedProgram) -> ExportedProgram:
    """Commits to the best short moves, over and over, until none lowers the cost."""
    while True:
        result = optimize(program, limits=_SHORT_MOVES)
        program = result.model
        if result.report.after.cost >= result.report.before.cost:
            return program


def python_calls_without_index(program: ExportedProgram) -> int:
    """The calls if each condition waited for a whole match, and each signature were its own key."""
    rules = [_unindexed(rule) for rule in rule_set(None).rules]
    report = optimize(program, rules=rules, fold_constants=False).report
    return sum(rule.python_calls for rule in report.rules.values())


def _unindexed(rule: Rule) -> Rule:
    fresh = (f"op{number}" for number in itertools.count())

    def named(part: Any) -> Any:
        return part.named(next(fresh)) if isinstance(part, OpPattern) and not part.name else part

    roots, given = mapped((rule.roots, rule.given), named)
    ops = [Var(str(part.name)) for part in walk((roots, given)) if isinstance(part, OpPattern)]
    sees_everything = Call(lambda *_: True, *ops)
    return Rule(rule.name, roots, rule.output, given=given, when=[sees_everything, *rule.clauses])
