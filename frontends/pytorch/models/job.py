"""What every kind of model is given, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch import fx, nn

from rewrite_engine.errors import OptionError
from rewrite_engine.pipeline import Pipeline

from ..ops.calls import Annotated
from .rewriting import Rewritten

T = TypeVar("T")
Orders = dict[int, tuple[int, ...]]


class Inputs(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Job:
    pipeline: Pipeline
    examples: Inputs | None = None
    fold_constants: bool = True
    free_inputs: Sequence[int] = ()
    free_outputs: Sequence[int] = ()
    exact_strides: bool = False
    hides_views: bool = False
    is_guarded: bool = False
    shares_buffers: bool = False
    """Whether the model is one of several methods, of which another may write its buffers."""


def shared_buffers(graph: Annotated, job: Job) -> set[fx.Node]:
    """Less a batch norm's statistics, which only a rule that is asked for folds."""
    stored = graph.stored.items() if job.shares_buffers else ()
    buffers = {node for node, tensor in stored if not isinstance(tensor, nn.Parameter)}
    return {node for node in buffers - graph.literals if not _is_statistic(node, graph)}


def _is_statistic(buffer: fx.Node, graph: Annotated) -> bool:
    calls = [graph.calls.get(user) for user in buffer.users]
    return all(c and buffer in map(c.arguments.get, ("running_mean", "running_var")) for c in calls)


class Outcome(NamedTuple):
    model: Any
    rewritten: Rewritten
    input_orders: Orders
    output_orders: Orders


def as_inputs(example_inputs: Any) -> Inputs | None:
    """A tuple or list is the positional arguments, a dict the keyword ones; else it is the one."""
    if example_inputs is None or isinstance(example_inputs, Inputs):
        return example_inputs
    if isinstance(example_inputs, dict):
        return Inputs((), dict(example_inputs))
    is_several = type(example_inputs) in (tuple, list)
    return Inputs(tuple(example_inputs) if is_several else (example_inputs,), {})


def chosen(items: Sequence[T], positions: Sequence[int], what: str) -> dict[int, T]:
    for position in positions:
        if type(position) is not int or not 0 <= position < len(items):
            count = len(items)
            raise OptionError(f"free_{what}s has {position!r}, but the model has {count} {what}s")
    return {position: items[position] for position in positions}
