"""Edge programs on disk, because exporting takes far longer than anything measured.

`torch.export.save` knows no edge ops, and ExecuTorch's serializer is slow and drops metadata.
So a program is stored as a flat list of nodes, with ops by name and fake tensors by shape.
These files are pickles: read only those that you wrote.
"""

import importlib
import io
import os
import pickle
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from executorch.exir.dialects._ops import ops as exir_ops
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from executorch.exir.verification.verifier import EXIREdgeDialectVerifier
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import ShapeEnv

# Where the ops outside ATen are registered.
_LIBRARIES = {
    "channels_last": "executorch.backends.transforms.channels_last_ops",
    "quantized_decomposed": "torch.ao.quantization.fx._decomposed",
}


@dataclass(frozen=True)
class _Reference:
    name: str


def write(path: Path, program: ExportedProgram, inputs: tuple[Any, ...]) -> None:
    """Store a program that has static shapes and no subgraphs."""
    nodes = [
        (
            node.name,
            node.op,
            node.target,
            fx.map_arg((node.args, node.kwargs), lambda operand: _Reference(operand.name)),
            node.meta,
        )
        for node in program.graph.nodes
    ]
    parts = {
        "graph_signature": program.graph_signature,
        "state_dict": dict(program.state_dict),
        "constants": dict(program.constants),
        "module_call_graph": program.module_call_graph,
    }
    stream = io.BytesIO()
    writer = _Writer(stream)
    writer.dump((nodes, parts, inputs))
    path.parent.mkdir(parents=True, exist_ok=True)
    # Renamed into place, so that a parallel test run never reads half a file.
    partial = path.with_suffix(f".{os.getpid()}.partial")
    structure = torch.frombuffer(bytearray(stream.getvalue()), dtype=torch.uint8)
    torch.save((structure, writer.tensors), partial)
    partial.replace(path)


def read(path: Path) -> tuple[ExportedProgram, tuple[Any, ...]]:
    """A fresh program that shares nothing with earlier reads."""
    structure, tensors = torch.load(path, mmap=True)
    nodes, parts, inputs = _Reader(io.BytesIO(structure.numpy().tobytes()), tensors).load()
    graph = fx.Graph()
    built: dict[str, fx.Node] = {}
    for name, op, target, arguments, meta in nodes:
        args, kwargs = fx.node.map_aggregate(
            arguments, lambda a: built[a.name] if isinstance(a, _Reference) else a
        )
        node = built[name] = graph.create_node(op, target, args, kwargs, name)
        # FX renames what shadows a builtin, but the signature refers to `input` as it was.
        node.name = name
        node.meta = meta
    program = ExportedProgram(
        root=torch.nn.Module(),
        graph=graph,
        range_constraints={},
        example_inputs=(inputs, {}),
        verifiers=[_verifier()],
        **parts,
    )
    return program, inputs


def _verifier() -> type:
    from executorch.exir import EdgeCompileConfig

    config = EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True)
    return EXIREdgeDialectVerifier(edge_compile_config=config, class_only=True)


class _Writer(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.tensors: dict[int, torch.Tensor] = {}
        self._keys: dict[int, int] = {}

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if isinstance(value, FakeTensor):
            return "fake", tuple(value.shape), value.stride(), value.dtype, value.requires_grad
        if isinstance(value, torch.Tensor):
            key = self._keys.setdefault(id(value), len(self._keys))
            self.tensors[key] = value
            return "real", key
        if isinstance(value, EdgeOpOverload):
            return "edge", str(value._op)
        if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return "op", str(value)
        return None


class _Reader(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, tensors: dict[int, torch.Tensor]) -> None:
        super().__init__(stream)
        self._tensors = tensors
        self._mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())

    def persistent_load(self, key: tuple[Any, ...]) -> Any:
        match key:
            case "fake", shape, strides, dtype, requires_grad:
                meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
                return FakeTensor(
                    self._mode, meta, torch.device("cpu"), requires_grad=requires_grad
                )
            case "real", index:
                return self._tensors[index]
            case kind, name:
                path = name.split(".")
                if path[0] in _LIBRARIES:
                    importlib.import_module(_LIBRARIES[path[0]])
                return reduce(getattr, path, exir_ops.edge if kind == "edge" else torch.ops)
        raise pickle.UnpicklingError(f"unknown entry {key!r}")
