"""A model as the files that hold it."""

import itertools
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, BinaryIO

import onnx
import onnx_ir as ir

from .reading import Model
from .tensors import Tensor, external, map_tensors, tensors_of

Content = bytes | Callable[[BinaryIO], None]

_MOST_INSIDE = 2**31 - 2**27
"""Bytes of tensors. A protocol buffer holds 2 GB, and the graph needs some of that."""
_LEAST_OUTSIDE = 1024
_PAGE = 4096
"""A runtime can map a tensor that starts on one."""


def data_files(model: Model) -> set[Path]:
    """Those of its external data."""
    tensors = tensors_of(model) if isinstance(model, ir.Model) else []
    return {Path(tensor.path) for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}


def files(model: Model, path: Path, read: Collection[Path] = ()) -> dict[Path, Content]:
    """The model's own comes last. Weights get a file beside it if they were `read` from any.

    That is never one of those, so the old model is whole until the new one takes its place.
    """
    if isinstance(model, onnx.ModelProto):
        return {path: model.SerializeToString()}
    size = sum(tensor.nbytes for tensor in tensors_of(model) if _has_bytes(tensor))
    if not read and not data_files(model) and size <= _MOST_INSIDE:
        return {path: ir.serde.serialize_model(model).SerializeToString()}
    taken = {file.resolve() for file in read}
    numbers = itertools.chain([""], (f".{n}" for n in itertools.count(1)))
    names = (path.with_name(f"{path.name}{number}.data") for number in numbers)
    data = next(name for name in names if name.resolve() not in taken)
    placed: list[tuple[int, Any]] = []

    def place(tensor: Tensor) -> Tensor:
        if not _has_bytes(tensor) or tensor.nbytes < _LEAST_OUTSIDE:
            is_outside = isinstance(tensor, ir.ExternalTensor)
            return ir.Tensor(tensor.numpy().copy(), name=tensor.name) if is_outside else tensor
        end = placed[-1][0] + placed[-1][1].nbytes if placed else 0
        step = _PAGE if tensor.nbytes >= 16 * _PAGE else 64
        placed.append((end + -end % step, tensor))
        return external(tensor, data.name, placed[-1][0])

    def write(file: BinaryIO) -> None:
        for offset, tensor in placed:
            file.write(bytes(offset - file.tell()))
            tensor.tofile(file)

    copy = model.clone()
    map_tensors(copy, place)
    own: dict[Path, Content] = {path: ir.serde.serialize_model(copy).SerializeToString()}
    return {data: write, **own} if placed else own


def _has_bytes(tensor: Tensor) -> bool:
    return tensor.dtype != ir.DataType.STRING
