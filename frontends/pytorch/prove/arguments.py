"""Every value that an argument of a call may have: axes one by one, and numbers as unknowns."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from rewrite_engine.ir.dialect import REQUIRED, Parameter
from rewrite_engine.ir.terms import Value
from rewrite_engine.proofs.integers import unknown_integer
from rewrite_engine.proofs.meanings import LONGEST_LIST
from rewrite_engine.proofs.paths import Impossible
from rewrite_engine.proofs.unknowns import AnyDType, Opaque, OpenShape

from .dialect import SymbolicDialect

FEWEST_ATOMS = 3
"""An index map has up to so many at any rank: fewer could not both shuffle an axis and move it."""

_BY_ROLE = {"reduced": "set of axes", "shape": "sizes", "repeats": "sizes", "offsets": "each axis"}
_BY_ROLE |= dict.fromkeys(["pads", "leading_pads", "trailing_pads"], "pairs")
_BY_ROLE |= {"axis": "distinct axes", "trailing": "last sizes", "spatial": "each spatial axis"}
_CLASSES = {"bool": bool, "int": int, "SymInt": int, "str": str, "float": float, "number": float}
_EXAMPLES = {bool: False, int: 1, str: "none", float: 2.5}


def longest_list(rank: int) -> int:
    return min(max(rank, 2), LONGEST_LIST)


@functools.cache
def _axis_lists(domain: str, rank: int, length: int | None) -> Sequence[tuple[int, ...]]:
    if domain == "permutation":
        return list(itertools.permutations(range(rank))) if length in (None, rank) else []
    each = itertools.combinations if domain == "set of axes" else itertools.permutations
    lengths = range(max(rank, 1) + 1) if length is None else [length]
    return [own for n in lengths for own in each(range(rank) if rank else (0, -1), n)]


@functools.cache
def _index_map_orders(count: int) -> Sequence[tuple[int, ...]]:
    """Those that leave no two neighbours side by side."""
    orders = itertools.permutations(range(count))
    return [p for p in orders if all(b != a + 1 for a, b in itertools.pairwise(p))]


class Arguments:
    """For the calls of one instance. `level` is the least bound on ranks that they need."""

    def __init__(self, dialect: SymbolicDialect, reads_numbers: bool) -> None:
        self._dialect, self._path, self._facts = dialect, dialect.path, dialect.facts
        self._reads_numbers = reads_numbers
        self._rank = dialect.highest_rank
        self._spatial_length: int | None = None
        self._examples = itertools.count()
        self._shapes: list[OpenShape] = []
        self.level = 0
        self.has_lists = self.has_index_maps = False

    def tensor(self) -> Value:
        shape = OpenShape(lambda: self._integers(self._path.choose(self._rank + 1), 0))
        self._shapes.append(shape)
        leaf = self._dialect.leaf(shape)
        if self._reads_numbers and not leaf.rank and self._path.choose(2):
            number = self.number("number", REQUIRED, is_read=True)
            is_float = isinstance(number, float)
            leaf.dtype.narrow(lambda dtype: ("float" in dtype) == is_float)  # type: ignore[attr-defined]
            leaf.type = leaf.type._replace(constant=True, number=number)
        return leaf

    @property
    def is_new(self) -> bool:
        """Whether the instance may be one that no lower bound on ranks has."""
        ranks = [self._rank if own.sizes is None else len(own.sizes) for own in self._shapes]
        return max([self.level, *ranks]) >= self._rank

    def length(self, least: int = 0, taken: int = 0, is_by_axis: bool = False) -> int:
        """Of a list, or of what is left of one. The ranks bound only one with an item by axis."""
        longest = max(longest_list(self._rank), self._rank * is_by_axis)
        length = self._path.pick(range(least, max(longest - taken, least + 1) + 1))
        self.has_lists = True
        if length + taken >= LONGEST_LIST and length > least + 1:
            self.level = max(self.level, length + taken)
        return length

    def index_map(self) -> tuple[tuple[Any, ...], tuple[int, ...]]:
        count = self._path.pick(range(2, max(self._rank, FEWEST_ATOMS) + 1))
        self.level = max(self.level, count * (count > FEWEST_ATOMS))
        self.has_index_maps = True
        return self._integers(count, 2), self._path.pick(_index_map_orders(count))

    def _integers(self, count: int, low: float = float("-inf")) -> tuple[Any, ...]:
        return tuple([unknown_integer(self._facts, low) for _ in range(count)])

    def parameter(
        self,
        parameter: Parameter,
        kind: str,
        meaning: str,
        given: dict[str, Any],
        rank: int,
        length: int | None,
        is_read: bool,
    ) -> Any:
        """`meaning` is its role or its domain. `length` is that of the pattern's list, if any."""
        domain = _BY_ROLE.get(meaning, meaning if meaning not in ("fixed", "start", "step") else "")
        is_read = is_read or bool(domain) or "ScalarType" in kind
        if kind.startswith("Optional["):
            if is_read and length is None and self._path.choose(2):
                return None
            kind = kind[len("Optional[") : -1]
        if not kind.startswith("List[") or not is_read:
            if "ax" in domain and "spatial" not in domain:
                axes = range(rank + (domain == "new axis"))
                return self._path.pick(axes or (0, -1))
            return self.number("int" if domain == "integer" else kind, parameter.default, is_read)
        if domain in ("permutation", "distinct axes", "set of axes"):
            return self._path.pick(_axis_lists(domain, rank, length))
        if length is None:
            length = self._length_of(domain, given, rank)
        if domain == "axes":
            return tuple([self._path.pick(range(rank)) for _ in range(length)])
        if domain == "sizes":
            self.level = max(self.level, length)
            if length > self._rank:
                raise Impossible
        if domain == "last sizes":
            shape = next(value for value in given.values() if isinstance(value, Value)).shape
            return shape[max(len(shape) - length, 0) :]
        if "sizes" in domain:
            return self._integers(length, 0)
        item = kind[len("List[") : -1]
        return tuple([self.number(item, REQUIRED, is_read=True) for _ in range(length)])

    def _length_of(self, domain: str, given: dict[str, Any], rank: int) -> int:
        if domain == "sizes":
            return self._path.choose(self._rank + 1)
        if domain == "pairs":
            return 2 * self._path.choose(rank + 1)
        if domain == "last sizes":
            return self._path.pick(range(1, rank + 1))
        if domain == "each axis":
            return rank
        if domain == "each spatial axis":
            if self._spatial_length is None:
                self._spatial_length = self._path.pick(sorted({1, max(rank - 2, 1)}))
            return self._spatial_length
        if domain.startswith("one for each of "):
            return max(len(given[domain.rpartition(" ")[2]]), 1)
        return self.length(domain == "some sizes")

    def number(self, kind: str, default: Any, is_read: bool) -> Any:
        """Or any other single value. One that the rule does not read needs no cases."""
        if kind == "ScalarType":
            return AnyDType(self._path)
        kind = "number" if kind == "Tensor" else kind.removeprefix("List[").removesuffix("]")
        class_ = _CLASSES.get(kind, object)
        if is_read and class_ is bool:
            return bool(self._path.choose(2))
        if is_read and (class_ is int or (kind == "number" and self._path.choose(2))):
            return unknown_integer(self._facts)
        if default is REQUIRED or (is_read and class_ is float):
            default = _EXAMPLES.get(class_)
            default = default + next(self._examples) if isinstance(default, float) else default
        return Opaque(self._path, class_, default)
