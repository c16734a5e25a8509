"""What the prices of the `onnxruntime` target call, and its judge: ONNX Runtime's own optimizer."""

import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rewrite_engine.ir.sizes import hint, product
from rewrite_engine.ir.terms import Term, Value
from rewrite_engine.language.registry import register
from rewrite_engine.layouts.permutations import Permutation

_VIEWS = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"}
_MOVES = {"Transpose", "Concat", "Split", "Slice", "Gather", "Pad", "Expand", "Tile"}
_MOVES |= {"DepthToSpace", "SpaceToDepth", "ReorderInput", "ReorderOutput"}
_PACKING, _PRODUCT = 6.0, 4000.0
"""The price of packing one element, and of starting one product of a batch."""

# In a process of its own, since the optimizer aborts on some valid models.
_OPTIMIZE = """
import sys, onnxruntime
options = onnxruntime.SessionOptions()
options.log_severity_level, options.intra_op_num_threads = 4, 1
options.optimized_model_filepath = sys.argv[2]
options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "data")
options.add_session_config_entry("session.disable_prepacking", "1")
onnxruntime.InferenceSession(sys.argv[1], options, providers=["CPUExecutionProvider"])
"""


@register
def unmoved_run(x: Value, p: Permutation) -> int:
    """The bytes of the last axes, which stay in place."""
    moved = [axis for axis in range(x.rank) if p[axis] != axis]
    return hint(product(x.shape[max(moved, default=-1) + 1 :])) * x.dtype.itemsize


@register
def moves_one_axis(p: Permutation) -> bool:
    others = ([axis for axis in p if axis != one] for one in p)
    return any(rest == sorted(rest) for rest in others)


@register
def packing(y: Term, b: Value) -> float:
    if b.rank <= 2:
        return 0.0 if b.constant else _PACKING * hint(product(b.shape))
    return hint(product(y.shape[:-2])) * (_PRODUCT + _PACKING * hint(product(b.shape[-2:])))


@register
def onnx_runtime_kernels(model: Any) -> dict[str, float]:
    """Those that an `onnx_ir.Model` comes to. A fusion that no longer applies leaves more."""
    import onnx_ir

    with tempfile.TemporaryDirectory() as folder:
        given, optimized = Path(folder, "given.onnx"), Path(folder, "optimized.onnx")
        onnx_ir.save(model, given, external_data="given.data", size_threshold_bytes=1024)
        command = [sys.executable, "-P", "-c", _OPTIMIZE, str(given), str(optimized)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise RuntimeError(done.stderr.strip().rpartition("\n")[2])
        graph = onnx_ir.load(optimized).graph
    graph.sort()
    ops = Counter(op in _MOVES for op in _on_data(graph) if op not in _VIEWS)
    return {"kernels that compute": ops[False], "kernels that move data": ops[True]}


def _on_data(graph: Any) -> Iterator[str]:
    """The ops, less those that only work out sizes."""
    sizes: set[Any] = set()
    for node in graph.all_nodes():
        operands = [value for value in node.inputs if value and not value.is_initializer()]
        if node.op_type in ("Shape", "Size") or sizes.issuperset(operands):
            sizes.update(node.outputs)
        else:
            yield node.op_type
