"""An op's description, applied to one node: which axes its tensors share, and what they allow."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from rewrite_engine.ir.sizes import Dim, Shape
from rewrite_engine.ir.terms import AxisNote, Term, Type, Value
from rewrite_engine.language.evaluate import ANY_TENSOR, Context
from rewrite_engine.language.registry import ROLES
from rewrite_engine.language.rule import Description

from .extents import broadcasts_to, first_long

INDICES = ("picks", "indices")
_FEATURE_AXES = {"per_feature": (None, 0), "out_by_in": (1, 0), "in_by_out": (0, 1)}
_FEATURE_AXES |= dict.fromkeys(INDICES, (None, 0))
"""The roles of weights, with the axes that meet an operand's features and a result's."""
_UNMOVED = {"fixed", "lost", *_FEATURE_AXES}
ROLES.update(
    dict.fromkeys(["tensor", "broadcast", "rows", "matrices", "channels", *_UNMOVED], True)
    | dict.fromkeys(["images", "planes", "ids"], True)
    | dict.fromkeys(["axis", "reduced", "shape", "repeats", "spatial", "start", "step"], False)
    | dict.fromkeys(["offsets", "pads", "leading_pads", "trailing_pads", "trailing"], False)
)
_PINNED_BY_ROLE = {"rows": 1, "matrices": 2, "ids": 1}
_LEAST_RANKS = {"rows": 1, "matrices": 2, "channels": 2, "images": 2, "planes": 3}
_SINGLE_AMOUNTS = {"repeats": 1, "offsets": 0}
"""The roles with one number for each axis, and the number that does nothing."""


@dataclass(frozen=True)
class Member:
    """An operand or a result. `axes` are those of the frame that it has; `None` if it is fixed."""

    shape: Shape
    """Empty if it is fixed."""
    axes: tuple[int, ...] | None
    broadcasts: bool = False
    role: str = "fixed"

    @property
    def features(self) -> tuple[int | None, int | None]:
        """Of a weight: the axes that go with an operand's features, and with a result's."""
        return _FEATURE_AXES.get(self.role, (None, None))

    def size(self, axis: int) -> Dim | None:
        return self.shape[self.axes.index(axis)] if self.axes and axis in self.axes else None


@dataclass
class Frame:
    """The axes of an op. It treats the slices along a free axis alike, and each on its own."""

    rank: int
    parameters: dict[str, str]
    """The roles of the parameters that speak of axes."""
    operands: list[Member] = field(default_factory=list)
    results: list[Member] = field(default_factory=list)
    acted_on: set[int] = field(default_factory=set)
    """Axes that may move, but not split or merge. The rest are free."""
    pinned: int = 0
    """So many trailing axes stay where they are."""
    channel: int | None = None
    """An axis that the op needs second."""
    sizes: list[Dim] = field(default_factory=list)
    keeps_rank: bool = False
    spatial: bool = False
    """Whether the axes from the third on may change places, though only with each other."""
    feature: int | None = None
    """An axis whose positions may come in any order, as long as the weights' do too."""
    mixes: bool = False
    """Whether the operand's features and the result's each have an order of their own."""

    def member(self, note: AxisNote) -> Member:
        return self.results[0] if note.tensor < 0 else self.operands[note.tensor]


def named_axes(value: Any, role: str, rank: int) -> tuple[int, ...] | None:
    """The axes that an `axis` or `reduced` argument names; `None` if that is not certain."""
    if value is None and role == "reduced":
        return tuple(range(rank))
    axes = value if isinstance(value, tuple) else (value,)
    if not axes or not all(type(axis) is int and -rank <= axis < rank for axis in axes):
        return None
    return tuple([axis % rank for axis in axes])


def amounts_by_axis(values: tuple[Any, ...], role: str, rank: int) -> list[Any]:
    """For each axis its repeat count, its offset, or its pair of pads."""
    if role in _SINGLE_AMOUNTS:
        return list(values)
    pairs = [values[i : i + 2] for i in range(0, len(values), 2)]
    if role == "leading_pads":
        return pairs
    return [(0, 0)] * (rank - len(pairs)) + pairs[::-1]


def neutral_amount(role: str) -> Any:
    return _SINGLE_AMOUNTS.get(role, (0, 0))


def _operand_roles(term: Term, description: Description) -> Iterator[str]:
    for name, value in term.arguments.items():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, Value):
                yield description.roles.get(name) or description.roles[ANY_TENSOR]


def frame_of(term: Term, context: Context) -> Frame | None:
    if (key := (frame_of, term)) not in context.memo:
        context.memo[key] = build_frame(term, context)
    frame: Frame | None = context.memo[key]
    return frame


def build_frame(term: Term, context: Context) -> Frame | None:
    """`None` wherever the node does not fit its description beyond doubt."""
    if (description := context.description(term)) is None:
        return None
    results = term.type.items or (term.type,)
    result_roles = description.results or ("tensor",) * len(results)
    if len(result_roles) != len(results) or not all(result.dtype for result in results):
        return None
    types = [*(operand.type for operand in term.operands), *results]
    tensors = list(zip(types, [*_operand_roles(term, description), *result_roles], strict=True))
    rank = max((len(type.shape) for type, role in tensors if role not in _UNMOVED), default=0)
    roles = description.roles
    frame = Frame(rank, {k: role for k, role in roles.items() if _speaks_of_axes(role)})
    # A back end's own op may be written for one rank.
    frame.keeps_rank = context.is_member(term.op, "keeps_rank") or (
        "::" in term.name and not context.is_member(term.op, "any_rank")
    )
    named = _read_parameters(frame, term)
    if named is None:
        return None
    members = [_member(frame, type, role, named) for type, role in tensors]
    found = [member for member in members if member is not None]
    if len(found) < len(members):
        return None
    frame.operands, frame.results = found[: len(term.operands)], found[len(term.operands) :]
    frame.acted_on |= named | set(range(rank - frame.pinned, rank))
    if weights := _FEATURE_AXES.keys() & roles.values():
        single = named if len(named) == 1 else {rank - 1} if frame.pinned == 1 else set()
        frame.feature = next(iter(single), None) if frame.channel is None else frame.channel
        frame.mixes = weights != {"per_feature"}
    for note in term.op.notes:
        if type(note) is AxisNote and (axes := frame.member(note).axes):
            frame.acted_on.add(axes[note.axis])
    for axis in range(rank):
        along = [(size, m.broadcasts) for m in found if (size := m.size(axis)) is not None]
        if axis in frame.acted_on or (size := _common_size(along)) is None:
            frame.acted_on.add(axis)
            size = first_long([size for size, _ in along])
        frame.sizes.append(size)
    return frame


def _common_size(along: Sequence[tuple[Dim, bool]]) -> Dim | None:
    """Each size comes with whether its tensor broadcasts."""
    firm = [size for size, broadcasts in along if not broadcasts]
    whole = firm[0] if firm else first_long([size for size, _ in along])
    for size, broadcasts in along:
        if not (broadcasts_to(size, whole) if broadcasts else size == whole):
            return None
    return whole


def _speaks_of_axes(role: str) -> bool:
    return role == "indices" or not (ROLES[role] or role in ("start", "step"))


def _read_parameters(frame: Frame, term: Term) -> set[int] | None:
    """The axes that arguments name. Notes in the frame what the other arguments ask of it."""
    named: set[int] = set()
    for name, role in frame.parameters.items():
        value = term.arguments.get(name)
        if role in ("axis", "reduced"):
            if (axes := named_axes(value, role, frame.rank)) is None:
                return None
            named.update(axes)
        elif role == "spatial":
            if isinstance(value, tuple) and len(value) not in (0, 1, frame.rank - 2):
                return None
        elif not isinstance(value, tuple):
            return None
        elif role == "indices":
            # Indices that stand apart, or a mask, would send the axes elsewhere.
            axes = tuple([axis for axis, index in enumerate(value) if index is not None])
            is_in_place = are_neighbours(axes) and term.rank == term.operands[0].rank
            if not is_in_place or any(value[axis].dtype.itemsize == 1 for axis in axes):
                return None
            named.update(axes)
        elif role == "trailing":
            frame.pinned = max(frame.pinned, len(value))
        elif role != "shape":
            amounts = amounts_by_axis(value, role, frame.rank)
            if len(amounts) != frame.rank:
                return None
            frame.acted_on.update(a for a, n in enumerate(amounts) if n != neutral_amount(role))
    return named


def are_neighbours(axes: Sequence[int]) -> bool:
    return bool(axes) and list(axes) == list(range(axes[0], axes[0] + len(axes)))


def _member(frame: Frame, type: Type, role: str, named: set[int]) -> Member | None:
    # A result that is lost still has a type.
    if role in _UNMOVED and (role != "lost" or len(type.shape) != frame.rank):
        return Member((), None, role=role)
    shape, every_axis = type.shape, tuple(range(frame.rank))
    if role == "lost":
        return Member(shape, every_axis, role=role)
    if len(shape) < _LEAST_RANKS.get(role, 0):
        return None
    frame.pinned = max(frame.pinned, _PINNED_BY_ROLE.get(role, 0))
    if role in ("broadcast", "matrices"):
        return Member(shape, every_axis[frame.rank - len(shape) :], broadcasts=True)
    if role == "ids":
        return Member(shape, every_axis[:-1]) if len(shape) == frame.rank - 1 else None
    if role in ("channels", "images"):
        frame.channel = 1
        frame.acted_on.add(1)
    if role in ("images", "planes"):
        frame.keeps_rank = True
        frame.spatial = frame.rank > 2 and "spatial" in frame.parameters.values()
        frame.pinned = 0 if frame.spatial else frame.rank - 2
        frame.acted_on.update(every_axis[2:])
    if len(shape) == frame.rank:
        return Member(shape, every_axis)
    # A reduction or a select drops the axes that it names; the parts of a stack lack theirs.
    rest = tuple([axis for axis in every_axis if axis not in named])
    return Member(shape, rest) if len(shape) == len(rest) else None
