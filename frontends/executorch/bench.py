"""`rewrite-engine bench`: one model lowered by stock ExecuTorch and by us, side by side."""

import contextlib
import copy
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from executorch.exir import to_edge_transform_and_lower
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from rewrite_engine.api.rule_sets import Rules, rule_set, target_file
from rewrite_engine.errors import ModelError, OptionError, RewriteError, first_line
from rewrite_engine.language.target import Target

from ..pytorch.ops.calls import tensors_in
from ..pytorch.ops.schemas import DTYPES
from ..pytorch.verify.values import difference, tolerance_of
from . import delegation, running
from .lowering import rewrite_and_lower
from .method import ETHOS_U, NO_DELEGATE

_XNNPACK = "XnnpackPartitioner"
_DEAREST = 8
Step = Callable[[str], None]


class Comparison(NamedTuple):
    text: str
    is_right: bool


class _Side(NamedTuple):
    loaded: running.Loaded
    placed: delegation.Delegation
    outputs: list[Any]


def bench(
    program: ExportedProgram, name: str, rules: Rules, seconds: float, step: Step
) -> Comparison:
    target = rule_set(target_file(name)).target
    if target.partitioner not in (_XNNPACK, ETHOS_U) and name != NO_DELEGATE:
        advice = f"it takes xnnpack, {NO_DELEGATE} and the Ethos-U targets"
        raise OptionError(f"bench has nothing that runs or times `{name}`: {advice}")

    def ours() -> Any:
        step(f"Lowering for {name}, with rewriting")
        options: Any = {"target": name, "rules": rules, "partitioner": _partitioners(target)}
        return rewrite_and_lower(copy.deepcopy(program), **options)

    def stock() -> Any:
        step(f"Lowering for {name}, as ExecuTorch does")
        return to_edge_transform_and_lower(copy.deepcopy(program), None, _partitioners(target))

    if target.partitioner == ETHOS_U:
        # Vela compiles each partition both ways as a part of this.
        with _failing_as("ExecuTorch cannot lower it"):
            lines = ours().rewrite_reports["forward"].target.lines()
        return Comparison("\n".join([*lines, "", "These are estimates: nothing was run."]), True)
    if program.example_inputs is None:
        raise ModelError("it was saved without example inputs, so it cannot be run")
    running.use_one_thread()
    with _failing_as("stock ExecuTorch cannot lower and run it"):
        before = _side(stock(), program)
    with _failing_as("the rewritten model cannot be lowered and run"):
        after = _side(ours(), program)
    step("Comparing the outputs")
    verdict = _verdict(program, before.outputs, after.outputs)
    step("Timing both")
    times = running.least_seconds([before.loaded, after.loaded], seconds)
    step("Profiling both")
    profiles = running.profiles([before.loaded, after.loaded], seconds)
    lines = [*_figures((before, after), times, profiles), "", *_dearest(profiles[1]), ""]
    lines.append(f"{times[0] / times[1]:.2f} times as fast on one thread; {verdict.text}")
    return verdict._replace(text="\n".join(lines))


def _partitioners(target: Target) -> list[Any]:
    if target.partitioner == ETHOS_U:
        from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner

        flags = dict(re.findall(r"--([\w-]+)=(\S+)", target.flags))
        options = [flags.get(name) for name in ("system-config", "memory-mode")]
        return [EthosUPartitioner(EthosUCompileSpec(flags["accelerator-config"], *options))]
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    return [XnnpackPartitioner()] if target.partitioner else []


@contextlib.contextmanager
def _failing_as(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # A pass manager buries a pass's error under its own.
        inner = error.__cause__
        cause = inner if type(error) is Exception and isinstance(inner, Exception) else error
        if isinstance(cause, RewriteError):
            raise cause from None
        raise ModelError(f"{what}: {first_line(cause)}") from error


def _side(lowered: Any, program: ExportedProgram) -> _Side:
    placed = delegation.of_lowered(lowered.exported_program())
    args, kwargs = copy.deepcopy(program.example_inputs)
    inputs = program.call_spec.in_spec.flatten_up_to((tuple(args), kwargs))
    loaded = running.Loaded(lowered.to_executorch().buffer, inputs)
    # The outputs live in the program's memory, which the next run writes.
    return _Side(loaded, placed, copy.deepcopy(loaded.run()))


def _verdict(program: ExportedProgram, stock: list[Any], ours: list[Any]) -> Comparison:
    """Where the two differ, PyTorch says which is right."""
    tolerance = max(
        [
            tolerance_of(delegation.op_name(node), DTYPES[tensor.dtype])
            for node in program.graph.nodes
            if node.op == "call_function"
            for tensor in tensors_in(node.meta.get("val"))
        ],
        default=0.0,
    )
    if not (mismatch := difference(stock, ours, tolerance)):
        return Comparison("the outputs agree", True)
    args, kwargs = copy.deepcopy(program.example_inputs)
    with torch.no_grad():
        expected = tree_leaves(program.module()(*args, **kwargs))
    if difference(expected, ours[len(ours) - len(expected) :], tolerance):
        return Comparison(f"THE OUTPUTS DIFFER: beside stock's, an output {mismatch}", False)
    return Comparison("our outputs agree with PyTorch's, and stock ExecuTorch's do not", True)


def _figures(
    sides: Sequence[_Side], times: Sequence[float], profiles: Sequence[list[running.OpTime]]
) -> list[str]:
    inside, outside = zip(*map(running.inside_and_outside, profiles), strict=True)
    seconds = {"ms a run": times, "ms in the delegate": inside, "ms outside it": outside}
    rows = {name: [f"{1e3 * s:,.3f}" for s in pair] for name, pair in seconds.items()}
    counts = {
        "partitions": [side.placed.partitions for side in sides],
        "ops outside": [len(side.placed.left) for side in sides],
        "bytes of .pte": [len(side.loaded.pte) for side in sides],
        "bytes of arena": [side.loaded.arena for side in sides],
    }
    rows |= {name: [f"{count:,}" for count in pair] for name, pair in counts.items()}
    rows = {"": ["stock", "rewritten"], **rows}
    return [f"{name:20}{before:>14}{after:>14}" for name, (before, after) in rows.items()]


def _dearest(ops: list[running.OpTime]) -> list[str]:
    rows = [
        f"{1e3 * op.seconds:>11,.3f} ms {op.calls:>5} x {op.name}"
        + ("" if op.is_delegated else ", outside the delegate")
        for op in ops[:_DEAREST]
    ]
    return ["the dearest ops that are left", *rows]
