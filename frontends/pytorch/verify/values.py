"""Whether two values are equal but for rounding."""

from typing import Any

import torch
from torch.utils import _pytree as pytree

from rewrite_engine.ir.terms import Graph

from ..comparing import TOLERANCES, differs, first_of, is_inexact, largest

_NARROW_FLOAT = 0.25
_QUANTIZED = 2e-2
"""Two steps of eight bits: the least change before a quantise can move its result by one."""


def least_tolerance(graph: Graph) -> float:
    """An output is no more precise than the coarsest value that is computed on the way."""
    computed = [node for node in graph.nodes if node.inputs and not node.type.constant]
    return max([tolerance_of(node.op.name, node.type.dtype) for node in computed], default=0.0)


def tolerance_of(op: str, dtype: str) -> float:
    return max(TOLERANCES.get(dtype, 0.0), _QUANTIZED * ("::quantize_" in f"::{op}"))


def difference(expected: Any, found: Any, least: float) -> str | None:
    """How `found` differs, as a sentence without its subject."""
    olds, news = pytree.tree_leaves(expected), pytree.tree_leaves(found)
    if len(olds) != len(news):
        return f"holds {len(news)} values, not {len(olds)}"
    differences = (_leaf_difference(old, new, least) for old, new in zip(olds, news, strict=True))
    return next(filter(None, differences), None)


def _leaf_difference(old: Any, new: Any, least: float) -> str | None:
    if old is new:
        return None
    if isinstance(old, float) and isinstance(new, float):
        old, new = torch.tensor([old, new], dtype=torch.float64)
    if not isinstance(old, torch.Tensor) or not isinstance(new, torch.Tensor):
        # Two objects of a class that does not say when they are equal cannot be told apart.
        is_alike = type(old) is type(new) and (old.__eq__(new) is NotImplemented or old == new)
        return None if is_alike else f"is {_described(new)}, not {_described(old)}"
    if old.is_nested and new.is_nested:
        return difference(old.unbind(), new.unbind(), least)
    if (old.dtype, old.shape) != (new.dtype, new.shape):
        return f"is {_described(new)}, not {_described(old)}"
    return _tensor_difference(_dense(old), _dense(new), least)


def _tensor_difference(old: torch.Tensor, new: torch.Tensor, least: float) -> str | None:
    dtype, allowed = old.dtype, 0.0
    if is_inexact(old):
        # Infinities, and the huge numbers that masks hold in their place, set no scale.
        scale = largest(old, below=torch.finfo(dtype).max / 2)
        allowed = max(least, TOLERANCES.get(_name(dtype), _NARROW_FLOAT)) * scale
    elif dtype in (torch.int8, torch.uint8) and least == _QUANTIZED:
        allowed = 1
    if not (faults := differs(old, new, allowed)).any():
        return None
    index, expected, found = first_of(faults, old, new)
    return (
        f"is {found!r} at {index}, not {expected!r} "
        f"({int(faults.sum()):,} of {old.numel():,} elements are off by more than {allowed:.2g})"
    )


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    return tensor.detach().to_dense().cpu()


def _described(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{_name(value.dtype)}{list(value.shape)}"
    return repr(value)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
