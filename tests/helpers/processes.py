"""Running Python in a process of its own, for what can hang, abort or be killed."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_HUNG = 300
"""Seconds."""


def python(*arguments, environment=(), stdout=subprocess.PIPE, before=(), **options):
    """`before` is a command that runs the rest of its arguments."""
    command = [*before, sys.executable, *map(str, arguments)]
    options |= {"stdout": stdout, "stderr": subprocess.PIPE, "text": True}
    options["env"] = {**os.environ, "PYTHONPATH": str(_ROOT), **dict(environment)}
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            output = process.communicate(timeout=_HUNG)
        finally:
            # Its children too.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return subprocess.CompletedProcess(command, process.returncode, *output)
