"""What a graph's surroundings allow and need."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from torch import fx, nn

from ..ops.calls import Annotated


@dataclass(frozen=True)
class Boundary:
    updates: Mapping[int, Collection[fx.Node]] = field(default_factory=dict)
    """The outputs from which the caller updates buffers and inputs, each with those."""
    variables: Collection[fx.Node] = ()
    """Weights that something outside the graph may change, so that they are no constants."""
    watched: Collection[fx.Node] = ()
    """Values that must still be computed, and that no rewrite may reach across."""
    free_inputs: Collection[fx.Node] = ()
    free_outputs: Collection[int] = ()
    folds_constants: bool = False
    """Whether the weights' present contents may be counted on."""
    is_frozen: bool = False
    """Whether no weight will train, whatever it says."""
    has_gradients: bool = False
    """Whether an example input requires a gradient."""
    first_input: fx.Node | None = None
    """In an exported program, the placeholder before which a constant of no weight's can go."""
    exact_strides: bool = False
    """Whether every output keeps its strides, and not only a contiguous one."""
    hides_views: bool = False
    """Whether the graph runs in an autograd function, which lets nobody write a view it returns."""
    is_guarded: bool = False
    """Whether the caller sees to it that inputs have the traced strides, and no new unit size."""
    shares_buffers: bool = False
    """Whether the model is one of several methods, of which another may write its buffers."""

    @cached_property
    def changing(self) -> set[fx.Node]:
        return set().union(*self.updates.values())

    def shared_buffers(self, graph: Annotated) -> set[fx.Node]:
        """Less a batch norm's statistics, which only a rule that is asked for folds."""
        stored = graph.stored.items() if self.shares_buffers else ()
        buffers = {node for node, tensor in stored if not isinstance(tensor, nn.Parameter)}
        return {node for node in buffers - graph.literals if not _is_statistic(node, graph)}


def _is_statistic(buffer: fx.Node, graph: Annotated) -> bool:
    calls = [graph.calls.get(user) for user in buffer.users]
    return all(c and buffer in map(c.arguments.get, ("running_mean", "running_var")) for c in calls)
