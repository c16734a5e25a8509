"""ONNX files: transposed bytes beside onnxslim and ONNX Runtime's optimizer, and latency."""

import json
import statistics
import tempfile
import time
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxslim
from huggingface_hub import hf_hub_download
from onnxruntime import GraphOptimizationLevel as Level
from rich.markup import escape

from benchmarks import display, models
from benchmarks.measure import describe
from benchmarks.models.converted import channels_last_cnn
from benchmarks.peers.onnx import export, session
from rewrite_engine import optimize

HEADLINE = (
    "shufflenet_v2_x0_5",
    "swin_t",
    "mobilevit_xxs",
    "whisper_encoder",
    "minilm",
    "nhwc_cnn",
)
OTHERS = ("convnext_tiny", "edgenext_xx_small", "levit_128s", "llama", "minilm_int8", "pvt_v2_b0")
OTHERS += ("resmlp_12", "segformer", "vit_tiny")
_PUBLISHED = {"minilm": "onnx/model.onnx", "minilm_int8": "onnx/model_quantized.onnx"}
_PEERS = ("onnxslim", "onnxruntime")
_GOAL, _FLOOR = 0.75, 0.1
_LEAST_NOISE = 0.03
_LEAST_ROUNDS = 9
_LENGTH = 128
"""Of a symbolic size. A first axis is a batch of one."""


def select(names: Sequence[str]) -> list[str]:
    known = {*HEADLINE, *OTHERS, *(row.name for s in models.SUITES for row in models.rows(s))}
    for name in names:
        if name not in {*known, "all"} and not Path(name).is_file():
            raise ValueError(f"{name!r} is no model and no file")
    return [*HEADLINE, *OTHERS] if "all" in names else list(names or HEADLINE)


def load(name: str) -> onnx.ModelProto:
    if name == "nhwc_cnn":
        return channels_last_cnn()
    if name in _PUBLISHED:
        return onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", _PUBLISHED[name]))
    return onnx.load(name if Path(name).is_file() else export(name))


def _feed(model: onnx.ModelProto) -> dict[str, Any]:
    random, feed = np.random.default_rng(0), {}
    weights = {weight.name for weight in model.graph.initializer}
    for value in [value for value in model.graph.input if value.name not in weights]:
        type = value.type.tensor_type
        shape = [d.dim_value or (_LENGTH if axis else 1) for axis, d in enumerate(type.shape.dim)]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(type.elem_type)
        data = random.standard_normal(shape) if dtype.kind == "f" else random.integers(0, 2, shape)
        feed[value.name] = np.asarray(data).astype(dtype)
    return feed


def _profiled(model: onnx.ModelProto, level: Any, feed: Any, runs: int = 1) -> tuple[Any, Any]:
    """The outputs, and an event for each kernel of the last run."""
    with tempfile.TemporaryDirectory() as folder:
        running = session(model.SerializeToString(), level, profile_to=f"{folder}/profile")
        outputs = [running.run(None, feed) for _ in range(runs)][-1]
        events = json.loads(Path(running.end_profiling()).read_text())
    kernels = [event for event in events if event["name"].endswith("_kernel_time")]
    return outputs, kernels[len(kernels) - len(kernels) // runs :]


def transposed(model: onnx.ModelProto, feed: Any) -> tuple[Any, dict[str, int]]:
    """The outputs, and the Transposes that ran, less those of weights and of shapes."""
    model, live, counted = onnx.ModelProto.FromString(model.SerializeToString()), set(feed), set()
    for position, node in enumerate(model.graph.node):
        node.name = f"node{position}"
        if node.op_type not in ("Shape", "Size") and not live.isdisjoint(node.input):
            live.update(filter(None, node.output))
            counted.update([f"{node.name}_kernel_time"] * (node.op_type == "Transpose"))
    outputs, kernels = _profiled(model, Level.ORT_DISABLE_ALL, feed)
    sizes = [int(event["args"]["output_size"]) for event in kernels if event["name"] in counted]
    return outputs, {"transposes": len(sizes), "bytes": sum(sizes)}


def _by_onnx_runtime(model: onnx.ModelProto) -> onnx.ModelProto:
    """At the highest level whose result is portable."""
    with tempfile.TemporaryDirectory() as folder:
        session(model.SerializeToString(), Level.ORT_ENABLE_BASIC, f"{folder}/model.onnx")
        return onnx.load(f"{folder}/model.onnx")


def _latencies(sides: dict[str, onnx.ModelProto], feed: Any, seconds: float) -> dict[str, float]:
    """The first side's CPU time, and each other's as a share of it: medians over the rounds."""
    sessions = [
        session(model.SerializeToString(), Level.ORT_ENABLE_ALL) for model in sides.values()
    ]
    rounds, end = [], time.monotonic() + seconds
    while time.monotonic() < end or len(rounds) <= _LEAST_ROUNDS:
        rounds.append([0.0] * len(sessions))
        # Each takes every place in turn.
        for side in np.roll(range(len(sessions)), len(rounds)):
            start = time.process_time()
            sessions[side].run(None, feed)
            rounds[-1][side] = time.process_time() - start
    times = np.array(rounds[1:])
    ratios = np.median(times / times[:, :1], axis=0).tolist()
    return dict(zip(sides, [float(np.median(times[:, 0])), *ratios[1:]], strict=True))


def _error(found: list[Any], expected: list[Any]) -> float:
    pairs = [(a * 1.0, b * 1.0) for a, b in zip(found, expected, strict=True)]
    return max(float(np.abs(a - b).max() / (np.abs(b).max() or 1)) for a, b in pairs)


def measure(name: str, seconds: float) -> dict[str, Any]:
    model = load(name)
    feed, start = _feed(model), time.process_time()
    ours = optimize(model).model
    row: dict[str, Any] = {"seconds": time.process_time() - start}
    targeted = optimize(model, target="onnxruntime")
    expected, row["input"] = transposed(model, feed)
    row["onnxslim"] = transposed(onnxslim.slim(load(name)), feed)[1]
    row["onnxruntime"] = transposed(_by_onnx_runtime(model), feed)[1]
    found, row["ours"] = transposed(ours, feed)
    row["error"] = max(
        _error(found, expected), _error(transposed(targeted.model, feed)[0], expected)
    )
    best, left = min(row[peer]["bytes"] for peer in _PEERS), row["ours"]["bytes"]
    row["ratio"] = left / best if best else float("inf") if left else 1.0
    row["is_undone"] = any(not verdict.is_kept for verdict in targeted.report.target.verdicts)
    row["is_same"] = targeted.model == model
    sides = {"input": model, "again": model, "default": ours, "target": targeted.model}
    row["latency"] = _latencies(sides, feed, seconds)
    kernels = _profiled(model, Level.ORT_ENABLE_ALL, feed, runs=3)[1]
    spent = sum(event["dur"] for event in kernels if event["args"]["op_name"] == "Transpose")
    row["share"] = spent / sum(event["dur"] for event in kernels)
    return row


def main(names: list[str], seconds: float, out: Path) -> bool:
    """Run and report. False if a row crashed, or gave other outputs."""
    environment = display.environment() | {name: version(name) for name in ("onnx", *_PEERS)}

    def row(name: str) -> dict[str, Any]:
        try:
            return {"name": name, **measure(name, seconds)}
        except Exception as error:
            return {"name": name, "crash": describe(error)}

    rows = display.work_through(row, names, str)
    display.write_json(out, {"environment": environment, "rows": rows})
    table = display.table(
        "Transposes at run time and their kB; CPU time in ONNX Runtime, as a share of the input's",
        ["model"],
        ("input", *_PEERS, "ours", "ratio", "seconds", "error"),
        ("ms", "in Transposes", "input again", "default", "target"),
    )
    for each in rows:
        table.add_row(escape(each["name"]), *_cells(each))
    display.show(table)
    if measured := [each for each in rows if "crash" not in each]:
        _show_verdicts(measured)
    display.console.print(f"Wrote {out}", soft_wrap=True)
    return all("crash" not in each and each["error"] < 1e-3 for each in rows)


def _cells(row: dict[str, Any]) -> list[str]:
    if "crash" in row:
        return [f"[red]CRASHED[/] {escape(row['crash'][:100])}"]
    sides, latency = [row[side] for side in ("input", *_PEERS, "ours")], row["latency"]
    note = " (undone)" if row["is_undone"] else " (same file)" * row["is_same"]
    return [
        *(f"{side['transposes']} / {side['bytes'] / 1000:,.0f}" for side in sides),
        *(f"{row['ratio']:.2f}", f"{row['seconds']:.1f}", f"{row['error']:.0e}"),
        *(f"{latency['input'] * 1000:.1f}", f"{row['share']:.1%}"),
        *(f"{latency[side]:.2f}" for side in ("again", "default")),
        f"{latency['target']:.2f}{note}",
    ]


def _show_verdicts(rows: list[dict[str, Any]]) -> None:
    mean = statistics.geometric_mean(max(row["ratio"], _FLOOR) for row in rows)
    display.show_verdict(
        f"at most {_GOAL} of the better peer's bytes", mean <= _GOAL, f"{mean:.2f}"
    )
    worst = max(rows, key=lambda row: row["ratio"])
    evidence = f"at most {worst['ratio']:.2f}, on {worst['name']}"
    display.show_verdict("on no model more than that peer", worst["ratio"] <= 1, evidence)
    # Two sessions of one file differ by noise alone.
    alike = [row["latency"]["again"] for row in rows]
    alike += [row["latency"]["target"] for row in rows if row["is_same"]]
    noise = max(_LEAST_NOISE, *[abs(ratio - 1) for ratio in alike])
    slowest = max(rows, key=lambda row: row["latency"]["target"] * (not row["is_same"]))
    ratio = slowest["latency"]["target"]
    evidence = f"at most {ratio:.2f}, on {slowest['name']}; noise is taken as {noise:.0%}"
    display.show_verdict("with the target, no model slower", ratio - 1 <= noise, evidence)
