"""Pausing Python's cycle collector.

A search allocates a great many small objects and no cycles to speak of. Each full collection that
this sets off walks all of torch's objects too, and takes longer than many a whole search.
"""

import contextlib
import gc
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
            if _pauses.pop() and not _pauses:
                gc.enable()
