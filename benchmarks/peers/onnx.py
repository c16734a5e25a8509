"""ONNX Runtime's transpose optimizer, which runs among its basic graph optimizations.

It starts from the ONNX export of the same model, whose ops are coarser than the edge dialect's:
its permutes compare with the others' but its other ops do not.
"""

import tempfile
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from torch.utils._pytree import tree_leaves

from benchmarks import models
from benchmarks.measure import Counts
from benchmarks.models.edge import aten_program

_VIEWS = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"}
_MOVES = {
    *("Transpose", "Split", "Concat", "Gather", "GatherElements", "GatherND", "Pad", "Tile"),
    *("ScatterElements", "ScatterND", "DepthToSpace", "SpaceToDepth", "ReverseSequence"),
}
_RESIZES = {"Slice", "Expand"}
_LEVEL = onnxruntime.GraphOptimizationLevel

onnxruntime.disable_telemetry_events()


def optimize_and_run(name: str, inputs: tuple[Any, ...]) -> tuple[list[Any], Counts]:
    """The optimized model's outputs and counts."""
    source = export(name)
    with tempfile.TemporaryDirectory() as folder:
        target = str(Path(folder, "optimized.onnx"))
        session(str(source), _LEVEL.ORT_ENABLE_BASIC, target)
        model = onnx.load(target)
    return _run(model, inputs)


def export(name: str) -> Path:
    path = models.cache_path(name, "native").with_suffix(".onnx")
    if not path.exists():
        program = aten_program(*models.build(name), fold_batch_norms=models.folds_batch_norms(name))
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        torch.onnx.export(program, verbose=False).save(partial, external_data=False)
        partial.replace(path)
    return path


def _run(model: onnx.ModelProto, inputs: tuple[Any, ...]) -> tuple[list[Any], Counts]:
    graph = model.graph
    results = [output.name for output in graph.output]
    tensors = [leaf.numpy() for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
    feed = dict(zip((value.name for value in graph.input), tensors, strict=True))
    live = set(feed)
    counted = []
    for node in graph.node:
        if not live.isdisjoint(node.input):
            live.update(filter(None, node.output))
            if node.op_type not in _VIEWS:
                counted.append(node)
    # A value can be seen only by making it an output.
    needed = [name for node in counted for name in node.output]
    needed += [node.input[0] for node in counted if node.op_type in _RESIZES]
    unseen = live - {*results, *feed}
    extra = [name for name in dict.fromkeys(needed) if name in unseen]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in extra)
    running = session(model.SerializeToString(), _LEVEL.ORT_DISABLE_ALL)
    values = feed | dict(zip(results + extra, running.run(results + extra, feed), strict=True))
    counts = Counts()
    for node in counted:
        written = tree_leaves([values[name] for name in node.output if name])
        size = sum(array.nbytes for array in written)
        counts.add(size, permute=node.op_type == "Transpose")
        operand = values.get(node.input[0]) if node.op_type in _RESIZES else None
        is_idle = operand is not None and operand.nbytes == size
        if node.op_type in _MOVES | _RESIZES and not is_idle:
            counts.moved_bytes += size
    return [torch.from_numpy(values[name]) for name in results], counts


def session(
    model: str | bytes, level: Any, save_to: str = "", profile_to: str = ""
) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = bool(profile_to), profile_to
    options.graph_optimization_level = level
    options.optimized_model_filepath = save_to
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
