"""Loading the rules that a user names, once for as long as their files stay the same."""

import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rewrite_engine.api.collector import collector_paused
from rewrite_engine.api.frontends import frontend_for
from rewrite_engine.errors import OptionError
from rewrite_engine.language.loader import Loader
from rewrite_engine.language.registry import FUNCTIONS
from rewrite_engine.language.rule import Rule, RuleSet, did_you_mean
from rewrite_engine.rules import FOLDER, PRELUDE, SETS

RuleSource = str | os.PathLike[str] | Rule
Rules = RuleSource | Iterable[RuleSource] | None


def rule_set(rules: Rules) -> RuleSet:
    """The chosen rules, checked, with the built-in declarations about ops."""
    key = tuple(map(_resolved, listed_rules(rules))), tuple(FUNCTIONS.values())
    if any(_stamp(file) != stamp for file, stamp in _cached_rules(*key)[1]):
        _cached_rules.cache_clear()
    return _cached_rules(*key)[0]


def listed_rules(rules: Rules) -> list[Any]:
    if rules is None:
        return ["layout"]
    return list(rules) if isinstance(rules, Iterable) and not isinstance(rules, str) else [rules]


def _resolved(source: Any) -> Rule | Path:
    if isinstance(source, Rule):
        return source
    if not isinstance(source, str | os.PathLike):
        raise OptionError(f"rules are set names, paths and `Rule`s, not {source!r}")
    if source in SETS:
        return Path(SETS[str(source)])
    if isinstance(source, str) and source.isidentifier() and not os.path.isfile(source):
        advice = did_you_mean(source, SETS) or f"; the built-in ones are {', '.join(SETS)}"
        raise OptionError(f"unknown rule set `{source}`{advice}")
    return Path(source).absolute()


def _loader(rules: RuleSet) -> Loader:
    return Loader(rules, frontend_for().dialect(rules), SETS, FOLDER)


@functools.cache
def _prelude() -> RuleSet:
    loader = _loader(RuleSet())
    for path in PRELUDE:
        loader.add_file(path)
    return loader.rules


@functools.lru_cache(maxsize=64)
@collector_paused()
def _cached_rules(
    sources: tuple[Rule | Path, ...], _functions: object
) -> tuple[RuleSet, list[tuple[str, bytes | None]]]:
    """Also what the user's files held: they, like the functions, may change between calls."""
    loader = _loader(_prelude().copy())
    for source in sources:
        if isinstance(source, Rule):
            loader.add_rule(source)
        else:
            loader.add_file(source)
    built_in = FOLDER.resolve()
    own = [file for file in loader.rules.files if not Path(file).is_relative_to(built_in)]
    loader.rules.is_built_in = not own and all(isinstance(source, Path) for source in sources)
    return loader.rules, [(file, _stamp(file)) for file in own]


def _stamp(file: str) -> bytes | None:
    try:
        return Path(file).read_bytes()
    except OSError:
        return None
