"""The quantisation parameters that a back end folds into a node's metadata, as notes on its op."""

from collections.abc import Hashable, Iterator
from typing import Any

from torch import fx

from rewrite_engine.ir.terms import AxisNote, Op
from rewrite_engine.language.matching import MEANINGFUL

from .calls import nodes_in

INPUT, OUTPUT = "input_qparams", "output_qparams"


def notes(node: fx.Node, is_conversion: bool) -> tuple[Hashable, ...] | None:
    """`None` if they cannot be told from other parameters, or their axes are not known."""
    given = {key: node.meta[key] for key in (INPUT, OUTPUT) if node.meta.get(key)}
    texts = {key: repr(_without_axes(parameters)) for key, parameters in given.items()}
    if any(word in text for text in texts.values() for word in ("tensor(", "...")):
        return None
    if is_conversion and len(set(texts.values())) < 2:
        return ()  # Integers that go in and out with one meaning are only moved.
    axes = []
    for key, index, tensor in _per_channel(node):
        if (value := tensor.meta.get("val") if isinstance(tensor, fx.Node) else None) is None:
            return None
        if not hasattr(value, "ndim") or not value.ndim:
            return None
        place = len(nodes_in(node.args[:index])) if key == INPUT else -1
        axes.append(AxisNote(place, node.meta[key][index].axis % value.ndim - value.ndim))
    return *[(MEANINGFUL, key, text) for key, text in texts.items()], *axes


def _is_per_channel(parameters: Any) -> bool:
    return bool(getattr(parameters, "per_channel", False))


def _without_axes(parameters: Any) -> Any:
    if not isinstance(parameters, dict):
        return parameters
    return {i: p._replace(axis=0) if _is_per_channel(p) else p for i, p in parameters.items()}


def _per_channel(node: fx.Node) -> Iterator[tuple[str, int, Any]]:
    """Where each such set of parameters is in the metadata, and the argument that it is for."""
    for key in (INPUT, OUTPUT):
        parameters = node.meta.get(key)
        for index, one in parameters.items() if isinstance(parameters, dict) else ():
            if _is_per_channel(one):
                yield key, index, node if key == OUTPUT else dict(enumerate(node.args)).get(index)


def follow(new: fx.Node, op: Op, values: dict[fx.Node, Any]) -> None:
    """Gives a node that has inherited its metadata the axes that its op now has."""
    axes = [note.axis for note in op.notes if type(note) is AxisNote]
    for (key, index, tensor), axis in zip([*_per_channel(new)], axes, strict=False):
        new.meta[key][index] = new.meta[key][index]._replace(axis=values[tensor].ndim + axis)


def pass_through(new: fx.Node, op: Op) -> None:
    """Gives a new permute or view the parameters of its operand, as far as they still hold."""
    found = new.all_input_nodes[0].meta.get(OUTPUT)
    if not isinstance(found, dict) or (parameters := found.get(0)) is None:
        return
    after = parameters
    if _is_per_channel(parameters):
        if op.name != "permute":
            return
        dims = op.params["dims"]
        after = parameters._replace(axis=dims.index(parameters.axis % len(dims)))
    new.meta[INPUT], new.meta[OUTPUT] = {0: parameters}, {0: after}
