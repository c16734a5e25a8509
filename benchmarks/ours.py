"""Every use of rewrite_engine in the harness.

Imports are lazy, so that an engine that fails to load is a crashed result like any other.
"""

from typing import Any

from torch.export import ExportedProgram

DEFAULT = ("layout",)
WITH_MATMUL = ("layout", "matmul")


def optimize(
    model: Any,
    rules: tuple[Any, ...] = DEFAULT,
    *,
    fold_constants: bool = True,
    seconds: float | None = None,
) -> Any:
    import rewrite_engine

    limits = None if seconds is None else rewrite_engine.Limits(seconds=seconds)
    return rewrite_engine.optimize(
        model, rules=list(rules), limits=limits, fold_constants=fold_constants
    )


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
        "remaining": [
            {
                "node": str(left.node),
                "bytes": left.bytes,
                "producer": left.producer,
                "consumers": list(left.consumers),
                "has_cause": left.has_cause,
            }
            for left in report.remaining
        ],
    }


def optimize_greedily(program: ExportedProgram) -> ExportedProgram:
    from benchmarks import ablations

    return ablations.optimize_greedily(program)


def python_calls_without_index(program: ExportedProgram) -> int:
    from benchmarks import ablations

    return ablations.python_calls_without_index(program)


def executorch_pass() -> Any:
    from rewrite_engine.frontends.executorch import RewritePass

    return RewritePass()


def rule_file(rules: dict[str, str]) -> str:
    """The text of a rule file that holds the given rules, by name."""
    return "version 1\n" + "".join(f"\nrule {name}:\n    {body}\n" for name, body in rules.items())
