"""What an op's description promises, as a proof takes it.

The layout rules read descriptions through `frames.py`. This reading shares nothing with that one,
so that a proof covers it.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rewrite_engine.ir.terms import Term, Value
from rewrite_engine.language.evaluate import ANY_TENSOR
from rewrite_engine.language.rule import Description
from rewrite_engine.proofs.broadcasts import common_size
from rewrite_engine.proofs.integers import are_equal
from rewrite_engine.proofs.meanings import READ, WRITTEN, Axes, Symmetry, require
from rewrite_engine.proofs.paths import Unprovable
from rewrite_engine.proofs.unknowns import is_open

Sizes = tuple[Any, ...]

_WEIGHTS = {
    "per_feature": {0: WRITTEN},
    "out_by_in": {0: WRITTEN, 1: READ},
    "in_by_out": {0: READ, 1: WRITTEN},
}
_BROADCASTS = ("broadcast", "matrices")
LEAST_RANKS = {"tensor": 0, "broadcast": 0, "rows": 1, "matrices": 2, "channels": 2, "images": 2}
LEAST_RANKS |= {"planes": 3}
"""Of the tensors that move with the op."""
_NO_AMOUNTS: dict[str, tuple[int, ...]] = {"repeats": (1,), "offsets": (0,)}
_NO_AMOUNTS |= dict.fromkeys(["pads", "leading_pads", "trailing_pads"], (0, 0))


class _NoAxes(Exception):
    """The call names none, and so may depend on the order of all elements."""


def roles_of_operands(term: Term, description: Description) -> Iterator[str]:
    for name, value in term.arguments.items():
        count = sum(isinstance(v, Value) for v in (value if type(value) is tuple else (value,)))
        yield from [description.roles.get(name, description.roles.get(ANY_TENSOR, ""))] * count


def _own_sizes(x: Value, axes: Axes | None) -> Any:
    """Or, for a shape that is open, which one it is."""
    if axes is None:
        return id(x.type[0])
    return tuple([size for size, axis in zip(x.shape, axes.shared, strict=True) if axis is None])


class Reading:
    """One call, by its description. Raises `IllTyped` if the call does not fit that."""

    def __init__(self, term: Term, description: Description | None, keeps_rank: bool) -> None:
        self._term, self._description = term, description
        self._labels: dict[int, list[Any]] = {}
        self._named: set[int] = set()
        self._reduced: tuple[int, ...] = ()
        self._key: list[Any] = []
        self._shape: Sizes | None = None
        self._last = 0
        self._has_spatial = False
        self._sizes: list[Any] = []
        self.rank = 0
        self.is_opaque = description is None
        """Whether nothing is promised of this call."""
        try:
            if description is not None:
                self._read(description, keeps_rank)
        except _NoAxes:
            self.is_opaque = True
        if self.is_opaque:
            self._key, self._labels, self._reduced = [*term.op.params.items()], {}, ()
            self.operands = [
                None if is_open(x.type) else Axes((None,) * x.rank, {}) for x in term.operands
            ]

    def _read(self, description: Description, keeps_rank: bool) -> None:
        term, roles = self._term, description.roles
        tensors = list(zip(term.operands, roles_of_operands(term, description), strict=True))
        if unread := {role for _, role in tensors} - {"fixed", *_WEIGHTS, *LEAST_RANKS}:
            raise Unprovable(f"the role `{min(unread)}` of `{term.name}` has no meaning given")
        self._moving = [(x, role) for x, role in tensors if role in LEAST_RANKS]
        lists = [v for k, v in term.op.params.items() if roles.get(k) in ("shape", "repeats")]
        self.rank = max([x.rank for x, _ in self._moving] + [*map(len, lists)], default=0)
        for name, value in term.op.params.items():
            self._read_parameter(name, value, roles.get(name, "fixed"))
        kinds = {role for _, role in self._moving}
        self._read_tensors(kinds, "spatial" in roles.values())
        if keeps_rank or kinds & {"images", "planes"} or "trailing_pads" in roles.values():
            self._key.append(self.rank)
        weights = _WEIGHTS.keys() & roles.values()
        self._mixes = bool(weights - {"per_feature"})
        self._feature = self._feature_axis(kinds) if weights else None
        self.operands = [self._operand_axes(x, role) for x, role in tensors]
        self._written = self._features_written(tensors) if self._mixes else None
        self._sizes = [self._common_size(axis, tensors) for axis in range(self.rank)]

    def _label(self, axis: int, *label: Any) -> None:
        self._labels.setdefault(axis, []).append(label)

    def _read_parameter(self, name: str, value: Any, role: str) -> None:
        if role in ("axis", "reduced"):
            axes = value if type(value) is tuple else (value,)
            axes = tuple(range(self.rank)) if value is None and role == "reduced" else axes
            if not axes or any(axis is None for axis in axes) or not self.rank:
                raise _NoAxes
            require(all(-self.rank <= axis < self.rank for axis in axes), "no such axis")
            own = [int(axis) % self.rank for axis in axes]
            self._named.update(own)
            for place, axis in enumerate(own):
                self._label(axis, name, place if role == "axis" else None)
            if role == "reduced":
                self._reduced = tuple(own)
        elif role == "shape":
            self._shape = value
        elif role in _NO_AMOUNTS:
            self._read_amounts(name, value, role)
        elif role == "spatial" and type(value) is tuple and len(value) > 1:
            require(len(value) == self.rank - 2, "it takes an entry for each axis of an image")
            for axis, entry in enumerate(value, 2):
                self._label(axis, name, entry)
        else:
            self._key.append((name, value))
            self._last = max(self._last, len(value) if role == "trailing" else 0)

    def _read_amounts(self, name: str, value: Sizes, role: str) -> None:
        width = len(nothing := _NO_AMOUNTS[role])
        amounts = [value[start : start + width] for start in range(0, len(value), width)]
        if role in ("pads", "trailing_pads"):
            amounts = [nothing] * (self.rank - len(amounts)) + amounts[::-1]
        require(len(amounts) == self.rank and len(value) % width == 0, "it has other axes")
        if role == "trailing_pads":
            self._key.append((name, len(value)))
        for axis, amount in enumerate(amounts):
            if amount != nothing:
                self._label(axis, name, *amount)

    def _read_tensors(self, kinds: set[str], has_spatial: bool) -> None:
        for x, role in self._moving:
            require(x.rank >= LEAST_RANKS[role], "a tensor has too few axes")
        self._last = max(self._last, 2 * ("matrices" in kinds), "rows" in kinds)
        if kinds & {"channels", "images"}:
            self._label(1, "channels")
        if kinds & {"images", "planes"}:
            self._has_spatial = has_spatial
            self._last = 0 if has_spatial else self.rank - 2
            for axis in range(2, self.rank):
                self._label(axis, "spatial")
        require(self._last <= self.rank, "a tensor has too few axes")
        for place in range(1, self._last + 1):
            self._label(self.rank - place, "from the end", place)

    def _feature_axis(self, kinds: set[str]) -> int | None:
        if kinds & {"channels", "images"}:
            return 1
        if len(self._named) == 1:
            return min(self._named)
        return self.rank - 1 if self._last == 1 else None

    def _operand_axes(self, x: Value, role: str) -> Axes | None:
        is_read = role in LEAST_RANKS or self._has_spatial or len(_WEIGHTS.get(role, ())) > 1
        return self._axes(x.rank, role, is_result=False) if is_read or not is_open(x.type) else None

    def _axes(self, rank: int, role: str, is_result: bool) -> Axes:
        every = tuple(range(self.rank))
        if role not in LEAST_RANKS:
            turns = self._has_spatial and rank == self.rank and not is_result
            shared = (None, None, *every[2:]) if turns else (None,) * rank
            features = _WEIGHTS.get(role, {}) if self._feature is not None else {}
            return Axes(shared, {axis: name for axis, name in features.items() if axis < rank})
        if role in _BROADCASTS:
            own = every[self.rank - rank :]
        else:
            own = every if rank == self.rank else tuple([a for a in every if a not in self._named])
        require(len(own) == rank, "a tensor has other axes than the op")
        is_read = self._mixes and not is_result and role not in _BROADCASTS
        places = [place for place, axis in enumerate(own) if axis == self._feature]
        return Axes(own, dict.fromkeys(places, READ if is_read else WRITTEN))

    def _features_written(self, tensors: Sequence[tuple[Value, str]]) -> Any:
        """How many the result has, by a weight that has both kinds."""
        sizes: dict[str, list[Any]] = {READ: [], WRITTEN: []}
        for (x, role), axes in zip(tensors, self.operands, strict=True):
            is_matrix = len(_WEIGHTS.get(role, ())) > 1
            require(not is_matrix or x.rank > 1, "a weight has too few axes")
            for axis, name in axes.features.items() if axes else ():
                sizes[name] += [x.shape[axis]] * (is_matrix or name == READ)
        for own in sizes.values():
            require(all(are_equal(size, own[0]) for size in own), "the features differ in number")
        return sizes[WRITTEN][0] if sizes[WRITTEN] else None

    def _along(self, axis: int) -> list[Any]:
        """Each operand's size along an axis of the op, or 1."""
        pairs = zip(self._term.operands, self.operands, strict=True)
        return [
            x.shape[own.shared.index(axis)] if own and axis in own.shared else 1 for x, own in pairs
        ]

    def _common_size(self, axis: int, tensors: Sequence[tuple[Value, str]]) -> Any:
        """Of an axis without a label. It gets one if an op such as `gather` has two sizes there."""
        if axis in self._labels:
            return None
        sizes = list(zip(self._along(axis), [role for _, role in tensors], strict=True))
        firm = [size for size, role in sizes if role in LEAST_RANKS and role not in _BROADCASTS]
        if self._named and any(size != firm[0] for size in firm):
            self._label(axis, "uneven")
            return None
        firm += [] if self._shape is None else [self._shape[axis]]
        loose = [size for size, role in sizes if role in _BROADCASTS]
        return common_size(firm, loose)

    def identity(self) -> tuple[Any, ...]:
        """All that a result's dtype or an unlabelled size could depend on, but for the tensors."""
        return tuple(self._key)

    def shape(self, role: str, drops: bool, is_one: bool, size: Callable[[Any], Any]) -> Sizes:
        """Of a result that moves. `size` gives an unknown one, the same for the same key.

        With `drops` it lacks the axes that the op names. With `is_one` their sizes are 1.
        """
        if self._shape is not None:
            return self._shape
        about = {a: (tuple(labels), tuple(self._along(a))) for a, labels in self._labels.items()}
        own = map(_own_sizes, self._term.operands, self.operands)
        others = tuple(sorted(about.values(), key=repr)), tuple(own)

        def extent(axis: int) -> Any:
            if axis not in about or (is_one and axis in self._named):
                return 1 if axis in about else self._sizes[axis]
            if axis == self._feature and not self._mixes:
                return self._moving[0][0].shape[axis]
            if axis == self._feature and self._written is not None:
                return self._written
            return size((about[axis], others))

        return tuple([extent(a) for a in range(self.rank) if not (drops and a in self._named)])

    def symmetry(self, name: Any, commutes: bool) -> Symmetry:
        """Also asks that the term's type be one that the description allows."""
        types = self._term.type.items or (self._term.type,)
        roles = (self._description and self._description.results) or ("tensor",) * len(types)
        results: list[Axes | None] = []
        for type, role in zip(types, roles, strict=True):
            if self.is_opaque or role == "lost":
                results.append(Axes((None,) * len(type.shape), {}))
            else:
                results.append(None if role == "fixed" else self._result(type.shape, role))
        is_pooled = all(
            size == 1
            for type, axes in zip(types, results, strict=True)
            if axes
            for size, axis in zip(type.shape, axes.shared, strict=True)
            if axis in self._reduced
        ) and all(len(self._labels[axis]) == 1 for axis in self._reduced)
        pooled = self._reduced if is_pooled else ()
        labels = {axis: tuple(own) for axis, own in self._labels.items() if axis not in pooled}
        return Symmetry((name, *self._key), labels, pooled, self.operands, results, commutes)

    def _result(self, shape: Sizes, role: str) -> Axes:
        axes = self._axes(len(shape), role, is_result=True)
        require(self._shape is None or self._shape == shape, "its result has another shape")
        for size, axis in zip(shape, axes.shared, strict=True):
            is_free = axis is not None and axis not in self._labels
            require(not is_free or size == self._sizes[axis or 0], "its result has another shape")
        return axes
