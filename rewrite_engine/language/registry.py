"""The only way from a rule file into Python: functions registered by name."""

import sys
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, overload

from rewrite_engine.errors import RuleError

F = TypeVar("F", bound=Callable[..., Any])


class Registered(NamedTuple):
    function: Callable[..., Any]
    is_relation: bool


Functions = Mapping[str, Registered]

BUILT_IN: dict[str, Registered] = {}
"""All that the built-in rule files see."""

USERS: dict[str, Registered] = {}

FUNCTIONS: Functions = ChainMap(USERS, BUILT_IN)
"""What a user's rules see. Theirs come first, so that a new built-in function breaks nobody."""

ROLES: dict[str, bool] = {}
"""What an `op` declaration may call an argument, and whether that role is for tensors."""


@overload
def register(function: F, /) -> F: ...
@overload
def register(*, name: str | None = None, relation: bool = False) -> Callable[[F], F]: ...
def register(
    function: F | None = None, /, *, name: str | None = None, relation: bool = False
) -> F | Callable[[F], F]:
    """Lets rule files call a pure function, or a relation (one that returns a kanren goal)."""
    caller = sys._getframe(1).f_globals.get("__name__", "")
    table = BUILT_IN if caller.startswith("rewrite_engine.") else USERS

    def add(function: F) -> F:
        if not callable(function):
            raise RuleError(f"`register` takes a function; write `register(name={function!r})`")
        key = name or getattr(function, "__name__", "")
        if not isinstance(key, str) or not key.isidentifier():
            raise RuleError(f"a rule file cannot call {key!r}; pass `register` a `name`")
        taken = table.get(key)
        # Running a notebook cell again defines the same function anew.
        if taken and taken.function.__module__ != function.__module__:
            raise RuleError(f"`{key}` is already registered by {taken.function.__module__}")
        table[key] = Registered(function, relation)
        return function

    return add if function is None else add(function)


def reads_graph(function: F) -> F:
    """Marks a built-in function that follows a value to its operands' operands, or its readers."""
    function.reads_graph = True  # type: ignore[attr-defined]
    return function


def needs_context(function: F) -> F:
    """Marks a built-in function whose first parameter is the run's `Context`."""
    function.needs_context = True  # type: ignore[attr-defined]
    return function
