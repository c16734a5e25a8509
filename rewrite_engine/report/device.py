"""A graph in a target's terms: its cost there, its memory, and what falls off the device."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from rewrite_engine.extract.costs import CostModel
from rewrite_engine.extract.orders import delegate_orders
from rewrite_engine.ir.terms import Graph, Node, Signature, Type, Value, unary_op
from rewrite_engine.layouts.permutations import permuted


@dataclass(frozen=True)
class OffDevice:
    op: str
    reason: str
    count: int


@dataclass(frozen=True)
class DeviceFigures:
    cost: float = 0.0
    """In the target's unit."""
    peak_memory: int = 0
    """Bytes of activations that are alive at once."""
    partitions: int = 0
    off_device: tuple[OffDevice, ...] = ()
    added_transposes: int = 0
    """Those that a delegate puts around its channels-last kernels."""

    @property
    def ops_off_device(self) -> int:
        return sum(entry.count for entry in self.off_device)

    def __add__(self, other: "DeviceFigures") -> "DeviceFigures":
        """Of two graphs that run one after the other."""
        entries = self.off_device + other.off_device
        return DeviceFigures(
            self.cost + other.cost,
            max(self.peak_memory, other.peak_memory),
            self.partitions + other.partitions,
            tallied((e.op, e.reason) for e in entries for _ in range(e.count)),
            self.added_transposes + other.added_transposes,
        )


@dataclass(frozen=True)
class Verdict:
    """What the target's judge made of one rewritten model."""

    is_kept: bool
    grounds: str

    def __str__(self) -> str:
        return f"the rewrite {'stands' if self.is_kept else 'was undone'}: {self.grounds}"


@dataclass(frozen=True)
class TargetReport:
    name: str
    unit: str
    source: str = "the target's rule file"
    """Whose estimates the cost and the memory are."""
    before: DeviceFigures = DeviceFigures()
    after: DeviceFigures = DeviceFigures()
    verdicts: tuple[Verdict, ...] = ()

    def __add__(self, other: "TargetReport") -> "TargetReport":
        """Costs on two devices do not add up, so of those the first is kept."""
        if self.name != other.name:
            return self
        before, after = self.before + other.before, self.after + other.after
        verdicts = self.verdicts + other.verdicts
        return dataclasses.replace(self, before=before, after=after, verdicts=verdicts)

    def figures(self) -> list[tuple[str, float, float]]:
        fields = ["peak_memory", "partitions", "ops_off_device"]
        if self.before.added_transposes or self.after.added_transposes:
            fields.append("added_transposes")
        names = {"cost": self.unit} | {name: name.replace("_", " ") for name in fields}
        return [(n, getattr(self.before, f), getattr(self.after, f)) for f, n in names.items()]

    def reasons(self) -> list[str]:
        fallen = [f"{e.count} x {e.op} off the device: {e.reason}" for e in self.after.off_device]
        return [*fallen, *map(str, self.verdicts)]

    def lines(self) -> list[str]:
        rows = [
            f"{name:16}{before:>16,.0f}{after:>16,.0f}" for name, before, after in self.figures()
        ]
        return [f"on {self.name}, by {self.source}", *rows, *self.reasons()]


def tallied(reasons: Iterable[tuple[str, str]]) -> tuple[OffDevice, ...]:
    """Of pairs of an op's name and why it fell off. The most frequent come first."""
    return tuple([OffDevice(*pair, count) for pair, count in Counter(reasons).most_common()])


def survey(like: TargetReport, before: Graph, after: Graph, cost: CostModel) -> TargetReport:
    return dataclasses.replace(like, before=_figures(before, cost), after=_figures(after, cost))


def with_held_ops(last: TargetReport, first: TargetReport) -> TargetReport:
    """The survey of a last attempt, in which held ops are opaque, mended by that of the first."""
    if last.before == last.after:
        return dataclasses.replace(first, after=first.before)
    held = first.before.cost - last.before.cost if first.before.cost < math.inf else 0.0
    after = dataclasses.replace(last.after, cost=last.after.cost + held)
    return dataclasses.replace(first, after=after)


def _figures(graph: Graph, cost: CostModel) -> DeviceFigures:
    signatures = {i: graph.signature(node) for i, node in enumerate(graph.nodes) if _runs(node)}
    reasons = {index: cost.refusal(signature) for index, signature in signatures.items()}
    costs = {index: cost(signature) for index, signature in signatures.items()}
    partitions = _partitions(graph, reasons)
    added = delegate_orders(graph, cost.context, partitions).transposed
    return DeviceFigures(
        math.fsum([*costs.values(), *[cost(_transpose(graph.nodes[i].type)) for i in added]]),
        _peak_memory(graph, {i for i, price in costs.items() if not price}),
        len(set(partitions.values())),
        tallied((graph.nodes[index].op.name, why) for index, why in reasons.items() if why),
        len(added),
    )


def _transpose(type: Type) -> Signature:
    """The one that puts a value's channels last."""
    image = Value((type.items or [type])[0]._replace(sealed=False))
    op = unary_op("permute", "dims", order := (0, *range(2, image.rank), 1)[: image.rank])
    return Signature(op, (image.type,), image.type.with_shape(permuted(image.shape, order)))


def _runs(node: Node) -> bool:
    is_data = bool(node.type.dtype or node.type.items) and not node.type.constant
    return is_data and bool(node.inputs) and node.op.name not in ("getitem", "free_output")


def _partitions(graph: Graph, reasons: dict[int, str]) -> dict[int, int]:
    """For each op on the device, the earliest partition that has its operands."""
    stages: list[int] = []
    for index, node in enumerate(graph.nodes):
        # Even stages are off the device, and odd ones on it.
        stage = max([stages[operand] for operand in node.inputs], default=0)
        stages.append(stage + (index in reasons and stage % 2 == bool(reasons[index])))
    return {index: stage for index, stage in enumerate(stages) if stage % 2}


def _peak_memory(graph: Graph, free: set[int]) -> int:
    """With nodes run in their order. One that costs nothing lives in its operand's memory."""
    homes: list[int] = []
    last_read: dict[int, int] = {}
    for index, node in enumerate(graph.nodes):
        is_alias = node.inputs and (index in free or node.op.name == "getitem")
        homes.append(homes[node.inputs[0]] if is_alias else index)
        last_read |= {homes[other]: index for other in (index, *node.inputs)}
    last_read |= {homes[output]: len(homes) - 1 for output in graph.outputs}
    changes = [0] * (len(homes) + 1)
    for home, last in last_read.items():
        if not ((type := graph.nodes[home].type).constant or type.sealed):
            changes[home] += type.nbytes
            changes[last + 1] -= type.nbytes
    return max(itertools.accumulate(changes))
