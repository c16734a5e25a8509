"""Reading and writing `.pt2` files, and saying what a file is when it is not one."""

import importlib
import io
import re
import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.pt2_archive._package import load_pt2

from rewrite_engine.errors import ModelError

_ADVICE = "save the model with torch.export.save(torch.export.export(model, inputs), path)"
_UNKNOWN_OP = re.compile(r"failed to resolve (?:torch\.ops\.)?(\S+) to an operator")


class Archive(NamedTuple):
    program: ExportedProgram
    extra_files: dict[str, Any]

    def to_bytes(self) -> bytes:
        # In memory, because torch's writer aborts the process if a write fails.
        buffer = io.BytesIO()
        try:
            torch.export.save(self.program, buffer, extra_files=self.extra_files)
        except Exception as error:
            raise ModelError(f"torch cannot save the model: {_root_cause(error)}") from error
        return buffer.getvalue()


class _Unusable(Exception):
    """Why a file is no exported program."""


def load_archive(path: Path) -> Archive:
    try:
        with path.open("rb") as file:
            _inspect(file)
            return _load(file)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from None
    except _Unusable as error:
        raise ModelError(f"cannot load {path}: {error}") from error.__cause__


def _inspect(file: IO[bytes]) -> None:
    """Goes by the first bytes and the names inside, so that a wrong file is never unpickled."""
    head = file.read(8)
    if not head:
        raise _Unusable("the file is empty")
    if re.fullmatch(rb"ET\d\d", head[4:]):
        raise _Unusable("it is an ExecuTorch program (.pte); use the .pt2 it was lowered from")
    if head.startswith(b"\x80"):
        raise _Unusable(f"it is a pickle, such as a state_dict, with no graph; {_ADVICE}")
    if not head.startswith(b"PK"):
        raise _Unusable(f"it is not a .pt2 archive; {_ADVICE}")
    try:
        with zipfile.ZipFile(file) as archive:
            _inspect_names([name.partition("/")[2] or name for name in archive.namelist()])
            # Torch ignores checksums, and would load damaged weights. It may also write none.
            if any(entry.CRC for entry in archive.infolist()) and (name := archive.testzip()):
                raise _Unusable(f"the file is damaged: {name} fails its checksum")
    except _Unusable:
        raise
    except Exception as error:
        raise _Unusable("the file is truncated or damaged") from error


def _inspect_names(names: list[str]) -> None:
    programs = [name for name in names if re.fullmatch(r"models/.*\.json", name)]
    if any(name.startswith("data/aotinductor/") for name in names):
        raise _Unusable(f"it is a package compiled by AOTInductor; {_ADVICE}")
    if len(programs) > 1:
        raise _Unusable(f"it holds {len(programs)} programs; save each to a file of its own")
    if programs:
        return
    if "serialized_exported_program.json" in names:
        raise _Unusable("it is in an older format; load it and save it again with torch.export")
    if "constants.pkl" in names:
        raise _Unusable(f"it is a TorchScript model; {_ADVICE}")
    if "data.pkl" in names:
        raise _Unusable(f"it is from torch.save, such as a state_dict, with no graph; {_ADVICE}")
    raise _Unusable(f"it is a zip file with no exported program; {_ADVICE}")


def _load(file: IO[bytes], has_quantized_ops: bool = False) -> Archive:
    file.seek(0)
    try:
        contents = load_pt2(file)
        (program,) = contents.exported_programs.values()
    except Exception as error:
        reason = _root_cause(error)
        if unknown := _UNKNOWN_OP.search(str(_root(error))):
            if unknown[1].startswith("quantized_decomposed.") and not has_quantized_ops:
                # Torch has these ops, but does not register them until asked.
                importlib.import_module("torch.ao.quantization.fx._decomposed")
                return _load(file, has_quantized_ops=True)
            reason = f"op {unknown[1]} is unknown; name the module that defines it with --import"
        raise _Unusable(reason) from error
    return Archive(program, dict(contents.extra_files))


def _root(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def _root_cause(error: BaseException) -> str:
    """Torch wraps an error in another whose message is a traceback."""
    root = _root(error)
    return f"{type(root).__name__}: {str(root).strip().partition(chr(10))[0]}"
