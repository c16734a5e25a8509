"""Fake tensors, which have a shape and strides but no data."""

import contextlib
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes


def mode_of(values: Iterable[Any]) -> FakeTensorMode | None:
    return next((value.fake_mode for value in values if isinstance(value, FakeTensor)), None)


@contextlib.contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    """Runs ops on fake tensors and leaves no guard behind."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mode)
        if mode.shape_env is not None:
            stack.enter_context(mode.shape_env.suppress_guards())
            stack.enter_context(enable_python_dispatcher())
        yield


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Torch logs the traceback of an op that fails on fake tensors, and then raises it too."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def for_real() -> contextlib.AbstractContextManager[Any]:
    """A compiler may call us from inside its own fake or tracing mode."""
    return _disable_current_modes()


def contiguous_fake(
    mode: FakeTensorMode, shape: Sequence[Any], dtype: torch.dtype, device: str
) -> torch.Tensor:
    if all(isinstance(size, int) for size in shape):
        # A tenth of the time that the mode's own dispatch takes.
        return FakeTensor(
            mode, torch.empty(shape, dtype=dtype, device="meta"), torch.device(device)
        )
    with faking(mode):
        return torch.empty(shape, dtype=dtype, device=device)


def _is_equal(a: Any, b: Any) -> bool:
    return a == b if type(a) is type(b) is int else statically_known_true(a == b)


def is_contiguous(value: torch.Tensor) -> bool:
    """Certainly so, whatever the symbolic sizes; this adds no guard."""
    if not value._has_symbolic_sizes_strides:
        return value.is_contiguous()
    step: Any = 1
    for size, stride in zip(value.shape[::-1], value.stride()[::-1], strict=True):
        if not _is_equal(size, 1) and not _is_equal(stride, step):
            return _is_equal(value.numel(), 0)
        step = step * size
    return True


def is_packed(value: torch.Tensor) -> bool:
    """Laid out just as a contiguous copy would be."""
    steps = [math.prod(value.shape[axis + 1 :]) for axis in range(value.dim())]
    return all(map(_is_equal, (value.storage_offset(), *value.stride()), (0, *steps)))


def same_strides(a: Any, b: Any) -> bool:
    """Those of unit axes count too: back ends read a memory format from them."""
    if not isinstance(a, torch.Tensor) or not isinstance(b, torch.Tensor):
        return not isinstance(a, list | tuple) or all(map(same_strides, a, b))
    if a is b or a.layout != torch.strided or a.is_nested:
        return True
    return a.dim() == b.dim() and all(map(_is_equal, a.stride(), b.stride()))


def same_layout(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors of one shape space their elements alike."""
    axes = zip(a.shape, a.stride(), b.stride(), strict=True)
    return all(_is_equal(size, 1) or _is_equal(one, other) for size, one, other in axes)


def same_place(a: Any, b: Any) -> bool:
    """The same strides, and the same offset into the storage."""
    if a is b:
        return True
    if not _is_dense(a):
        return not isinstance(a, list | tuple) or all(map(same_place, a, b))
    return _is_dense(b) and same_strides(a, b) and _is_equal(a.storage_offset(), b.storage_offset())


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def is_expanded(value: torch.Tensor) -> bool:
    steps = zip(value.shape, value.stride(), strict=True)
    return any(_is_equal(stride, 0) and not _is_equal(size, 1) for size, stride in steps)


def memory_order(value: torch.Tensor) -> list[int]:
    """The axes from the outermost in memory to the innermost."""
    steps = [s if isinstance(s, int) else s.node.hint or 0 for s in value.stride()]
    return sorted(range(value.dim()), key=lambda axis: -steps[axis])


def storage_of(value: Any) -> int | None:
    return value.untyped_storage()._cdata if _is_dense(value) else None
