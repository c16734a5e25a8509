"""The e-graph, and the one module that talks to egglog. Only integers cross to it.

An e-node is `(Node signature operands)`. One operand stands for itself. Several form a binary
tree of `Pair`s, laid out like a heap: operand i of n is `(At operands n+i)`. So one table, and one
rule, serves ops of every arity.

No name given to egglog may end in a digit: it makes its own names by appending a count to ours,
and would take the sixth `join3` for `join36`.
"""

import contextlib
import itertools
import os
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from egglog import bindings

from rewrite_engine.errors import RewriteError

_SCHEMA = """
(sort E) (sort Ints (Vec i64))
(constructor Node (i64 E) E) (constructor Pair (E E) E) (constructor At (E i64) E)
(constructor Ref (i64) E)
(ruleset load) (ruleset apply) (ruleset upkeep) (ruleset ask)

(relation node-row (i64 i64 i64))
(relation pair-row (i64 i64 i64))
(rule ((node-row id s a)) ((union (Ref id) (Node s (Ref a)))) :ruleset load)
(rule ((pair-row id l r)) ((union (Ref id) (Pair (Ref l) (Ref r)))) :ruleset load)

(rule ((= p (Pair l r))) ((union (At p 2) l) (union (At p 3) r)) :ruleset upkeep)
(rule ((= p (At top k)) (= p (Pair l r)))
      ((union (At top (* 2 k)) l) (union (At top (+ 1 (* 2 k))) r)) :ruleset upkeep)

; A match asks Python about its key once.
(relation question (Ints))
(rule ((question key)) ((delete (question key))) :ruleset apply)

; A conversion of an e-class into itself tells no rule anything.
(relation conversion (i64 i64))
(rule ((= a (Node s a)) (conversion s kind)) ((subsume (Node s a))) :ruleset upkeep)
"""
_CROWDING = """
(sort IntSet (Set i64))
(function converts (i64 i64 E E) Unit :no-merge)
(function crowded (E) Unit :no-merge)
(function conversions (i64 E) IntSet :merge (set-union old new))
(rule ((= c (Node s a)) (conversion s kind))
      ((set (converts s kind a c) ()) (set (conversions kind a) (set-of s))) :ruleset upkeep)
(rule ((= all (conversions kind a)) (> (set-length all) {layouts})) ((set (crowded a) ()))
      :ruleset upkeep :name "crowded")
(rule ((crowded c) (converts s kind a c)) ((set (crowded a) ())) :ruleset upkeep)
(rule ((crowded a) (converts s kind a c)) ((set (crowded c) ()) (subsume (Node s a)))
      :ruleset upkeep)
"""
_STEP = """
(run-schedule (seq (run apply) (saturate (run upkeep)) {stages} (run ask))) (print-size Node)
"""

NO_OPERANDS = -1
"""The `Ref` that stands for the operands of an op that has none."""

_SHARED_MEMORY = "/dev/shm"
_ROWS_WORTH_A_FILE = 2
_INTEGER = re.compile(r"-?\d+")


def inserting(row: str) -> str:
    """The action that adds a row to a table made by `declare_table`."""
    return f"(set {row} ())"


class Step(NamedTuple):
    changed: bool
    size: int
    matches: dict[str, int]
    questions: list[tuple[int, ...]]


class Contents(NamedTuple):
    """The e-graph read back, with its e-classes numbered from 0."""

    nodes: list[tuple[int, int, int]]
    """Signature, operands and e-class."""
    pairs: dict[int, tuple[int, int]]
    refs: dict[int, int]
    marked: set[tuple[int, int]]
    """Signature and operands of the e-nodes that a replacement has matched."""

    def operands(self, top: int, arity: int) -> tuple[int, ...]:
        if arity < 2:
            return (top,)[:arity]
        heap = [top, top]
        for index in range(1, arity):
            heap += self.pairs[heap[index]]
        return tuple(heap[arity:])


class EGraph:
    """Collects commands and rows, and hands them to egglog before the next step."""

    def __init__(self, scratch: BinaryIO, layouts: int) -> None:
        self._scratch = scratch
        path = Path(scratch.name)
        self._scratch_name = path.name
        self._egglog = bindings.EGraph(fact_directory=path.parent)
        self._commands = [_SCHEMA]
        self._layouts = layouts
        self._conversions: Counter[Hashable] = Counter()
        self._declared: set[str] = set()
        self.rows: dict[str, list[tuple[int, ...]]] = defaultdict(list)
        """By table: the rows that wait for the next run."""
        self._stages = 0
        self._key_widths: set[int] = set()
        self._step = self._egglog.parse_program(_STEP.format(stages=""))
        self._questions = self._egglog.parse_program(f"(print-function question {2**31})")

    def declare(self, command: str) -> None:
        if command not in self._declared:
            self._declared.add(command)
            self._commands.append(command)

    def stage(self, number: int) -> str:
        """The ruleset for joins that build on `number` others. A step runs each once, in order."""
        while self._stages <= number:
            self.declare(f"(ruleset stage{self._stages})")
            self._stages += 1
            stages = " ".join(f"(run stage{index})" for index in range(self._stages))
            self._step = self._egglog.parse_program(_STEP.format(stages=stages))
        return f"stage{number}"

    def table(self, prefix: str, width: int) -> str:
        """The name of a table of integers, which `add_row` can fill."""
        self.declare(f"(relation {prefix}{width}_ ({' '.join(['i64'] * width)}))")
        return f"{prefix}{width}_"

    def declare_table(self, name: str, sorts: list[str]) -> None:
        """A table that only rules fill. egglog compiles these twice as fast as a `relation`."""
        self.declare(f"(function {name} ({' '.join(sorts)}) Unit :no-merge)")

    def asking(self, key: list[str]) -> str:
        """The action that puts a key to Python, unless it has been put before."""
        self._key_widths.add(len(key))
        table, row = f"asked{len(key)}_", " ".join(f"i{i}_" for i in range(len(key)))
        self.declare_table(table, ["i64"] * len(key))
        action = f"(question (vec-of {row}))"
        self.declare(f'(rule (({table} {row})) ({action}) :ruleset ask :name "ask{len(key)}")')
        return inserting(f"({table} {' '.join(key)})")

    def add_row(self, table: str, row: tuple[int, ...]) -> None:
        self.rows[table].append(row)

    def add_conversion(self, signature: int, kind: int, source: Hashable) -> None:
        """A value with too many conversions of one kind is hidden from rules, in all its layouts.

        Counting them is dear, and waits until so many have one `source`: their operand's shape.
        """
        self.add_row("conversion", (signature, kind))
        self._conversions[kind, source] += 1
        if self._conversions[kind, source] > self._layouts:
            self.declare(_CROWDING.format(layouts=self._layouts))

    def run_once(self, body: str, actions: str) -> None:
        """Runs one rule over all that the e-graph holds now."""
        ruleset = f"once{len(self._declared)}"
        self.declare(f"(ruleset {ruleset}) (rule ({body}) ({actions}) :ruleset {ruleset})")
        self.run(f"(run {ruleset} 1)")

    def run(self, command: str = "") -> None:
        for table, rows in self.rows.items():
            if len(rows) < _ROWS_WORTH_A_FILE:
                self._commands += [f"({table} {' '.join(map(str, row))})" for row in rows]
            else:
                line = b"\t".join([b"%d"] * len(rows[0])) + b"\n"
                self._scratch.seek(0)
                self._scratch.write(b"".join([line % row for row in rows]))
                self._scratch.truncate()
                self._flush(f'(input {table} "{self._scratch_name}")')
            rows.clear()
        self._flush(command)

    def _flush(self, command: str) -> None:
        if program := "\n".join([*self._commands, command]).strip():
            self._commands.clear()
            self._egglog.run_program(*self._egglog.parse_program(program))

    def step(self) -> Step:
        """Applies the matches that have their answers, then looks for new ones."""
        self.run()
        outputs: list[Any] = self._egglog.run_program(*self._step)
        report = outputs[0].report
        matches = report.num_matches_per_rule
        questions = []
        if any(matches.get(f"ask{width}") for width in self._key_widths):
            printed: Any = self._egglog.run_program(*self._questions)[0]
            text = printed.termdag.to_string
            questions = [tuple(map(int, _INTEGER.findall(text(row)))) for row, _ in printed.terms]
        return Step(report.updated, outputs[1].size, matches, sorted(questions))

    def read(self) -> Contents:
        tables = self._egglog.freeze().functions
        integer = self._egglog.value_to_i64
        classes: dict[Any, int] = defaultdict(itertools.count().__next__)
        refs = {integer(row.inputs[0]): classes[row.output] for row in tables["Ref"].rows}
        nodes = []
        for row in tables["Node"].rows:
            signature, operands = row.inputs
            nodes.append((integer(signature), classes[operands], classes[row.output]))
        pairs = {}
        for row in tables["Pair"].rows:
            left, right = row.inputs
            pairs[classes[row.output]] = (classes[left], classes[right])
        replaced = tables["replaced"].rows if "replaced" in tables else []
        marked = {(integer(row.inputs[0]), classes[row.inputs[1]]) for row in replaced}
        return Contents(nodes, pairs, refs, marked)

    def close(self) -> None:
        # egglog panics if another thread, through the garbage collector, is the one to drop it.
        del self._egglog


@contextlib.contextmanager
def open_egraph(layouts: int) -> Iterator[EGraph]:
    # egglog reads rows in bulk only from a file. One in memory, where there is such, is quicker.
    folder = _SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else None
    with (
        tempfile.TemporaryDirectory(prefix="rewrite-engine-", dir=folder) as private,
        open(Path(private, "rows.tsv"), "wb") as scratch,
    ):
        egraph = EGraph(scratch, layouts)
        try:
            yield egraph
        except BaseException as error:
            if type(error).__name__ in ("EggSmolError", "PanicException"):
                raise RewriteError(f"egglog failed, which is a bug here: {error}") from error
            raise
        finally:
            egraph.close()
