"""Bounds on the search."""

from dataclasses import dataclass, fields
from enum import StrEnum

from rewrite_engine.errors import OptionError


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Whichever limit stops the search, the result is correct and costs no more than the input."""

    iterations: int | None = None
    """Rounds of rule application. A permute crosses one op a round, so by default any number."""
    nodes: int | None = None
    """E-nodes. By default 20,000 plus 150 for each node of the graph."""
    seconds: float = 60.0
    """For saturation and extraction together."""
    layouts: int = 32
    """Conversions of any one value. Rules leave a value alone once it has more."""
    rank: int = 6
    """No rewrite raises a tensor's rank past this."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is None and field.default is None:
                continue
            kind, kinds = ("a number", (int, float)) if field.type is float else ("an integer", int)
            if isinstance(value, bool) or not isinstance(value, kinds) or not value >= 0:
                raise OptionError(f"limit `{field.name}` must be {kind}, 0 or more: got {value!r}")

    def node_limit(self, graph_size: int) -> int:
        return 20_000 + 150 * graph_size if self.nodes is None else self.nodes


class StopReason(StrEnum):
    """Of several that apply, the last is reported."""

    SATURATED = "saturated"
    RANK_LIMIT = "rank_limit"
    LAYOUT_LIMIT = "layout_limit"
    MATCH_LIMIT = "match_limit"
    ITERATION_LIMIT = "iteration_limit"
    NODE_LIMIT = "node_limit"
    TIME_LIMIT = "time_limit"

    def joined(self, other: "StopReason") -> "StopReason":
        return max(self, other, key=list(StopReason).index)
