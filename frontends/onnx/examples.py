"""Inputs on which to run a model: the caller's, or drawn ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from rewrite_engine.errors import ModelError

from .shapes.facts import Array

Feed = dict[str, Any]


def as_feed(examples: Any, graph: ir.Graph) -> Feed | None:
    """A mapping gives inputs by name, and a tuple or a list in order; else it is the only one."""
    if examples is None:
        return None
    inputs = {value.name or "": value for value in graph.inputs}
    needed = [name for name, value in inputs.items() if not value.is_initializer()]
    if not isinstance(examples, Mapping):
        listed = examples if type(examples) in (tuple, list) else [examples]
        if len(listed) != len(needed):
            raise ModelError(
                f"the model takes {len(needed)} inputs, but has {len(listed)} examples"
            )
        examples = dict(zip(needed, listed, strict=True))
    if not set(needed) <= set(examples) <= set(inputs):
        raise ModelError(
            f"the model takes the inputs {needed}, but the examples have {[*examples]}"
        )
    return {name: _checked(inputs[name], example) for name, example in examples.items()}


def _checked(value: ir.Value, example: Any) -> Any:
    if not isinstance(value.type, ir.TensorType) or value.type.dtype == ir.DataType.STRING:
        return example
    dtype = value.type.dtype.numpy()
    try:
        array = np.asarray(example, None if hasattr(example, "dtype") else dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ModelError(f"the example for `{value.name}` is no array: {error}") from error
    dims = array.shape if value.shape is None else list(value.shape)
    if (array.dtype, array.ndim) != (dtype, len(dims)) or any(
        isinstance(dim, int) and 0 < dim != size
        for dim, size in zip(dims, array.shape, strict=True)
    ):
        found = f"{array.dtype}{list(array.shape)}"
        raise ModelError(
            f"input `{value.name}` is {dtype}{value.shape}, but its example is {found}"
        )
    return array


def drawn(graph: ir.Graph, batch: int, length: int) -> Feed:
    """A symbolic size is `batch` where some input has it first, and otherwise `length`."""
    random = np.random.default_rng([batch, length])
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    leading = {str(value.shape[0]) for value in inputs if value.shape} - {"None"}

    def size(dim: Any, is_first: bool) -> int:
        if isinstance(dim, int) and dim >= 0:
            return dim
        # Exporters call a mask's length "past + 1", or "past + new".
        terms = [term.strip() for term in str(dim).split("+")]
        own = batch if is_first or str(dim) in leading else length
        return sum(int(term) if term.isdecimal() else own for term in terms)

    feed = {}
    for value in inputs:
        if not isinstance(value.type, ir.TensorType) or value.shape is None:
            raise ModelError(f"input `{value.name}` is no tensor of known rank")
        shape = [size(dim, not axis) for axis, dim in enumerate(value.shape)]
        feed[value.name or ""] = _elements(random, value.type.dtype, shape)
    return feed


def _elements(random: np.random.Generator, dtype: ir.DataType, shape: list[int]) -> Array:
    if dtype == ir.DataType.STRING:
        return random.integers(0, 10, shape).astype(str).astype(object)
    if dtype.is_floating_point():
        return np.asarray(random.standard_normal(shape)).astype(dtype.numpy())
    # A wide integer may be an index or a mask. A byte is a pixel, or is quantised.
    is_byte = dtype in (ir.DataType.INT8, ir.DataType.UINT8)
    return np.asarray(random.integers(0, 256 if is_byte else 2, shape)).astype(dtype.numpy())
