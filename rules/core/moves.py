"""An op in another layout: its operands converted and its parameters renamed to match."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from rewrite_engine.ir.sizes import Dim, Shape, product
from rewrite_engine.ir.terms import MOVED, OPERAND, AxisNote, Op, Term, Type, Value
from rewrite_engine.layouts.index_maps import index_map
from rewrite_engine.layouts.permutations import Permutation, inverse, is_identity, permuted
from rewrite_engine.layouts.spelling import permute, rearrange, view

from .extents import same_sizes
from .frames import Frame, Member, amounts_by_axis, are_neighbours, named_axes, neutral_amount
from .rearrangements import arranged


class Conversion(NamedTuple):
    """View as `pieces`, permute by `order`, view as `shape`."""

    pieces: Shape
    order: Permutation
    shape: Shape

    def of(self, x: Value) -> Value:
        if is_identity(self.order):
            return view(x, self.shape)
        return rearrange(x, index_map(self.pieces, self.order), self.shape)


class Moved(NamedTuple):
    """The op in its new layout, and how each result there comes from the old one."""

    term: Term
    results: list[Conversion | None]


def permuting(term: Term, frame: Frame, order: Permutation, *notes: str) -> Moved | None:
    """The op with the axes of its frame in this order."""

    def own_order(axes: tuple[int, ...]) -> Permutation:
        return tuple([axes.index(axis) for axis in order if axis in axes])

    operands = []
    for operand, member in zip(term.operands, frame.operands, strict=True):
        if member.broadcasts:
            operand = arranged(operand, order)
        elif member.axes is not None:
            operand = permute(operand, own_order(member.axes))
        elif frame.spatial and operand.rank == frame.rank and min(order[2:]) == 2:
            operand = permute(operand, (0, 1, *order[2:]))
        operands.append(operand)
    results = [
        None
        if m.axes is None
        else Conversion(m.shape, p := own_order(m.axes), permuted(m.shape, p))
        for m in frame.results
    ]
    return _assemble(term, frame, order, operands, results, *notes)


class Piece(NamedTuple):
    """A factor of an axis of the frame."""

    axis: int
    size: Dim


def regrouping(
    term: Term, frame: Frame, pieces: Sequence[Piece], order: Permutation, is_compact: bool = False
) -> Moved | None:
    """The op with its free axes cut into `pieces`, and those in this order.

    Neighbouring pieces that all tensors treat alike make one axis again. If that gives the old
    axes, as for the rows of a matrix product, the op is the same unless it is to be compact.
    Otherwise its rank may change.
    """
    members = [m for m in frame.operands + frame.results if m.axes is not None]
    kinds: list[Hashable] = [
        axis if axis in frame.acted_on else tuple([m.size(axis) == size for m in members])
        for axis, size in enumerate(frame.sizes)
    ]

    def runs(sequence: Sequence[Piece]) -> list[Piece]:
        groups = (list(g) for _, g in itertools.groupby(sequence, lambda piece: kinds[piece.axis]))
        return [Piece(group[0].axis, product(piece.size for piece in group)) for group in groups]

    old, new = runs(pieces), runs(permuted(pieces, order))
    is_same = [(kinds[a], size) for a, size in old] == [(kinds[a], size) for a, size in new]
    is_same &= not is_compact
    if not is_same and (frame.keeps_rank or "trailing_pads" in frame.parameters.values()):
        return None

    def extent(member: Member, piece: Piece) -> Dim | None:
        size = member.size(piece.axis)
        if size is None:
            return 1 if member.broadcasts else None
        return size if piece.axis in frame.acted_on or size == 1 else piece.size

    def conversion(member: Member) -> Conversion | None:
        if member.axes is None or not member.shape:
            return None
        shape = tuple([size for run in new if (size := extent(member, run)) is not None])
        own = tuple([1 if (size := extent(member, piece)) is None else size for piece in pieces])
        return Conversion(own, order, member.shape if is_same else shape)

    operands = [
        operand if (steps := conversion(member)) is None else steps.of(operand)
        for operand, member in zip(term.operands, frame.operands, strict=True)
    ]
    sources = range(frame.rank) if is_same else [run.axis for run in new]
    return _assemble(term, frame, sources, operands, list(map(conversion, frame.results)))


def merging_reduced(term: Term, frame: Frame) -> Term:
    """The op with the neighbours among its reduced axes as one. Its results keep their order."""
    names = [name for name, role in frame.parameters.items() if role == "reduced"]
    if len(names) != 1 or not isinstance(axes := term.arguments.get(names[0]), tuple):
        return term
    if not term.op.is_plain:
        return term
    groups = itertools.groupby(range(frame.rank), lambda axis: axis in axes or -1 - axis)
    runs = [list(run) for _, run in groups]

    def shape(x: Value | Type, member: Member) -> Shape:
        own = [[size for axis in run if (size := member.size(axis))] for run in runs]
        return x.shape if member.axes is None else tuple(map(product, filter(None, own)))

    results = term.type.items or (term.type,)
    operands = tuple(map(view, term.operands, map(shape, term.operands, frame.operands)))
    types = [*map(Type.with_shape, results, map(shape, results, frame.results))]
    merged = tuple([place for place, run in enumerate(runs) if run[0] in axes])
    op = Op(term.name, {**term.op.params, names[0]: merged}, term.op.variant, term.op.notes)
    return Term(op, operands, term.type._replace(items=(*types,)) if term.type.items else types[0])


def _assemble(
    term: Term,
    frame: Frame,
    sources: Sequence[int],
    operands: list[Value],
    results: list[Conversion | None],
    *notes: str,
) -> Moved | None:
    """`sources` gives, for each new axis, the old axis that it is or is a part of."""
    pinned = range(frame.rank - frame.pinned, frame.rank)
    if list(sources[len(sources) - frame.pinned :]) != list(pinned):
        return None
    if frame.spatial and min(sources[2:]) < 2:
        return None
    if frame.channel is not None and (place := sources.index(frame.channel)) != frame.channel:
        has_axis_note = any(isinstance(note, AxisNote) for note in term.op.notes)
        if frame.keeps_rank or frame.parameters or has_axis_note:
            return None
        operands = [
            operand if member.axes is None else view(operand, _around(operand.shape, place))
            for operand, member in zip(operands, frame.operands, strict=True)
        ]
        results = [r and r._replace(shape=_around(r.shape, place)) for r in results]
    old_types = term.type.items or (term.type,)
    types = [t.with_shape(r.shape) if r else t for t, r in zip(old_types, results, strict=True)]
    params = dict(term.op.params)
    for name, role in frame.parameters.items():
        if params.get(name) is not None and role != "trailing":
            params[name] = _renamed(params[name], role, frame.rank, sources, types[0].shape)
            if params[name] is None:
                return None
    type = term.type._replace(items=tuple(types)) if term.type.items else types[0]
    op = term.op
    if (own_notes := tuple([_followed(note, frame, sources) for note in op.notes])) != op.notes:
        op = Op(op.name, params, op.variant, own_notes)
    return Moved(Term(as_moved(op, params, *notes), tuple(operands), type), results)


def _followed(note: Hashable, frame: Frame, sources: Sequence[int]) -> Hashable:
    if not isinstance(note, AxisNote) or not (axes := (member := frame.member(note)).axes):
        return note
    own = [axis for axis in sources if axis in axes or member.broadcasts]
    return note._replace(axis=own.index(axes[note.axis]) - len(own))


def as_moved(op: Op, params: Mapping[str, Any], *notes: str) -> Op:
    return Op(op.name, params, op.variant, (*op.notes, *[MOVED] * (MOVED not in op.notes), *notes))


def _around(shape: Shape, axis: int) -> Shape:
    """The same elements with `axis` second: `(-1, C)` if it was last."""
    after = (product(shape[axis + 1 :]),) if axis < len(shape) - 1 else ()
    return (product(shape[:axis]), shape[axis], *after)


def _renamed(value: Any, role: str, rank: int, sources: Sequence[int], result: Shape) -> Any:
    if role == "shape":
        return result
    if role == "spatial":
        has_one_each = isinstance(value, tuple) and len(value) > 1
        return permuted(value, tuple([axis - 2 for axis in sources[2:]])) if has_one_each else value
    if role == "indices":
        axes = [sources.index(axis) for axis, index in enumerate(value) if index is not None]
        return (None,) * axes[0] + (OPERAND,) * len(axes) if are_neighbours(axes) else None
    if role in ("axis", "reduced"):
        axes = [sources.index(axis) for axis in named_axes(value, role, rank) or ()]
        if not isinstance(value, tuple):
            return axes[0]
        return tuple(sorted(axes) if role == "reduced" else axes)
    amounts = permuted(amounts_by_axis(value, role, rank), tuple(sources))
    if role in ("repeats", "offsets"):
        return amounts
    if role == "leading_pads":
        return tuple([amount for pair in amounts for amount in pair])
    padded = [axis for axis, pair in enumerate(amounts) if pair != neutral_amount(role)]
    count = len(amounts) - min(padded, default=len(amounts) - 1)
    if role == "trailing_pads":
        # A reflection refuses a trailing axis that is empty, padded or not.
        if count > len(value) // 2 or 0 in result:
            return None
        count = len(value) // 2
    return tuple([amount for pair in amounts[::-1][:count] for amount in pair])


def restored(result: Value, conversion: Conversion | None, shape: Shape) -> Value:
    """A moved op's result, back in the layout and the shape that it had."""
    if conversion is None:
        return result
    pieces, order, _ = conversion
    if same_sizes(pieces, shape):
        return permute(view(result, permuted(pieces, order)), inverse(order))
    return Conversion(permuted(pieces, order), inverse(order), shape).of(result)
