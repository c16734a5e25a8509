"""The built-in rule files, and the functions that they call."""

from pathlib import Path

# Importing these registers their functions.
from rewrite_engine.rules import (  # noqa: F401
    fusion,
    movement,
    permutations,
    properties,
    relations,
    reshapes,
)

_FOLDER = Path(__file__).parent

PRELUDE = [_FOLDER / f"{name}.rules" for name in ("ops", "costs", "strides")]
"""Declarations that hold whichever rules are chosen."""

SETS = {name: _FOLDER / f"{name}.rules" for name in ("layout", "matmul", "fusion")}

BOUNDARY = _FOLDER / "boundary.rules"
