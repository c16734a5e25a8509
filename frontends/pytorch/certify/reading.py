"""The value of each node of an FX graph, in terms of the calls that the ledger has."""

import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor

from rewrite_engine.checker.comparison import Comparison, Side
from rewrite_engine.checker.forms import Form
from rewrite_engine.checker.ledger import Ledger
from rewrite_engine.checker.meanings import MISFITS
from rewrite_engine.checker.tensors import Tensor

from ..ops import schemas
from ..ops.calls import Annotated, map_arg
from .calls import Call, Operand, Site
from .constants import Constants
from .memory import Memory, has_writes
from .plans import ASSERTS, Plan, op_plan, opaque_plan
from .sizes import Sizes

_SIZE_QUERIES = {"size", "dim", "numel", "shape", "ndim", "sym_size", "sym_numel"}
_ON_META = "the checker cannot follow indices that are on the meta device"


class Shared:
    """What the readings of all graphs of both models have in common."""

    def __init__(self, sizes: Sizes) -> None:
        self.ledger, self.sizes = Ledger(), sizes
        self.plans: dict[Hashable, Plan] = {}
        self.outlines: dict[Hashable, bytes] = {}
        """For each type of tensor, something short that no literal is."""
        self.old_sizes: dict[Hashable, Any] = {}
        self.no_effects = self.sizes.fresh(None, "no effects")

    def derive(self, name: Hashable, values: Sequence[Any], like: Any) -> Any:
        tensors = _tensors(list(values))
        form = Form(name, [None] * len(tensors))
        return self.ledger.results(form, tensors, lambda: [self.sizes.fresh(like, "a write")])[0]


class Reading:
    def __init__(
        self, shared: Shared, graph: Annotated, is_old: bool = False, was_run: bool = False
    ) -> None:
        """What is recorded of a new graph's nodes is believed only if it `was_run` just now."""
        self.shared, self.graph, self.is_old, self.was_run = shared, graph, is_old, was_run
        self.values: dict[fx.Node, Any] = {}
        self.side = Side(self.values, operator.attrgetter("all_input_nodes"))
        self.constants = Constants(graph)
        self.memory = Memory(graph, self.values, shared.derive) if has_writes(graph) else None
        alike = {n: seen.alike for n, seen in graph.observed.items() if seen.alike}
        self.calls = graph.calls | alike if alike and not self.memory else graph.calls
        self.now: Callable[[fx.Node], Any] = self.values.__getitem__
        """What a node holds at this point of the graph."""
        if self.memory:
            self.now = self.memory.read
        self.effects: tuple[fx.Node | None, Any] = None, shared.no_effects
        """The last call that draws or has an effect, and a value that depends on them all."""
        self.comparison: Comparison | None = None
        self.planned: list[tuple[Call, Plan]] = []
        """The distinct calls of ops, less those of an operand that a write may have reshaped."""

    def read(self, leaves: Mapping[fx.Node, tuple[Hashable, Any]]) -> None:
        """`leaves` has what each input and weight is to the caller, and its value."""
        values, memory, comparison = self.values, self.memory, self.comparison
        for node in self.graph.nodes:
            if node in leaves:
                key, values[node] = leaves[node]
                # A folded weight may come of a trusted step.
                if comparison and comparison.may_trust:
                    values[node] = comparison.settled(node)
                if memory:
                    memory.add_leaf(node, key)
            elif node.op.startswith("call"):
                values[node], written_as = self._call(node)
                if comparison and comparison.may_trust:
                    values[node] = comparison.settled(node)
                if memory:
                    if self._reads_written(node):
                        self.constants.unknown.add(node)
                    memory.add_call(node, written_as, values[node])

    def _reads_written(self, node: fx.Node) -> bool:
        return any(self.now(source) is not self.values[source] for source in node._input_nodes)

    def _call(self, node: fx.Node) -> tuple[Any, Hashable]:
        graph, shared, now = self.graph, self.shared, self.now
        target, recorded, call = node.target, graph.values.get(node), self.calls.get(node)
        if target is operator.getitem and isinstance(whole := node.args[0], fx.Node):
            items, index = now(whole), node.args[1]
            if type(items) is list and type(index) is int and -len(items) <= index < len(items):
                return items[index], index
        if type(recorded) is not FakeTensor and (size := self._size(node, recorded)) is not None:
            return size, None
        written: Any = node.args, node.kwargs
        if call and call.args is not node.args:
            target, written = call.op, self._with_numbers((call.args, call.kwargs))
        operands: list[Tensor] = []
        outlines = shared.outlines

        def outline(source: fx.Node) -> Any:
            if type(x := now(source)) is not Tensor:
                operands.extend(_tensors(x))
                return _described(x, lambda y: (y.shape, y.source.kind))
            operands.append(x)
            type_ = x.shape, x.source.kind
            return outlines.get(type_) or outlines.setdefault(type_, b"%d" % len(outlines))

        key = target if type(target) is str else id(target), repr(map_arg(written, outline))
        if (plan := shared.plans.get(key)) is None:
            plan = self._plan(node, written, key)
        return self._follow(plan, node, [operands[i] for i in plan.order], recorded), key

    def _plan(self, node: fx.Node, written: Any, key: Hashable) -> Plan:
        graph, count = self.graph, iter(range(1 << 62))

        def operand(x: Tensor) -> Operand:
            return Operand(next(count), x.shape, x.source.kind)

        args, kwargs = map_arg(written, lambda source: _described(self.now(source), operand))
        recorded = _described(self.shared.sizes.fresh(graph.values.get(node), ""), operand)
        if call := self.calls.get(node):
            arguments = schemas.bind(schemas.parameters(call.op), args, kwargs) or {}
            name = schemas.name_of(call.op)
            sees_strides = name.startswith("as_strided")
            is_contiguous = sees_strides and _is_contiguous(graph.values[call.arguments["self"]])
            own = Call(name, arguments, recorded, self.is_old)
            plan = op_plan(call.op, own, is_contiguous)
            if not self._reads_written(node):
                self.planned.append((own, plan))
            if sees_strides:
                return plan
        else:
            name, seen = (
                str(getattr(node.target, "__name__", node.target)),
                graph.observed.get(node),
            )
            has_effect = not seen.is_pure if seen else isinstance(node.target, HigherOrderOperator)
            given = {"kind": node.op, "target": node.target, "args": args, "kwargs": kwargs}
            has_effect = has_effect and not ASSERTS.fullmatch(name)
            plan = opaque_plan(Call(name, given, recorded, self.is_old), has_effect)
        self.shared.plans[key] = plan
        return plan

    def _follow(self, plan: Plan, node: fx.Node, operands: list[Tensor], recorded: Any) -> Any:
        shared = self.shared
        if plan.move and (moved := self._moved(plan, node, operands, recorded)) is not None:
            return moved
        if computed := plan.computed:
            if computed.undone and (found := computed.undone(operands, shared.ledger)):
                return found
            form, operands = computed.form, [operands[x.index] for x in computed.operands]
        else:
            form, operands = plan.opaque, operands + [self.effects[1]] * plan.has_effect
        is_list = isinstance(recorded, list | tuple) and type(recorded) is not Tensor

        def fresh() -> Any:
            if self.comparison:
                self.comparison.note_unmatched(node, plan.excuse)
            made = shared.sizes.fresh(recorded, node.name)
            return made if is_list else [made]

        results = shared.ledger.results(form, operands, fresh)
        value = list(results) if is_list else results[0]
        if plan.has_effect:
            self.effects = node, shared.derive(form.key, operands, None)
        if self.was_run and not self.is_old:
            shared.sizes.identify(recorded, value)
        return value

    def _moved(self, plan: Plan, node: fx.Node, operands: list[Tensor], recorded: Any) -> Any:
        assert plan.move

        def contents(position: int) -> Any:
            given = [n for n in self.calls[node].arguments.values() if isinstance(n, fx.Node)]
            if (tensor := self.constants.indices(given[position])) is None or tensor.is_meta:
                if tensor is not None and self.comparison:
                    self.comparison.note_unmatched(node, _ON_META)
                return None
            return tensor.reshape(-1).long().cpu().numpy()

        try:
            moved = plan.move(operands, Site(self.shared.ledger, node.name, contents))
        except MISFITS:
            return None
        if not plan.is_confirmed or self.memory:
            # Otherwise the move holds for some sizes only, or an op has reshaped its operand.
            shapes = [
                [x.shape for x in _tensors(y)]
                for y in (moved, self.shared.sizes.fresh(recorded, ""))
            ]
            if shapes[0] != shapes[1]:
                return None
            plan.is_confirmed = True
        return moved

    def _size(self, node: fx.Node, recorded: Any) -> Any:
        """What a node gives that only works out a size, or a list of them."""
        items = recorded if isinstance(recorded, tuple) else [recorded]
        if not all(type(item) in (int, torch.SymInt) for item in items):
            return None
        call, sizes = self.calls.get(node), self.shared.sizes
        name = node.args[1] if node.target is getattr else node.target
        is_query = (schemas.name_of(call.op) if call else name) in _SIZE_QUERIES
        args = map_arg((*node.args, *node.kwargs.values()), self.now)
        if not is_query and _tensors(list(args)):
            return None
        key = id(node.target), repr(_described(list(args), lambda x: x.shape))
        if self.is_old or self.was_run:
            numbers = [*map(sizes.number, items)]
            found = self.shared.old_sizes[key] = numbers if items is recorded else numbers[0]
            return found
        try:
            if is_query:
                return args[0].shape[args[1]] if args[1:] else math.prod(args[0].shape)
            return self.shared.old_sizes.get(key) or sizes.applied(node.target, args)
        except MISFITS:
            return None

    def _with_numbers(self, written: Any) -> Any:
        number = self.shared.sizes.number
        return fx.node.map_aggregate(written, lambda n: number(n) if type(n) is torch.SymInt else n)


def _is_contiguous(recorded: Any) -> bool:
    return not recorded._has_symbolic_sizes_strides and bool(recorded.is_contiguous())


def _tensors(value: Any) -> list[Tensor]:
    if type(value) is Tensor:
        return [value]
    return [x for item in value for x in _tensors(item)] if isinstance(value, list | tuple) else []


def _described(value: Any, describe: Callable[[Tensor], Any]) -> Any:
    if type(value) is Tensor:
        return describe(value)
    return [_described(item, describe) for item in value] if type(value) is list else value
