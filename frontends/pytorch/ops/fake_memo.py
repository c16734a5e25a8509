"""Fake results without the fake mode, whose own cache takes ten times as long to answer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree

from rewrite_engine.ir.terms import INTEGERS

from . import fakes
from .dialect import TorchDialect
from .natures import aliased_arguments
from .symbols import is_plain_tensor

aten = torch.ops.aten

_LITERALS = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.memory_format)
_CONVERSIONS = {aten.permute.default, aten.view.default, aten.reshape.default}


class _Unusual(Exception):
    """More than its description may decide what an op makes of this argument."""


class FakeMemo:
    """For conversions, and ATen ops that make one new tensor, of fixed sizes."""

    def __init__(self, dialect: TorchDialect) -> None:
        self._dialect = dialect
        self._known: dict[tuple[OpOverload, str], Any] = {}

    def result(self, op: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        if op in _CONVERSIONS and not kwargs and _is_ordinary(args[0]):
            # A view of fixed sizes may lie in a storage whose size is not.
            sizes = args[0].untyped_storage().nbytes(), *args[1]
            return self._converted(op, *args) if INTEGERS.issuperset(map(type, sizes)) else run()
        if not isinstance(op, OpOverload) or op.namespace != "aten" or aliased_arguments(op):
            return run()
        try:
            key = op, repr(fx.node.map_aggregate((args, kwargs), _described))
        except _Unusual:
            return run()
        if (known := self._known.get(key)) is not None:
            shape, strides, dtype, device = known
            blank = torch.empty_strided(shape, strides, dtype=dtype, device=fakes.META)
            return self._dialect.blanks.around(blank, device)
        result = run()
        if _is_ordinary(result) and not result.storage_offset():
            operands = map(fakes.storage_of, pytree.tree_leaves((args, kwargs)))
            if fakes.storage_of(result) not in operands:
                self._known[key] = _described(result)
        return result

    def _converted(self, op: OpOverload, fake: FakeTensor, sizes: Any) -> torch.Tensor:
        """By the kernel that real tensors have, on a meta tensor in the fake's own storage."""
        meta = torch.empty(0, dtype=fake.dtype, device=fakes.META)
        meta.set_(fake.untyped_storage(), fake.storage_offset(), fake.shape, fake.stride())
        result = op(meta, sizes)
        is_tracked = fake.requires_grad and result._base is meta
        return self._dialect.blanks.around(result, fake.fake_device, is_tracked)


def _is_ordinary(value: Any) -> bool:
    return (
        is_plain_tensor(value)
        and type(value) is FakeTensor
        and value.constant is None
        and not value._has_symbolic_sizes_strides
    )


def _described(value: Any) -> Any:
    if isinstance(value, _LITERALS):
        return value
    if not _is_ordinary(value):
        raise _Unusual
    return value.shape, value.stride(), value.dtype, value.fake_device
