"""egglog itself, which only this module talks to, and the compiled rules that outlast a search.

Compiling its rules costs a small search more than running them. So a search runs in a copy of
a database that holds no rows, but the tables and rules that earlier searches have shared. Each
rule is in a ruleset of its own and runs only once a search asks for it: no result depends on
what is kept.
"""

import contextlib
import itertools
import os
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import IO, Any, NamedTuple

from rewrite_engine.errors import RewriteError
from rewrite_engine.search.forks import bindings_for
from rewrite_engine.search.scratch import path_of, scratch_file

_MOST_KEPT = 400
"""Declarations. Every search pays for a copy of each."""
_MOST_NUMBERS = 20_000

_idle: dict[tuple[int, threading.Thread], "Database"] = {}
"""By process too, since a forked child cannot use its parent's."""


class Ran(NamedTuple):
    changed: bool
    matches: dict[str, int]
    """By the name of the rule."""


class Database:
    scratch: IO[bytes]

    def __init__(self) -> None:
        self._bindings = bindings_for(self)
        self._nowhere = self._bindings.RustSpan("", 0, 0)
        self._egglog = self._bindings.EGraph()
        self._numbers: dict[Hashable, int] = defaultdict(itertools.count().__next__)
        self._kept: set[str] = set()
        self._met: set[str] = set()
        self._declared: dict[str, None] = {}
        self._parsed: dict[str, list[Any]] = {}
        self._pending: list[Any] = []

    def number(self, key: Hashable) -> int:
        """The same in every search, so that a declaration made from it reads the same too."""
        return self._numbers[key]

    def declare(self, command: str) -> bool:
        """False if this search has done so before."""
        if command in self._declared:
            return False
        self._declared[command] = None
        if command not in self._kept:
            self.queue(command)
        return True

    def queue(self, command: str) -> None:
        self._pending += self._egglog.parse_program(command)

    def insert(self, table: str, lines: bytes) -> None:
        """Rows with tabs between their integers. egglog reads them in bulk only from a file."""
        self.scratch.seek(0)
        self.scratch.write(lines)
        self.scratch.truncate()
        self._run(self._bindings.Input(self._nowhere, table, path_of(self.scratch)))

    def run(self, schedule: str) -> Ran:
        report = self._run(*self._egglog.parse_program(f"(run-schedule {schedule})"))[-1].report
        return Ran(report.updated, report.num_matches_per_rule)

    def size(self, table: str) -> int:
        size: int = self._ask(f"(print-size {table})").size
        return size

    def rows(self, table: str, width: int) -> list[tuple[int, ...]]:
        """All that a table of integers holds."""
        text = str(self._ask(f"(print-function {table} {2**31} :mode csv)"))
        integers = map(int, text.replace(f"{table},", "").replace(",", " ").split())
        return list(zip(*[integers] * width, strict=True))

    def tables(self) -> Any:
        return self._egglog.freeze().functions

    @property
    def to_integer(self) -> Any:
        return self._egglog.value_to_i64

    def _ask(self, command: str) -> Any:
        if command not in self._parsed:
            self._parsed[command] = self._egglog.parse_program(command)
        return self._run(*self._parsed[command])[-1]

    def _run(self, *commands: Any) -> list[Any]:
        pending, self._pending = self._pending, []
        outputs: list[Any] = self._egglog.run_program(*pending, *commands)
        return outputs

    def begin(self) -> None:
        self._run(self._bindings.Push(1))

    def end(self) -> bool:
        """Keeps what two searches have declared. False if a new database would serve better."""
        declared, self._declared, self._pending = self._declared, {}, []
        missed = [command for command in declared if command not in self._kept]
        room = _MOST_KEPT - len(self._kept)
        if (not room and 2 * len(missed) > len(declared)) or len(self._numbers) > _MOST_NUMBERS:
            return False
        self._run(self._bindings.Pop(self._nowhere, 1))
        # A search declares a table before the rules that use it, so none is kept without it.
        for command in [command for command in missed if command in self._met][:room]:
            self._kept.add(command)
            self.queue(command)
        self._met.update(missed)
        return True

    def close(self) -> None:
        del self._egglog


@contextlib.contextmanager
def open_database() -> Iterator[Database]:
    thread = threading.current_thread()
    database = _idle.pop((os.getpid(), thread), None) or Database()
    is_reusable = False
    try:
        with scratch_file() as database.scratch:
            database.begin()
            yield database
        # egglog panics if it is dropped on another thread than its own, as a worker's might be.
        is_reusable = thread is threading.main_thread() and database.end()
    except BaseException as error:
        if type(error).__name__ in ("EggSmolError", "PanicException"):
            raise RewriteError(f"egglog failed, which is a bug here: {error}") from error
        raise
    finally:
        if is_reusable:
            _idle[os.getpid(), thread] = database
        else:
            database.close()
