"""Rules as their authors wrote them, for reading."""

import textwrap
from collections.abc import Mapping, Sequence

from rewrite_engine.language.rule import Rule
from rewrite_engine.writing.quoting import as_written


def listing(sets: Mapping[str, Sequence[Rule]]) -> str:
    """Each set holds the earlier ones. A rule that the last one keeps is listed under the first."""
    kept = {rule.location for rule in [*sets.values()][-1]}
    listed: set[str] = set()
    blocks = []
    for name, rules in sets.items():
        # A two-way rule is there twice, under one name.
        new = {r.name: r for r in rules if r.name not in listed and r.location in kept}.values()
        listed.update(rule.name for rule in new)
        blocks.append(f"{name}: {len(new)} rule{'' if len(new) == 1 else 's'}")
        blocks += [textwrap.indent(as_written(rule), "  ") for rule in new]
    return "\n\n".join(blocks)
