"""Arm's Vela compiler, asked what a TOSA graph costs.

Vela prints, and it crashes on some graphs, so it runs in a child process: this file as a script.
"""

import contextlib
import faulthandler
import functools
import math
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import IO, Any, NamedTuple


class Compiled(NamedTuple):
    cycles: float
    memory: float
    """Bytes of the arena for activations."""


FAILED = Compiled(math.inf, math.inf)


class Vela:
    """One child for each process that asks. It ends when that closes its input."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None

    def compile(self, tosa: bytes, flags: Sequence[str], seconds: float) -> Compiled:
        """`FAILED` if Vela refuses the graph, crashes on it, or takes longer than `seconds`.

        Raises `ValueError` if it cannot start, as with flags that it does not know.
        """
        with self._lock:
            child, self._child = self._child or _started(), None
            assert child.stdin and child.stdout
            try:
                pickle.dump((tosa, tuple(flags), seconds), child.stdin)
                child.stdin.flush()
                answer = pickle.load(child.stdout)
            except (EOFError, BrokenPipeError):
                _end(child)
                return FAILED
            except BaseException:
                _end(child)
                raise
            self._child = child
        if isinstance(answer, str):
            raise ValueError(answer)
        return Compiled(*answer)


@functools.cache
def _vela_of(process: int) -> Vela:
    return Vela()


def compile_tosa(tosa: bytes, flags: Sequence[str], seconds: float) -> Compiled:
    return _vela_of(os.getpid()).compile(tosa, flags, seconds)


def _started() -> "subprocess.Popen[bytes]":
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    pipe, command = subprocess.PIPE, [sys.executable, "-P", __file__]
    return subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment
    )


def _end(child: "subprocess.Popen[bytes]") -> None:
    child.kill()
    with contextlib.suppress(BrokenPipeError), child:
        pass


@functools.cache
def _settings(flags: tuple[str, ...]) -> list[Any]:
    """What Vela's command line makes of the flags. That takes fifty times as long as a probe."""
    from ethosu.vela import vela

    found: list[Any] = []
    vela.process_regor = lambda _, __, *settings: found.extend(settings[:3])
    vela.main([*flags, "graph.tosa"])
    return found


def _answer(tosa: bytes, flags: tuple[str, ...]) -> tuple[float, float] | str:
    try:
        from ethosu import regor

        accelerator, system, options = _settings(flags)
    except (Exception, SystemExit) as error:
        return f"Vela cannot start with the flags {' '.join(flags)}: {error!r}"
    try:
        model = regor.compile(accelerator, tosa, "TOSA", system, options=options, verbose=False)
    except RuntimeError:
        return math.inf, math.inf
    arenas = {arena.region: arena.size for arena in (model.scratch, model.scratch_fast)}
    return model.perf_report.totalCycles, sum(arenas.values())


def _serve(requests: IO[bytes], answers: IO[bytes]) -> None:
    with contextlib.suppress(EOFError):
        while True:
            tosa, flags, seconds = pickle.load(requests)
            faulthandler.dump_traceback_later(seconds, exit=True)
            pickle.dump(_answer(tosa, flags), answers)
            faulthandler.cancel_dump_traceback_later()
            answers.flush()


if __name__ == "__main__":
    own_output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    _serve(sys.stdin.buffer, own_output)
