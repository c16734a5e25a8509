"""What partitioners take of a program, and what they leave."""

import operator
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.program._fake_program import get_fake_program
from torch import fx
from torch.export import ExportedProgram

from rewrite_engine.report.device import DeviceFigures, tallied

from ..pytorch.ops import schemas, spelling
from ..pytorch.ops.calls import tensors_in


class Delegation(NamedTuple):
    partitions: int
    left: list[fx.Node]
    """The ops that run outside them."""

    def counts(self) -> tuple[int, int]:
        return self.partitions, len(self.left)

    def is_no_worse(self, other: "Delegation") -> bool:
        return all(map(operator.le, self.counts(), other.counts()))

    def is_foreseen(self, estimate: DeviceFigures, stock: "Delegation") -> bool:
        """Whether no kind of op is left more often than in stock, unless the estimate said so."""
        foreseen: Counter[str] = Counter()
        for entry in estimate.off_device:
            foreseen[entry.op] += entry.count
        return self._kinds() <= foreseen | stock._kinds()

    def _kinds(self) -> Counter[str]:
        return Counter(op_name(node) for node in self.left if tensors_in(node.meta.get("val")))

    @property
    def leaves_conversions(self) -> bool:
        return any(op_name(node) in ("permute", "view") for node in self.left)

    def figures(self, reason: Callable[[fx.Node], str]) -> DeviceFigures:
        reasons = tallied((op_name(node), reason(node)) for node in self.left)
        return DeviceFigures(partitions=self.partitions, off_device=reasons)


def op_name(node: fx.Node) -> str:
    op = schemas.unwrap(node.target)
    return spelling.term_name(op) if op else getattr(node.target, "__name__", str(node.target))


def is_quantizing(node: fx.Node) -> bool:
    return op_name(node).startswith("quantized_decomposed::")


def _ops(program: ExportedProgram, taken: Collection[str] = ()) -> list[fx.Node]:
    return [
        node
        for node in program.graph.nodes
        if node.op == "call_function" and node.name not in taken
        if node.target not in (operator.getitem, executorch_call_delegate)
    ]


def predicted(program: ExportedProgram, partitioners: Sequence[Any]) -> Delegation:
    """Each partitioner tags a copy. Where two want a node, the first has it."""
    taken: dict[str, tuple[int, Any]] = {}
    for index, partitioner in enumerate(partitioners):
        result = partitioner(get_fake_program(program))
        for node in _ops(result.tagged_exported_program, taken):
            if (tag := node.meta.get("delegation_tag")) in result.partition_tags:
                taken[node.name] = index, tag
    return Delegation(len(set(taken.values())), _ops(program, taken))


def of_lowered(program: ExportedProgram) -> Delegation:
    calls = program.graph.find_nodes(op="call_function", target=executorch_call_delegate)
    return Delegation(len(calls), _ops(program))
