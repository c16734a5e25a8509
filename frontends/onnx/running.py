"""Running a model in ONNX Runtime, and comparing what two models give."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from rewrite_engine.errors import ModelError, OptionError

from .graphs import graphs_of
from .tensors import is_readable, tensors_of
from .writing import files

try:
    import onnxruntime
except ModuleNotFoundError as error:
    raise OptionError(f"running an ONNX model needs the `onnx` extra: {error}") from error

_SHARES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
_QUANTIZED = 2e-2
"""Two steps of eight bits: the least change before a quantise can move its result by one."""


@contextlib.contextmanager
def session(model: ir.Model) -> Iterator[Any]:
    """It runs the nodes as they are, so that no fault of ONNX Runtime's optimizer counts."""
    if not all(map(is_readable, tensors_of(model))):
        advice = "load the model with `onnx.load` or `onnx_ir.load`"
        raise ModelError(f"a ModelProto does not say where its external data is: {advice}")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    with tempfile.TemporaryDirectory() as folder:
        for path, content in files(model, Path(folder, "model.onnx")).items():
            with path.open("wb") as file:
                file.write(content) if isinstance(content, bytes) else content(file)
        yield onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def tolerance(model: ir.Model) -> float:
    """An output is no more precise than the coarsest value that is computed on the way."""
    nodes = [node for graph in graphs_of(model) for node in graph]
    dtypes = {value.dtype for value in model.graph.inputs}
    dtypes |= {tensor.dtype for tensor in tensors_of(model) if tensor.size > 1}
    casts = [node.attributes["to"] for node in nodes if node.op_identifier()[:2] == ("", "Cast")]
    dtypes |= {ir.DataType(cast.value) for cast in casts if not cast.is_ref()}
    shares = [_SHARES.get(str(dtype.numpy()), 0.0) for dtype in dtypes if dtype]
    quantises = any(node.op_type.endswith("QuantizeLinear") for node in nodes)
    return max([*shares, _QUANTIZED * quantises])


def difference(old: Any, new: Any, least: float) -> str | None:
    """How `new` differs, as a sentence without its subject. `least` is the least tolerance."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return next(filter(None, map(difference, old, new, [least] * len(old))), None)
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        old, new = (np.array([side[key] for key in old], np.float32) for side in (old, new))
    if not isinstance(old, np.ndarray) or not isinstance(new, np.ndarray):
        return None if old is new else f"is {_described(new)}, not {_described(old)}"
    if (old.dtype, old.shape) != (new.dtype, new.shape):
        return f"is {_described(new)}, not {_described(old)}"
    allowed, faults = 0.0, np.asarray(old != new)
    if old.dtype.kind == "f":
        # Infinities, and the huge numbers that masks hold in their place, set no scale.
        scale = np.abs(old[np.abs(old) < np.finfo(old.dtype).max / 2]).max(initial=0)
        allowed = max(least, _SHARES[str(old.dtype)]) * float(scale)
        faults &= ~(np.isnan(old) & np.isnan(new))
    elif old.dtype in (np.int8, np.uint8) and least == _QUANTIZED:
        allowed = 1
    if allowed:
        with np.errstate(invalid="ignore"):
            faults &= ~(np.abs(old.astype(float) - new.astype(float)) <= allowed)
    if not faults.any():
        return None
    index = tuple(np.argwhere(faults)[0].tolist())
    return (
        f"is {new[index]} at {list(index)}, not {old[index]} "
        f"({faults.sum():,} of {old.size:,} elements are off by more than {allowed:.2g})"
    )


def _described(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    return f"{len(value)} values" if isinstance(value, list | dict) else repr(value)
