"""Every use of rewrite_engine that is held against the released engine.

Only the public API, which the released engine has too. Imports are lazy, so that a process can pick
its engine, and one that fails to load is a crashed result like any other.
"""

import importlib
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.export import ExportedProgram

DEFAULT = ("layout",)
WITH_MATMUL = ("layout", "matmul")
WITH_KERNELS = ("layout", "matmul", "kernels")


def optimize(model: Any, rules: tuple[Any, ...] = DEFAULT, *, seconds: float | None = None) -> Any:
    import rewrite_engine

    limits = None if seconds is None else rewrite_engine.Limits(seconds=seconds)
    return rewrite_engine.optimize(model, rules=list(rules), limits=limits)


def prepare(rules: tuple[str, ...], program: ExportedProgram) -> Callable[[], Any]:
    """The call that is timed. The peer's modules are imported beforehand, and so are ours."""
    from rewrite_engine import frontends, optimize

    for module in pkgutil.walk_packages(frontends.__path__, f"{frontends.__name__}."):
        importlib.import_module(module.name)
    # The peer folds no constants, so this call does not either.
    return partial(optimize, program, rules=list(rules), fold_constants=False)


def details(result: Any) -> dict[str, Any]:
    """What a result's report says, as plain data."""
    report = result.report
    rules = report.rules.values()
    return {
        "matches": sum(rule.matches for rule in rules),
        "kept": sum(rule.kept for rule in rules),
        "python_calls": sum(rule.python_calls for rule in rules),
        "enodes": report.enodes,
        "eclasses": report.eclasses,
        "iterations": report.iterations,
        "stop_reason": str(report.stop_reason),
        "optimal": report.optimal,
        "gap": report.gap,
        "permutes_before": report.before.permutes,
        "permutes_after": report.after.permutes,
        "cost_before": report.before.cost,
        "cost_after": report.after.cost,
        "phases": dict(report.seconds),
    }


def permutes_with_a_cause(result: Any) -> int:
    return sum(left.has_cause for left in result.report.remaining)


def optimize_greedily(program: ExportedProgram) -> ExportedProgram:
    """Commits to the best short moves, over and over, until none lowers the cost."""
    from rewrite_engine import Limits, optimize

    while True:
        # Enough to take a permute across an op or two, fuse it with the next and tidy up.
        result = optimize(program, limits=Limits(iterations=3))
        program = result.model
        if result.report.after.cost >= result.report.before.cost:
            return program


def rule_file(rules: dict[str, str]) -> str:
    """The text of a rule file that holds the given rules, by name."""
    return "version 1\n" + "".join(f"\nrule {name}:\n    {body}\n" for name, body in rules.items())
