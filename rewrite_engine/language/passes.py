"""The order in which rules run. Each pass saturates the graph that the one before extracted."""

from rewrite_engine.language.query import queries
from rewrite_engine.language.replacing import MAX_GENERATIONS
from rewrite_engine.language.rule import Rule, RuleSet

_MOST_BUILT_IN_SEARCHES = 4


def most_searches(rules: list[Rule]) -> int:
    """Of one pass."""
    is_built_in = all(rule.is_built_in and not rule.replace for rule in rules)
    return _MOST_BUILT_IN_SEARCHES if is_built_in else MAX_GENERATIONS


def passes(rules: RuleSet) -> list[list[Rule]]:
    phases = sorted({rule.phase for rule in rules.rules})
    groups = [[rule for rule in rules.rules if rule.phase == phase] for phase in phases]
    return [own for group in groups for own in _of_phase(group, rules.conversions)] or [[]]


def _of_phase(rules: list[Rule], conversions: set[str]) -> list[list[Rule]]:
    """Replacements run before the equalities, which might hide a match, and again after.

    Those of conversions run only after: the conversions must first have their chance to cancel.
    """
    equalities = [rule for rule in rules if not rule.replace]
    replacements = [rule for rule in rules if rule.replace]
    early = [
        rule
        for rule in replacements
        if equalities and not all(query.is_within(conversions) for query in queries([rule]))
    ]
    return [own for own in (early, *_readers_first(equalities), replacements) if own]


def _readers_first(equalities: list[Rule]) -> list[list[Rule]]:
    """Each output of a rule that reads the graph would take on every layout, so they settle first.

    Not beside a user's equalities, whose matches that might hide.
    """
    readers = [rule for rule in equalities if rule.reads_graph]
    others = [rule for rule in equalities if not rule.reads_graph]
    return [readers, others] if others and all(r.is_built_in for r in equalities) else [equalities]


def only_read(rules: list[Rule]) -> bool:
    """Whether a pass has nothing to search for, and other passes follow or come before."""
    return bool(rules) and all(rule.reads_graph and rule.is_built_in for rule in rules)
