"""The judge of the `coreml` target: coremltools itself."""

import contextlib
import io
import logging
import math
import warnings
from collections.abc import Iterator
from typing import Any

from rewrite_engine.language.registry import register

_HIGHEST_RANK = 5
_SYMBOLIC_SIZE = 64
"""What a size counts as that is not known until the model runs."""


@register
def core_ml_transposes(program: Any) -> dict[str, float]:
    """What is left of them once an exported program is converted. Raises if it cannot be."""
    with _quiet():
        if program.dialect == "TRAINING":
            program = program.run_decompositions({})
        try:
            converted, needs_newer = _converted(program, "iOS15"), False
        except Exception:
            # Quantised activations and states came after coremltools' default release.
            converted, needs_newer = _converted(program, "iOS18"), True
    ops = [op for op in _operations(converted.functions["main"]) if "const" not in op.op_type]
    # The conversion would refuse these only at its last stage, which writes all the weights.
    for op in ops:
        if any(len(getattr(result, "shape", ())) > _HIGHEST_RANK for result in op.outputs):
            raise ValueError(f"`{op.op_type}` has a rank above {_HIGHEST_RANK}")
    operands = [op.x for op in ops if op.op_type == "transpose"]
    return {
        "transposes": len(operands),
        "transposed bytes": sum(map(_bytes, operands)),
        "converted for iOS": 18 if needs_newer else 15,
    }


def _converted(program: Any, release: str) -> Any:
    import coremltools

    target = getattr(coremltools.target, release)
    return coremltools.convert(program, convert_to="milinternal", minimum_deployment_target=target)


def _operations(block: Any) -> Iterator[Any]:
    for op in block.operations:
        yield op
        for body in op.blocks:
            yield from _operations(body)


def _bytes(value: Any) -> int:
    from coremltools.converters.mil.mil import types

    sizes = [_SYMBOLIC_SIZE if types.symbolic.is_symbolic(n) else int(n) for n in value.shape]
    return math.prod(sizes) * int(types.nptype_from_builtin(value.dtype)(0).nbytes)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """coremltools logs as it is imported, and draws a progress bar for each stage."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)
