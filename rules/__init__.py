"""The built-in rule files, and the functions that they call."""

from pathlib import Path
from typing import NamedTuple

# Importing these registers their functions.
from .aten import cuts, einsum, fusion, gathers, respelling, twins, weight_cuts  # noqa: F401
from .core import lists, movement, properties, rearrangements, relations, shuffles  # noqa: F401
from .onnx import spelling  # noqa: F401
from .targets import coreml, onnxruntime, probes  # noqa: F401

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

CERTIFIED = {
    *(f"aten/{name}.rules" for name in ("ops", "layout", "matmul", "identities", "cuts")),
    *(f"aten/{name}.rules" for name in ("spellings", "products", "quantized")),
    *(f"core/{name}.rules" for name in ("movement", "boundary")),
    *(f"onnx/{name}.rules" for name in ("ops", "layout", "matmul", "identities")),
}
"""The files whose laws the checker knows. A step of theirs is never taken on trust."""


class Library(NamedTuple):
    """The built-in files for one IR."""

    models: str
    """What messages call them."""
    prelude: list[Path]
    sets: dict[str, Path]
    targets: dict[str, Path]


_FOR_ONNX = ("onnxruntime",)

LIBRARIES = {
    "aten": Library(
        "PyTorch models",
        PRELUDE,
        SETS,
        {name: path for name, path in TARGETS.items() if name not in _FOR_ONNX},
    ),
    "onnx": Library(
        "ONNX models",
        [FOLDER / "onnx" / f"{name}.rules" for name in ("ops", "costs")],
        {name: FOLDER / "onnx" / f"{name}.rules" for name in ("layout", "matmul")},
        {name: TARGETS[name] for name in _FOR_ONNX},
    ),
}
