"""What a command shows: its answer on stdout, and progress and errors on stderr."""

import contextlib
import ctypes
import io
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import NoReturn, TextIO

import typer
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from rewrite_engine.errors import OptionError, RewriteError
from rewrite_engine.extract.solver_thread import INTERRUPTED

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show(text: str, *, is_error: bool = False) -> None:
    stream = sys.stderr if is_error else sys.stdout
    print(_printable(text, stream.encoding), file=stream, flush=True)


def show_rules(text: str) -> None:
    """In colour on a terminal."""
    held = sys.stdout
    if isinstance(held, _Held) and held.has_colour:
        from pygments import highlight
        from pygments.formatters import TerminalFormatter

        from rewrite_engine.writing.lexer import RulesLexer

        held.write_as_is(highlight(_printable(text, held.code), RulesLexer(), TerminalFormatter()))
    else:
        show(text)


class _Held(io.StringIO):
    def __init__(self, stdout: TextIO) -> None:
        super().__init__()
        self.code, self.has_colour = stdout.encoding, stdout.isatty() and not os.getenv("NO_COLOR")

    def write(self, text: str) -> int:
        return self.write_as_is(_printable(text, self.code))

    write_as_is = io.StringIO.write


def _printable(text: str, encoding: str | None) -> str:
    """A name from a model or a file must not steer the terminal, nor fail to encode."""
    text = _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    return text.encode(encoding or "utf-8", "backslashreplace").decode(encoding or "utf-8")


@contextlib.contextmanager
def answering() -> Iterator[None]:
    """Holds back all that goes to stdout, help included, so that one place meets its failures."""
    if sys.stderr is None:
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    if sys.stdout is None:
        _fail_to_answer("it is closed")
    answer = _Held(sys.stdout)
    try:
        with contextlib.redirect_stdout(answer):
            yield
    finally:
        if text := answer.getvalue():
            _answer(text)


def _answer(text: str) -> None:
    # Not through `sys.stdout`, which would try again at exit, and under -u ignores a short write.
    encoding = sys.stdout.encoding
    try:
        with open(sys.stdout.fileno(), "w", encoding=encoding, closefd=False) as stdout:
            stdout.write(text)
    except OSError as error:
        _fail_to_answer(error.strerror or str(error))


def _fail_to_answer(reason: str) -> NoReturn:
    show(f"error: cannot write to stdout: {reason}", is_error=True)
    raise SystemExit(1) from None


@contextlib.contextmanager
def working(first_step: str, *, is_long: bool = False) -> Iterator[Callable[[str], None]]:
    """Surrounds a command's work, and gives a function that announces its next step.

    Steps are shown on a terminal, and those of long work in a log too.
    """
    try:
        with _in_working_folder(), _progress(is_long) as step, _stdout_to_stderr():
            step(first_step)
            yield step
    except (RewriteError, OSError) as error:
        show(f"error: {error}", is_error=True)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        show("interrupted", is_error=True)
        raise typer.Exit(INTERRUPTED) from None


@contextlib.contextmanager
def _in_working_folder() -> Iterator[None]:
    """Without one, libraries fail in ways that hide the cause."""
    _require_working_folder()
    try:
        yield
    except Exception:
        _require_working_folder()
        raise


def _require_working_folder() -> None:
    try:
        os.getcwd()
    except FileNotFoundError:
        raise OptionError("the working folder has been deleted") from None


@contextlib.contextmanager
def _progress(is_long: bool) -> Iterator[Callable[[str], None]]:
    if not sys.stderr.isatty():
        yield lambda step: show(step, is_error=True) if is_long else None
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
    stdout = sys.__stdout__ or sys.stdout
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
