"""The measurements of the scaling benchmark. Each is meant to run in a process of its own."""

import copy
import gc
import itertools
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks import ours
from benchmarks.isolation import watch_memory
from benchmarks.measure import disagreement
from benchmarks.models import large_graphs
from benchmarks.models.architectures import from_transformers

Figures = dict[str, Any]

IDLE_RULES = 500
_FOLDER = tempfile.TemporaryDirectory()
_REORDERING = {
    "commute_sum": "add(x, y) => add(y, x)",
    "associate_sum": "add(add(x, y), z) => add(x, add(y, z))",
}


def sized(kind: str, nodes: int) -> Figures:
    return _checked(*large_graphs.KINDS[kind](nodes))


def exploding(kind: str, seconds: float) -> Figures:
    if kind == "sum":
        rules = (*ours.DEFAULT, *_load(_REORDERING))
        return _checked(*large_graphs.long_sum(), rules=rules, seconds=seconds)
    return _checked(*large_graphs.ladder(int(kind.removeprefix("rank"))), seconds=seconds)


def interrupted(seconds: float) -> Figures:
    """The longest wait for a Ctrl-C, at moments that fall in saturation and in extraction."""
    rules = (*ours.DEFAULT, *_load(_REORDERING))
    module, _ = large_graphs.long_sum()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    waits = []
    for share in (0.02, 0.04, 0.08, 0.15, 0.3, 0.6):
        due = time.perf_counter() + share * seconds
        signal.setitimer(signal.ITIMER_REAL, share * seconds)
        try:
            ours.optimize(module, rules, seconds=seconds)
        except KeyboardInterrupt:
            waits.append(time.perf_counter() - due)
        signal.setitimer(signal.ITIMER_REAL, 0)
    return {"wait": max(waits), "interrupts": len(waits)}


def small() -> Figures:
    module, _ = large_graphs.pointwise_chain(10)
    first, second = _medians(
        [lambda: ours.optimize(module), lambda: copy.deepcopy(module.graph)], repeats=50
    )
    return {"seconds": first, "baseline": second}


def idle_rules() -> Figures:
    # Two of these ops occur in the graph, but never one directly upon another.
    nests = itertools.product(("relu", "tanh", "sigmoid", "neg", "abs"), repeat=4)
    bodies = [f"{'('.join(ops)}(x)))) => x" for ops in itertools.islice(nests, IDLE_RULES)]
    rules = (*ours.DEFAULT, *_load({f"idle_{index}": body for index, body in enumerate(bodies)}))
    module, _ = large_graphs.residual_chain(500)
    first, second = _medians(
        [lambda: ours.optimize(module, rules), lambda: ours.optimize(module)], repeats=7
    )
    return {"seconds": first, "baseline": second}


def weightless_llama(kind: str) -> Figures:
    """LlamaConfig's defaults are the 7B model."""
    with torch.device("meta") if kind == "meta" else FakeTensorMode():
        module, inputs = from_transformers("LlamaForCausalLM", (1, 64), tokens=True, field="logits")
    program = torch.export.export(module.eval(), inputs)
    weights = list(module.parameters())
    smallest = min(weight.nbytes for weight in weights if weight.dim() > 1)
    result, figures = _measured(program)
    stored = [*result.model.state_dict.values(), *result.model.constants.values()]
    real = [t for t in stored if t.untyped_storage().device.type != "meta"]
    return figures | {
        "parameters": sum(weight.numel() for weight in weights),
        "smallest_matrix": smallest,
        "allocated": sum(tensor.nbytes for tensor in real),
    }


def _checked(module: fx.GraphModule, inputs: tuple[torch.Tensor, ...], **options: Any) -> Figures:
    expected = module(*inputs)
    result, figures = _measured(module, **options)
    return figures | {"wrong": disagreement(result.model(*inputs), expected)}


def _measured(model: Any, **options: Any) -> tuple[Any, Figures]:
    ours.optimize(large_graphs.residual_chain(10)[0])
    peak = watch_memory()
    gc.freeze()
    wall, cpu = time.perf_counter(), time.process_time()
    result = ours.optimize(model, **options)
    figures = {
        "seconds": time.process_time() - cpu,
        "wall_seconds": time.perf_counter() - wall,
        "memory": peak(),
        "nodes": len(model.graph.nodes),
    }
    return result, figures | ours.details(result)


def _medians(calls: list[Callable[[], Any]], repeats: int) -> list[float]:
    """Median CPU seconds of each call when warm, taken in turn so that drift falls on all alike."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(repeats + 1):
        for call, times in zip(calls, samples, strict=True):
            start = time.process_time()
            call()
            times.append(time.process_time() - start)
    return [statistics.median(times[1:]) for times in samples]


def _load(rules: dict[str, str]) -> tuple[Path]:
    path = Path(_FOLDER.name, "benchmark.rules")
    path.write_text(ours.rule_file(rules))
    return (path,)
