"""Times of a call, taken in one way for every contender. No cache is ever cleared."""

import gc
import time
from collections.abc import Callable, Iterable
from typing import Any

from torch.export import ExportedProgram

Prepare = Callable[[ExportedProgram], Callable[[], Any]]
"""Does what is not timed, imports included, and returns the call that is."""

STATES = ("cold", "primed", "warm")
"""The first call in a process, the first on this graph after others, and a repeat."""


def clocked(call: Callable[[], Any]) -> tuple[Any, float]:
    """The result and its CPU seconds."""
    # Otherwise a contender pays for collecting the heap of all that was loaded before it.
    gc.collect()
    gc.freeze()
    start = time.process_time()
    return call(), time.process_time() - start


def primed_and_warm(
    prepare: Prepare,
    primers: Iterable[ExportedProgram],
    load: Callable[[], ExportedProgram],
    repeats: int,
) -> tuple[Any, dict[str, float]]:
    """The last result, and the seconds of the first call after `primers` and of the best repeat."""
    for primer in primers:
        prepare(primer)()
    seconds = []
    for _ in range(1 + repeats):
        result, taken = clocked(prepare(load()))
        seconds.append(taken)
    return result, {"primed": seconds[0], "warm": min(seconds[1:])}
