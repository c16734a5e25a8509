"""Fake tensors, which have a shape and strides but no data."""

import contextlib
import logging
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeGuard

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import _len_torch_dispatch_stack_pre_dispatch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes

from rewrite_engine.ir.terms import INTEGERS

META = torch.device("meta")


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
    has_modes = torch._C._len_torch_dispatch_stack() or _len_torch_dispatch_stack_pre_dispatch()
    return _disable_current_modes() if has_modes else contextlib.nullcontext()


class Blanks:
    """Makes fakes of one mode as `FakeTensor` does, in a fifth of its time."""

    def __init__(self, mode: FakeTensorMode) -> None:
        self.mode = mode
        self._models: dict[Any, tuple[torch.device, dict[str, Any]]] = {}
        self._guard = (
            torch._C._set_warn_deprecated_on_mutable_data_ptr
            if mode._allow_unsafe_data_ptr_access
            else torch._C._set_throw_on_mutable_data_ptr
        )

    def contiguous(self, shape: Sequence[Any], dtype: torch.dtype, device: str) -> torch.Tensor:
        if INTEGERS.issuperset(map(type, shape)):
            return self.around(torch.empty(shape, dtype=dtype, device=META), device)
        with faking(self.mode):
            return torch.empty(shape, dtype=dtype, device=device)

    def around(
        self, meta: torch.Tensor, device: torch.device | str, is_tracked: bool = False
    ) -> torch.Tensor:
        if device not in self._models:
            model = FakeTensor(self.mode, meta, torch.device(device))
            self._models[device] = model.fake_device, vars(model)
        place, state = self._models[device]
        fake = torch.Tensor._make_subclass(
            FakeTensor, meta, is_tracked, dispatch_device=True, device_for_backend_keys=place
        )
        self._guard(fake)
        fake.__dict__ = state.copy()
        return fake


def fingerprint(value: Any) -> Hashable:
    """Equal for fakes of fixed sizes that differ only in memory. `None` for other values."""
    if type(value) is not FakeTensor:
        items = tuple(map(fingerprint, value)) if type(value) in (list, tuple) else (None,)
        return None if None in items else items
    if value._has_symbolic_sizes_strides or (value.dispatch_keys and value.is_mkldnn):
        return None
    try:
        dtype = value.dtype
        kind = value.is_sparse, value.is_neg(), dtype.is_complex and value.is_conj()
        return value.shape, value.stride(), dtype, value.fake_device, *kind
    except RuntimeError:
        return None  # Nested and compressed tensors have no strides.


def _is_equal(a: Any, b: Any) -> bool:
    return a == b if type(a) is type(b) is int else statically_known_true(a == b)


def is_unit(size: Any) -> bool:
    return _is_equal(size, 1)


def same_shape(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.dim() == b.dim() and all(map(_is_equal, a.shape, b.shape))


def same_count(a: torch.Tensor, b: torch.Tensor) -> bool:
    return _is_equal(a.numel(), b.numel())


def is_contiguous(value: Any) -> bool:
    """Certainly so, whatever the symbolic sizes; this adds no guard."""
    if not is_strided(value):
        return False
    if not value._has_symbolic_sizes_strides:
        return value.is_contiguous()
    return _fills_memory(value, range(value.dim()))


def is_dense(value: torch.Tensor) -> bool:
    """Whether some permute of it is contiguous."""
    return _fills_memory(value, memory_order(value))


def _fills_memory(value: torch.Tensor, order: Sequence[int]) -> bool:
    step: Any = 1
    for axis in reversed(order):
        if not is_unit(value.shape[axis]) and not _is_equal(value.stride(axis), step):
            return _is_equal(value.numel(), 0)
        step = step * value.shape[axis]
    return True


def has_default_dim_order(value: torch.Tensor) -> bool:
    """ExecuTorch reads a dim order from all the strides, those of unit axes too."""
    if value._has_symbolic_sizes_strides:
        return is_contiguous(value) and memory_order(value) == list(range(value.dim()))
    return value.is_contiguous() and sorted(steps := value.stride(), reverse=True) == [*steps]


def is_either_format(tensor: torch.Tensor) -> bool:
    """Whether contiguous and channels-last strides may differ in unit axes alone."""
    units = [is_unit(size) for size in tensor.shape] if is_strided(tensor) else []
    return len(units) > 2 and (units[1] or all(units[2:]))


def are_neighbours(value: torch.Tensor, pairs: Iterable[tuple[int, int]]) -> bool:
    """Whether a view can make one axis of each pair. Torch's fake `view` may err on that."""
    steps = value.stride()
    return all(_is_equal(steps[a], steps[b] * value.shape[b]) for a, b in pairs)


def is_packed(value: torch.Tensor) -> bool:
    """Laid out just as a contiguous copy would be."""
    steps = [math.prod(value.shape[axis + 1 :]) for axis in range(value.dim())]
    return all(map(_is_equal, (value.storage_offset(), *value.stride()), (0, *steps)))


def same_layout(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors of one shape space their elements alike."""
    axes = zip(a.shape, a.stride(), b.stride(), strict=True)
    return all(_is_equal(size, 1) or _is_equal(one, other) for size, one, other in axes)


def same_order(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors of one shape have their axes in the same order in memory."""
    orders = [[axis for axis in memory_order(t) if not is_unit(t.shape[axis])] for t in (a, b)]
    return orders[0] == orders[1]


def same_place(a: Any, b: Any) -> bool:
    """The same offset and strides. Those of unit axes count: back ends read a format from them."""
    if a is b:
        return True
    if not isinstance(a, torch.Tensor):
        return not isinstance(a, list | tuple) or all(map(same_place, a, b))
    if not isinstance(b, torch.Tensor):
        return False
    try:
        one, other = (a.storage_offset(), *a.stride()), (b.storage_offset(), *b.stride())
    except RuntimeError:
        return not is_strided(a)
    if not (a._has_symbolic_sizes_strides or b._has_symbolic_sizes_strides):
        return one == other
    return len(one) == len(other) and all(map(_is_equal, one, other))


def is_strided(value: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def is_expanded(value: torch.Tensor) -> bool:
    steps = zip(value.shape, value.stride(), strict=True)
    return any(_is_equal(stride, 0) and not _is_equal(size, 1) for size, stride in steps)


def memory_order(value: torch.Tensor) -> list[int]:
    """The axes from the outermost in memory to the innermost."""
    steps = [s if isinstance(s, int) else s.node.hint or 0 for s in value.stride()]
    return sorted(range(value.dim()), key=lambda axis: -steps[axis])


def storage_of(value: Any) -> int | None:
    return value.untyped_storage()._cdata if is_strided(value) else None


def has_data(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))
