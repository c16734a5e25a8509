"""Chains of gathers by constant indices and of rearrangements, as one gather of whole rows."""

from collections.abc import Sequence
from typing import NamedTuple

from rewrite_engine.ir.sizes import Dim, Shape, common_factor, hint, product, quotient
from rewrite_engine.ir.terms import Term, Value, is_symbolic
from rewrite_engine.language.as_given import readers
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.registry import needs_context, reads_graph, register
from rewrite_engine.layouts import windows
from rewrite_engine.layouts.index_maps import IDENTITY, IndexMap, index_map, inverted
from rewrite_engine.layouts.spelling import rearrange, view

from ..core.movement import moved
from .origins import is_traceable, one_step, size_of
from .respelling import is_taken

_SHORTEST_ROW = 32
"""Bytes. Below that, reading the index costs as much as a second pass over the data."""
_MOST_ROWS = 1 << 16


class Gather(NamedTuple):
    """An `index_select` or a `roll`. Its `shape` is its operand's, with the other axes as two."""

    term: Term
    shape: Shape
    first_axis: int

    def of(self, rows: Value, context: Context) -> Term:
        """The same op on a tensor that has those axes too."""
        name = "dims" if self.term.name == "roll" else "dim"
        shift, axes = 1 - self.first_axis, self.term[name]
        axes = axes + shift if name == "dim" else tuple([axis + shift for axis in axes])
        arguments = self.term.arguments | {"self": rows, name: axes}
        return context.dialect.build(self.term.name, (), arguments)


Step = Gather | IndexMap


def _gather(y: Value) -> Gather | None:
    if not isinstance(y, Term) or y.name not in ("index_select", "roll") or not y.op.is_plain:
        return None
    (x, *index), axes = y.operands, y["dims"] if y.name == "roll" else (y["dim"],)
    is_known = all(i.constant for i in index) and not is_symbolic((*y.op.params.values(),))
    if not (is_known and axes and y.rank and is_traceable(x) and is_traceable(y)) or x.constant:
        return None
    first, end = min(axes), max(axes) + 1
    return Gather(y, (product(x.shape[:first]), *x.shape[first:end], product(x.shape[end:])), first)


@register
@needs_context
def folds_indices(context: Context, y: Term) -> bool:
    """A back end that folds for itself, or has no gather, may know the chain as it is written."""
    return context.rules.target.growth > 0 and bool(is_taken(context, y))


@register
@reads_graph
@needs_context
def one_gather(context: Context, y: Term) -> Value | None:
    """For the last of a chain of several. No gather is left if they undo each other."""
    steps: list[Step] = []
    x: Value = y
    source, count = x, 0
    while x is y or len(readers(x)) < 2:
        if gather := _gather(x):
            steps.insert(0, gather)
            x = source = gather.term.operands[0]
            count = len(steps)
        elif steps and (cut := one_step(x, context)) and size_of(cut.source) == size_of(x):
            steps[:0] = [m] if (m := windows.order_of(cut.window)).atoms else []
            x = cut.source
        else:
            break
    if count < 2 or (whole := _gathered(source, steps[-count:], context)) is None:
        return None
    # Gathers along axes of their own cannot undo each other.
    starts = [step.shape[0] for step in steps[-count:] if isinstance(step, Gather)]
    numbers = context.dialect.contents(whole["index"]) if len({*starts}) < count else None
    if numbers is not None and numbers.tolist() == list(range(hint(whole.operands[0].shape[1]))):
        return view(source, y.shape)
    return view(whole, y.shape)


@register
@needs_context
def regathered(context: Context, y: Term, m: IndexMap | None, n: IndexMap | None) -> Value | None:
    """`y`, by a gather that reads its operand as `m` leaves it, and writes as `n` would."""
    if (gather := _gather(y)) is None:
        return None
    m, n, x = m or IDENTITY, n or IDENTITY, y.operands[0]
    steps: list[Step] = [*[inverted(m)] * bool(m.atoms), gather, *[n] * bool(n.atoms)]
    whole = _gathered(rearrange(x, m, m.image or x.shape), steps, context)
    return whole and rearrange(moved(whole), inverted(n), y.shape)


def _gathered(x: Value, steps: Sequence[Step], context: Context) -> Term | None:
    outers, inners = zip(*map(_untouched, steps), strict=True)
    outer, inner = common_factor(outers), common_factor(inners)
    count = quotient(size_of(x), outer * inner)
    is_as_long = all(isinstance(step, Gather) and step.shape[-1] == inner for step in steps)
    is_short = hint(inner) * x.dtype.itemsize < _SHORTEST_ROW and not is_as_long
    if not isinstance(count, int) or count > _MOST_ROWS or is_short:
        return None
    build = context.dialect.build
    rows: Value = build("arange", (0, count, 1), {"device": x.type.device, "dtype": "int64"})
    for step in steps:
        if is_symbolic(shape := _between(step, outer, inner)):
            return None
        if isinstance(step, Gather):
            rows = step.of(view(rows, shape), context)
        else:
            rows = rearrange(rows, index_map(shape, step.order), rows.shape)
        if hint(size_of(rows)) > _MOST_ROWS:
            return None
    return build(
        "index_select", (view(x, (outer, count, inner)), 1, view(rows, (size_of(rows),))), {}
    )


def _untouched(step: Step) -> tuple[Dim, Dim]:
    """How many blocks it treats alike, and how many elements stay side by side."""
    if isinstance(step, Gather):
        return step.shape[0], step.shape[-1]
    atoms, order = step
    return atoms[0] if order[0] == 0 else 1, atoms[-1] if order[-1] == len(order) - 1 else 1


def _between(step: Step, outer: Dim, inner: Dim) -> Shape:
    """The shape in which the step takes the rows of one block."""
    first, *middle, last = step.shape if isinstance(step, Gather) else step.atoms
    return quotient(first, outer) or 0, *middle, quotient(last, inner) or 0


@register
@needs_context
def rolled(context: Context, x: Value, shifts: Sequence[int], axes: Sequence[int]) -> Value | None:
    """Without the shifts that come to nothing."""
    if not is_traceable(x) or is_symbolic(tuple(shifts)) or len(shifts) != len(axes):
        return None
    totals = dict.fromkeys(sorted(axes), 0)
    for shift, axis in zip(shifts, axes, strict=True):
        totals[axis] += shift
    kept = {a: n for a, n in totals.items() if not _is_whole_turns(n, x.shape[a])}
    return context.dialect.build("roll", (x, (*kept.values(),), (*kept,)), {}) if kept else x


def _is_whole_turns(shift: int, size: Dim) -> bool:
    return not (shift % size if isinstance(size, int) else shift)
