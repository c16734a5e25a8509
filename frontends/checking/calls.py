"""What the search for a rule's instances asks of an IR: random calls of its ops."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from random import Random
from typing import Any, NamedTuple, Protocol

from rewrite_engine.ir.terms import Term
from rewrite_engine.language.evaluate import DESCRIBED
from rewrite_engine.language.patterns import OpPattern
from rewrite_engine.language.rule import RuleSet

Sizes = tuple[int, ...]


@dataclass
class Suggestions:
    """Values that a rule mentions or computes, and so is likely to ask for."""

    numbers: list[Any] = field(default_factory=list)
    words: list[str] = field(default_factory=list)
    lists: list[Sizes] = field(default_factory=list)
    reads_contents: bool = False
    """Then a weight should often hold one number throughout, or another weight's data."""

    def plus(self, values: Iterable[Any]) -> "Suggestions":
        more = Suggestions(
            list(self.numbers), list(self.words), list(self.lists), self.reads_contents
        )
        for value in values:
            if type(value) in (int, float):
                more.numbers.append(value)
            elif isinstance(value, str):
                more.words.append(value)
            elif type(value) is tuple and all(type(item) is int for item in value):
                more.lists.append(value)
        return more


class Scene(NamedTuple):
    """The instance so far, which a new call is to fit."""

    random: Random
    style: Any
    suggested: Suggestions
    shapes: list[Sizes]
    """Those of its tensors."""
    values: dict[str, Any]
    """What the pattern's variables stand for. It gains the new ones."""
    aliases: Mapping[str, str]
    """For a variable, another that must have the same value."""
    earlier: Any
    """A call that served at this p-node before, if any did."""


class Calls(Protocol):
    def members(self, name: str, rules: RuleSet) -> list[str]: ...

    def may_have_several_results(self, name: str) -> bool: ...

    def style(self, random: Random, is_small: bool, literals: Iterable[Any]) -> Any:
        """What the tensors of one instance have in common."""

    def make(self, name: str, pattern: OpPattern, scene: Scene, has_past: bool) -> Term:
        """A normalised call that is meant to fit the pattern. Raises `IllTyped`.

        With `has_past` the rule looks behind what it matches, so operands should come of ops.
        """


def members(name: str, rules: RuleSet, tags: Mapping[str, Callable[[], list[str]]]) -> list[str]:
    """The ops that an op's or a family's name stands for. `tags` lists the IR's own families."""
    if name == DESCRIBED:
        inner = [key for key, found in rules.descriptions.items() if any(d.roles for d in found)]
    elif name in rules.families or name in tags:
        inner = list(rules.families.get(name, ()))
    else:
        return [name]
    found = [op for member in inner for op in members(member, rules, tags)]
    return list(dict.fromkeys([*found, *(tags[name]() if name in tags else ())]))
