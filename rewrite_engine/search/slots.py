"""The tables through which the index feeds the joins, and the names of their columns."""

import functools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from rewrite_engine.language.query import Site
from rewrite_engine.language.unify import Bindings
from rewrite_engine.search.egraph import Relation


@dataclass(eq=False, slots=True)
class Slot:
    """The fits of a template that are wired alike, as rows for egglog."""

    relation: Relation
    """A signature, its keys, the linked parameters and the linked operands' places."""
    keys: int
    is_direct: bool
    """Whether there is no operand to look for: none is linked, or there is only one."""
    shapes: list[set[Hashable]]
    """Those that it has met: of its value, and of each linked operand."""


@dataclass(eq=False, slots=True)
class Port:
    """How one site reads a slot. It has `None` for the columns that only other sites need."""

    site: Site
    slot: Slot
    key: int
    parameters: list[str | None]
    links: list[tuple[str, int | None] | None]
    """A variable and, if that one holds a list, a position in it."""
    exported: list[tuple[str, str]]
    """Variables of the site, each with the template's."""
    tensors: set[str]
    """Those of the template's that hold any."""
    keys: Mapping[Hashable, int]
    """All that the index has given out in its column."""
    fits: dict[int, tuple[Bindings, int]] = field(default_factory=dict)
    """By key: what the site contributes to a match, and a signature that gave that."""

    @property
    def linked(self) -> list[str | None]:
        return [link and (link[0] if link[1] is None else f"{link}") for link in self.links]


@functools.cache
def value_variable(name: str) -> str:
    """The egglog variable for a rule's variable, whose own name may be any text."""
    return f"v{name.encode().hex()}_"


@functools.cache
def operands_variable(holder: str) -> str:
    return f"a{holder.encode().hex()}_"


def numbered(prefix: str, count: int) -> list[str]:
    return [f"{prefix}{index}_" for index in range(count)]


def column_variables(index: int, port: Port) -> tuple[str, ...]:
    """A variable for each column of the table of e-nodes that fit the slot of site `index`."""
    keys = numbered(f"k{index}_", port.slot.keys)
    keys[port.key] = f"k{index}_"
    parameters = [
        f"i{value_variable(name)}" if name else f"i{index}_{column}_"
        for column, name in enumerate(port.parameters)
    ]
    links = [
        value_variable(name) if name else f"link{index}_{column}_"
        for column, name in enumerate(port.linked)
    ]
    operands = [f"operands{index}_", *links]
    if port.slot.is_direct:
        operands = [value_variable(name) for name in port.linked if name][:1] or operands[:1]
    return *keys, *parameters, value_variable(port.site.owner), *operands


def agree(ports: Sequence[Port]) -> bool:
    """Whether each shared variable is a tensor at all its sites, or at none."""
    bearers = Counter(name for port in ports for name in port.site.linked)
    wired = Counter(link for port in ports for link in set(port.links) if link)
    return all(count == bearers[name] for (name, _), count in wired.items())
