"""A rule as its author wrote it."""

import itertools
from pathlib import Path

from rewrite_engine.language.rule import Rule


def as_written(rule: Rule) -> str:
    """The comment above a rule, its first line, and the lines that are indented under that."""
    place = rule.location
    if place is None or not Path(place.file).is_file():
        return repr(rule)
    lines, start = Path(place.file).read_text("utf-8-sig", "replace").split("\n"), place.line - 1
    if lines[start : start + 1] != [place.text]:
        return repr(rule)  # The file has changed since.
    comment = itertools.takewhile(lambda line: line.startswith("#"), reversed(lines[:start]))
    body = itertools.takewhile(lambda line: line[:1] in " \t)]", lines[start + 1 :])
    return "\n".join([*reversed(list(comment)), lines[start], *body]).rstrip()
