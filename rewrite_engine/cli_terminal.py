"""What a command shows: its answer on stdout, and progress and errors on stderr."""

import contextlib
import ctypes
import os
import re
import sys
from collections.abc import Callable, Iterator

import typer
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from rewrite_engine.errors import RewriteError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_INTERRUPTED = 130


def show(text: str, *, is_error: bool = False) -> None:
    stream = sys.stderr if is_error else sys.stdout
    print(_printable(text, stream.encoding), file=stream, flush=True)


def _printable(text: str, encoding: str | None) -> str:
    """A name from a model or a file must not steer the terminal, nor fail to encode."""
    text = _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    return text.encode(encoding or "utf-8", "backslashreplace").decode(encoding or "utf-8")


@contextlib.contextmanager
def working(first_step: str) -> Iterator[Callable[[str], None]]:
    """Surrounds a command's work, and gives a function that announces its next step."""
    try:
        with _progress() as step, _stdout_to_stderr():
            step(first_step)
            yield step
    except RewriteError as error:
        show(f"error: {error}", is_error=True)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        show("interrupted", is_error=True)
        raise typer.Exit(_INTERRUPTED) from None


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    console = Console(file=sys.stderr)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        task = progress.add_task("", total=None)
        yield lambda step: progress.update(
            task, description=_printable(step, console.encoding), refresh=True
        )


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Models and imported modules may print, from Python or from C++."""
    stdout = sys.stdout
    stdout.flush()
    kept = os.dup(1)
    try:
        os.dup2(2, 1)
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)
        os.dup2(kept, 1)
        os.close(kept)
