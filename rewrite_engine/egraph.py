"""The e-graph, and the one module that talks to egglog. Only integers cross to it.

An e-node is `(Node signature operands)`. One operand stands for itself. Several form a binary
tree of `Pair`s, laid out like a heap: operand i of n is `(At operands n+i)`. So one table, and one
rule, serves ops of every arity.
"""

import contextlib
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from egglog import bindings

from rewrite_engine.errors import RewriteError

_SCHEMA = """
(sort E) (sort Ints (Vec i64)) (sort IntSet (Set i64))
(constructor Node (i64 E) E) (constructor Pair (E E) E) (constructor At (E i64) E)
(constructor Ref (i64) E)
(ruleset load) (ruleset apply) (ruleset upkeep) (ruleset ask)

(relation node-row (i64 i64 i64)) (relation pair-row (i64 i64 i64))
(rule ((node-row id s a)) ((union (Ref id) (Node s (Ref a)))) :ruleset load)
(rule ((pair-row id l r)) ((union (Ref id) (Pair (Ref l) (Ref r)))) :ruleset load)

(rule ((= p (Pair l r))) ((union (At p 2) l) (union (At p 3) r)) :ruleset upkeep)
(rule ((= p (At top k)) (= p (Pair l r)))
      ((union (At top (* 2 k)) l) (union (At top (+ 1 (* 2 k))) r)) :ruleset upkeep)

; A match asks Python about its key once.
(relation asked (Ints)) (relation question (Ints))
(rule ((asked key)) ((question key)) :ruleset ask :name "ask")
(rule ((question key)) ((delete (question key))) :ruleset apply)

; A value with too many conversions of one kind is hidden from the rules, in all its layouts.
(relation conversion (i64 i64)) (relation converts (i64 i64 E E)) (relation crowded (E))
(function conversions (i64 E) IntSet :merge (set-union old new))
(rule ((= c (Node s a)) (conversion s kind))
      ((converts s kind a c) (set (conversions kind a) (set-of s))) :ruleset upkeep)
(rule ((= all (conversions kind a)) (> (set-length all) {layouts})) ((crowded a))
      :ruleset upkeep :name "crowded")
(rule ((crowded c) (converts s kind a c)) ((crowded a)) :ruleset upkeep)
(rule ((crowded a) (converts s kind a c)) ((crowded c) (subsume (Node s a))) :ruleset upkeep)

; A conversion of an e-class into itself tells no rule anything.
(rule ((converts s kind a a)) ((subsume (Node s a))) :ruleset upkeep)
"""
_STEP = """
(run-schedule (seq (run apply) (saturate (run upkeep)) {stages} (run ask))) (print-size Node)
"""

NO_OPERANDS = -1
"""The `Ref` that stands for the operands of an op that has none."""

_ROWS_WORTH_A_FILE = 3
_INTEGER = re.compile(r"-?\d+")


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

    def __init__(self, folder: Path, layouts: int) -> None:
        self._egglog = bindings.EGraph(fact_directory=folder)
        self._folder = folder
        self._commands = [_SCHEMA.replace("{layouts}", str(min(layouts, 2**62)))]
        self._declared: set[str] = set()
        self._rows: dict[str, list[Sequence[int]]] = defaultdict(list)
        self._stages = 0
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
        """The name of a table of integers."""
        self.declare(f"(relation {prefix}{width} ({' '.join(['i64'] * width)}))")
        return f"{prefix}{width}"

    def add_row(self, table: str, row: Sequence[int]) -> None:
        self._rows[table].append(row)

    def run_once(self, body: str, actions: str) -> None:
        """Runs one rule over all that the e-graph holds now."""
        ruleset = f"once{len(self._declared)}"
        self.declare(f"(ruleset {ruleset}) (rule ({body}) ({actions}) :ruleset {ruleset})")
        self.run(f"(run {ruleset} 1)")

    def run(self, command: str = "") -> None:
        for table, rows in self._rows.items():
            if len(rows) < _ROWS_WORTH_A_FILE:
                self._commands += [f"({table} {' '.join(map(str, row))})" for row in rows]
            else:
                line = "\t".join(["%d"] * len(rows[0])) + "\n"
                (self._folder / table).write_text("".join([line % tuple(row) for row in rows]))
                self._commands.append(f'(input {table} "{table}")')
        program = "\n".join([*self._commands, command]).strip()
        self._commands.clear()
        self._rows.clear()
        if program:
            self._egglog.run_program(*self._egglog.parse_program(program))

    def step(self) -> Step:
        """Applies the matches that have their answers, then looks for new ones."""
        self.run()
        outputs: list[Any] = self._egglog.run_program(*self._step)
        report = outputs[0].report
        matches = report.num_matches_per_rule
        questions = []
        if matches.get("ask"):
            printed: Any = self._egglog.run_program(*self._questions)[0]
            text = printed.termdag.to_string
            questions = [tuple(map(int, _INTEGER.findall(text(row)))) for row, _ in printed.terms]
        return Step(report.updated, outputs[1].size, matches, sorted(questions))

    def read(self) -> Contents:
        tables = self._egglog.freeze().functions
        integer = self._egglog.value_to_i64
        classes: dict[Any, int] = defaultdict()
        classes.default_factory = classes.__len__  # type: ignore[attr-defined]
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
    with tempfile.TemporaryDirectory(prefix="rewrite-engine-") as folder:
        egraph = EGraph(Path(folder), layouts)
        try:
            yield egraph
        except BaseException as error:
            if type(error).__name__ in ("EggSmolError", "PanicException"):
                raise RewriteError(f"egglog failed, which is a bug here: {error}") from error
            raise
        finally:
            egraph.close()
