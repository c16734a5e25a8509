"""Adding nodes to a new FX graph, in the dialect of the old one and with their fake values."""

import functools
import importlib
import operator
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._ops import OpOverload

from rewrite_engine.ir.sizes import Dim, Shape, Size
from rewrite_engine.ir.terms import Op, Type, unary_op, written_as

from ..lower.lowering import Lowered
from ..lower.propagate import run_node
from ..ops import fakes, schemas, spelling
from ..ops.calls import GUARDS, Call, Observed, map_arg
from ..ops.dialect import target_of
from ..ops.fake_memo import FakeMemo
from ..ops.symbols import Source
from .memory import Memory
from .views import Views

aten = torch.ops.aten


class Style(Enum):
    EDGE = auto()
    CORE = auto()
    COMPOSITE = auto()
    """As exported: `reshape` and `contiguous` are to be had."""
    PYTHON = auto()
    """Methods and functions, which may be called with any strides."""


class Objection(NamedTuple):
    """Why a new graph will not do, and sets of old nodes to leave alone, the smallest first."""

    reason: str
    remedies: list[set[fx.Node]]


def _style(lowered: Lowered) -> Style:
    graph = lowered.annotated
    if lowered.is_edge:
        return Style.EDGE
    if graph.observed or any(call.kwargs is not node.kwargs for node, call in graph.calls.items()):
        return Style.PYTHON
    is_composite = any(map(_is_beyond_core, graph.by_op))
    return Style.COMPOSITE if is_composite else Style.CORE


@functools.cache
def _is_beyond_core(op: OpOverload) -> bool:
    gives_tensor = any("Tensor" in str(result.type) for result in op._schema.returns)
    return gives_tensor and schemas.is_composite(op) and torch.Tag.core not in op.tags


class Builder:
    def __init__(self, lowered: Lowered) -> None:
        self.lowered = lowered
        self.dialect = lowered.dialect
        self.style = _style(lowered)
        self.is_edge = self.style is Style.EDGE
        """Every value of an edge graph is contiguous, so no call lacks the strides it needs."""
        self.graph = fx.Graph()
        self.values: dict[fx.Node, Any] = {}
        self.calls: dict[fx.Node, Call] = {}
        self.observed: dict[fx.Node, Observed] = {}
        self.sources: dict[fx.Node, fx.Node] = {}
        """For a new node, the old one that it is a copy of."""
        self.untouched: dict[fx.Node, fx.Node] = {}
        """The same, for those that nothing before them has changed for."""
        self.put_back: dict[fx.Node, fx.Node] = {}
        """Copies that no rule made, each with the old node whose strides or memory it restores."""
        self.objections: list[Objection] = []
        self.strides = lowered.strides.for_copy(self, self.untouched)
        is_guessed = lowered.annotated.sizes_are_guessed
        self.old_memory = Memory(lowered.strides, self._run_on_fakes, is_guessed)
        self.memory = Memory(self.strides, self._run_on_fakes, is_guessed)
        self.views = Views(lowered.strides, self.strides)
        self.inputs: dict[fx.Node, fx.Node] = {}
        """Placeholders, old to new."""
        self.input_orders: dict[fx.Node, tuple[int, ...]] = {}
        self._sizes: dict[Any, fx.Node] = {}
        self._contiguous: dict[fx.Node, fx.Node] = {}
        self._restrided: dict[tuple[fx.Node, fx.Node], fx.Node] = {}
        self._seen = lowered.annotated.by_op.keys()
        # A back end's own ops are not all in the edge dialect's namespace.
        self._targets: dict[OpOverload, Any] = {
            op: nodes[0].target
            for op, nodes in lowered.annotated.by_op.items()
            if self.is_edge and op.namespace != "aten"
        }
        self._written: dict[tuple[Op, int], tuple[fx.Node, fx.Node]] = {}
        """For an op of one operand and a rank, a node that spells it, and that node's operand."""
        self._name_for = functools.cache(self.graph._target_to_str)
        self._memo = FakeMemo(self.dialect)

    def add(
        self, kind: str, target: Any, args: Any, kwargs: Any, value: Any, name: str | None = None
    ) -> fx.Node:
        """`Graph.create_node` in half its time. A `name` is an old node's, and so is legal."""
        graph, names = self.graph, self.graph._graph_namespace
        if name is None or name in names._used_names:
            name = names.create_name(name or self._name_for(target), None)
        else:
            names._used_names.add(name)
            base, _, number = name.rpartition("_")
            if number.isdigit():
                names._base_count[base] = int(number)
        node = fx.Node(graph, name, kind, target, args, kwargs)
        names._obj_to_name[node] = name
        graph._insert(node)
        graph._find_nodes_lookup_table.insert(node)
        graph._len += 1
        self.values[node] = value
        return node

    def copied(self, old: fx.Node, argument: Callable[[fx.Node], Any]) -> fx.Node:
        """The old node on other arguments, with its old fake value."""
        annotated, args, kwargs = self.lowered.annotated, old.args, old.kwargs
        mapped = map_arg(args, argument), kwargs and map_arg(kwargs, argument)
        new = self.add(old.op, old.target, *mapped, annotated.values.get(old), old.name)
        if old.type is not None:
            new.type = old.type
        if call := annotated.calls.get(old):
            # A Python function's own arguments are not those of the op that it comes to.
            given = mapped if call.kwargs is kwargs else map_arg((call.args, call.kwargs), argument)
            self.calls[new] = Call(call.op, *given)
        elif observed := annotated.observed.get(old):
            self.observed[new] = observed
        return new

    def again(
        self, node: fx.Node, old: fx.Node, operand: fx.Node, type: Type, name: str | None = None
    ) -> fx.Node:
        """A new node's call once more, with `operand` in the place of `old`."""

        def argument(given: fx.Node) -> fx.Node:
            return operand if given is old else given

        call = self.calls[node]
        given = map_arg((call.args, call.kwargs), argument)
        is_python = self.style is Style.PYTHON
        args, kwargs = map_arg((node.args, node.kwargs), argument) if is_python else given
        new = self.add(node.op, node.target, args, kwargs, None, name)
        self.calls[new] = Call(call.op, *given)
        self.evaluate(new, type)
        return new

    def replace_operand(self, node: fx.Node, old: fx.Node, operand: fx.Node) -> None:
        node.replace_input_with(old, operand)
        if call := self.calls.get(node):
            given = map_arg((call.args, call.kwargs), lambda n: operand if n is old else n)
            self.calls[node] = Call(call.op, *given)

    def object(self, reason: str, *remedies: Iterable[fx.Node]) -> None:
        calls = [{node for node in nodes if node.op.startswith("call")} for nodes in remedies]
        self.objections.append(Objection(reason, calls))

    def run(self, node: fx.Node, operands: Mapping[fx.Node, Any]) -> Any:
        """What an old or a new node gives on these fakes."""
        args, kwargs = map_arg((node.args, node.kwargs), operands.__getitem__)
        with fakes.faking(self.dialect.mode), fakes.quiet():
            return run_node(self.lowered.annotated.module, node, args, kwargs, self.dialect.mode)

    def _run_on_fakes(self, node: fx.Node) -> Any:
        values = self.values if node.graph is self.graph else self.lowered.annotated.values
        with torch.no_grad():
            return self.run(node, values)

    def evaluate(self, node: fx.Node, type: Type) -> None:
        """Works out the node's fake value, which has this type."""
        if self.is_edge and (type.dtype or type.items):
            self.values[node] = self.dialect.fake(type)
            return
        if node.target == GUARDS:
            return
        args, kwargs = map_arg((node.args, node.kwargs), self.values.__getitem__)
        run = functools.partial(self._run_on_fakes, node)
        self.values[node] = self._memo.result(node.target, args, kwargs, run)

    def call(
        self, op: OpOverload, arguments: Mapping[str, Any], type: Type, name: str | None = None
    ) -> fx.Node:
        """A call of `op`, whose arguments may hold new nodes and symbolic sizes."""
        arguments = {key: self.sized(value) for key, value in arguments.items()}
        if self.is_edge and op in (aten.clone.default, aten._to_copy.default):
            op, arguments = self._with_dim_order(op, arguments, type)
        args, kwargs = schemas.unbind(op, arguments)
        if self.style is Style.PYTHON and op in _METHODS:
            node = self.add("call_method", schemas.name_of(op), args, kwargs, None, name)
        else:
            node = self.add("call_function", self._target(op), args, kwargs, None, name)
        op = schemas.unwrap(node.target) or op
        self.calls[node] = Call(op, args, kwargs)
        self.evaluate(node, type)
        return node

    def _with_dim_order(
        self, op: OpOverload, arguments: dict[str, Any], type: Type
    ) -> tuple[OpOverload, dict[str, Any]]:
        if not self._seen.isdisjoint([aten.clone.default, aten._to_copy.default]):
            return op, arguments
        name = "_clone_dim_order" if op is aten.clone.default else "_to_dim_order_copy"
        op = schemas.overload(f"dim_order_ops::{name}", "default")
        return op, {**arguments, "dim_order": tuple(range(len(type.shape)))}

    def _target(self, op: OpOverload) -> Any:
        if op not in self._targets:
            name, variant = schemas.name_of(op), schemas.variant_of(op)
            copying = getattr(schemas.packet(f"{name}_copy"), variant, None)
            if copying is not None and spelling.plain_name(f"{name}_copy") != name:
                copying = None
            spelled = copying if copying and (self.is_edge or copying in self._seen) else op
            if op is aten.permute.default and spelled not in self._seen:
                spelled = next((s for s in self._seen if _is_other_permute(s)), spelled)
            self._targets[op] = _edge_op(spelled) if self.is_edge else spelled
        return self._targets[op]

    def sized(self, value: Any) -> Any:
        """The argument, with nodes that work out its symbolic sizes from the graph's inputs."""
        if isinstance(value, tuple):
            return tuple(map(self.sized, value))
        if isinstance(value, Size):
            return self.dialect.symbols.compute(value, self._read_size, self._apply)
        return value

    def worked_out(self, expression: Any) -> Any:
        """The same for one of torch's own symbolic expressions."""
        return self.dialect.symbols.evaluate(expression, self._read_size, self._apply)

    def forget_sizes(self) -> None:
        self._sizes.clear()

    def is_read_from(self, size: Dim, tensor: fx.Node, axis: int) -> bool:
        """Whether `size` is by definition that of this axis of a new input."""
        source = self.dialect.symbols.source_of(size)
        return source is not None and self._place(source) == (tensor, axis)

    def _place(self, source: Source) -> tuple[fx.Node, int | None]:
        order = self.input_orders.get(source.node)
        return self.inputs[source.node], order.index(source.axis) if order else source.axis

    def _read_size(self, source: Source) -> fx.Node:
        args = self._place(source)
        if source.axis is None:
            return args[0]
        if args not in self._sizes:
            is_python = self.style is Style.PYTHON
            kind, target = (
                ("call_method", "size") if is_python else ("call_function", aten.sym_size.int)
            )
            self._sizes[args] = self.add(kind, target, args, {}, source.value)
        return self._sizes[args]

    def _apply(self, function: Callable[..., Any], a: Any, b: Any) -> fx.Node:
        if (function, a, b) not in self._sizes:
            with fakes.faking(self.dialect.mode):
                value = function(*map_arg((a, b), self.values.__getitem__))
            self._sizes[function, a, b] = self.add("call_function", function, (a, b), {}, value)
        return self._sizes[function, a, b]

    def type_of(self, node: fx.Node) -> Type:
        return self.dialect.symbols.type(self.values[node])

    def is_as_before(self, new: fx.Node, old: fx.Node, is_exact: bool = False) -> bool:
        """Whether a new node has an old one's strides, whichever the inputs have."""
        if self.untouched.get(new) is old:
            return True
        now, before = self.strides[new], self.lowered.strides[old]
        return now.exact.is_same(before.exact) or (not is_exact and now.loose.is_same(before.loose))

    def copy(self, node: fx.Node, old: fx.Node) -> fx.Node:
        """A contiguous copy, on behalf of an old node."""
        arguments = {"self": node, "memory_format": torch.contiguous_format}
        new = self.call(aten.clone.default, arguments, self.type_of(node))
        self.put_back[new] = old
        return new

    def edge_copy(self, node: fx.Node, is_update: bool) -> fx.Node:
        """A copy of an output. No clone: XNNPACK drops those, and then refuses what is left.

        The runtime copies a view if it is returned, but not if it is written back to a buffer.
        """
        type = self.type_of(node)
        if is_update or sum(isinstance(size, Size) for size in type.shape) > 1:
            return self.permute(node, tuple(range(len(type.shape))))
        return self.term(unary_op("view", "size", type.shape), [node], type, None)

    def contiguous(self, node: fx.Node, old: fx.Node, is_output: bool = False) -> fx.Node:
        """The same values, contiguous whichever strides the inputs have.

        Readers share one copy. An output, which the caller may write, only with those of `old`.
        """
        if self.is_edge or self.strides.is_contiguous(node):
            return node
        if (known := self._contiguous.get(node)) and not (
            is_output and self.put_back[known] is not old
        ):
            return known
        if self.style is Style.CORE:
            new = self.copy(node, old)
        else:
            new = self.call(aten.contiguous.default, {"self": node}, self.type_of(node))
        self._contiguous[node], self.put_back[new] = new, old
        return new

    def permute(self, node: fx.Node, dims: tuple[int, ...]) -> fx.Node:
        type = self.type_of(node)
        shape = tuple([type.shape[axis] for axis in dims])
        return self.call(aten.permute.default, {"self": node, "dims": dims}, type.with_shape(shape))

    def restrided(self, node: fx.Node, old: fx.Node, is_output: bool = False) -> fx.Node:
        """The same values with an old node's traced strides, as far as a copy can have them."""
        wanted = self.lowered.annotated.values[old]
        if self.strides[node].is_fixed and fakes.same_layout(self.values[node], wanted):
            return node
        if fakes.is_contiguous(wanted):
            return self.contiguous(node, old, is_output)
        if (node, old) not in self._restrided:
            self._restrided[node, old] = self._strided_copy(node, old, wanted)
        return self._restrided[node, old]

    def _strided_copy(self, node: fx.Node, old: fx.Node, wanted: torch.Tensor) -> fx.Node:
        order = tuple(fakes.memory_order(wanted))
        strides = wanted.stride()
        if all(type(n) is int and n for n in (*wanted.shape, *strides)):
            type_ = self.type_of(node)
            blank = {
                "size": type_.shape,
                "stride": strides,
                "dtype": wanted.dtype,
                "device": wanted.device,
            }
            arguments = {"self": self.call(aten.empty_strided.default, blank, type_), "src": node}
            # Only the in-place spelling has a gradient, and only the other is functional.
            op = aten.copy_.default if self.style is Style.PYTHON else aten.copy.default
            new = self.call(op, arguments, type_)
            self.put_back[new] = old
            return new
        back = tuple([order.index(axis) for axis in range(len(order))])
        return self.permute(self.contiguous(self.permute(node, order), old), back)

    def term(self, op: Op, operands: list[fx.Node], type: Type, name: str | None) -> fx.Node:
        """A call of one of the engine's ops."""
        if op.name == "getitem":
            whole, index = args = operands[0], op.params["index"]
            value = self.values[whole][index]
            return self.add("call_function", operator.getitem, args, {}, value, name)
        if known := self._written.get(key := (op, len(type.shape))):
            return self.again(*known, operands[0], type, name)
        target, arguments = target_of(op), op.arguments(operands)
        if call := written_as(op):
            target, arguments = target_of(call), call.arguments(operands)
        elif op.name == "view" and self.style in (Style.COMPOSITE, Style.PYTHON):
            target, arguments = aten.reshape.default, {"self": operands[0], "shape": type.shape}
        elif op.name == "view" and self.is_edge:
            arguments["size"] = _with_inferred_size(type.shape)
        new = self.call(target, arguments, type, name)
        if len(operands) == 1 and new.all_input_nodes == operands:
            self._written[key] = new, operands[0]
        return new


_METHODS = {aten.permute.default, aten.reshape.default, aten.contiguous.default, aten.clone.default}


def _with_inferred_size(shape: Shape) -> Shape:
    """Back ends take a view with a -1 more readily than one that reads a size."""
    if sum(isinstance(size, Size) for size in shape) != 1 or 0 in shape:
        return shape
    return tuple([-1 if isinstance(size, Size) else size for size in shape])


def _is_other_permute(op: OpOverload) -> bool:
    return op.namespace != "aten" and spelling.plain_name(schemas.name_of(op)) == "permute"


def _edge_op(op: OpOverload) -> Any:
    edge = importlib.import_module("executorch.exir.dialects._ops").ops.edge
    short = op._schema.name.partition("::")[2]
    return getattr(getattr(getattr(edge, op.namespace), short), schemas.variant_of(op))
