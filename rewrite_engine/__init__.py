"""Term rewriting for PyTorch and ONNX graphs, built on unification and e-graphs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rewrite_engine.api.algebra import Algebra as Algebra
    from rewrite_engine.api.checking import check as check
    from rewrite_engine.api.equality import equal as equal
    from rewrite_engine.api.explaining import explain as explain
    from rewrite_engine.api.matches import matches as matches
    from rewrite_engine.api.optimizing import Result as Result
    from rewrite_engine.api.optimizing import certify as certify
    from rewrite_engine.api.optimizing import optimize as optimize
    from rewrite_engine.errors import ModelError as ModelError
    from rewrite_engine.errors import OptionError as OptionError
    from rewrite_engine.errors import RewriteError as RewriteError
    from rewrite_engine.errors import RuleError as RuleError
    from rewrite_engine.errors import VerificationError as VerificationError
    from rewrite_engine.frontends.pytorch.by_example import rule_from_example as rule_from_example
    from rewrite_engine.frontends.pytorch.chains import walk_back as walk_back
    from rewrite_engine.frontends.pytorch.trace import TensorSpec as TensorSpec
    from rewrite_engine.frontends.pytorch.trace import TracedFunction as TracedFunction
    from rewrite_engine.frontends.pytorch.trace import primitive as primitive
    from rewrite_engine.frontends.pytorch.trace import trace as trace
    from rewrite_engine.ir.terms import Term as Term
    from rewrite_engine.ir.terms import Value as Value
    from rewrite_engine.language.patterns import Call as Call
    from rewrite_engine.language.patterns import Goal as Goal
    from rewrite_engine.language.patterns import OpPattern as OpPattern
    from rewrite_engine.language.patterns import Var as Var
    from rewrite_engine.language.registry import register as register
    from rewrite_engine.language.rule import Rule as Rule
    from rewrite_engine.language.steps import OpStep as OpStep
    from rewrite_engine.limits import Limits as Limits
    from rewrite_engine.report.summary import Report as Report

# Each name is imported on first use, so that the command line can answer `--help` without torch.
_NAMES = {
    "api.optimizing": ["Result", "certify", "optimize"],
    "api.algebra": ["Algebra"],
    "api.equality": ["equal"],
    "api.checking": ["check"],
    "api.explaining": ["explain"],
    "api.matches": ["matches"],
    "errors": ["ModelError", "OptionError", "RewriteError", "RuleError", "VerificationError"],
    "frontends.pytorch.by_example": ["rule_from_example"],
    "frontends.pytorch.chains": ["walk_back"],
    "frontends.pytorch.trace": ["TensorSpec", "TracedFunction", "primitive", "trace"],
    "language.patterns": ["Call", "Goal", "OpPattern", "Var"],
    "language.registry": ["register"],
    "language.rule": ["Rule"],
    "language.steps": ["OpStep"],
    "limits": ["Limits"],
    "report.summary": ["Report"],
    "ir.terms": ["Term", "Value"],
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
