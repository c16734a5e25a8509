"""Which rules it takes to reach a result."""

import time
from collections.abc import Callable, Collection

Attempt = Callable[[Collection[str]], list[str] | None]
"""Searches with these rules. If that is enough, it gives those that fired, the earliest first."""


def shortest_chain(fired: list[str], attempt: Attempt, deadline: float) -> list[str]:
    """Leaves out each rule in turn, as long as there is time. None of the rest can be spared."""
    for name in fired[::-1]:
        if name in fired and time.monotonic() < deadline:
            fewer = attempt([other for other in fired if other != name])
            fired = fired if fewer is None else fewer
    return fired
