"""Fake results, remembered. Torch's own cache takes ten times as long to answer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree

from . import fakes
from .dialect import TorchDialect
from .natures import aliased_arguments

_LITERALS = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.memory_format)


class _Unusual(Exception):
    """More than its description may decide what an op makes of this argument."""


class FakeMemo:
    """For ATen ops that make one new tensor of a fixed size."""

    def __init__(self, dialect: TorchDialect) -> None:
        self._dialect = dialect
        self._known: dict[tuple[OpOverload, str], Any] = {}

    def result(self, op: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        if not isinstance(op, OpOverload) or op.namespace != "aten" or aliased_arguments(op):
            return run()
        try:
            key = op, repr(fx.node.map_aggregate((args, kwargs), _described))
        except _Unusual:
            return run()
        if (known := self._known.get(key)) is not None:
            mode, (shape, strides, dtype, device) = known
            blank = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            return FakeTensor(mode, blank, device)
        result = run()
        if _is_ordinary(result) and not result.storage_offset():
            operands = map(fakes.storage_of, pytree.tree_leaves((args, kwargs)))
            if fakes.storage_of(result) not in operands:
                self._known[key] = result.fake_mode, _described(result)
        return result


def _is_ordinary(value: Any) -> bool:
    return (
        type(value) is FakeTensor
        and value.constant is None
        and not (value._has_symbolic_sizes_strides or value.is_conj() or value.is_neg())
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized)
    )


def _described(value: Any) -> Any:
    if isinstance(value, _LITERALS):
        return value
    if not _is_ordinary(value):
        raise _Unusual
    return value.shape, value.stride(), value.dtype, value.fake_device
