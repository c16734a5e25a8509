"""The process that each contender is forked from: libraries imported, and nothing run.

The engine is not among them: a child picks its own, and egglog's thread would not survive the fork.
"""

import gc
import importlib

from benchmarks.isolation import settle
from benchmarks.release import prefer_peer_release

prefer_peer_release()
settle()
for name in (
    *("benchmarks.cache", "benchmarks.peers.executorch", "benchmarks.suites.permutes"),
    *("kanren", "lark", "scipy.sparse.csgraph"),
):
    importlib.import_module(name)
# Once here, or each child would work out the fingerprint and collect this heap for itself.
importlib.import_module("benchmarks.models").cache_path("", "")
gc.collect()
gc.freeze()
