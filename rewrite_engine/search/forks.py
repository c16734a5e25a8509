"""Keeping native libraries at work in a forked process, which has none of its parent's threads.

egglog 13 starts a thread when it is loaded, and waits for it whenever it frees an e-graph. Nothing
can start that thread again, so a child loads a copy of the library, which starts its own.
"""

import ctypes
import importlib
import importlib.util
import os
import struct
import sys
import weakref
from importlib.machinery import ExtensionFileLoader
from types import ModuleType
from typing import IO, Any

from rewrite_engine.errors import RewriteError
from rewrite_engine.search.scratch import path_of, scratch_file

_NAME = "egglog.bindings"
_ELF_64 = b"\x7fELF\x02"
_OMP_PAUSE_SOFT = 1

_forks = int(sys.platform == "linux" and _NAME in sys.modules)
"""Since egglog was imported. If someone else did that, there may have been one unseen."""
_imported = importlib.import_module(_NAME)
_copy: ModuleType | None = None
_owners: weakref.WeakSet[Any] = weakref.WeakSet()


def bindings_for(owner: object) -> ModuleType:
    """`egglog.bindings`, for an object that holds an e-graph."""
    global _copy
    _owners.add(owner)
    if not _forks:
        return _imported
    if _copy is None:
        try:
            _copy = _load_copy()
        except (ImportError, OSError) as error:
            advice = 'start the process with multiprocessing\'s "spawn" method'
            raise RewriteError(f"cannot load egglog after a fork: {error}; {advice}") from error
    return _copy


def _load_copy() -> ModuleType:
    with open(str(_imported.__file__), "rb") as file, scratch_file() as copy:
        copy.write(_without_debug_data(file))
        # The system takes a path that it has seen before for the library that it found there.
        folder, name = os.path.split(path_of(copy))
        path = os.path.join(os.path.realpath(folder), *["."] * _forks, name)
        loader = ExtensionFileLoader(f"{__name__}.bindings", path)
        spec = importlib.util.spec_from_loader(loader.name, loader)
        assert spec  # There is one for every loader.
        module = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
    return module


def _without_debug_data(library: IO[bytes]) -> bytes:
    """An ELF file up to the end of its last segment. Of egglog's 200 MB, that is a twentieth."""
    header, length = library.read(64), -1
    if header.startswith(_ELF_64):
        table, width, count = struct.unpack_from("=32xQ14xHH", header)
        library.seek(table)
        segments = [struct.unpack_from("=8xQ16xQ", library.read(width)) for _ in range(count)]
        length = max(start + size for start, size in segments)
    library.seek(0)
    return library.read(length)


def _dismiss_openmp_threads() -> None:
    """Or a child's first large copy, as in folding a weight, waits for them. They come back."""
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


def _disown_egglog() -> None:
    global _forks, _copy
    _forks += 1
    _copy = None
    # Freeing the parent's e-graphs would hang, and Python would do it on the way out.
    for owner in _owners:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


if sys.platform != "win32":
    os.register_at_fork(before=_dismiss_openmp_threads, after_in_child=_disown_egglog)
