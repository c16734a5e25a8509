"""The ATen ops that only move data, as index maps. Each raises `Malformed` where it is not one."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rewrite_engine.checker import meanings
from rewrite_engine.checker.forms import Form
from rewrite_engine.checker.meanings import axis_of
from rewrite_engine.checker.symbols import LARGEST_STATIC
from rewrite_engine.checker.tensors import (
    Malformed,
    Shape,
    Tensor,
    expanded,
    permuted,
    rearranged,
    repeated,
    reshaped,
    sliced,
)

from .calls import Call, Computed, Kind, Move, Site

Meaning = Callable[[Call], Move | Computed]
MEANINGS: dict[str, Meaning] = {}
means = functools.partial(meanings.given_to, MEANINGS)
VIEWS = "view _unsafe_view reshape view_as reshape_as ravel flatten unflatten squeeze unsqueeze"


def on_first(function: Callable[..., Any], *arguments: Any) -> Move:
    return lambda operands, _: function(operands[0], *arguments)


@means("clone contiguous alias detach lift_fresh_copy dim_order_ops::_clone_dim_order")
def _copy(_: Call) -> Move:
    return lambda operands, _: operands[0]


@means("to _to_copy dim_order_ops::_to_dim_order_copy")
def _cast(call: Call) -> Move | Computed:
    x, like = call.tensors[0], call.tensors[-1].kind
    kind = Kind(call.get("dtype", like.dtype), torch.device(call.get("device", like.device)))
    if kind.device.index is None and kind.device.type == x.kind.device.type:
        kind = kind._replace(device=x.kind.device)
    if kind == x.kind:
        return _copy(call)
    return Computed(meanings.pointwise(("cast", kind), [x.shape]), [x])


@means("copy")
def _overwritten(call: Call) -> Move | Computed:
    old, new = call.tensors
    if old.kind == new.kind:
        return lambda operands, _: expanded(operands[1], old.shape)
    return call.computed(meanings.pointwise("copy", call.shapes))


@means("permute channels_last::permute_copy")
def _permute(call: Call) -> Move:
    return on_first(permuted, [axis_of(axis, call.rank) for axis in call["dims"]])


@means("transpose swapaxes swapdims mT")
def _transpose(call: Call) -> Move:
    order = list(range(call.rank))
    if order:
        a, b = [axis_of(n, call.rank) for n in [*call.arguments.values()][1:] or (-2, -1)]
        order[a], order[b] = b, a
    return on_first(permuted, order)


@means("t numpy_T")
def _reversed(call: Call) -> Move:
    return on_first(permuted, range(call.rank)[::-1])


@means("movedim moveaxis")
def _movedim(call: Call) -> Move:
    taken, places = (_axes(call[name], call.rank or 1) for name in ("source", "destination"))
    order = [axis for axis in range(call.rank) if axis not in taken]
    for place, axis in sorted(zip(places, taken, strict=True)) if call.rank else ():
        order.insert(place, axis)
    return on_first(permuted, order)


def _axes(given: Any, rank: int) -> list[int]:
    return [axis_of(axis, rank) for axis in ([given] if isinstance(given, int) else given)]


@means(VIEWS)
def _view(call: Call) -> Move:
    shape, rank = call.shape, call.rank
    match call.name:
        case "view_as" | "reshape_as":
            shape = call.shapes[1]
        case "ravel":
            shape = (math.prod(shape),)
        case "flatten":
            first, last = _axes([call["start_dim"], call["end_dim"]], rank or 1)
            shape = (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :])
        case "unflatten":
            axis, sizes = axis_of(call["dim"], rank), call["sizes"]
            rest = shape[axis] // -math.prod(sizes) if -1 in sizes else 0
            shape = (*shape[:axis], *[rest if n == -1 else n for n in sizes], *shape[axis + 1 :])
        case "squeeze":
            axes = _axes(call.get("dim", range(rank)), rank or 1)
            shape = tuple([n for axis, n in enumerate(shape) if n != 1 or axis not in axes])
        case "unsqueeze":
            shape = _with_unit(shape, axis_of(call["dim"], rank + 1))
        case _:
            shape = tuple(call["shape" if call.name == "reshape" else "size"])
    return on_first(reshaped, shape)


def _with_unit(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], 1, *shape[axis:])


@means("as_strided")
def _as_strided(call: Call) -> Move:
    """A view, if it takes a contiguous tensor whole and in order."""
    sizes, strides = call["size"], call["stride"]
    steps = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    is_in_order = all(n == 1 or a == b for n, a, b in zip(sizes, strides, steps, strict=True))
    if not (is_in_order or 0 in sizes) or call["storage_offset"] is not None:
        raise Malformed
    return on_first(reshaped, sizes)


@means("expand broadcast_to expand_as")
def _expand(call: Call) -> Move:
    sizes = call.shapes[1] if call.name == "expand_as" else call["size"]
    shape = [call.shape[i - len(sizes)] if n == -1 else n for i, n in enumerate(sizes)]
    return on_first(expanded, tuple(shape))


@means("repeat")
def _repeat(call: Call) -> Move:
    return on_first(repeated, call["repeats"])


@means("pixel_shuffle")
def _pixel_shuffle(call: Call) -> Move:
    (*outer, c, h, w), r = call.shape, call["upscale_factor"]
    pieces = math.prod(outer) * (c // r // r), r, r, h, w
    return on_first(rearranged, pieces, (0, 3, 1, 4, 2), (*outer, c // r // r, h * r, w * r))


@means("pixel_unshuffle")
def _pixel_unshuffle(call: Call) -> Move:
    (*outer, c, h, w), r = call.shape, call["downscale_factor"]
    pieces = math.prod(outer) * c, h // r, r, w // r, r
    return on_first(rearranged, pieces, (0, 2, 4, 1, 3), (*outer, c * r * r, h // r, w // r))


@means("channel_shuffle")
def _channel_shuffle(call: Call) -> Move:
    (batch, channels, *rest), groups = call.shape, call["groups"]
    pieces = batch, groups, channels // groups, math.prod(rest)
    return on_first(rearranged, pieces, (0, 2, 1, 3), call.shape)


@means("slice narrow select split split_with_sizes chunk tensor_split unbind")
def _cut(call: Call) -> Move | Computed:
    axis = axis_of(call["dim"], call.rank)
    size, keeps = call.shape[axis], call.name not in ("select", "unbind")
    numbers = [n for n in call.arguments.values() if isinstance(n, int)]
    numbers += call.get("split_sizes", [])
    if call.tensors[1:] or max(size, *map(abs, numbers)) >= LARGEST_STATIC:
        is_whole = call.name == "slice" and not call["start"] and call["step"] == 1
        if is_whole and call.get("end", size) in (size, LARGEST_STATIC - 1):
            return _copy(call)
        if call.name in ("slice", "narrow") and call.is_old and call.recorded.shape == call.shape:
            return _copy(call)
        shapes = [call.shape, *[None] * len(call.tensors[1:])]
        return call.computed(meanings.along(call.key("dim"), shapes, {axis: ""}, keeps))
    ranges, rest = _ranges(call, range(size)), (*call.shape[:axis], *call.shape[axis + 1 :])

    def cut(operands: Sequence[Tensor], _: Site) -> Any:
        parts = [sliced(operands[0], axis, taken) for taken in ranges]
        parts = parts if keeps else [reshaped(part, rest) for part in parts]
        return parts[0] if call.name in ("slice", "narrow", "select") else parts

    return cut


def _ranges(call: Call, every: range) -> list[range]:
    size = len(every)
    match call.name:
        case "slice" if call["step"] > 0:
            return [every[call["start"] : call["end"] : call["step"]]]
        case "narrow":
            return [every[call["start"] :][: call["length"]]]
        case "select":
            return [every[axis_of(call["index"], size) :][:1]]
        case "unbind":
            lengths = [1] * size
        case "tensor_split" if "indices" in call.arguments:
            return [every[a:b] for a, b in itertools.pairwise([0, *call["indices"], size])]
        case "tensor_split":
            each, more = divmod(size, call["sections"])
            lengths = [each + (part < more) for part in range(call["sections"])]
        case "chunk" if not size:
            lengths = [0] * call["chunks"]
        case _:
            lengths = call.get("split_sizes", call.get("split_size"))
            if not isinstance(lengths, list | tuple):
                each = -(-size // call["chunks"]) if call.name == "chunk" else lengths
                lengths = [each] * -(-size // each) if size else [0]
    return [every[a:b] for a, b in itertools.pairwise([0, *itertools.accumulate(lengths)])]


@means("cat concat concatenate stack")
def _join(call: Call) -> Move | Computed:
    # A list of no elements may stand beside tensors of any rank.
    parts = [x for x in call.tensors if x.shape != (0,) or call.name == "stack"] or call.tensors
    axis = axis_of(call["dim"], len(parts[0].shape) + (call.name == "stack"))
    shapes = [_with_unit(x.shape, axis) if call.name == "stack" else x.shape for x in parts]
    if len({x.kind for x in call.tensors}) > 1:
        labels = meanings.counted(len(shapes[0]))
        own = tuple([label for label in labels if label != axis or call.name != "stack"])
        operands = [own if x in parts else None for x in call.tensors]
        return call.computed(Form(call.key("dim"), operands, [labels], ordered={axis: ""}))

    def join(operands: Sequence[Tensor], site: Site) -> Tensor:
        own = [reshaped(operands[x.index], shape) for x, shape in zip(parts, shapes, strict=True)]
        return meanings.joined(site.ledger, own, axis, site.name)

    return join


@means("roll")
def _roll(call: Call) -> Move | Computed:
    shape = call.shape if call["dims"] not in ([], ()) else (math.prod(call.shape),)
    shifts = [call["shifts"]] if isinstance(call["shifts"], int) else call["shifts"]
    totals: dict[int, int] = {}
    for axis, shift in zip(_axes(call["dims"] or 0, len(shape)), shifts, strict=True):
        totals[axis] = totals.get(axis, 0) + shift

    def roll(operands: Sequence[Tensor], site: Site) -> Tensor:
        x = reshaped(operands[0], shape)
        for axis, shift in totals.items() if 0 not in shape else ():
            ends = (cut := -shift % shape[axis]), shape[axis], 0, cut
            halves = [sliced(x, axis, range(*pair)) for pair in (ends[:2], ends[2:])]
            x = meanings.joined(site.ledger, halves, axis, site.name)
        return reshaped(x, call.shape)

    return roll


@means("index_select")
def _index_select(call: Call) -> Move:
    axis, count = axis_of(call["dim"], call.rank), math.prod(call.shapes[1])

    def gather(operands: Sequence[Tensor], site: Site) -> Tensor:
        x, index = operands[0], reshaped(operands[1], [count])
        return meanings.gathered(site.ledger, x, axis, index, site.contents(1), site.name)

    return gather


@functools.cache
def plain_name(name: str) -> str:
    """`slice` for `slice_copy`: a view's copy has the same values."""
    is_copy = name.endswith("_copy") and name not in MEANINGS and name[:-5] in MEANINGS
    return name[:-5] if is_copy else name
