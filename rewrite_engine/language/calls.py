"""Whether a call in a rule fits its op or its function."""

import contextlib
import inspect
import re
from collections.abc import Iterable, Sequence
from typing import Any

from rewrite_engine.errors import Location, RuleError
from rewrite_engine.ir.dialect import REQUIRED, Dialect, Parameter
from rewrite_engine.language.patterns import (
    Call,
    OpPattern,
    Star,
    show,
)
from rewrite_engine.language.query import SINGLE_USER
from rewrite_engine.language.registry import FUNCTIONS, USERS, Functions
from rewrite_engine.language.rule import (
    did_you_mean,
)

_COMMON_DTYPES = {"bool", "uint8", "int8", "int16", "int32", "int64"}
_COMMON_DTYPES |= {"bfloat16", "float16", "float32", "float64", "complex64", "complex128"}
_RARE_DTYPE = re.compile(r"u?int([1-8]|16|32|64)|b?complex32|(qu?int|bits|float[468]_)\w+")
"""By form and not by list, since each release of an IR adds to these."""
_DTYPE_ALIASES = {"half": "float16", "float": "float32", "double": "float64"}
_DTYPE_ALIASES |= {"short": "int16", "int": "int32", "long": "int64"}
_LITERAL_TYPES = ("int", "float", "complex", "str", "tuple", "NoneType", "Size")
"""What `dtype(x)` gives where `x` is no tensor."""


def check_op_call(dialect: Dialect, name: str, call: OpPattern, is_built: bool) -> None:
    overloads = dialect.overloads(name)
    if call.overload:
        known = dialect.overload_names(name)
        if call.overload not in known:
            advice = did_you_mean(call.overload, known) or f"; it has {', '.join(known)}"
            raise RuleError(f"`{name}` has no overload `{call.overload}`{advice}", call.location)
        overloads = [overloads[known.index(call.overload)]]
    faults = [_fault(name, overload, call, is_built) for overload in overloads]
    if all(faults):
        raise RuleError(min(fault for fault in faults if fault)[1], call.location)
    # A custom op may take any string under the name `dtype`.
    if "::" not in name:
        parameters = overloads[faults.index(None)]
        arguments = dict(zip([p.name for p in parameters], call.args, strict=False))
        check_dtype((arguments | call.kwargs).get("dtype"), call.location)


def properties(keywords: Iterable[str], functions: Functions = FUNCTIONS) -> dict[str, Any]:
    """The functions of these names that can be asked about an op alone."""
    found = {}
    for name in keywords:
        if name in functions and not functions[name].is_relation:
            with contextlib.suppress(RuleError):
                check_call(Call(functions[name].function, None))
                found[name] = functions[name].function
    return found


def check_call(call: Call) -> None:
    if Star in map(type, call.args):
        return
    context = [None] if hasattr(call.function, "needs_context") else []
    try:
        inspect.signature(call.function).bind(*context, *call.args, **call.kwargs)
    except TypeError as error:
        raise RuleError(f"cannot call `{show(call)}`: {error}", call.location) from None
    except ValueError:
        pass  # Some of Python's own functions do not tell their signatures.


def _fault(
    name: str, parameters: Sequence[Parameter], call: OpPattern, is_built: bool
) -> tuple[int, str] | None:
    """Why a call does not fit one overload, ranked so that the nearest miss is least."""
    known = [parameter.name for parameter in parameters]
    extra = [key for key in call.kwargs if key not in known]
    for key in extra:
        if is_built or not (key == SINGLE_USER or key in call.properties):
            return 1 if did_you_mean(key, known) else 2, no_argument(name, key, known)
    if Star in map(type, call.args):
        return None
    if len(call.args) > len(known):
        return 3, f"`{name}` takes ({', '.join(known)}), but is given {len(call.args)} arguments"
    for key in known[: len(call.args)]:
        if key in call.kwargs:
            return 0, f"argument `{key}` of `{name}` is given twice"
    if call.is_open or set(extra) - {SINGLE_USER}:
        return None
    for parameter in parameters[len(call.args) :]:
        if parameter.default is REQUIRED and parameter.name not in call.kwargs:
            advice = "" if is_built else "; bind it, or write `_` or `...` to match anything"
            return 0, f"`{name}` needs its argument `{parameter.name}`{advice}"
    return None


def no_argument(name: str, argument: str, known: Sequence[str]) -> str:
    advice = did_you_mean(argument, known) or f"; it takes ({', '.join(known)})"
    return f"`{name}` has no argument `{argument}`{advice}"


def check_dtype(name: Any, location: Location | None) -> None:
    if isinstance(name, str) and name not in _COMMON_DTYPES and not _RARE_DTYPE.fullmatch(name):
        bare = name.removeprefix("torch.")
        advice = did_you_mean(_DTYPE_ALIASES.get(bare, bare), _COMMON_DTYPES)
        raise RuleError(f"unknown dtype `{name}`{advice}", location)


def check_compared_dtypes(operator: Call) -> None:
    """A condition on a misspelt dtype would silently never hold, or always."""
    if operator.spelling in ("{} == {}", "{} != {}"):
        left, right = operator.args
        pairs = [(left, right), (right, left)]
    elif operator.spelling == "{} in {}" and isinstance(operator.args[1], tuple):
        pairs = [(operator.args[0], item) for item in operator.args[1]]
    else:
        return
    for asked, name in pairs:
        is_dtype = isinstance(asked, Call) and asked.spelling == "dtype" and "dtype" not in USERS
        if is_dtype and name not in _LITERAL_TYPES:
            check_dtype(name, asked.location)
