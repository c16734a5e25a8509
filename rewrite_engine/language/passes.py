"""The order in which rules run. Each pass saturates the graph that the one before extracted."""

from rewrite_engine.language.query import queries
from rewrite_engine.language.rule import Rule, RuleSet

MOST_READINGS = 4
"""The rules that read the graph see their own outputs only in another pass. They get so many."""


def passes(rules: RuleSet) -> list[list[Rule]]:
    """Those that read the graph come first: beside its layouts, their outputs would be too many.

    Replacements run before the equalities, which might hide a match, and again after. Those of
    conversions run only after: the conversions must first have their chance to cancel.
    """
    readers = [rule for rule in rules.rules if rule.reads_graph]
    equalities = [rule for rule in rules.rules if not rule.replace and not rule.reads_graph]
    replacements = [rule for rule in rules.rules if rule.replace and not rule.reads_graph]
    early = [
        rule
        for rule in replacements
        if equalities and not all(query.is_within(rules.conversions) for query in queries([rule]))
    ]
    others = [own for own in (early, equalities, replacements) if own] or [[]]
    return [readers] * bool(readers) + others
