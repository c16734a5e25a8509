"""Asking Z3 whether some integers satisfy a list of statements. Only this module imports it."""

import functools
from collections.abc import Iterable, Sequence
from enum import Enum
from typing import Any, NamedTuple

import z3

from rewrite_engine.proofs.polynomials import Monomial, Polynomial

# Z3's own count of its steps, which unlike a time gives the same answer on every machine.
_STEPS = 400_000
_LAST_RESORT_MS = 10_000
_SMALL = (2, 4, 16, 256)

AT_LEAST_ZERO, ZERO, NOT_ZERO, EITHER = (
    "(>= {} 0)",
    "(= {} 0)",
    "(not (= {} 0))",
    "(= {} (ite (>= {} 0) {} {}))",
)


class Statement(NamedTuple):
    form: str
    parts: tuple[Polynomial, ...]


def any_of(form: str, parts: Sequence[Polynomial]) -> Statement:
    return Statement(f"(or {form * len(parts)})", tuple(parts))


class Answer(Enum):
    NONE = "unsat"
    SOME = "sat"
    UNKNOWN = "unknown"


class _Script:
    """Variables are named in the order of their use, so that alike questions are asked once."""

    def __init__(self, statements: Iterable[Statement], is_linear: bool) -> None:
        self.names: dict[Monomial, str] = {}
        self._is_linear = is_linear
        lines = [f"(assert {form.format(*map(self._sum, parts))})" for form, parts in statements]
        declarations = [f"(declare-const {name} Int)" for name in self.names.values()]
        self.text = "".join(declarations + lines)

    def _sum(self, p: Polynomial) -> str:
        return f"(+ 0 {' '.join([self._term(*item) for item in p.items()])})" if p else "0"

    def _term(self, monomial: Monomial, coefficient: int) -> str:
        number = str(coefficient) if coefficient >= 0 else f"(- {-coefficient})"
        if not monomial:
            return number
        factors = [monomial] if self._is_linear else [(variable,) for variable in monomial]
        names = [self.names.setdefault(factor, f"v{len(self.names)}") for factor in factors]
        return f"(* {number} {' '.join(names)})"


def _solver(text: str, is_fresh: bool) -> Any:
    # What a context has been asked before can change how far the steps go in a hard question.
    solver = z3.SimpleSolver(ctx=z3.Context() if is_fresh else _shared_context())
    solver.set(rlimit=_STEPS, timeout=_LAST_RESORT_MS)
    solver.from_string(text)
    return solver


@functools.cache
def _shared_context() -> Any:
    return z3.Context()


@functools.lru_cache(maxsize=1 << 15)
def _answer(text: str, is_linear: bool) -> Answer:
    return Answer(str(_solver(text, not is_linear).check()))


def ask(statements: Iterable[Statement], is_linear: bool = False) -> Answer:
    """If `is_linear`, each product counts as a variable of its own: then only `NONE` is sure."""
    return _answer(_Script(statements, is_linear).text, is_linear)


def small_solution(statements: Sequence[Statement]) -> dict[int, int] | None:
    """By variable. `None` if there is none, or none was found."""
    script = _Script(statements, is_linear=False)
    solver = _solver(script.text, is_fresh=True)
    unknowns = {key[0]: z3.Int(name, solver.ctx) for key, name in script.names.items()}

    def within(bound: int, own: Iterable[Any]) -> dict[int, int] | None:
        bounds = [z3.And(-bound <= unknown, unknown <= bound) for unknown in own]
        if solver.check(*bounds) != z3.sat:
            return None
        model = solver.model()
        solver.add(*bounds)
        return {key: model.eval(u, model_completion=True).as_long() for key, u in unknowns.items()}

    for bound in _SMALL[:2]:
        if (found := within(bound, unknowns.values())) is not None:
            return found
    found = within(0, ())
    for unknown in unknowns.values() if found else ():
        found = next(filter(None, (within(bound, [unknown]) for bound in _SMALL)), found)
    return found
