"""Finding the frontend for a model. Each is imported only then, and its library with it."""

import importlib
import os
from typing import Any, NamedTuple

from rewrite_engine.errors import ModelError, OptionError
from rewrite_engine.frontend import Frontend

ATEN, ONNX = "aten", "onnx"
"""The IRs, by the names of their folders in `rules/`."""


class _Home(NamedTuple):
    libraries: tuple[str, ...]
    """Those that define its models."""
    frontend: str
    checker: str
    advice: str
    prover: str = ""


_HOMES = {
    ATEN: _Home(
        ("torch",),
        "pytorch.models.frontend:TorchFrontend",
        "pytorch.check:RuleChecker",
        "PyTorch models and their rules need torch",
        "pytorch.prove:RuleProver",
    ),
    ONNX: _Home(
        ("onnx", "onnx_ir"),
        "onnx.frontend:OnnxFrontend",
        "onnx.check:RuleChecker",
        "ONNX models and their rules need the `onnx` extra",
    ),
}


def ir_of(model: object) -> str:
    """By the library that defines the model's class or a base. PyTorch's answers for the rest."""
    if isinstance(model, str | os.PathLike) and is_onnx_file(model):
        raise ModelError("a path is no model: read the file with `onnx_ir.load` or `onnx.load`")
    libraries = [kind.__module__.partition(".")[0] for kind in type(model).__mro__]
    found = (ir for name in libraries for ir, home in _HOMES.items() if name in home.libraries)
    return next(found, ATEN)


def is_onnx_file(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(".onnx")


def frontend_for(ir: str) -> type[Frontend]:
    frontend: type[Frontend] = _imported(ir, _HOMES[ir].frontend)
    return frontend


def checker_for(ir: str) -> Any:
    return _imported(ir, _HOMES[ir].checker)


def prover_for(ir: str) -> Any:
    """`None` for an IR whose ops have no meanings given."""
    return _imported(ir, _HOMES[ir].prover) if _HOMES[ir].prover else None


def _imported(ir: str, place: str) -> Any:
    """What a frontend's `module:name` is."""
    module, name = place.split(":")
    try:
        return getattr(importlib.import_module(f"rewrite_engine.frontends.{module}"), name)
    except ModuleNotFoundError as error:
        if error.name not in _HOMES[ir].libraries:
            raise
        raise OptionError(f"{_HOMES[ir].advice}: {error}") from error
