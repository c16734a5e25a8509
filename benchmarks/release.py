"""Which releases the peers come from: ExecuTorch's, and our own. `make bench` fetches both."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_CACHE = Path(__file__).parent.parent / ".cache"
# Its Python passes run on the installed torch, but its runtime does not, so it is kept apart.
PEER = _CACHE / "executorch-1.6.0"
RELEASED_ENGINE = _CACHE / "released-3f11fb6"


def prefer_peer_release() -> None:
    """Put the newer release first on the path, if it is there and none is imported yet."""
    if PEER.is_dir() and "executorch" not in sys.modules:
        sys.path.insert(0, str(PEER))


def executorch_version() -> str:
    return importlib.import_module("executorch.version").__version__


def require_released_engine() -> None:
    if not RELEASED_ENGINE.is_dir():
        raise ValueError(f"the released engine is not at {RELEASED_ENGINE}; run `make bench`")


def with_engine(folder: Path, probe: Callable[..., Any], *args: Any) -> Any:
    """`probe(*args)` with the `rewrite_engine` in `folder`, in a process that has imported none."""
    sys.path.insert(0, str(folder))
    result = probe(*args)
    for name, module in sys.modules.items():
        is_engine = name.partition(".")[0] == "rewrite_engine"
        if is_engine and not Path(module.__file__).is_relative_to(folder):
            raise ImportError(f"{name} came from {module.__file__}, not from {folder}")
    return result
