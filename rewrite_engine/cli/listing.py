"""Rules as their authors wrote them, for reading."""

import itertools
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

from rewrite_engine.language.rule import Rule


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
        blocks += [textwrap.indent(_as_written(rule), "  ") for rule in new]
    return "\n\n".join(blocks)


def _as_written(rule: Rule) -> str:
    """The comment above a rule, its first line, and the lines that are indented under that."""
    if rule.location is None:
        return repr(rule)
    lines = Path(rule.location.file).read_text("utf-8-sig", "replace").split("\n")
    start = rule.location.line - 1
    comment = itertools.takewhile(lambda line: line.startswith("#"), reversed(lines[:start]))
    body = itertools.takewhile(lambda line: line[:1] in " \t)]", lines[start + 1 :])
    return "\n".join([*reversed(list(comment)), lines[start], *body]).rstrip()
