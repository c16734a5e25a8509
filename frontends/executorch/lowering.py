"""`rewrite_and_lower`: ExecuTorch's lowering, with the engine wherever it can help."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any

from executorch.exir import to_edge_transform_and_lower
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from executorch.exir.program._program import _transform_with_pass_manager
from torch.export import ExportedProgram

from rewrite_engine.api.rule_sets import Rules, TargetName, listed_rules
from rewrite_engine.errors import ModelError, OptionError, first_line
from rewrite_engine.extract.costs import CostFunction
from rewrite_engine.limits import Limits

from .method import Method, Settings
from .rewrite_pass import OnlyMethodPass, RewritePass

_log = logging.getLogger("rewrite_engine")


def rewrite_and_lower(
    programs: ExportedProgram | dict[str, ExportedProgram],
    transform_passes: Any = None,
    partitioner: Any = None,
    constant_methods: dict[str, Any] | None = None,
    compile_config: Any = None,
    generate_etrecord: bool = False,
    *,
    target: TargetName = None,
    rules: Rules = None,
    cost: CostFunction | None = None,
    limits: Limits | None = None,
    free_inputs: Sequence[int] = (),
    free_outputs: Sequence[int] = (),
) -> Any:
    """`to_edge_transform_and_lower`, optimizing each method for its partitioner's device.

    The keyword-only options are those of `optimize`; `target` overrides the partitioner's. The
    result has `rewrite_reports`, with a `Report` for each method's name.
    """
    by_name = programs if isinstance(programs, dict) else {"forward": programs}
    for program in by_name.values():
        if not isinstance(program, ExportedProgram):
            advice = "export it with `torch.export.export` first"
            raise ModelError(
                f"only an ExportedProgram is lowered, not {type(program).__name__}; {advice}"
            )
    rules = None if rules is None else listed_rules(rules)
    settings = Settings(target, rules, cost, limits, free_inputs, free_outputs)
    rewriter = OnlyMethodPass if len(by_name) == 1 else RewritePass
    methods = {
        name: Method(program, _partitioners(partitioner, name), settings, rewriter)
        for name, program in by_name.items()
    }
    passes = {name: _passes(transform_passes, name) for name in by_name}
    for name, method in methods.items():
        if surveys := method.surveys():
            with contextlib.ExitStack() as stack:
                for survey in surveys:
                    stack.enter_context(survey.installed())
                to_edge_transform_and_lower(
                    by_name[name],
                    passes[name],
                    method.partitioners(surveys),
                    compile_config=compile_config,
                )

    def lower() -> Any:
        with contextlib.ExitStack() as stack:
            for seam in [seam for method in methods.values() for seam in method.seams]:
                stack.enter_context(seam.installed())
            return to_edge_transform_and_lower(
                programs,
                {name: [*passes[name], method] for name, method in methods.items()},
                {name: method.partitioners(method.seams) for name, method in methods.items()},
                constant_methods,
                compile_config,
                generate_etrecord,
            )

    try:
        lowered = lower()
    except Exception as error:
        # A back end may fail on ops that its partitioner took.
        if not [method for method in methods.values() if method.withdraw()]:
            raise
        lowered = lower()
        _log.warning("the rewrite is not used, since lowering it fails: %s", first_line(error))
    lowered.rewrite_reports = {
        name: method.report(lowered.exported_program(name)) for name, method in methods.items()
    }
    return lowered


def _partitioners(given: Any, method: str) -> list[Any]:
    own = given.get(method) if isinstance(given, dict) else given
    if not isinstance(own, Sequence | None):
        raise OptionError(
            f"partitioner is a list, or a dict of lists; write `[{type(own).__name__}(...)]`"
        )
    return list(own or ())


def _passes(given: Any, method: str) -> list[Any]:
    own = given.get(method) if isinstance(given, dict) else given
    return list(own or ()) if isinstance(own, Sequence | None) else [_Managed(own)]


class _Managed(ExportedProgramPassBase):  # type: ignore[misc]
    """A pass manager as one pass, so that another can follow it."""

    def __init__(self, manager: Any) -> None:
        self.manager = manager

    def call(self, program: ExportedProgram) -> Any:
        return ExportedProgramPassResult(_transform_with_pass_manager(program, self.manager), True)
