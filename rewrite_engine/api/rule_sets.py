"""Loading the rules that a user names, once for as long as their files stay the same."""

import functools
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from rewrite_engine.api.collector import collector_paused
from rewrite_engine.api.frontends import ATEN, frontend_for
from rewrite_engine.errors import OptionError
from rewrite_engine.language.loader import Loader
from rewrite_engine.language.registry import FUNCTIONS
from rewrite_engine.language.rule import Rule, RuleSet, did_you_mean
from rewrite_engine.rules import ANY_DELEGATE, FOLDER, LIBRARIES, SETS, TARGETS

RuleSource = str | os.PathLike[str] | Rule
Rules = RuleSource | Iterable[RuleSource] | None
TargetName = str | os.PathLike[str] | None


def rule_set(rules: Rules, traits: Collection[str] = (), ir: str = ATEN) -> RuleSet:
    """The chosen rules for a model with these traits, and the built-in declarations about ops."""
    sources = tuple([_resolved(source, ir) for source in listed_rules(rules)])
    key = sources, frozenset(traits), ir, tuple(FUNCTIONS.values())
    if any(_stamp(file) != stamp for file, stamp in _cached_rules(*key)[1]):
        _cached_rules.cache_clear()
    return _cached_rules(*key)[0]


def listed_rules(rules: Rules) -> list[Any]:
    if rules is None:
        return ["layout"]
    return list(rules) if isinstance(rules, Iterable) and not isinstance(rules, str) else [rules]


def target_file(target: TargetName, ir: str = ATEN) -> Path:
    if not isinstance(target, str | os.PathLike):
        raise OptionError(f"a target is a name or the path of a rule file, not {target!r}")
    if target in TARGETS:
        return _built_in(str(target), "target", ir)
    if isinstance(target, str) and not target.endswith(".rules") and not os.path.isfile(target):
        advice = f"the targets are {', '.join(TARGETS)}, or a rule file of yours"
        raise OptionError(f"unknown target `{target}`: {advice}{did_you_mean(target, TARGETS)}")
    return Path(target).absolute()


def _built_in(name: str, kind: str, ir: str) -> Path:
    library = LIBRARIES[ir]
    own = library.targets if kind == "target" else library.sets
    if name not in own:
        others = f"the {kind}s for them are {', '.join(own)}"
        raise OptionError(f"the {kind} `{name}` is not for {library.models}; {others}")
    return Path(own[name])


def _resolved(source: Any, ir: str) -> Rule | Path:
    if isinstance(source, Rule):
        return source
    if not isinstance(source, str | os.PathLike):
        raise OptionError(f"rules are set names, paths and `Rule`s, not {source!r}")
    if source in SETS:
        return _built_in(str(source), "rule set", ir)
    if source in TARGETS and not os.path.isfile(source):
        return _built_in(str(source), "target", ir)
    if isinstance(source, str) and source.isidentifier() and not os.path.isfile(source):
        sets = LIBRARIES[ir].sets
        advice = did_you_mean(source, sets) or f"; the built-in ones are {', '.join(sets)}"
        raise OptionError(f"unknown rule set `{source}`{advice}")
    return Path(source).absolute()


def _loader(rules: RuleSet, ir: str, traits: Collection[str] = ()) -> Loader:
    named = LIBRARIES[ir].sets | LIBRARIES[ir].targets | {"any-delegate": ANY_DELEGATE}
    return Loader(rules, frontend_for(ir).dialect(rules), named, FOLDER, traits)


@functools.cache
def _prelude(ir: str) -> RuleSet:
    loader = _loader(RuleSet(), ir)
    for path in LIBRARIES[ir].prelude:
        loader.add_file(path)
    return loader.rules


@functools.lru_cache(maxsize=64)
@collector_paused()
def _cached_rules(
    sources: tuple[Rule | Path, ...], traits: frozenset[str], ir: str, _functions: object
) -> tuple[RuleSet, list[tuple[str, bytes | None]]]:
    """Also what the user's files held: they, like the functions, may change between calls."""
    loader = _loader(_prelude(ir).copy(), ir, traits)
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
