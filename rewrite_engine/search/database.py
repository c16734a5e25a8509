"""egglog itself, which only this module talks to, and the compiled rules that outlast a search.

Compiling its rules costs a small search more than running them. So a search runs in a copy of
a database that holds no rows, but the tables and rules that earlier searches have shared. Each
rule is in a ruleset of its own and runs only once a search asks for it: no result depends on
what is kept.
"""

import contextlib
import itertools
import json
import os
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import IO, Any, NamedTuple

from rewrite_engine.errors import RewriteError
from rewrite_engine.search.forks import bindings_for
from rewrite_engine.search.scratch import path_of, scratch_file

_MOST_KEPT = 200
"""Declarations. Every search pays for a copy of each."""
_MOST_NUMBERS = 20_000

_idle: dict[tuple[int, threading.Thread], "Database"] = {}
"""By process too, since a forked child cannot use its parent's."""


class Ran(NamedTuple):
    changed: bool
    matches: dict[str, int]
    """By the name of the rule."""
    size: int
    rows: list[tuple[int, ...]]


class Database:
    """Commands wait for the next run, and then go in one file.

    egglog reads rows in bulk only from a file. And it takes longer to get a command from Python,
    as objects, than to carry it out.
    """

    files: contextlib.ExitStack

    def __init__(self) -> None:
        self._bindings = bindings_for(self)
        self._nowhere = self._bindings.RustSpan("", 0, 0)
        self._egglog = self._bindings.EGraph()
        self._numbers: dict[Hashable, int] = defaultdict(itertools.count().__next__)
        self._kept: set[str] = set()
        self._declared: dict[str, None] = {}
        self._pending: list[str] = []
        self._scratch: dict[str, IO[bytes]] = {}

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
        self._pending.append(command)

    def insert(self, table: str, lines: bytes) -> None:
        """Rows with tabs between their integers, once before each run."""
        self.queue(f"(input {table} {json.dumps(self._written(table, lines))})")

    def run(self, schedule: str, counted: str, listed: Mapping[str, int]) -> Ran:
        """Then counts the rows of one table, and lists those of others of these widths."""
        self.queue(f"(run-schedule {schedule}) (print-size {counted})")
        self._pending += [f"(print-function {table} {2**31} :mode csv)" for table in listed]
        ran, size, *printed = self._flush()[-2 - len(listed) :]
        rows: list[tuple[int, ...]] = []
        for (table, width), output in zip(listed.items(), printed, strict=True):
            integers = map(int, str(output).replace(f"{table},", "").replace(",", " ").split())
            rows += zip(*[integers] * width, strict=True)
        report = ran.report
        return Ran(report.updated, report.num_matches_per_rule, size.size, rows)

    def tables(self) -> Any:
        return self._egglog.freeze().functions

    @property
    def to_integer(self) -> Any:
        return self._egglog.value_to_i64

    def _written(self, name: str, data: bytes) -> str:
        if name not in self._scratch:
            self._scratch[name] = self.files.enter_context(scratch_file())
        file = self._scratch[name]
        file.seek(0)
        file.write(data)
        file.truncate()
        return path_of(file)

    def _flush(self) -> list[Any]:
        path = self._written("", "\n".join(self._pending).encode())
        self._pending.clear()
        outputs: list[Any] = self._egglog.run_program(self._bindings.Include(self._nowhere, path))
        return outputs

    def begin(self) -> None:
        self._scratch.clear()
        self.queue("(push)")

    def end(self) -> bool:
        """Keeps what the search has declared. False if a new database would serve better."""
        declared, self._declared, self._pending = self._declared, {}, []
        missed = [command for command in declared if command not in self._kept]
        room = _MOST_KEPT - len(self._kept)
        if (not room and 2 * len(missed) > len(declared)) or len(self._numbers) > _MOST_NUMBERS:
            return False
        self._egglog.run_program(self._bindings.Pop(self._nowhere, 1))
        # A search declares a table before the rules that use it, so none is kept without it.
        for command in missed[:room]:
            self._kept.add(command)
            self.queue(command)
        return True

    def close(self) -> None:
        del self._egglog


@contextlib.contextmanager
def open_database() -> Iterator[Database]:
    thread = threading.current_thread()
    database = _idle.pop((os.getpid(), thread), None) or Database()
    is_reusable = False
    try:
        with contextlib.ExitStack() as database.files:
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
