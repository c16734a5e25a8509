"""The one form in which every frontend shows axes to rules."""

from typing import Any


def counted_from_0(value: Any, role: str, rank: int) -> Any:
    """An axis or a list of them, sorted where order means nothing. Variables stay as they are."""

    def counted(axis: Any) -> Any:
        return axis + rank if isinstance(axis, int) and -rank <= axis < 0 else axis

    if not isinstance(value, tuple):
        return counted(value)
    axes = list(map(counted, value))
    is_set = role == "reduced" and all(isinstance(axis, int) for axis in axes)
    return tuple(sorted(axes) if is_set else axes)
