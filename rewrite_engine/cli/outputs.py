"""Writing files so that each is either wholly old or wholly new."""

import contextlib
import os
import secrets
import shutil
import signal
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from rewrite_engine.errors import OptionError

Content = bytes | Callable[[BinaryIO], None]
"""That of a file, or what writes one that is too large for memory."""

_ENDING = ("SIGHUP", "SIGQUIT", "SIGTERM", "SIGXCPU")
"""Signals that ask a process to end, and by default let it clear up nothing."""


def check_outputs(paths: Sequence[Path], spared: Iterable[Path]) -> None:
    """Finds early what would stop the writing. No output may replace a `spared` file."""
    taken = set(map(_identity, spared))
    for path in paths:
        with _blaming(path):
            real = _real(path)
            if _identity(real) in taken:
                raise OptionError(
                    f"cannot write {path}: this command also uses it for another file"
                )
            taken.add(_identity(real))
            with contextlib.suppress(FileNotFoundError):
                real.stat()
                if not real.is_file():
                    kind = "a folder" if real.is_dir() else "not a regular file"
                    raise OptionError(f"cannot write {path}: it is {kind}")
                if not os.access(real, os.W_OK):
                    raise OptionError(f"cannot write {path}: it is read-only")
            with _drafts([path]) as drafts:
                drafts[path].touch(exist_ok=False)


def write_outputs(contents: Mapping[Path, Content]) -> None:
    """No file is replaced until all are safely on disk."""
    with _drafts(contents) as drafts:
        for path, draft in drafts.items():
            with _blaming(path), draft.open("xb") as file:
                with contextlib.suppress(FileNotFoundError):
                    shutil.copymode(path, draft)
                content = contents[path]
                file.write(content) if isinstance(content, bytes) else content(file)
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            with _blaming(path):
                draft.replace(_real(path))


@contextlib.contextmanager
def _drafts(paths: Iterable[Path]) -> Iterator[dict[Path, Path]]:
    """For each path, a name to write under first. No file of such a name is left behind."""
    drafts = {path: _draft_for(_real(path)) for path in paths}

    def remove() -> None:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()

    def remove_and_end(number: int, _frame: object) -> None:
        remove()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        # A container's first process lives through that.
        raise SystemExit(128 + number)

    with contextlib.ExitStack() as stack:
        for number in _fatal_signals():
            stack.callback(signal.signal, number, signal.signal(number, remove_and_end))
        stack.callback(remove)
        yield drafts


def _fatal_signals() -> list[signal.Signals]:
    """Not those that are ignored, as under `nohup`. Only the main thread may handle any."""
    if threading.current_thread() is not threading.main_thread():
        return []
    known = [number for number in signal.Signals if number.name in _ENDING]
    return [number for number in known if signal.getsignal(number) == signal.SIG_DFL]


def _identity(path: Path) -> Hashable:
    """The same under all of a file's names."""
    try:
        status = path.stat()
    except OSError:
        return _real(path)
    return status.st_dev, status.st_ino


def _real(path: Path) -> Path:
    """Writing to a link changes the file that it points to."""
    return Path(os.path.realpath(path))


def _draft_for(path: Path) -> Path:
    """In the same folder, since only there is a rename atomic."""
    return path.parent / f".rewrite-engine-{secrets.token_hex(8)}.tmp"


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise OptionError(f"cannot write {path}: there is no folder {_real(path).parent}") from None
    except OSError as error:
        raise OptionError(f"cannot write {path}: {error.strerror or error}") from None
