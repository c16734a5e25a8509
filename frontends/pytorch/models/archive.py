"""Reading and writing `.pt2` files, and saying what a file is when it is not one."""

import importlib
import io
import json
import re
import zipfile
from pathlib import Path
from typing import IO, NamedTuple

from torch.export import ExportedProgram
from torch.export.pt2_archive import PT2ArchiveReader, PT2ArchiveWriter, constants
from torch.export.pt2_archive._package import _package_exported_programs, load_pt2

from rewrite_engine.errors import ModelError

_ADVICE = "save the model with torch.export.save(torch.export.export(model, inputs), path)"
_UNKNOWN_OP = re.compile(r"failed to resolve (?:torch\.ops\.)?(\S+) to an operator")
_WRITERS_OWN = {
    constants.ARCHIVE_FORMAT_PATH,
    constants.ARCHIVE_VERSION_PATH,
    ".data/serialization_id",
    ".data/version",
    "byteorder",
    "version",
}


class Archive(NamedTuple):
    program: ExportedProgram
    name: str
    others: dict[str, bytes]
    """The entries that are no part of the program, such as extra files."""

    def to_bytes(self) -> bytes:
        # In memory, because torch's writer aborts the process if a write fails.
        buffer = io.BytesIO()
        try:
            with PT2ArchiveWriter(buffer) as writer:
                _package_exported_programs(writer, {self.name: self.program})
                for name, content in self.others.items():
                    writer.write_bytes(name, content)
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
        ((name, program),) = contents.exported_programs.items()
        # Torch's reader, since `zipfile` refuses an entry that torch wrote with no checksum.
        file.seek(0)
        return Archive(program, name, _other_entries(PT2ArchiveReader(file), name))
    except Exception as error:
        reason = _root_cause(error)
        if unknown := _UNKNOWN_OP.search(str(_root(error))):
            if unknown[1].startswith("quantized_decomposed.") and not has_quantized_ops:
                # Torch has these ops, but does not register them until asked.
                importlib.import_module("torch.ao.quantization.fx._decomposed")
                return _load(file, has_quantized_ops=True)
            reason = f"op {unknown[1]} is unknown; name the module that defines it with --import"
        raise _Unusable(reason) from error


def _other_entries(reader: PT2ArchiveReader, program: str) -> dict[str, bytes]:
    names = [name for name in reader.get_file_names() if name and not name.endswith("/")]
    own = {
        *_WRITERS_OWN,
        constants.MODELS_FILENAME_FORMAT.format(program),
        constants.SAMPLE_INPUTS_FILENAME_FORMAT.format(program),
    }
    for folder, pattern in (
        (constants.WEIGHTS_DIR, constants.WEIGHTS_CONFIG_FILENAME_FORMAT),
        (constants.CONSTANTS_DIR, constants.CONSTANTS_CONFIG_FILENAME_FORMAT),
    ):
        # Older archives hold one pickle in place of a list and its files.
        own |= {f"{folder}{program}.pt", listing := pattern.format(program)}
        if listing in names:
            payloads = json.loads(reader.read_bytes(listing))["config"].values()
            own.update(folder + payload["path_name"] for payload in payloads)
    return {name: reader.read_bytes(name) for name in names if name not in own}


def _root(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def _root_cause(error: BaseException) -> str:
    """Torch wraps an error in another whose message is a traceback."""
    root = _root(error)
    return f"{type(root).__name__}: {str(root).strip().partition(chr(10))[0]}"
