"""Running a `.pte` in ExecuTorch's runtime: its outputs, its speed, and where its time goes."""

import itertools
import math
import re
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
from executorch.runtime import Runtime

_LEAST_RUNS = 3
_PROFILED_RUNS = 10
_OUTSIDE = re.compile(r"native_call_(\w+)")
_NUMBERED = re.compile(r" #\d+$")


class OpTime(NamedTuple):
    name: str
    is_delegated: bool
    calls: int
    seconds: float
    """Of all its calls in one run."""


class Loaded:
    """The `forward` method of a `.pte`, on one thread."""

    def __init__(self, pte: bytes, inputs: Sequence[Any], is_profiled: bool = False) -> None:
        self.pte, self.inputs = pte, list(inputs)
        options = {"enable_etdump": True, "debug_buffer_size": 0} if is_profiled else {}
        self._program = Runtime.get().load_program(pte, **options)
        self._method = self._program.load_method("forward")

    def run(self) -> list[Any]:
        return list(self._method.execute(self.inputs))

    @property
    def arena(self) -> int:
        """The bytes that the memory plan asks for. A delegate has memory of its own."""
        plans = deserialize_pte_binary(self.pte).program.execution_plan
        return sum(next(plan for plan in plans if plan.name == "forward").non_const_buffer_sizes)

    def recorded_runs(self) -> list[list[Any]]:
        """The profiler's events for each run so far."""
        with tempfile.TemporaryDirectory() as folder:
            events = Path(folder, "events")
            self._program.write_etdump_result_to_file(str(events), str(Path(folder, "values")))
            runs = deserialize_from_etdump_flatcc(events.read_bytes()).run_data
        return [[e.profile_event for e in run.events or () if e.profile_event] for run in runs]


def use_one_thread() -> None:
    """Before any program is loaded: a delegate keeps the pool that it finds."""
    _unsafe_reset_threadpool(1)


def least_seconds(programs: Sequence[Loaded], seconds: float) -> list[float]:
    """Each one's least CPU time. They take turns for so long, and for three runs at least."""
    least, deadline = [math.inf] * len(programs), time.monotonic() + seconds
    for turn in itertools.count(1):
        for index, program in enumerate(programs):
            start = time.thread_time()
            program.run()
            least[index] = min(least[index], time.thread_time() - start)
        if turn >= _LEAST_RUNS and time.monotonic() > deadline:
            break
    return least


def profiles(programs: Sequence[Loaded], seconds: float) -> list[list[OpTime]]:
    """Each one's ops, the dearest first. Profiling slows a run, so it is done on copies."""
    copies = [Loaded(program.pte, program.inputs, is_profiled=True) for program in programs]
    deadline = time.monotonic() + seconds
    for _ in range(_PROFILED_RUNS):
        for copy in copies:
            copy.run()
        if time.monotonic() > deadline:
            break
    return [_op_times(copy.recorded_runs()) for copy in copies]


def inside_and_outside(ops: Sequence[OpTime]) -> tuple[float, float]:
    """The seconds in a delegate's ops, and in ExecuTorch's own kernels."""
    inside = math.fsum([op.seconds for op in ops if op.is_delegated])
    return inside, math.fsum([op.seconds for op in ops if not op.is_delegated])


def _op_times(runs: list[list[Any]]) -> list[OpTime]:
    """Each call counts with its least time in any run."""
    seconds: dict[tuple[str, bool], float] = defaultdict(float)
    calls: Counter[tuple[str, bool]] = Counter()
    # Loading is recorded as a run too, and control flow may make runs unlike each other.
    for events in zip(*[run for run in runs[1:] if len(run) == len(runs[-1])], strict=True):
        if name := events[0].delegate_debug_id_str:
            key = _NUMBERED.sub("", name), True
        elif kernel := _OUTSIDE.match(events[0].name or ""):
            key = kernel[1], False
        else:
            continue
        seconds[key] += min(event.end_time - event.start_time for event in events) / 1e9
        calls[key] += 1
    ops = [OpTime(*key, calls[key], total) for key, total in seconds.items()]
    return sorted(ops, key=lambda op: -op.seconds)
