"""The tensors that a model stores, some of which lie in files of their own."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import onnx_ir as ir

from rewrite_engine.errors import ModelError, first_line

from .graphs import graphs_of

Tensor = ir.TensorProtocol

_SHORT_FORMS = {
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_float": np.float32,
    "value_floats": np.float32,
}


def map_tensors(model: ir.Model, change: Callable[[Tensor], Tensor]) -> None:
    """Puts what `change` gives in the place of each initializer and each tensor attribute."""
    for graph in graphs_of(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = change(value.const_value)
        for node in graph:
            for name, old in list(node.attributes.items()):
                is_tensor = old.type == ir.AttributeType.TENSOR and not old.is_ref()
                if is_tensor and (new := change(old.value)) is not old.value:
                    node.attributes[name] = ir.Attr(name, old.type, new, doc_string=old.doc_string)


def tensors_of(model: ir.Model) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(model, note)
    return found


def external(
    tensor: Tensor, location: str, offset: int, kind: type[ir.ExternalTensor] = ir.ExternalTensor
) -> ir.ExternalTensor:
    """One that stands for `tensor`, with its elements at this place."""
    return kind(
        location,
        offset,
        tensor.nbytes,
        tensor.dtype,
        shape=ir.Shape(tensor.shape.numpy()),
        name=tensor.name or "",
        doc_string=tensor.doc_string,
        metadata_props=dict(tensor.metadata_props),
    )


class UnplacedTensor(ir.ExternalTensor):
    """External data of a `ModelProto`, which does not say in what folder it was."""


def is_readable(tensor: Tensor) -> bool:
    return not isinstance(tensor, UnplacedTensor)


def read(tensor: Tensor) -> np.ndarray[Any, Any]:
    try:
        return tensor.numpy()
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read the tensor `{tensor.name}`: {first_line(error)}") from error


def constant_of(attributes: Mapping[str, ir.Attr]) -> Tensor:
    """What a Constant node with these attributes gives."""
    name, attribute = next(iter(attributes.items()))
    if name in _SHORT_FORMS:
        return ir.Tensor(np.array(attribute.value, _SHORT_FORMS[name]))
    if name.startswith("value_string"):
        return ir.StringTensor(np.zeros(np.shape(attribute.value), bytes))
    tensor: Tensor = attribute.value
    return tensor


def check_external(tensor: ir.ExternalTensor) -> None:
    """Raises unless its file lies in the model's folder and holds it. Reads none of it."""
    location, folder = os.fspath(tensor.location), Path(tensor.base_dir).resolve()
    subject = f"the external data of `{tensor.name}`"
    if not location or "\0" in location:
        raise ModelError(f"{subject} has no valid file name")
    spelled = PureWindowsPath(os.path.normpath(location))
    is_outside = bool(spelled.anchor) or spelled.parts[:1] == ("..",)
    path = Path(os.path.realpath(folder / location))
    if is_outside or (is_readable(tensor) and not path.is_relative_to(folder)):
        raise ModelError(f"{subject} points outside the model's folder: {location}")
    if not is_readable(tensor):
        return
    if not path.is_file():
        raise ModelError(f"{subject} is missing: there is no file {folder / location}")
    if (status := path.stat()).st_nlink > 1:
        raise ModelError(f"{subject} is a hard link, which may lead outside the folder: {location}")
    if tensor.length not in (None, 0, tensor.nbytes):
        raise ModelError(f"{subject} has {tensor.length:,} bytes, but needs {tensor.nbytes:,}")
    if not 0 <= (start := tensor.offset or 0) <= status.st_size - tensor.nbytes:
        needed = f"{status.st_size:,} bytes, but needs {start + tensor.nbytes:,}"
        raise ModelError(f"{subject} is cut short: {location} has {needed}")
