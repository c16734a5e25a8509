"""Measurements in a process of their own, where memory is theirs alone and a crash is a result."""

import ctypes
import gc
import logging
import multiprocessing
import resource
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_STATUS = Path("/proc/self/status")


def settle() -> None:
    """One thread, and no chatter from the libraries."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    import torch

    torch.set_num_threads(1)


def isolated(
    probe: Callable[..., dict[str, Any]], *args: Any, timeout: float = 900, start: str = "spawn"
) -> dict[str, Any]:
    """What `probe(*args)` returns in a fresh interpreter, or `{"error": why}`."""
    context = multiprocessing.get_context(start)
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(sender, probe, args))
    process.start()
    sender.close()
    try:
        if not receiver.poll(timeout):
            return {"error": f"no result after {timeout:g} s"}
        result = receiver.recv()
        # Killed at once, it would leave its semaphores behind.
        process.join(1)
        return result
    except EOFError:
        process.join()
        return {"error": f"the process died with status {process.exitcode}"}
    finally:
        process.kill()
        process.join()


def watch_memory() -> Callable[[], int]:
    """Returns a function that gives the peak resident bytes beyond those held now."""
    gc.collect()
    # Building a model leaves freed pages and a high-water mark, and either would hide the peak.
    # Only Linux can forget them, so elsewhere the figure is a lower bound.
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    start = _peak()
    return lambda: _peak() - start


def _peak() -> int:
    if _STATUS.exists():
        return int(_STATUS.read_text().partition("VmHWM:")[2].split()[0]) * 1024
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _serve(sender: Connection, probe: Callable[..., dict[str, Any]], args: tuple[Any, ...]) -> None:
    settle()
    from benchmarks.measure import describe

    try:
        sender.send(probe(*args))
    except Exception as error:
        sender.send({"error": describe(error)})
