"""The built-in rule files, and the functions that they call."""

from pathlib import Path

# Importing these registers their functions.
from .aten import cuts, einsum, fusion, gathers, respelling, twins, weight_cuts  # noqa: F401
from .core import lists, movement, properties, rearrangements, relations, shuffles  # noqa: F401
from .targets import coreml, probes  # noqa: F401

FOLDER = Path(__file__).parent

PRELUDE = [FOLDER / "aten" / f"{name}.rules" for name in ("ops", "costs", "strides")]
"""Declarations that hold whichever rules are chosen."""

SETS = {
    name: FOLDER / "aten" / f"{name}.rules"
    for name in ("layout", "matmul", "kernels", "fusion", "finite")
}

BOUNDARY = FOLDER / "core" / "boundary.rules"

TARGETS = {path.stem: path for path in sorted((FOLDER / "targets").glob("*.rules"))}

ANY_DELEGATE = FOLDER / "targets" / "common" / "any_delegate.rules"
"""For a pass that is given no target."""
