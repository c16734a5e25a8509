"""The e-graph, as tables and rules of egglog. Only integers cross to it.

An e-node is `(Node signature operands)`. One operand stands for itself. Several form a binary
tree, a `Pair` over `Fork`s, laid out like a heap: operand i of n is `(At operands n+i)`. So one
table, and one rule, serves ops of every arity.

No name given to egglog may end in a digit: it makes its own names by appending a count to ours,
and would take the sixth `join3` for `join36`.
"""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rewrite_engine.search.database import Database

APPLY, UPKEEP, ASK = "apply", "upkeep", "ask"
"""The phases of a step. Between the last two come the stages of joins, by their numbers."""

_SCHEMA = """
(sort E) (sort IntSet (Set i64))
(constructor Node (i64 E) E) (constructor Pair (E E) E) (constructor At (E i64) E)
(constructor Fork (E E) E) (constructor Ref (i64) E)
(ruleset basics)
(rule ((= p (Pair l r))) ((union (At p 2) l) (union (At p 3) r)) :ruleset basics)
(rule ((= p (At top k)) (= p (Fork l r)))
      ((union (At top (* 2 k)) l) (union (At top (+ 1 (* 2 k))) r)) :ruleset basics)
"""
_CROWDING_TABLES = """
(function converts (i64 i64 E E) Unit :no-merge)
(function crowded (E) Unit :no-merge)
(function conversions (i64 E) IntSet :merge (set-union old new))
"""
_CROWDING_RULES = {
    "(= c (Node s a)) {conversion}": (
        "(set (converts s kind a c) ()) (set (conversions kind a) (set-of s))"
    ),
    "(crowded c) (converts s kind a c)": "(set (crowded a) ())",
    "(crowded a) (converts s kind a c)": "(set (crowded c) ()) (subsume (Node s a))",
}

BRANCHES = "Pair", "Fork"
"""The top of a tree of operands, and what is below."""

NO_OPERANDS = -1
"""The `Ref` that stands for the operands of an op that has none."""

_WIDTH_STEP = 4
"""Keys and rows are padded to a multiple of this, since each width has a table to pay for."""


def inserting(row: str) -> str:
    """The action that adds a row to a table made by `declare_table`."""
    return f"(set {row} ())"


def uniting(left: str, right: str) -> str:
    """Given a variable, egglog files a new e-node under it, with no e-class to make and merge."""
    return f"(let united {left}) (union united {right})"


@functools.lru_cache(maxsize=1 << 10)
def numbered(prefix: str, count: int) -> tuple[str, ...]:
    return tuple([f"{prefix}{index}_" for index in range(count)])


@dataclass(eq=False, slots=True)
class Relation:
    """Integers that Python gives to rules. It is a part of a table that all of like width share."""

    table: str
    number: int
    width: int
    rows: list[int] = field(default_factory=list)
    """Those that wait for the next step, one after another."""

    def __call__(self, *variables: str) -> str:
        unused = numbered(f"unused{self.number}_", -(1 + self.width) % _WIDTH_STEP)
        return f"({self.table} {self.number} {' '.join([*variables, *unused])})"

    def take_lines(self) -> bytes:
        padding = b"\t0" * (-(1 + self.width) % _WIDTH_STEP)
        line = b"%d" % self.number + b"\t%d" * self.width + padding + b"\t()\n"
        lines = line * (len(self.rows) // self.width) % tuple(self.rows)
        self.rows.clear()
        return lines


class Step(NamedTuple):
    changed: bool
    size: int
    matches: dict[str, int]
    questions: list[tuple[int, ...]]
    """Keys that no match had before, perhaps with zeros after them."""
    is_crowded: bool


class Contents:
    """The e-graph read back, with its e-classes numbered from 0."""

    def __init__(self, database: Database) -> None:
        self._tables, self._integer = database.tables(), database.to_integer
        self._classes: dict[Any, int] = defaultdict(itertools.count().__next__)
        self._pairs = {row.output: row for name in BRANCHES for row in self._tables[name].rows}

    def classes(self, refs: Sequence[int]) -> list[int]:
        """A `Ref` that nothing reads is an e-class of its own."""
        integer = self._integer
        found = {integer(row.inputs[0]): row.output for row in self._tables["Ref"].rows}
        return list(map(self._classes.__getitem__, map(found.get, refs, refs)))

    def nodes(self, signatures: Container[int]) -> list[tuple[int, Any, int]]:
        """Of those that have one of these signatures: that, the operands, and the e-class."""
        integer, classes = self._integer, self._classes
        return [
            (signature, inputs[1], classes[row.output])
            for row in self._tables["Node"].rows
            if (signature := integer((inputs := row.inputs)[0])) in signatures
        ]

    def rows(self, table: str, integers: int) -> list[tuple[Any, ...]]:
        """Of a table that has so many integers, and then what `operands` takes."""
        rows = [row.inputs for row in self._tables[table].rows] if table in self._tables else []
        return [(*map(self._integer, row[:integers]), *row[integers:]) for row in rows]

    def operands(self, top: Any, arity: int) -> tuple[int, ...]:
        if arity == 1:
            return (self._classes[top],)
        heap = [top, top]
        for index in range(1, arity):
            heap += self._pairs[heap[index]].inputs
        return tuple(map(self._classes.__getitem__, heap[arity : 2 * arity]))


class EGraph:
    """Collects rules and rows, and hands them to egglog before the next step."""

    def __init__(self, database: Database, layouts: int) -> None:
        database.declare(_SCHEMA)
        self._database = database
        self.number = database.number
        self.declare = database.declare
        self._relations: dict[Hashable, Relation] = {}
        self._tables: set[str] = set()
        self._layouts = layouts
        self._conversions: Counter[Hashable] = Counter()
        self._crowding = ""
        self._asking: dict[str, int] = {}
        """The tables of new keys, with their widths."""
        self._rulesets: dict[str | int, str] = {UPKEEP: "basics"}
        self._joining: dict[str | int, list[str]] = defaultdict(list)
        """By phase: the rules that are not in its ruleset yet."""
        self._phases: dict[str, str | int] = {}
        self._ruleset_numbers = itertools.count()
        self._schedule = ""
        self._uncounted: list[int] = []
        self._conversion = self.relation("conversion", 2)
        self._may_loop = self.relation("loop", 1)

    def has_relation(self, name: Hashable) -> bool:
        return name in self._relations

    def relation(self, name: Hashable, width: int) -> Relation:
        if name not in self._relations:
            columns = 1 + width + -(1 + width) % _WIDTH_STEP
            self.declare_table(f"rows{columns}_", ["i64"] * columns)
            self._relations[name] = Relation(f"rows{columns}_", self.number(name), width)
        return self._relations[name]

    def declare_table(self, name: str, sorts: Sequence[str]) -> None:
        """egglog compiles these twice as fast as a `relation`, and fills them faster too."""
        if name not in self._tables:
            self._tables.add(name)
            self.declare(f"(function {name} ({' '.join(sorts)}) Unit :no-merge)")

    def add_rule(self, phase: str | int | None, body: str, actions: str) -> str:
        """Gives the name under which steps count its matches."""
        name = f"rule{self.number((body, actions))}_"
        rule = f'(ruleset {name}) (rule ({body}) ({actions}) :ruleset {name} :name "{name}")'
        if self.declare(rule) and phase is not None:
            self._joining[phase].append(name)
            self._phases[name] = phase
        return name

    def asking(self, key: list[str]) -> str:
        """The action that puts a key to Python, unless it has been put before."""
        key = key + ["0"] * (-len(key) % _WIDTH_STEP)
        if f"question{(width := len(key))}_" not in self._asking:
            self._asking[f"question{width}_"] = width
            row = " ".join(numbered("i", width))
            asked, question = f"(asked{width}_ {row})", f"(question{width}_ {row})"
            self.declare_table(f"asked{width}_", ["i64"] * width)
            self.declare_table(f"question{width}_", ["i64"] * width)
            self.add_rule(ASK, asked, inserting(question))
            self.add_rule(APPLY, question, f"(delete {question})")
        return inserting(f"(asked{width}_ {' '.join(key)})")

    def add_conversion(self, signature: int, kind: int, source: Hashable, may_loop: bool) -> None:
        """A value with too many conversions of one kind is hidden from rules, in all its layouts.

        Counting them is dear, and waits until so many have one `source`: their operand's size.
        """
        if may_loop:
            # A conversion of an e-class into itself tells no rule anything.
            self.add_rule(UPKEEP, f"(= a (Node s a)) {self._may_loop('s')}", "(subsume (Node s a))")
            self._may_loop.rows.append(signature)
        (self._conversion.rows if self._crowding else self._uncounted).extend((signature, kind))
        self._conversions[kind, source] += 1
        if self._conversions[kind, source] > self._layouts and not self._crowding:
            self._conversion.rows.extend(self._uncounted)
            self.declare(_CROWDING_TABLES)
            too_many = f"(= all (conversions kind a)) (> (set-length all) {self._layouts})"
            self._crowding = self.add_rule(UPKEEP, too_many, inserting("(crowded a)"))
            for body, actions in _CROWDING_RULES.items():
                conversion = self._conversion("s", "kind")
                self.add_rule(UPKEEP, body.format(conversion=conversion), actions)

    def await_equal(self, pairs: Sequence[tuple[int, int]]) -> str:
        """The name of a rule that matches once the `Ref`s of each pair are one e-class."""
        if not pairs:
            return ""
        # One count, since a rule with an atom for each pair would take long to plan.
        self.declare("(function reached (i64) IntSet :merge (set-union old new))")
        wanted, total = self.relation("goal", 3), self.relation("goals", 1)
        wanted.rows += [n for index, pair in enumerate(pairs) for n in (index, *pair)]
        total.rows.append(len(pairs))
        self.add_rule(
            UPKEEP, f"{wanted('i', 'a', 'b')} (= (Ref a) (Ref b))", "(set (reached 0) (set-of i))"
        )
        return self.add_rule(
            UPKEEP,
            f"{total('n')} (= all (reached 0)) (= n (set-length all))",
            "(set (reached 1) all)",
        )

    def run_once(self, *rules: str) -> None:
        """Runs these rules over all that the e-graph holds now."""
        self._send_rows()
        self._database.run(f"(seq {' '.join(f'(run {rule})' for rule in rules)})", "Node", {})

    def step(self) -> Step:
        """Applies the matches that have their answers, then looks for new ones."""
        self._send_rows()
        if self._joining or not self._schedule:
            self._reschedule()
        changed, matches, size, questions = self._database.run(self._schedule, "Node", self._asking)
        return Step(changed, size, matches, questions, bool(matches.get(self._crowding)))

    def sprint(self, rules: Container[str], rounds: int) -> dict[str, int]:
        """Rounds of these rules alone, with no shape named and nothing asked. Gives their matches.

        The others catch up at the next step.
        """
        members: dict[str | int, list[str]] = {UPKEEP: ["basics"]}
        for rule, phase in self._phases.items():
            if rule in rules and phase != ASK and (isinstance(phase, str) or phase >= 0):
                members.setdefault(phase, []).append(rule)
        rulesets = {phase: self._combined(own) for phase, own in members.items()}
        return self._database.run(f"(repeat {rounds} {_round(rulesets)})", "Node", {}).matches

    def _send_rows(self) -> None:
        lines = defaultdict(list)
        for relation in self._relations.values():
            if relation.rows:
                lines[relation.table].append(relation.take_lines())
        for table, parts in lines.items():
            self._database.insert(table, b"".join(parts))

    def _reschedule(self) -> None:
        for phase, rules in self._joining.items():
            self._rulesets[phase] = self._combined([self._rulesets.get(phase, ""), *rules])
        self._joining.clear()
        self._schedule = _round(self._rulesets)

    def _combined(self, members: list[str]) -> str:
        name = f"phase{next(self._ruleset_numbers)}_"
        self._database.queue(f"(unstable-combined-ruleset {name} {' '.join(members)})")
        return name

    def read(self) -> Contents:
        return Contents(self._database)


def _round(rulesets: dict[str | int, str]) -> str:
    runs = {phase: f"(run {ruleset})" for phase, ruleset in rulesets.items()}
    runs[UPKEEP] = f"(saturate {runs[UPKEEP]})"
    stages = sorted(phase for phase in runs if isinstance(phase, int))
    phases: list[str | int] = [APPLY, UPKEEP, *stages, ASK]
    return f"(seq {' '.join(runs[phase] for phase in phases if phase in runs)})"
