"""Making the built-in functions fit to run on unknown integers, without changing what they do."""

import contextlib
import sys
import threading
from collections.abc import Hashable, Iterator, Mapping, MutableMapping
from types import FunctionType
from typing import Any

from rewrite_engine.ir.terms import Value
from rewrite_engine.proofs.integers import Integer, either

_COMPUTING = ("rewrite_engine.rules", "rewrite_engine.layouts", "rewrite_engine.ir")
"""The packages whose functions take sizes."""
_ABSENT = object()
_ONE_AT_A_TIME = threading.RLock()


def clamped(bound: Any, default: Any, size: Any) -> Any:
    """Where a slice with a positive step starts or ends, as Python reads the bound."""
    if bound is None:
        return default
    return either(bound, either(size - bound, bound, size), either(bound + size, bound + size, 0))


class _Slice:
    """Python's own would ask for the very numbers."""

    def __init__(self, start: Any, end: Any) -> None:
        self._start, self._end = start, end

    def indices(self, size: Any) -> tuple[Any, Any, int]:
        return clamped(self._start, 0, size), clamped(self._end, size, size), 1


def _slice(*bounds: Any) -> Any:
    return _Slice(*bounds) if len(bounds) == 2 else slice(*bounds)


@contextlib.contextmanager
def adapted(shortcuts: Mapping[Any, Any]) -> Iterator[None]:
    """An answer holds on one path only, so meanwhile nothing is cached.

    `shortcuts` has, for some functions of the `rules` folder, what is called in their place.
    Other threads may go on: on plain numbers, each function gives what it gave.
    """
    with _ONE_AT_A_TIME, contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("rewrite_engine."):
                names = vars(module)
                changes = {key: f.__wrapped__ for key, f in names.items() if _caches_sizes(f)}
                if name.startswith(_COMPUTING[0]):
                    changes.update(_BUILT_INS)
                    own = {key: f for key, f in names.items() if type(f) is FunctionType}
                    changes |= {key: shortcuts[f] for key, f in own.items() if f in shortcuts}
                for key, value in changes.items():
                    if key not in _BUILT_INS or key not in names:
                        stack.callback(_restore, names, key, names.get(key, _ABSENT))
                        names[key] = value
        yield


_BUILT_INS = {"slice": _slice}


def _caches_sizes(function: Any) -> bool:
    return hasattr(type(function), "cache_clear") and function.__module__.startswith(_COMPUTING)


def _restore(names: dict[str, Any], key: str, value: Any) -> None:
    if value is _ABSENT:
        del names[key]
    else:
        names[key] = value


class Memo(MutableMapping[Hashable, Any]):
    """Finds an unknown by its identity, and so without a choice. A miss costs only time."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[Hashable, Any]] = {}

    def __getitem__(self, key: Hashable) -> Any:
        return self._entries[_identity(key)][1]

    def __setitem__(self, key: Hashable, value: Any) -> None:
        self._entries[_identity(key)] = key, value

    def __delitem__(self, key: Hashable) -> None:
        del self._entries[_identity(key)]

    def __iter__(self) -> Iterator[Hashable]:
        return (key for key, _ in self._entries.values())

    def __len__(self) -> int:
        return len(self._entries)


def _identity(key: Any) -> Hashable:
    if type(key) in (int, str, bool, type(None)):
        return key  # type: ignore[no-any-return]
    if type(key) not in (Integer, Value) and isinstance(key, tuple):
        return tuple(map(_identity, key))
    return id(type(key)), id(key)
