"""Writing files so that each is either wholly old or wholly new."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rewrite_engine.errors import OptionError


def check_outputs(paths: Sequence[Path], spared: Sequence[Path]) -> None:
    """Finds early what would stop the writing. No output may replace a `spared` file."""
    taken = set(map(_real, spared))
    for path in paths:
        with _blaming(path):
            real = _real(path)
            if real in taken:
                raise OptionError(
                    f"cannot write {path}: this command also uses it for another file"
                )
            taken.add(real)
            with contextlib.suppress(FileNotFoundError):
                real.stat()
                if not real.is_file():
                    kind = "a folder" if real.is_dir() else "not a regular file"
                    raise OptionError(f"cannot write {path}: it is {kind}")
                if not os.access(real, os.W_OK):
                    raise OptionError(f"cannot write {path}: it is read-only")
            draft = _draft_for(real)
            draft.touch(exist_ok=False)
            draft.unlink()


def write_outputs(contents: Mapping[Path, bytes]) -> None:
    """No file is replaced until all are safely on disk."""
    drafts = {path: _draft_for(_real(path)) for path in contents}
    try:
        for path, draft in drafts.items():
            with _blaming(path), draft.open("xb") as file:
                with contextlib.suppress(FileNotFoundError):
                    shutil.copymode(path, draft)
                file.write(contents[path])
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            with _blaming(path):
                draft.replace(_real(path))
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()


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
