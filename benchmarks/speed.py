"""Cold and warm times, taken in one way for every contender."""

import gc
import importlib
import multiprocessing
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from benchmarks import ours
from benchmarks.isolation import isolated

Prepare = Callable[[ExportedProgram], Callable[[], Any]]
"""Does what is not timed, imports included, and returns the call that is."""

_CALLS = 3
"""The second call may still fill caches with what it has now met twice."""


def cold_and_warm(prepare: Prepare, path: Path) -> dict[str, Any]:
    """CPU seconds on the cached program at `path`, in a process that has run nothing before."""
    # A fork spares each measurement the ten seconds of importing torch and ExecuTorch.
    multiprocessing.set_forkserver_preload(["benchmarks.preloaded"])
    return isolated(_cached, prepare, path, start="forkserver")


def time_calls(prepare: Prepare, load: Callable[[], ExportedProgram]) -> dict[str, float]:
    """Cold is the first call, and warm the best of the later ones. No cache is cleared."""
    seconds = []
    for _ in range(_CALLS):
        call = prepare(load())
        # Otherwise a contender pays for collecting the heap of every library imported so far.
        gc.collect()
        gc.freeze()
        start = time.process_time()
        call()
        seconds.append(time.process_time() - start)
    gc.unfreeze()
    return {"cold": seconds[0], "warm": min(seconds[1:])}


def prepare_ours(rules: tuple[str, ...], program: ExportedProgram) -> Callable[[], Any]:
    importlib.import_module("rewrite_engine.api.optimizing")
    importlib.import_module("rewrite_engine.frontends.pytorch.models.frontend")
    # The peer folds no constants, so the timed call does not either.
    return partial(ours.optimize, program, rules, fold_constants=False)


def prepare_executorch(pipeline: str, program: ExportedProgram) -> Callable[[], Any]:
    from benchmarks import peer_executorch

    return peer_executorch.prepare(program, pipeline)


def _cached(prepare: Prepare, path: Path) -> dict[str, float]:
    from benchmarks import cache

    return time_calls(prepare, lambda: cache.read(path)[0])
