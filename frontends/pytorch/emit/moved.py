"""The bytes that an FX graph writes only to move them. The rule files say which ops those are."""

import functools
import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import fx

from rewrite_engine.language.rule import RuleSet

from ..ops import fakes, schemas, spelling
from ..ops.calls import Call


class Meter:
    def __init__(self, rules: RuleSet, hints: Mapping[Any, int]) -> None:
        self.hints = hints
        self.movers = _members(rules, "moves_data")
        self.may_be_idle = _members(rules, "moves_unless_idle")

    def moved_bytes(
        self,
        nodes: Iterable[fx.Node],
        inputs: Iterable[fx.Node],
        values: Mapping[fx.Node, Any],
        calls: Mapping[fx.Node, Call],
    ) -> int:
        """Of those of `nodes` that depend on one of `inputs`."""
        total, live = 0, set(inputs)
        for node in nodes:
            if node in live or not live.isdisjoint(node.all_input_nodes):
                live.add(node)
                if self._moves(node, calls.get(node), values):
                    total += self._nbytes(values.get(node))
        return total

    def _moves(self, node: fx.Node, call: Call | None, values: Mapping[fx.Node, Any]) -> bool:
        spelled = schemas.name_of(call.op) if call else _python_name(node, values)
        name, may_be_operand = _meaning(spelled)
        if name not in self.movers:
            return False
        result = values.get(node)
        if not isinstance(result, torch.Tensor):
            return True
        operands = [v for n in node.all_input_nodes if torch.is_tensor(v := values.get(n))]
        if not operands or (name in ("_to_copy", "view") and result.dtype != operands[0].dtype):
            return False
        is_forced = call is not None and call.arguments.get("copy")
        if name in self.may_be_idle or (may_be_operand and not is_forced):
            return not self._is_in_place(operands[0], result)
        return True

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
        if isinstance(value, list | tuple):
            return sum(map(self._nbytes, value))
        if not isinstance(value, torch.Tensor) or value.is_nested:
            return 0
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
