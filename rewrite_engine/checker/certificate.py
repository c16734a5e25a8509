"""What the engine claims of a result, and what the checker finds."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from rewrite_engine.checker.tensors import Digits, Shape

NOT_COMPARED = (
    "some weights have no data, as on the meta device, so their contents were not compared"
)


@dataclass
class Claims:
    """Of one graph, by the names of nodes. None of it can make a step pass for checked."""

    equals: Mapping[str, str] = field(default_factory=dict)
    """For a new node, an old one with its value. Checking resumes there after a trusted step."""
    built: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The new nodes that rules built, and those rules."""
    trusted: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Those of them that rest on rules or descriptions whose laws the checker does not know."""
    gone: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The old nodes that such rules did away with."""
    edited: Callable[[], Collection[str]] = tuple
    """The new nodes that are no longer as the engine wrote them."""


@dataclass(frozen=True)
class TrustedStep:
    nodes: tuple[str, ...]
    """Of the result. The last is taken to have the value of a node of the input."""
    rules: tuple[str, ...]
    reason: str

    def __str__(self) -> str:
        rules = f" ({', '.join(self.rules)})" * bool(self.rules)
        return f"{', '.join(self.nodes)}: {self.reason}{rules}"


class Placement(NamedTuple):
    """A node's elements, in row-major order, are `as_strided` of its source's."""

    source: str
    offset: int
    digits: Digits
    """Extents and strides."""
    shape: Shape


@dataclass
class Certificate:
    """That a result has the values of the input, if the trusted steps are right."""

    trusted: list[TrustedStep] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    """What there was no data to compare."""
    placements: Callable[[], dict[str, Placement]] = field(default=dict, repr=False, compare=False)
    """By name, for each node of the result's own graph that gives one tensor."""

    @property
    def certified(self) -> bool:
        return not self.trusted

    def note(self, caveat: str) -> None:
        self.caveats += [caveat] * (caveat not in self.caveats)

    def __bool__(self) -> bool:
        return self.certified
