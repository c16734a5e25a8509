"""From a file or a caller's model to a checked copy that is ours to change."""

import contextlib
import copy
import graphlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from rewrite_engine.errors import ModelError, RewriteError

from .graphs import graphs_of, read_by
from .tensors import Tensor, UnplacedTensor, check_external, external, map_tensors, tensors_of

Model = onnx.ModelProto | ir.Model

_LARGEST_CHECKED = 1024
"""Bytes. The checker copies the whole model, so it is shown no larger tensor."""
_IN_MEMORY = "#"
"""The checker looks for no external data whose location starts so."""
_RUNTIMES_OWN = ("LayerNormalization", "SimplifiedLayerNormalization")
"""ONNX Runtime's tools write these in ONNX's domain, at opsets that have no such op."""


def load(path: Path) -> Model:
    """External data stays on disk."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read it: {error.strerror or error}") from error
    with _refusing("it is no ONNX model, or is cut short"):
        proto: onnx.ModelProto = onnx.ModelProto.FromString(data)
    folder = path.absolute().parent
    if not fits_onnx_ir(proto):
        with _refusing("its external data cannot be read"):
            onnx.load_external_data_for_model(proto, str(folder))
        return proto
    model = _deserialized(proto)
    for tensor in tensors_of(model):
        if isinstance(tensor, ir.ExternalTensor):
            tensor.base_dir = folder
    return model


def fits_onnx_ir(proto: onnx.ModelProto) -> bool:
    """It has no place for sparse tensors, nor for the graphs that train a model."""
    return not proto.training_info and not any(
        getattr(part, "sparse_initializer", None) or _is_sparse(part) for part in _parts(proto)
    )


def _parts(proto: onnx.ModelProto) -> list[Any]:
    """Its graphs and functions, and their nodes' attributes."""
    parts: list[Any] = [proto.graph, *proto.functions]
    for part in parts:
        if isinstance(part, onnx.AttributeProto):
            parts += [part.g] if part.HasField("g") else part.graphs
        else:
            parts += [attribute for node in part.node for attribute in node.attribute]
    return parts


def _is_sparse(part: Any) -> bool:
    return isinstance(part, onnx.AttributeProto) and part.type == part.SPARSE_TENSOR


def _without_sparse_tensors(proto: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which each is a dense one that cannot be read. It is only fit to be counted."""

    def dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        tensor = onnx.TensorProto(name=sparse.values.name, dims=sparse.dims)
        tensor.data_type, tensor.data_location = sparse.values.data_type, tensor.EXTERNAL
        tensor.external_data.add(key="location", value=_IN_MEMORY)
        return tensor

    proto = copy.deepcopy(proto)
    for part in _parts(proto):
        if _is_sparse(part):
            name = part.name.removeprefix("sparse_")
            part.CopyFrom(onnx.helper.make_attribute(name, dense(part.sparse_tensor)))
        elif isinstance(part, onnx.GraphProto):
            part.initializer.extend(map(dense, part.sparse_initializer))
    return proto


def copy_of(model: Model) -> ir.Model:
    """It shares its tensors with `model`."""
    if isinstance(model, ir.Model):
        return model.clone() if _is_sorted(model) else _sorted_copy(model)
    own = _deserialized(model if fits_onnx_ir(model) else _without_sparse_tensors(model))
    map_tensors(own, _unplaced)
    return own


def working_copy(model: Model) -> ir.Model:
    """Raises `ModelError` unless the model is valid."""
    with _refusing("the model is not valid"):
        own = copy_of(model)
        for tensor in tensors_of(own):
            _check_size(tensor)
        _check_calls(own)
        proto = _skeleton(own)
        for value in (*proto.graph.input, *proto.graph.output):
            if value.type.HasField("tensor_type"):
                # The checker asks for a shape here, and no runtime does.
                value.type.tensor_type.shape.SetInParent()
        onnx.checker.check_model(proto)
    return own


def _is_sorted(model: ir.Model) -> bool:
    known: set[ir.Value | None] = {None}
    for graph in graphs_of(model):
        known.update(graph.inputs, graph.initializers.values())
        for node in graph:
            if not known.issuperset(read_by(node)):
                return False
            known.update(node.outputs)
        if not known.issuperset(graph.outputs):
            return False
    return True


def _sorted_copy(model: ir.Model) -> ir.Model:
    """`clone` takes only sorted nodes, and sorting them would change the caller's."""
    own = _deserialized(ir.serde.serialize_model(model))
    outside = {t.name: t for t in tensors_of(model) if isinstance(t, ir.ExternalTensor)}
    map_tensors(own, lambda t: outside[t.name or ""] if isinstance(t, ir.ExternalTensor) else t)
    return own


def check_types(model: ir.Model) -> None:
    """Raises if ONNX finds that some op cannot take its operands, going by the inputs alone."""
    proto = _skeleton(model)
    del proto.graph.value_info[:]
    for output in proto.graph.output:
        output.ClearField("type")
    with _refusing("the model is not valid"):
        onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)


@contextlib.contextmanager
def _refusing(verdict: str) -> Iterator[None]:
    """Bad input makes these libraries log, and raise errors of every class."""
    log = logging.getLogger(ir.serde.__name__)
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    except (RewriteError, MemoryError):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ModelError(f"{verdict}: {' '.join(str(cause).split())[:400]}") from error
    finally:
        log.disabled = was_disabled


def _deserialized(proto: onnx.ModelProto) -> ir.Model:
    if not proto.HasField("graph") or not proto.opset_import:
        lack = "an opset" if proto.HasField("graph") else "a graph"
        raise ModelError(f"it is no ONNX model, or is cut short: it lacks {lack}")
    with _refusing("the model is not valid"):
        model = ir.serde.deserialize_model(proto)
        _sort(model)
    for imports in (model.opset_imports, *[f.opset_imports for f in model.functions.values()]):
        if "ai.onnx" in imports:
            imports.setdefault("", imports.pop("ai.onnx"))
    return model


def _sort(model: ir.Model) -> None:
    """Runtimes take nodes in any order, and tools write them so."""
    for graph in (model.graph, *[function.graph for function in model.functions.values()]):
        graph.sort()
    for graph in graphs_of(model):
        for node in graph:
            for value in filter(None, node.inputs):
                if value.graph is None:
                    raise ValueError(f"nothing gives `{value.name}`, an input of {node.op_type}")
        for value in graph.outputs:
            if not (
                value.producer() is not None or value.is_graph_input() or value.is_initializer()
            ):
                raise ValueError(f"nothing gives the output `{value.name}`")


def _unplaced(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    return external(tensor, str(tensor.location), tensor.offset or 0, UnplacedTensor)


def _check_size(tensor: Tensor) -> None:
    if isinstance(tensor, ir.ExternalTensor):
        check_external(tensor)
    elif isinstance(tensor, ir.serde.TensorProtoTensor) and _is_large(tensor):
        # The checker is not shown this one.
        proto = tensor.raw
        if proto.HasField("raw_data") and (found := len(proto.raw_data)) != tensor.nbytes:
            raise ValueError(f"`{tensor.name}` has {found:,} bytes, but needs {tensor.nbytes:,}")
        if not proto.HasField("raw_data"):
            onnx.checker.check_tensor(proto)


def _check_calls(model: ir.Model) -> None:
    calls = {
        name: {node.op_identifier() for node in function.all_nodes()}
        for name, function in model.functions.items()
    }
    try:
        graphlib.TopologicalSorter(calls).prepare()
    except graphlib.CycleError as error:
        raise ModelError(f"the function `{error.args[1][0][1]}` calls itself") from None


def _is_large(tensor: Tensor) -> bool:
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes > _LARGEST_CHECKED


def _skeleton(model: ir.Model) -> onnx.ModelProto:
    """The model without its weights, as the checker would have it."""
    own = model.clone()
    map_tensors(
        own,
        lambda t: (
            external(t, _IN_MEMORY, 0) if isinstance(t, ir.ExternalTensor) or _is_large(t) else t
        ),
    )
    for graph in graphs_of(own):
        graph.name = graph.name or "graph"
        for node in graph:
            if not node.domain and node.op_type in _RUNTIMES_OWN:
                node.domain = "runtime"
        graph.opset_imports["runtime"] = 1
    return ir.serde.serialize_model(own)
