"""What the pipeline asks of a frontend, which stands between one kind of model and the engine."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from rewrite_engine.checker.certificate import Certificate, Claims
from rewrite_engine.ir.dialect import Dialect
from rewrite_engine.ir.terms import Graph
from rewrite_engine.language.rule import RuleSet
from rewrite_engine.report.summary import Report

Orders = dict[int, tuple[int, ...]]
"""For each freed input or output, by position, the order that its axes now have."""
Phase = Callable[[str], AbstractContextManager[None]]
"""Counts the time of a block towards the report's phase of that name."""


class Options(NamedTuple):
    """Those of `optimize` that only a frontend can act on."""

    example_inputs: Any = None
    fold_constants: bool = True
    free_inputs: Sequence[int] = ()
    free_outputs: Sequence[int] = ()
    is_frozen: bool = False
    """Whether only values count, and no weight will train."""


class Outcome(NamedTuple):
    model: Any
    input_orders: Orders
    output_orders: Orders


class Lowered(Protocol):
    """A graph in the engine's terms. The methods take a node's `origin`."""

    @property
    def graph(self) -> Graph: ...

    @property
    def dialect(self) -> Dialect: ...

    def name(self, origin: int) -> str: ...

    def describe(self, origin: int) -> str:
        """The node as a message names it."""

    def source_line(self, origin: int) -> str:
        """The user's code that made the node; empty if that is not known."""

    def surface(self) -> Hashable:
        """What the graph does not say of the outputs. `None` if one is a change of state."""


class Part(Protocol):
    """One graph of a model: its own, or the body of a branch or a loop."""

    @property
    def lowered(self) -> Lowered:
        """What `lower` gave last."""

    @property
    def graph(self) -> Graph:
        """What `emit` wrote last."""

    def lower(self, rules: RuleSet) -> Lowered: ...

    def emit(self, graph: Graph, cost_before: float, cost_after: float) -> bool:
        """Writes `graph` in the model's IR. False if equal values are not enough there.

        The next `lower` then holds the nodes at fault as they are, and in the end all of them.
        """

    def hold(self, reason: str) -> None:
        """Has `lower` and `emit` keep every node as it is."""

    def count(self, report: Report) -> None:
        """Adds the figures of the graph that was read and of the one that was written."""


Claiming = Callable[[Part, Mapping[int, str]], Claims]
"""What the engine claims of a part, given the names of the nodes that `emit` wrote by position."""


class Frontend(Protocol):
    """One model on its way through the pipeline."""

    def __init__(self, model: Any, options: Options) -> None: ...

    @staticmethod
    def dialect(rules: RuleSet) -> Dialect:
        """The IR's ops, against which rules are checked as they load."""

    @staticmethod
    def traits(model: Any) -> Collection[str]:
        """What an `include` may ask of the model."""

    @property
    def parts(self) -> Sequence[Part]: ...

    def opened(self, phase: Phase) -> AbstractContextManager[None]:
        """Reads the model's `parts`. They are rewritten and assembled within the block."""

    def assemble(self) -> Outcome:
        """A new model of the emitted parts."""

    @property
    def is_changed(self) -> bool:
        """Whether the new model differs in more than names."""

    @property
    def exported(self) -> tuple[Any, Any] | None:
        """The model that was read and the new one, if they are of a kind for a device's tools."""

    def verify(self, outcome: Outcome, report: Report) -> None:
        """Runs both models, and raises `VerificationError` if they differ."""

    def certify(self, outcome: Outcome, claiming: Claiming, model: Any = None) -> Certificate:
        """Has the checker read both models. It raises `VerificationError` unless they agree.

        Without a `model`, nothing has touched either since `assemble`.
        """
