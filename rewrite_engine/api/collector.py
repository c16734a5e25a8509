"""Pausing Python's cycle collector.

A search allocates a great many small objects and no cycles to speak of. Each full collection that
this sets off walks all of torch's objects too, and takes longer than many a whole search.
"""

import contextlib
import gc
import os
import threading
from collections.abc import Iterator

_lock = threading.Lock()
_pauses: list[bool] = []
"""For each pause in progress, whether the collector ran before the first of them."""


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    with _lock:
        _pauses.append(_pauses[0] if _pauses else gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with _lock:
            if _pauses and _pauses.pop() and not _pauses:
                gc.enable()


def _resume_in_child() -> None:
    """A forked child has none of the threads that would end their pauses."""
    global _lock
    _lock = threading.Lock()
    if _pauses and _pauses[0]:
        gc.enable()
    _pauses.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
