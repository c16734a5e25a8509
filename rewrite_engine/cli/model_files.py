"""Reading a model from a file of either kind, and what to write for its result."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rewrite_engine.api.frontends import ATEN, ONNX, frontend_for, is_onnx_file
from rewrite_engine.cli.outputs import Content
from rewrite_engine.errors import ModelError, OptionError


class ModelFile(NamedTuple):
    model: Any
    files: Callable[[Any, Path], Mapping[Path, Content]]
    """Those that hold a result, under this name."""
    data: Collection[Path] = ()
    """The files of its external data."""


def ir_of_file(path: Path) -> str:
    return ONNX if is_onnx_file(path) else ATEN


def check_suffix(model: Path, output: Path) -> None:
    if is_onnx_file(model) and output.suffix in (".pt2", ".pte", ".ort"):
        raise OptionError(f"cannot write {output}: the result is an .onnx file")
    if output.suffix == ".pte":
        advice = "the result is a .pt2 archive; for ExecuTorch, lower it or use `RewritePass`"
        raise OptionError(f"cannot write {output}: {advice}")


def read_model(path: Path) -> ModelFile:
    frontend_for(ir := ir_of_file(path))
    if ir == ATEN:
        from rewrite_engine.frontends.pytorch.models.archive import load_archive

        archive = load_archive(path)
        return ModelFile(
            archive.program, lambda new, name: {name: archive._replace(program=new).to_bytes()}
        )
    from rewrite_engine.frontends.onnx import reading, writing

    with blaming(path):
        model = reading.load(path)
    data = writing.data_files(model)
    return ModelFile(model, lambda new, name: writing.files(new, name, data), data)


@contextlib.contextmanager
def blaming(model: Path) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{model}: {error}") from error
