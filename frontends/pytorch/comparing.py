"""Whether two tensors are equal but for rounding. `check` and `verify` both ask here."""

import math
from typing import Any

import torch

TOLERANCES = {
    "float64": 1e-9,
    "complex128": 1e-9,
    "float32": 1e-4,
    "complex64": 1e-4,
    "float16": 1e-2,
    "complex32": 1e-2,
    "bfloat16": 5e-2,
}
"""Each is a share of the `largest` magnitude in the expected tensor."""


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def largest(tensor: torch.Tensor, below: float = math.inf) -> float:
    sizes = wide(tensor).abs()
    return float(sizes.where(sizes < below, 0).max()) if tensor.numel() else 0.0


def differs(expected: torch.Tensor, found: torch.Tensor, allowed: float) -> torch.Tensor:
    """Which elements are further apart than is allowed. NaN equals NaN."""
    if not allowed and not is_inexact(expected):
        return expected != found
    return ~torch.isclose(wide(found), wide(expected), rtol=0, atol=allowed, equal_nan=True)


def first_of(faults: torch.Tensor, *tensors: torch.Tensor) -> tuple[Any, ...]:
    """The index of the first fault, and then each tensor's element there."""
    index = faults.nonzero()[0].tolist()
    return index, *[tensor[tuple(index)].item() for tensor in tensors]
