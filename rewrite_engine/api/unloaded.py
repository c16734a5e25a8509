"""What rules tell before they are loaded, which takes an IR and so its library."""

import importlib.util
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rewrite_engine.api.frontends import ATEN, ONNX, frontend_for
from rewrite_engine.errors import OptionError
from rewrite_engine.language.patterns import OpPattern, listed, walk
from rewrite_engine.language.rule import Rule, RuleSet
from rewrite_engine.language.source import Source
from rewrite_engine.rules import LIBRARIES, SETS, TARGETS


def ir_of_rules(sources: Iterable[Any], asked: str | None = None) -> str:
    """Where no model says. Rules are for ONNX if they name one of its ops or targets."""
    if asked is not None:
        if not isinstance(asked, str) or asked not in LIBRARIES:
            raise OptionError(f"the IR is {' or '.join(LIBRARIES)}, not {asked!r}")
        return asked
    seen: set[Path] = set()
    return ir_of_names(name for source in sources for name in _names(source, Path(), seen))


def ir_of_names(names: Iterable[object]) -> str:
    words = {name for name in names if isinstance(name, str)}
    if not words.isdisjoint(LIBRARIES[ONNX].targets):
        return ONNX
    # The names of ATen's ops start with a small letter.
    capitalised = [word for word in words if word[:1].isupper()]
    has_torch, has_onnx = (importlib.util.find_spec(name) for name in ("torch", "onnx_ir"))
    if has_onnx and (capitalised or not has_torch):
        dialect = frontend_for(ONNX).dialect(RuleSet())
        return ONNX if not has_torch or any(map(dialect.op_name, capitalised)) else ATEN
    return ATEN


def title_of(target: Path) -> str:
    statements = _statements(target)
    return next(str(line.children[0][1:-1]) for line in statements if line.data == "target")


def _statements(path: Path) -> list[Any]:
    return list(Source.read(path).parse().children)


def _names(source: Any, folder: Path, seen: set[Path]) -> Iterator[object]:
    """Those of its ops and its built-in files. Loading will report what is unreadable."""
    if isinstance(source, Rule):
        for part in walk((source.roots, source.given, source.output)):
            yield from listed(part.op) if isinstance(part, OpPattern) else ()
    elif isinstance(source, str) and (source in SETS or source in TARGETS):
        yield source
    elif isinstance(source, str | os.PathLike) and _is_new_file(path := folder / source, seen):
        for statement in _statements(path):
            if statement.data == "include" and statement.children[2] is None:
                yield from _names(statement.children[0][1:-1], path.parent, seen)
            for tree in statement.iter_subtrees():
                if tree.data in ("call", "head", "names", "family"):
                    yield from (str(part) for part in tree.children if isinstance(part, str))


def _is_new_file(path: Path, seen: set[Path]) -> bool:
    if not os.path.isfile(path) or not os.access(path, os.R_OK) or path.resolve() in seen:
        return False
    seen.add(path.resolve())
    return True
