"""The arguments that a function was traced with, and the check of a call against them."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from rewrite_engine.errors import ModelError

from .tensors import TensorType
from .trees import Outline, build, difference, leaves, outline_of


@dataclass(frozen=True)
class Arguments:
    """The outline of each argument, by name. An item of `*args` is named `args[0]` and so on."""

    signature: inspect.Signature
    positional: dict[str, Outline]
    keyword: dict[str, Outline]

    @classmethod
    def of(
        cls, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple["Arguments", list[Any]]:
        """Describe a call of `fn`, and list its tensors and stand-ins."""
        signature = _signature(fn)
        positional, keyword = _by_name(_bind(signature, args, kwargs))
        tensors: list[Any] = []
        arguments = cls(
            signature,
            {name: outline_of(value, tensors) for name, value in positional.items()},
            {name: outline_of(value, tensors) for name, value in keyword.items()},
        )
        return arguments, tensors

    @property
    def outlines(self) -> dict[str, Outline]:
        return self.positional | self.keyword

    def tensor_paths(self) -> list[str]:
        """How the function reaches each of its tensors, such as `batch['image']`."""
        return [
            path
            for name, outline in self.outlines.items()
            for path, leaf in leaves(outline, name)
            if isinstance(leaf, TensorType)
        ]

    def build(self, tensors: Iterator[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments again, around other tensors."""
        args = [build(outline, tensors) for outline in self.positional.values()]
        return args, {name: build(outline, tensors) for name, outline in self.keyword.items()}

    def tensors_of_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The tensors of a call, in the traced order. Refuses a call that does not fit."""
        bound = _bind(self.signature, args, kwargs)
        bound.apply_defaults()
        positional, keyword = _by_name(bound)
        given = positional | keyword
        tensors: list[Any] = []
        for name, outline in self.outlines.items():
            if name not in given:
                raise ModelError(f"argument {name} was traced, but is missing")
            _require_outline(outline, given.pop(name), name, tensors)
        for name, value in given.items():
            self._require_default(name, value)
        return tensors

    def _require_default(self, name: str, value: Any) -> None:
        parameter = self.signature.parameters.get(name)
        if parameter is None or parameter.default is parameter.empty:
            raise ModelError(f"argument {name} is given, but was not traced")
        captured: list[Any] = []
        found: list[Any] = []
        _require_outline(outline_of(parameter.default, captured), value, name, found)
        if any(old is not new for old, new in zip(captured, found, strict=True)):
            raise ModelError(
                f"argument {name} was traced with its default, whose tensors are captured; "
                "give it to trace() to make it an input"
            )

    def match(self, other: "Arguments") -> bool:
        """Whether the outlines agree. The names of positional arguments do not count."""
        if len(self.positional) != len(other.positional):
            return False
        if list(self.keyword) != list(other.keyword):
            return False
        pairs = zip(self.outlines.values(), other.outlines.values(), strict=True)
        return not any(difference(ours, theirs, "") for ours, theirs in pairs)


def _require_outline(outline: Outline, value: Any, name: str, tensors: list[Any]) -> None:
    if message := difference(outline, outline_of(value, tensors), name):
        raise ModelError(f"argument {message}; trace the function again for these arguments")


def _signature(fn: Callable[..., Any]) -> inspect.Signature:
    target = fn.forward if isinstance(fn, torch.nn.Module) else fn
    try:
        # A decorator may take other arguments than the function it wraps.
        return inspect.signature(target, follow_wrapped=False)
    except (TypeError, ValueError):  # Built-ins such as torch.add have none.
        return inspect.signature(lambda *args, **kwargs: None)


def _bind(
    signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> inspect.BoundArguments:
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ModelError(f"the arguments do not fit the function: {error}") from None


def _by_name(bound: inspect.BoundArguments) -> tuple[dict[str, Any], dict[str, Any]]:
    names: list[str] = []
    for name, value in bound.arguments.items():
        if bound.signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL:
            names.extend(f"{name}[{position}]" for position in range(len(value)))
        else:
            names.append(name)
    positional = dict(zip(names, bound.args, strict=False))
    for name in positional.keys() & bound.kwargs.keys():
        raise ModelError(f"{name} names both a positional and a keyword argument; rename one")
    return positional, bound.kwargs
