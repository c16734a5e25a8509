"""The outline of a pytree: its containers, its immediates and the types of its tensors."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from .tensors import TensorSpec, TensorType


@dataclass(frozen=True, eq=False)
class Immediate:
    """A leaf that is no tensor. Tracing fixes its value."""

    value: Any


@dataclass(frozen=True, eq=False)
class Container:
    """One level of a pytree. Each label is how Python reaches a child, such as `['key']`."""

    spec: pytree.TreeSpec
    labels: tuple[str, ...]
    children: tuple["Outline", ...]


Outline = TensorType | Immediate | Container


def outline_of(value: Any, tensors: list[Any]) -> Outline:
    """Describe `value`, and append its tensors and stand-ins to `tensors`."""
    if isinstance(value, torch.Tensor | TensorSpec):
        tensors.append(value)
        return TensorType.of(value)
    children, spec = pytree.tree_flatten(value, is_leaf=lambda part: part is not value)
    if spec.is_leaf():
        return Immediate(_snapshot(value))
    outlines = tuple(outline_of(child, tensors) for child in children)
    return Container(spec, _labels(value, len(children)), outlines)


def _labels(container: Any, count: int) -> tuple[str, ...]:
    try:
        keyed, _ = pytree.tree_flatten_with_path(container, lambda part: part is not container)
    except ValueError:  # The container was registered without names for its children.
        return tuple(f"[{position}]" for position in range(count))
    return tuple(pytree.keystr(path) for path, _ in keyed)


def _snapshot(value: Any) -> Any:
    """Copy mutable data, so that a later change to it is seen as another immediate."""
    is_data = isinstance(value, set | bytearray | np.ndarray) or (
        is_dataclass(value) and not callable(value) and not any(True for _ in tensors_in(value))
    )
    if not is_data:
        return value
    snapshot = copy.copy(value)
    return snapshot if same_immediate(snapshot, value) else value


def build(outline: Outline, tensors: Iterator[Any]) -> Any:
    """A value of this outline, with the next of `tensors` in the place of each tensor."""
    if isinstance(outline, TensorType):
        return next(tensors)
    if isinstance(outline, Immediate):
        return _snapshot(outline.value)
    return outline.spec.unflatten([build(child, tensors) for child in outline.children])


def leaves(outline: Outline, path: str) -> Iterator[tuple[str, TensorType | Immediate]]:
    """Each leaf in order, with the expression that reaches it from `path`."""
    if isinstance(outline, Container):
        for label, child in zip(outline.labels, outline.children, strict=True):
            yield from leaves(child, path + label)
    else:
        yield path, outline


def difference(expected: Outline, found: Outline, path: str) -> str | None:
    """Say where two outlines first differ, or return `None` if they do not."""
    if isinstance(expected, Container) and isinstance(found, Container):
        if _same_container(expected, found):
            for label, *pair in zip(
                expected.labels, expected.children, found.children, strict=True
            ):
                if message := difference(pair[0], pair[1], path + label):
                    return message
            return None
    elif isinstance(expected, Immediate) and isinstance(found, Immediate):
        if same_immediate(expected.value, found.value):
            return None
    elif expected == found:
        return None
    return f"{path} was traced as {_summary(expected)}, but is {_summary(found)}"


def _same_container(left: Container, right: Container) -> bool:
    return (
        left.spec.type is right.spec.type
        and len(left.children) == len(right.children)
        and same_immediate(left.spec.context, right.spec.context)
    )


def _summary(outline: Outline) -> str:
    if isinstance(outline, TensorType):
        return f"a tensor {outline}"
    if isinstance(outline, Immediate):
        return f"the {type(outline.value).__name__} {outline.value!r}"
    kind, context = outline.spec.type.__name__, outline.spec.context
    size = f"a {kind} of length {len(outline.children)}"
    return size if context is None else f"{size} ({context!r})"


def same_immediate(left: Any, right: Any) -> bool:
    """Equality that a computation cannot see through: 1, 1.0 and True differ, NaN is NaN."""
    if left is right:
        return True
    if type(left) is not type(right):
        return False
    if isinstance(left, np.ndarray | np.generic):
        same_type = (left.shape, left.dtype) == (right.shape, right.dtype)
        return same_type and left.tobytes() == right.tobytes()
    if isinstance(left, float | complex):
        return repr(left) == repr(right)
    if isinstance(left, list | tuple):
        return len(left) == len(right) and all(map(same_immediate, left, right))
    if any(True for _ in tensors_in(left)):
        # Its tensors were captured, so an equal object with other tensors will not do.
        return False
    if is_dataclass(left) and not isinstance(left, type):
        names = [field.name for field in fields(left)]
        return all(same_immediate(getattr(left, n, None), getattr(right, n, None)) for n in names)
    try:
        return bool(left == right)
    except (RuntimeError, TypeError, ValueError):  # It compares element by element.
        return False


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """The tensors that an object holds out of pytree's sight."""
    pending, seen = [value], set()
    while pending:
        part = pending.pop()
        if id(part) in seen or isinstance(part, type | ModuleType):
            continue
        seen.add(id(part))
        if isinstance(part, torch.Tensor):
            yield part
        elif isinstance(part, dict):
            pending.extend(part.values())
        elif isinstance(part, list | tuple | set | frozenset):
            pending.extend(part)
        else:
            pending.extend(getattr(part, "__dict__", {}).values())
            pending.extend(getattr(part, slot, None) for slot in getattr(part, "__slots__", ()))
