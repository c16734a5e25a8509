"""A user's function as one op of a graph."""

import functools
import inspect
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

import torch
from torch.utils import _pytree as pytree

from rewrite_engine.errors import ModelError

from .tensors import TensorSpec, TensorType

P = ParamSpec("P")
R = TypeVar("R")

_QUALIFIED_NAME = re.compile(r"[A-Za-z_]\w*::[A-Za-z_]\w*", re.ASCII)
_definitions: Counter[str] = Counter()


@overload
def primitive(
    fn: Callable[P, R], /, *, shape: Callable[..., Any] | None = None, name: str | None = None
) -> Callable[P, R]: ...
@overload
def primitive(
    *, shape: Callable[..., Any] | None = None, name: str | None = None
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def primitive(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    shape: Callable[..., Any] | None = None,
    name: str | None = None,
) -> Any:
    """Mark a function as a primitive: recorded whole if it has a `shape`, else traced through.

    Args:
        fn: A function that leaves its arguments unchanged. Annotate each parameter that is
            no tensor and has no default, and the result if it is not one tensor.
        shape: Takes `fn`'s arguments, with a `TensorSpec` for each tensor, and returns a
            `TensorSpec` for each result.
        name: The op's name in rules, as "namespace::op". By default, "primitives::" and
            the function's name.
    """
    if fn is None:
        return functools.partial(primitive, shape=shape, name=name)
    if not callable(fn):
        raise ModelError(f"primitive() needs a function, not {fn!r}; give a name as name=")
    if shape is None:
        if name is not None:
            raise ModelError(f"primitive {name!r} needs a shape function to be recorded by name")
        return fn
    if not callable(shape):
        raise ModelError(f"a primitive's shape must be a function, not {shape!r}")
    op = _define_op(fn, shape, name or f"primitives::{getattr(fn, '__name__', '')}")

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    call.__signature__ = inspect.signature(fn)  # type: ignore[attr-defined]
    return call


def _define_op(fn: Callable[..., Any], shape: Callable[..., Any], name: str) -> Callable[..., Any]:
    _check_name(name)

    def promised(*args: Any, **kwargs: Any) -> Any:
        # The dispatcher drops arguments that equal their defaults, which `shape` may not repeat.
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = pytree.tree_map_only(torch.Tensor, _spec, (bound.args, bound.kwargs))
        specs = shape(*args, **kwargs)
        if not all(isinstance(spec, TensorSpec) for spec in pytree.tree_leaves(specs)):
            raise ModelError(f"the shape function of {name} must return TensorSpecs, not {specs!r}")
        return specs

    def fake(*args: Any, **kwargs: Any) -> Any:
        return pytree.tree_map(
            lambda spec: torch.empty(spec.shape, dtype=spec.dtype, device=spec.device),
            promised(*args, **kwargs),
        )

    def run(*args: Any, **kwargs: Any) -> Any:
        result = fn(*args, **kwargs)
        expected, found = _types(promised(*args, **kwargs)), _types(result)
        if expected != found:
            raise ModelError(f"{name} returned {found}, but its shape function says {expected}")
        # An op's results must be its own, and laid out as the fake ones are.
        return pytree.tree_map(lambda t: t.clone(memory_format=torch.contiguous_format), result)

    # Defining a name again adds an overload, so that earlier graphs keep their meaning.
    overload_name = f".v{_definitions[name] + 1}" if _definitions[name] else ""
    try:
        signature = _annotated_signature(fn)
        run.__signature__ = signature  # type: ignore[attr-defined]
        op = torch.library.custom_op(name + overload_name, run, mutates_args=())
    except (NameError, RuntimeError, TypeError, ValueError) as error:
        raise ModelError(f"cannot make an op of {name}: {error}") from error
    op.register_fake(fake)
    _definitions[name] += 1
    return op


def _check_name(name: str) -> None:
    if not isinstance(name, str) or not _QUALIFIED_NAME.fullmatch(name):
        raise ModelError(f"{name!r} cannot name an op; give the primitive name='namespace::op'")
    if not _definitions[name] and torch._C._jit_get_schemas_for_operator(name):
        raise ModelError(f"the op {name} already exists; give the primitive another name")


def _annotated_signature(fn: Callable[..., Any]) -> inspect.Signature:
    """`fn`'s signature, where what has no annotation is a tensor or of its default's type."""

    def annotated(parameter: inspect.Parameter) -> inspect.Parameter:
        if parameter.annotation is not parameter.empty:
            return parameter
        if parameter.default is parameter.empty:
            return parameter.replace(annotation=torch.Tensor)
        if parameter.default is None:
            return parameter.replace(annotation=torch.Tensor | None)
        return parameter.replace(annotation=type(parameter.default))

    signature = inspect.signature(fn, eval_str=True)
    if signature.return_annotation is signature.empty:
        signature = signature.replace(return_annotation=torch.Tensor)
    return signature.replace(parameters=[annotated(p) for p in signature.parameters.values()])


def _spec(tensor: torch.Tensor) -> TensorSpec:
    return TensorSpec(tensor.shape, tensor.dtype, tensor.device)


def _types(results: Any) -> str:
    return ", ".join(
        str(TensorType.of(leaf)) if isinstance(leaf, torch.Tensor | TensorSpec) else repr(leaf)
        for leaf in pytree.tree_leaves(results)
    )
