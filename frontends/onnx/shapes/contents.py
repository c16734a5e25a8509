"""The elements of short tensors, through the ops with which exporters work out a shape."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from rewrite_engine.ir.sizes import product

from .facts import LONGEST_CONTENT, Array, Call, Fact, NotKnown, content_of
from .symbols import Symbols

_INDEX_TYPES = (ir.DataType.INT64, ir.DataType.INT32)
_TRACKED = (*_INDEX_TYPES, ir.DataType.BOOL, ir.DataType.FLOAT, ir.DataType.DOUBLE)
_KEEP_ORDER = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Equal": np.equal,
    "Less": np.less,
    "Greater": np.greater,
    "Not": np.logical_not,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Sqrt": np.sqrt,
}


def with_content(call: Call, result: Fact, symbols: Symbols) -> Fact:
    shape: Any = result.shape
    if result.dtype is None or result.dtype not in _TRACKED or shape is None:
        return result
    if not all(isinstance(size, int) for size in shape) or np.prod(shape) > LONGEST_CONTENT:
        return result
    try:
        with np.errstate(all="raise"):
            items = np.asarray(_content(call, result.dtype, shape, symbols)).ravel().tolist()
            content = content_of(items, result.dtype, shape)
    except (NotKnown, ArithmeticError, IndexError, ValueError):
        # An op that would fail when it runs may lie in a branch that is never taken.
        return result
    is_measured = call.op in ("Shape", "Size") or any(f and f.is_measured for f in call.inputs)
    return result._replace(content=content, is_measured=is_measured)


def _content(call: Call, dtype: ir.DataType, shape: tuple[int, ...], symbols: Symbols) -> Any:
    match call.op:
        case "Shape":
            return _objects(call.shape(0)[call.get("start", 0) : call.get("end")])
        case "Size":
            return _objects([product(call.shape(0))])
        case "Concat":
            parts = [_partly_known(call.fact(i)) for i in range(len(call.inputs))]
            return np.concatenate(parts, call.get("axis"))
        case "ConstantOfShape" if "value" in call.attributes:
            return np.full(shape, call.get("value").numpy().item())
        case "Gather":
            return np.take(_array(call, 0), _numbers(call, 1), call.get("axis", 0))
        case "Slice":
            return _array(call, 0)[_slices(call)]
        case "Transpose":
            return np.transpose(_array(call, 0), call.get("perm"))
        case "Expand":
            return np.broadcast_to(_array(call, 0), shape)
        case "Where":
            return np.where(_numbers(call, 0), _array(call, 1), _array(call, 2))
        case "Range" if dtype in _INDEX_TYPES:
            return np.arange(*[_numbers(call, i).item() for i in range(3)])
        case "Cast":
            is_exact = dtype in _INDEX_TYPES and not call.fact(0).is_static
            return _array(call, 0) if is_exact else _numbers(call, 0).astype(dtype.numpy())
        case "ReduceProd" if call.shape(0) and np.prod(shape) == 1 and dtype in _INDEX_TYPES:
            items = _array(call, 0).ravel().tolist()
            return _objects([None if None in items else product(items)])
        case op if op in _KEEP_ORDER:
            return _array(call, 0)
    return _elementwise(call, symbols)


def _elementwise(call: Call, symbols: Symbols) -> Any:
    arrays = [_array(call, i) for i in range(len(call.inputs))]
    if all(array.dtype != object for array in arrays):
        if call.op in _ON_NUMBERS:
            return _ON_NUMBERS[call.op](*arrays)
        if call.op == "Div" and call.fact(0).dtype not in _INDEX_TYPES:
            return np.divide(arrays[0], arrays[1])
    on_sizes: dict[str, Callable[..., Any]] = {
        "Add": symbols.add,
        "Sub": symbols.subtract,
        "Mul": operator.mul,
        "Div": symbols.divide,
        "Neg": lambda a: a * -1,
        "Min": lambda *dims: functools.reduce(symbols.least, dims),
        "Max": lambda *dims: functools.reduce(symbols.greatest, dims),
        "Mod": functools.partial(_remainder, symbols, call.get("fmod", 0)),
        "Equal": functools.partial(_are_equal, symbols),
    }
    if call.op not in on_sizes or call.fact(0).dtype not in _INDEX_TYPES:
        raise NotKnown
    columns = [array.ravel().tolist() for array in np.broadcast_arrays(*arrays)]
    rows = zip(*columns, strict=True)
    return _objects([None if None in row else on_sizes[call.op](*row) for row in rows])


def _remainder(symbols: Symbols, is_truncated: bool, a: Any, b: Any) -> Any:
    if is_truncated or (symbols.is_size(a) and symbols.is_size(b)):
        return symbols.subtract(a, symbols.divide(a, b) * b)
    return a % b if isinstance(a, int) and isinstance(b, int) else None


def _are_equal(symbols: Symbols, a: Any, b: Any) -> bool | None:
    """Exporters compare sizes with -1, which no size is."""
    if a == b:
        return True
    gap = symbols.subtract(a, b)
    is_apart = any(symbols.is_size(symbols.add(d, -1)) for d in (gap, gap * -1))
    return False if is_apart else None


def _slices(call: Call) -> tuple[slice, ...]:
    starts, ends = call.listed(1, "starts"), call.listed(2, "ends")
    axes = call.listed(3, "axes", range(len(starts)))
    steps = call.listed(4, default=[1] * len(starts))
    if not all(isinstance(n, int) for n in [*starts, *ends, *axes, *steps]):
        raise NotKnown
    slices = [slice(None)] * len(call.shape(0))
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        slices[axis] = slice(*bounds)
    return tuple(slices)


def _objects(items: Any) -> Array:
    return np.array(list(items), object)


def _array(call: Call, position: int) -> Array:
    if (content := call.fact(position).content) is None:
        raise NotKnown
    return content


def _numbers(call: Call, position: int) -> Array:
    if not call.fact(position).is_static:
        raise NotKnown
    return _array(call, position)


def _partly_known(fact: Fact) -> Array:
    """One size that only run time knows does not hide the others."""
    if fact.content is not None:
        return fact.content
    shape: Any = fact.shape
    if fact.dtype not in _INDEX_TYPES or shape is None or not all(type(n) is int for n in shape):
        raise NotKnown
    return np.full(shape, None)
