"""The bytes that an FX graph writes only to move them. The rule files say which ops those are."""

import functools
import math
import operator
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import fx

from rewrite_engine.ir.terms import Graph
from rewrite_engine.language.rule import RuleSet

from ..lower.lowering import Lowered
from ..ops import fakes, schemas, spelling
from ..ops.calls import Described

_LEAVES = ("placeholder", "get_attr")


def permutes(graph: Graph) -> dict[int, int]:
    """The bytes of each permute that depends on an input, by position."""
    nodes = enumerate(graph.nodes)
    return {i: n.type.nbytes for i, n in nodes if n.op.name == "permute" and not n.type.constant}


class Meter:
    def __init__(self, graph: Described, lowered: Lowered) -> None:
        """`graph` is the one that was lowered, or one that is written for it."""
        self.values, self.calls = graph.values, graph.calls
        self.lowered, self.hints = lowered, lowered.annotated.hints
        self.movers = _members(lowered.dialect.rules, "moves_data")
        self.may_be_idle = _members(lowered.dialect.rules, "moves_unless_idle")
        names = {id(op): _meaning(schemas.name_of(op))[0] for op in lowered.annotated.by_op}
        self._computing = {op for op, name in names.items() if name not in self.movers}

    def total(
        self, nodes: Iterable[fx.Node], graph: Graph, places: Iterable[tuple[int, fx.Node]]
    ) -> int:
        """Of the `nodes` that depend on the caller's data. `places` gives their positions."""
        # That comes in at the inputs, and in memory that is written.
        sources, written = self.lowered.sources, self.lowered.effects.written
        live = {
            node
            for index, node in places
            if not (own := graph.nodes[index]).type.constant
            if node.op in _LEAVES or (written and sources[own.origin] in written)
        }
        total, calls = 0, self.calls
        for node in nodes:
            if not live.isdisjoint(node._input_nodes) or node in live:
                live.add(node)
                if (call := calls.get(node)) is None or id(call.op) not in self._computing:
                    total += self.moved(node, self.movers)
        return total

    def moved(self, node: fx.Node, among: Collection[str]) -> int:
        """What the node writes, if it only moves data and rule files have its op `among` these."""
        call = self.calls.get(node)
        spelled = schemas.name_of(call.op) if call else _python_name(node, self.values)
        name, may_be_operand = _meaning(spelled)
        if name not in among:
            return 0
        result = self.values.get(node)
        if isinstance(result, torch.Tensor):
            for operand in map(self.values.get, node._input_nodes):
                if isinstance(operand, torch.Tensor):
                    break
            else:
                return 0
            if (
                name == "view"
                and not operand._has_symbolic_sizes_strides
                and operand.is_contiguous()
            ):
                return 0
            if name in ("_to_copy", "view") and result.dtype != operand.dtype:
                return 0
            may_be_operand = may_be_operand and not (call and call.arguments.get("copy"))
            if (may_be_operand or name in self.may_be_idle) and self._is_in_place(operand, result):
                return 0
        return self._nbytes(result)

    def _is_in_place(self, operand: torch.Tensor, result: torch.Tensor) -> bool:
        """Told from strides, since fake values do not share memory as the real ones will."""
        if operand.layout != torch.strided or result.layout != torch.strided:
            return True
        if self._nbytes(operand) != self._nbytes(result) or operand.device != result.device:
            return False
        if self._shape(operand) == self._shape(result):
            return fakes.same_layout(operand, result)
        # A reshape that has to copy gives a contiguous tensor.
        return fakes.is_contiguous(operand) or not fakes.is_contiguous(result)

    def _nbytes(self, value: Any) -> int:
        if not isinstance(value, torch.Tensor):
            return sum(map(self._nbytes, value)) if isinstance(value, list | tuple) else 0
        if value.is_nested:
            return 0
        if not value._has_symbolic_sizes_strides:
            return value.numel() * value.dtype.itemsize
        return math.prod(self._shape(value)) * value.dtype.itemsize

    def _shape(self, tensor: torch.Tensor) -> list[int]:
        return [size if type(size) is int else self._example(size) for size in tensor.shape]

    def _example(self, size: Any) -> int:
        known = size.node.expr.xreplace(self.hints)
        return int(size.node.hint or 0) if getattr(known, "free_symbols", None) else int(known)


def _members(rules: RuleSet, family: str) -> set[str]:
    """By name alone: an op that is opaque to rules has no term to ask about."""
    names = [family]
    for name in names:
        names += rules.families.get(name, ())
    return set(names)


@functools.lru_cache(maxsize=4096)
def _meaning(spelled: str) -> tuple[str, bool]:
    """The op's name in rule files, and whether it is a copy that is made only where needed."""
    plain = spelling.plain_name(spelled.removesuffix("_"))
    name = spelling.RESPELLED.get(plain, plain)
    may_copy = name != plain and name in ("clone", "_to_copy")
    return name, may_copy and any(
        result.alias_info for op in schemas.overloads(plain) for result in op._schema.returns
    )


def _python_name(node: fx.Node, values: Mapping[fx.Node, Any]) -> str:
    """For a call of torch's own that is not one ATen op, such as `x[1:, ::2]`."""
    if node.target is operator.getitem:
        whole, key = node.args
        if not isinstance(whole, fx.Node) or not torch.is_tensor(values.get(whole)):
            return ""
        gathers = any(
            isinstance(part, list)
            or (isinstance(part, fx.Node) and torch.is_tensor(values.get(part)))
            for part in (key if isinstance(key, tuple) else (key,))
        )
        return "index" if gathers else "slice"
    if node.op == "call_method":
        return str(node.target)
    home = getattr(node.target, "__module__", None) or ""
    return getattr(node.target, "__name__", "") if home.partition(".")[0] == "torch" else ""
