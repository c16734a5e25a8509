"""Which steps of a result the checker may take on trust: those of rules whose laws it lacks."""

import functools
from collections.abc import Mapping
from pathlib import Path

from rewrite_engine.checker.certificate import Claims
from rewrite_engine.errors import Location
from rewrite_engine.frontend import Part
from rewrite_engine.pipeline import Pipeline
from rewrite_engine.rules import CERTIFIED, FOLDER

_FREED = ("free_input", "free_output")
"""These stand for a value in whichever layout."""


def claims(pipeline: Pipeline, part: Part, names: Mapping[int, str]) -> Claims:
    old, new, name = part.lowered.graph.nodes, part.graph.nodes, part.lowered.name
    equals = {
        names[i]: name(n.equals)
        for i, n in enumerate(new)
        if n.equals is not None and i in names and n.op.name not in _FREED
    }
    built = {names[i]: node.rules for i, node in enumerate(new) if node.rules and i in names}
    rules, report = pipeline.rules, pipeline.report
    others = [
        r.name for r in rules.rules if report.rules[r.name].matches and not _is_known(r.location)
    ]
    described = {
        op
        for key, descriptions in rules.descriptions.items()
        if not all(_is_known(description.location) for description in descriptions)
        for op in rules.families.get(key, (key,))
    }
    if not others and not described:
        return Claims(equals, built)

    trusted: dict[int, tuple[str, ...]] = {}
    for index, node in enumerate(new):
        own = node.rules if node.op.name in described else filter(others.__contains__, node.rules)
        # A folded constant is one node of the result.
        folded = [rule for i in node.inputs if i not in names for rule in trusted.get(i, ())]
        if found := (*own, *folded):
            trusted[index] = found
    removers = {
        egraph.signatures[signature].op.name: (rule,)
        for egraph in pipeline.egraphs
        for signature, rule in egraph.removers.items()
        if rule in others
    }
    kept = {(node.origin, node.op.name) for node in new}
    gone = {}
    for origin, node in enumerate(old):
        if node.inputs and (origin, op := node.op.name) not in kept:
            if op in removers or (others and op not in rules.conversions):
                gone[name(origin)] = removers.get(op, tuple(others))
            elif op in described:
                gone[name(origin)] = (f"op {op}",)
    return Claims(equals, built, {names[i]: own for i, own in trusted.items() if i in names}, gone)


def _is_known(location: Location | None) -> bool:
    return location is not None and _is_certified(location.file)


@functools.lru_cache(maxsize=256)
def _is_certified(file: str) -> bool:
    path, folder = Path(file).resolve(), FOLDER.resolve()
    return path.is_relative_to(folder) and path.relative_to(folder).as_posix() in CERTIFIED
