"""The process that each timed contender is forked from: libraries imported, and nothing run."""

import importlib

from benchmarks.isolation import settle
from benchmarks.release import prefer_peer_release

prefer_peer_release()
settle()
for name in ("benchmarks.speed", "benchmarks.cache", "benchmarks.peer_executorch"):
    importlib.import_module(name)
