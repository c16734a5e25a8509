"""The engine and its rules load without any frontend's library."""

from processes import python

IMPORT_ALL = """
import importlib, pathlib, sys
import rewrite_engine
from rewrite_engine import Rule, check, explain, optimize, rules

for package in (rewrite_engine, rules):
    root = pathlib.Path(package.__file__).parent
    for path in root.rglob("*.py"):
        parts = [p for p in path.relative_to(root).with_suffix("").parts if p != "__init__"]
        if parts[:1] not in (["frontends"], ["__main__"]):
            importlib.import_module(".".join([package.__name__, *parts]))
print(*sys.modules)
"""


def test_importing_the_engine_and_the_rules_does_not_import_torch():
    process = python("-c", IMPORT_ALL)
    loaded = set(process.stdout.split())
    assert {"rewrite_engine.api.checking", "rewrite_engine.cli.commands"} <= loaded, process.stderr
    assert loaded.isdisjoint(["torch", "rewrite_engine.frontends"])
