"""Files for libraries that read only from a path. None outlasts the process, however it ends."""

import os
import sys
import tempfile
from typing import IO


def scratch_file() -> IO[bytes]:
    """On Linux it is in memory and on no file system, so none can be full or read-only."""
    if sys.platform == "linux":
        return open(os.memfd_create("rewrite-engine"), "w+b")
    return tempfile.TemporaryFile()


def path_of(file: IO[bytes]) -> str:
    """Where this process can open a scratch file again, and read all that was written."""
    # On macOS the reader shares our place in the file.
    file.flush()
    file.seek(0)
    return file.name if sys.platform == "win32" else f"/dev/fd/{file.fileno()}"
