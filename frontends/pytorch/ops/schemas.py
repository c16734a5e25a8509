"""Torch's ops by name, and what their schemas say."""

import functools
import importlib
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket

from rewrite_engine.ir.dialect import REQUIRED, Parameter
from rewrite_engine.ir.terms import DType

from .fakes import for_real

_MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last)
_NAME = operator.attrgetter("name")
_AXIS_NAME = re.compile(r"(\w+_)?dims?(\d|_self|_other)?|dimension|ax[ie]s\d?")
_REGISTERED_BY = {"quantized_decomposed": "torch.ao.quantization.fx._decomposed"}
_SPELLING = re.compile(r"(?:torch\.ops\.)?(?:(\w+)(?:::|\.))??(\w+)(?:\.(\w+))?")

_TORCH_DTYPES = [value for value in vars(torch).values() if isinstance(value, torch.dtype)]
DTYPES = {d: DType(str(d).removeprefix("torch."), d.itemsize) for d in _TORCH_DTYPES}
TORCH_DTYPES = {str(name): dtype for dtype, name in DTYPES.items()}

PSEUDO_OPS = {
    "getitem": (Parameter("self", is_tensor=True), Parameter("index")),
    "free_input": (Parameter("order"),),
    "free_output": (Parameter("self", is_tensor=True), Parameter("order")),
}
"""Operators of the engine's terms that torch has no schema for."""


def unwrap(target: Any) -> OpOverload | None:
    """The torch op behind a node's target. An edge op wraps one."""
    if isinstance(target, OpOverload):
        return target
    inner = getattr(target, "_op", None)
    return inner if isinstance(inner, OpOverload) else None


@functools.cache
def name_of(op: OpOverload) -> str:
    return op._schema.name.removeprefix("aten::")


def variant_of(op: OpOverload) -> str:
    return op._schema.overload_name or "default"


def packet(name: str) -> OpOverloadPacket[Any, Any] | None:
    namespace, _, short = name.rpartition("::")
    if namespace in _REGISTERED_BY:
        importlib.import_module(_REGISTERED_BY[namespace])
    try:
        found = getattr(getattr(torch.ops, namespace or "aten"), short)
    except (AttributeError, RuntimeError):
        return None
    return found if isinstance(found, OpOverloadPacket) else None


def find_name(spelling: object) -> str | None:
    """The name for "relu", "aten.relu.default", "ns::op", an op or a packet of ops."""
    if op := unwrap(spelling):
        return name_of(op)
    text = getattr(spelling, "_qualified_op_name", None) or getattr(spelling, "__name__", spelling)
    if not isinstance(text, str) or not (match := _SPELLING.fullmatch(text)):
        return None
    namespace, short, last = match.groups()
    # "a.b" is an op and its overload, or a namespace and its op.
    readings = [(namespace or "aten", short)] + [(short, last)] * bool(last and not namespace)
    for namespace, short in readings:
        name = f"{namespace}::{short}".removeprefix("aten::")
        if name in PSEUDO_OPS or (name.replace("::", "_").isascii() and packet(name)):
            return name
    return None


def overloads(name: str) -> list[OpOverload]:
    """Those that a graph can hold: none that TorchScript alone knows, none with `out=`."""
    found = packet(name)
    ops = [getattr(found, variant) for variant in found.overloads()] if found else []
    return [
        op
        for op in ops
        if not any(argument.is_out for argument in op._schema.arguments)
        and (op.namespace != "aten" or op._defined_in_python or _is_dispatched(op))
    ] or ops


def _is_dispatched(op: OpOverload) -> bool:
    return bool(torch._C._dispatch_has_kernel(op.name()))


@functools.cache
def overload(name: str, variant: str) -> OpOverload:
    op: OpOverload = getattr(packet(name), variant)
    return op


@functools.cache
def is_composite(op: OpOverload) -> bool:
    """Whether the op is only a spelling of others, which decomposition replaces it by."""
    return _is_dispatched(op) and op.has_kernel_for_dispatch_key(
        torch._C.DispatchKey.CompositeImplicitAutograd
    )


@functools.cache
def parameters(op: OpOverload) -> tuple[Parameter, ...]:
    found = []
    for argument in op._schema.arguments:
        kind = str(argument.real_type)
        default: Any = argument.default_value if argument.has_default_value() else REQUIRED
        if isinstance(default, list):
            default = tuple(default)
        if "ScalarType" in kind and isinstance(default, int):
            default = _dtype_of(default)
        if "MemoryFormat" in kind and isinstance(default, int):
            default = _MEMORY_FORMATS[default]
        is_axis = bool(_AXIS_NAME.fullmatch(argument.name)) and "int" in kind.lower()
        traits = "Tensor" in kind, is_axis, "List" in kind
        found.append(Parameter(argument.name, default, argument.kwarg_only, *traits))
    return tuple(found)


def _dtype_of(code: Any) -> DType:
    """A schema gives a default dtype as torch's number for it, which only its ops take."""
    with for_real():
        return DTYPES[torch.ops.aten.empty.memory_format([0], dtype=code, device="meta").dtype]


@functools.cache
def kinds(op: OpOverload) -> dict[str, str]:
    """Each argument's type as the schema spells it, such as "Optional[List[int]]"."""
    return {argument.name: str(argument.real_type) for argument in op._schema.arguments}


def bind(
    parameters: Sequence[Parameter], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any] | None:
    """Every argument by name, defaults filled in; `None` if the call does not fit."""
    if len(args) > len(parameters):
        return None
    arguments = dict(zip(map(_NAME, parameters), args))  # noqa: B905 (a keyword is slow)
    for parameter in parameters[len(args) :]:
        if (value := kwargs.get(parameter.name, parameter.default)) is REQUIRED:
            return None
        arguments[parameter.name] = value
    return arguments if not kwargs or kwargs.keys() <= set([*arguments][len(args) :]) else None


def unbind(op: OpOverload, arguments: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call as export would write it: by position where it can be, less trailing defaults."""
    args, kwargs = [], {}
    needed = 0
    kind_of = kinds(op)
    for name, default, keyword_only, *_ in parameters(op):
        value = arguments.get(name, default)
        is_default = type(value) is type(default) and (
            value is None or repr(value) == repr(default)
        )
        value = _for_torch(value, "ScalarType" in kind_of[name])
        if not keyword_only:
            args.append(value)
            needed = needed if is_default else len(args)
        elif not is_default:
            kwargs[name] = value
    return tuple(args[:needed]), kwargs


def _for_torch(value: Any, is_dtype: bool) -> Any:
    if is_dtype and isinstance(value, str):
        return TORCH_DTYPES.get(value, value)
    return list(value) if isinstance(value, tuple) else value
