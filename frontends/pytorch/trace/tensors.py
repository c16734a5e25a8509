"""Tensors without their data: stand-ins for arguments, and the types of a graph's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from rewrite_engine.errors import ModelError


@dataclass(frozen=True, init=False)
class TensorSpec:
    """Stands for a contiguous tensor of which only the shape, dtype and device are known."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
    ) -> None:
        if not isinstance(shape, Sequence) or not all(map(_is_size, shape)):
            raise ModelError(f"a TensorSpec's shape must be a sequence of sizes, not {shape!r}")
        if not isinstance(dtype, torch.dtype):
            raise ModelError(f"a TensorSpec's dtype must be a torch.dtype, not {dtype!r}")
        try:
            device = torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise ModelError(f"a TensorSpec's device must be a device, not {device!r}") from error
        object.__setattr__(self, "shape", tuple(shape))
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "device", device)


def _is_size(size: object) -> bool:
    # Symbolic sizes reach a primitive's shape function when a model is exported.
    return isinstance(size, torch.SymInt) or (type(size) is int and size >= 0)


@dataclass(frozen=True)
class TensorType:
    """What signatures compare. A size that depends on data is `None`."""

    shape: tuple[int | None, ...]
    dtype: torch.dtype
    device_type: str

    @classmethod
    def of(cls, tensor: torch.Tensor | TensorSpec) -> "TensorType":
        shape = tuple(size if isinstance(size, int) else None for size in tensor.shape)
        return cls(shape, tensor.dtype, tensor.device.type)

    def __str__(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        place = "" if self.device_type == "cpu" else f"@{self.device_type}"
        return f"{str(self.dtype).removeprefix('torch.')}[{sizes}]{place}"


def memory_order(tensor: torch.Tensor | TensorSpec) -> list[int]:
    """The axes from the outermost in memory. An expanded tensor counts as contiguous."""
    axes = list(range(len(tensor.shape)))
    if isinstance(tensor, torch.Tensor) and not tensor.is_contiguous() and all(tensor.stride()):
        axes.sort(key=tensor.stride, reverse=True)
    return axes


def with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """The tensor itself if it is laid out so, or else a copy that is."""
    axes = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if all(size <= 1 or found == wanted for size, found, wanted in axes):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def random_tensor(spec: TensorSpec, generator: torch.Generator) -> torch.Tensor:
    options: dict[str, Any] = {"generator": generator, "device": "cpu"}
    if spec.dtype.is_complex:
        values = torch.randn(spec.shape, dtype=torch.complex128, **options)
    elif spec.dtype.is_floating_point:
        values = torch.randn(spec.shape, dtype=torch.float64, **options)
    elif spec.dtype in (torch.bool, torch.int32, torch.int64):
        # These integers may be indices, and small ones stay in range.
        values = torch.randint(2, spec.shape, **options)
    else:
        values = torch.randint(1, 128, spec.shape, **options)
    return values.to(spec.device, spec.dtype)
