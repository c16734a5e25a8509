"""Measurements in a process of their own, where memory is theirs alone and a crash is a result."""

import ctypes
import gc
import logging
import multiprocessing
import pickle
import resource
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_STATUS = Path("/proc/self/status")
_TIMEOUT = 900


class CrashError(Exception):
    """A process raised, died or gave no answer."""


def settle() -> None:
    """One thread, and no chatter from the libraries."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    import torch

    torch.set_num_threads(1)


def isolated(
    probe: Callable[..., dict[str, Any]], *args: Any, timeout: float = _TIMEOUT
) -> dict[str, Any]:
    """What `probe(*args)` returns in a fresh interpreter, or `{"error": why}`."""
    try:
        return _call("spawn", probe, args, timeout)
    except CrashError as error:
        return {"error": str(error)}


def forked(probe: Callable[..., Any], *args: Any) -> Any:
    """What `probe(*args)` returns in a process that has imported torch and run nothing."""
    # A fork spares each measurement the ten seconds of importing torch and ExecuTorch.
    multiprocessing.set_forkserver_preload(["benchmarks.preloaded"])
    return _call("forkserver", probe, args, _TIMEOUT)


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


def _call(start: str, probe: Callable[..., Any], args: tuple[Any, ...], timeout: float) -> Any:
    context = multiprocessing.get_context(start)
    receiver, sender = context.Pipe(duplex=False)
    # Pickled here, since multiprocessing would send a tensor as a handle that dies with its sender.
    process = context.Process(target=_serve, args=(sender, pickle.dumps((probe, args))))
    process.start()
    sender.close()
    try:
        if not receiver.poll(timeout):
            raise CrashError(f"no result after {timeout:g} s")
        result = pickle.loads(receiver.recv_bytes())
        # Killed at once, it would leave its semaphores behind.
        process.join(1)
    except EOFError:
        process.join()
        raise CrashError(f"the process died with status {process.exitcode}") from None
    finally:
        process.kill()
        process.join()
    if isinstance(result, CrashError):
        raise result
    return result


def _serve(sender: Connection, call: bytes) -> None:
    settle()
    from benchmarks.measure import describe

    probe, args = pickle.loads(call)
    try:
        result = probe(*args)
    except BaseException as error:  # A panic in Rust is no Exception.
        result = CrashError(describe(error))
    sender.send_bytes(pickle.dumps(result))
