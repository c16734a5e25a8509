"""Which ExecuTorch the peer's passes come from."""

import importlib
import sys
from pathlib import Path

# Its Python passes run on the installed torch, but its runtime does not, so it is kept apart.
PEER = Path(__file__).parent.parent / ".cache" / "executorch-1.6.0"


def prefer_peer_release() -> None:
    """Put the newer release first on the path, if it is there and none is imported yet."""
    if PEER.is_dir() and "executorch" not in sys.modules:
        sys.path.insert(0, str(PEER))


def executorch_version() -> str:
    return importlib.import_module("executorch.version").__version__
