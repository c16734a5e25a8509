"""One link of a chain of ops, as `walk_back` and rules describe it."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from rewrite_engine.errors import RuleError


@dataclass(frozen=True)
class OpStep:
    """What one link of a chain must be, and which argument leads to the next.

    Attributes:
        op: An op, or its name, such as "relu" or "my_backend::lookup".
        predicate: Picks the nodes to accept when there is no `op`. A step with
            neither accepts nothing.
        optional: The chain may lack this link.
        repeat: Takes as many such links in a row as there are, perhaps none.
        require_single_user: Accept only a node that exactly one other node uses.
        nargs: The fewest positional arguments, or an inclusive `(fewest, most)`.
        kwargs: The keyword arguments that the node may have.
        arg_index: The positional argument that the chain goes on through.
    """

    op: Any = None
    predicate: Callable[[Any], bool] | None = None
    optional: bool = False
    repeat: bool = False
    require_single_user: bool = True
    nargs: int | tuple[int, int] = 1
    kwargs: Collection[str] = frozenset()
    arg_index: int = 0

    def __post_init__(self) -> None:
        if self.predicate is not None and not callable(self.predicate):
            raise RuleError(f"OpStep's predicate must be a function, not {self.predicate!r}")
        if not isinstance(self.nargs, int) and not _is_pair_of_ints(self.nargs):
            raise RuleError(
                f"OpStep's nargs must be a count or a (fewest, most) tuple, not {self.nargs!r}"
            )
        if not isinstance(self.arg_index, int):
            raise RuleError(f"OpStep's arg_index must be an integer, not {self.arg_index!r}")
        if isinstance(self.kwargs, str) or not isinstance(self.kwargs, Iterable):
            raise RuleError(f"OpStep's kwargs must be a set of names, not {self.kwargs!r}")
        # Callers pass a set; freezing it keeps the step hashable.
        object.__setattr__(self, "kwargs", frozenset(self.kwargs))

    def accepts_argument_count(self, count: int) -> bool:
        """Whether so many positional arguments satisfy `nargs` and reach `arg_index`."""
        fewest, most = self.nargs if isinstance(self.nargs, tuple) else (self.nargs, count)
        return fewest <= count <= most and -count <= self.arg_index < count

    def accepts_keywords(self, names: Iterable[str]) -> bool:
        """Whether the step declares every one of these keyword arguments."""
        return all(name in self.kwargs for name in names)


def _is_pair_of_ints(value: object) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and all(isinstance(n, int) for n in value)
