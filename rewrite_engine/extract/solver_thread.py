"""Running HiGHS on a thread of its own.

Python hears Ctrl-C only while it runs itself. And the first solve on a thread fixes the number of
HiGHS's workers there, so on one thread the caller's solves and ours would bind each other.
"""

import atexit
import contextlib
import os
import sys
import threading
from concurrent.futures import Future, wait
from typing import Any

INTERRUPTED = 130
"""The exit status after Ctrl-C."""
_ABANDONED = "HiGHS, abandoned"
_SECONDS_ASLEEP = 0.1
"""A signal that lands on another thread wakes nobody."""


def run_apart(solver: Any, may_take_long: bool) -> None:
    """An interrupted solve goes on until HiGHS next asks whether to stop, which can be seconds."""
    outcome: Future[Any] = Future()

    def solve() -> None:
        try:
            outcome.set_result(solver.run())
        except BaseException as error:
            outcome.set_exception(error)

    # No daemon: if HiGHS comes back to a Python that is shutting down, the process aborts.
    worker = threading.Thread(target=solve, name="HiGHS", daemon=False)
    # The simplex method asks at every step, which a short solve would feel.
    if may_take_long:
        solver.cbMipInterrupt.subscribe(_stop_if_abandoned)
        solver.cbSimplexInterrupt.subscribe(_stop_if_abandoned)
    try:
        worker.start()
        while not outcome.done():
            wait([outcome], _SECONDS_ASLEEP)
    except BaseException:
        worker.name = _ABANDONED
        raise
    worker.join()
    outcome.result()


def _stop_if_abandoned(question: Any) -> None:
    question.interrupt(threading.current_thread().name == _ABANDONED)


@atexit.register
def exit_if_solving() -> None:
    """Ends the process without waiting for an interrupted solve.

    Python waits before it calls this, unless a second Ctrl-C cuts that short.
    """
    if any(thread.name == _ABANDONED for thread in threading.enumerate()):
        with contextlib.suppress(Exception):
            sys.stderr.flush()
            sys.stdout.flush()
        os._exit(INTERRUPTED)
