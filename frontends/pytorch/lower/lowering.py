"""From an FX graph to the engine's terms."""

import functools
import operator
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor

from rewrite_engine.errors import ModelError
from rewrite_engine.ir.sizes import product
from rewrite_engine.ir.terms import INTEGERS, OPAQUE, OPERAND, Graph, Node, Op, Term, Type, Value
from rewrite_engine.language.matching import MEANINGFUL
from rewrite_engine.language.rule import RuleSet

from ..ops import fakes, schemas, spelling
from ..ops.calls import GUARDS, Annotated, Call, is_item, nodes_in, source_line
from ..ops.dialect import TorchDialect, plain
from ..ops.symbols import UNKNOWN, Symbols, is_plain_tensor
from . import held
from .boundary import Boundary
from .effects import Effects, find_effects, is_arithmetic
from .strides import Strides

MEANINGFUL_META = ("input_qparams", "output_qparams")

_SIZE_QUERIES = {"size", "dim", "numel", "shape", "ndim", "sym_size", "sym_numel"}
_SIZES = (int, torch.SymInt, tuple)
_LITERALS = (bool, int, float, complex, str, type(None))
_LITERALS_OF_TORCH = (torch.device, torch.layout, torch.memory_format, torch.dtype)
_STRIDELESS_FORMATS = (None, torch.contiguous_format, torch.preserve_format)
_KNOWN_NAMESPACES = ("aten", "channels_last", "dim_order_ops", "quantized_decomposed")


@dataclass
class Lowered:
    annotated: Annotated
    dialect: TorchDialect
    is_edge: bool
    strides: Strides
    has_gradients: bool
    """Whether autograd may run through the graph."""
    held: dict[fx.Node, str]
    """Calls that no rule may touch, though they have no effect, and why."""
    unsure: set[fx.Node] = field(default_factory=set)
    """Those of them whose shapes only run time knows."""
    effects: Effects = field(default_factory=Effects)
    graph: Graph = field(default_factory=lambda: Graph([], ()))
    sources: list[fx.Node] = field(default_factory=list)
    """For each node of the graph, the FX node that it came from."""
    operands: list[list[fx.Node]] = field(default_factory=list)
    """For each node of the graph, the FX nodes of its operands."""
    sizes: dict[fx.Node, Any] = field(default_factory=dict)
    """Nodes that only work out a size. They hold no tensor alive, and are written anew."""
    checks: dict[fx.Node, list[fx.Node]] = field(default_factory=lambda: defaultdict(list))
    """Assertions of a value's dtype and device. They follow it into any layout."""
    outputs: list[fx.Node] = field(default_factory=list)

    def name(self, origin: int) -> str:
        return self.sources[origin].name

    def describe(self, origin: int) -> str:
        return f"`{self.name(origin)}`"

    def source_line(self, origin: int) -> str:
        return source_line(self.sources[origin])


class _Operand(Value):
    __slots__ = ("node",)

    def __init__(self, type: Type, node: fx.Node) -> None:
        self.type = type
        self.node = node


_NODE = operator.attrgetter("node")


class _NoTerm(Exception):
    """Something about a node is beyond the engine, so it becomes opaque."""


def lower(
    annotated: Annotated, boundary: Boundary, rules: RuleSet, held: Mapping[fx.Node, str]
) -> Lowered:
    return _Lowering(annotated, boundary, rules, held).run()


def is_edge_op(target: Any) -> bool:
    return type(target).__module__.startswith("executorch.")


class _Lowering:
    def __init__(
        self, annotated: Annotated, boundary: Boundary, rules: RuleSet, held: Mapping[fx.Node, str]
    ) -> None:
        self.annotated = annotated
        self.values = annotated.values
        self.boundary = boundary
        self.symbols = Symbols(
            [(node, self.values.get(node)) for node in annotated.placeholders], annotated.hints
        )
        dialect = TorchDialect(rules, self.symbols, fakes.mode_of(self.values.values()))
        is_edge = any(is_edge_op(node.target) for node in annotated.calls)
        strides = Strides(annotated, rules.families, self.symbols, self._takes_any_strides)
        has_gradients = not is_edge and _may_train(annotated, boundary)
        self.result = Lowered(annotated, dialect, is_edge, strides, has_gradients, dict(held))
        self.plain_views: set[fx.Node] = set()
        self.index: dict[fx.Node, int] = {}
        self.last_pinned: list[int] = []

    def _takes_any_strides(self, leaf: fx.Node) -> bool:
        is_input = leaf.op == "placeholder" and leaf not in self.annotated.stored
        return is_input and not self.boundary.is_guarded and leaf not in self.boundary.free_inputs

    def _is_plain_view(self, node: fx.Node, call: Call) -> bool:
        """An `as_strided` that takes a contiguous tensor whole, as pooling to one pixel leaves."""
        if schemas.name_of(call.op) not in ("as_strided", "as_strided_copy"):
            return False
        operand, sizes, strides = (call.arguments[name] for name in ("self", "size", "stride"))
        if nodes_in([sizes, strides]) or call.arguments["storage_offset"] is not None:
            return False
        count = self.values[operand].numel()
        is_whole = isinstance(count, int) and count == self.values[node].numel()
        seen = torch.empty_strided(sizes, strides, device="meta")
        return is_whole and seen.is_contiguous() and self.result.strides.is_contiguous(operand)

    def run(self) -> Lowered:
        result, nodes = self.result, self.annotated.nodes
        graph, boundary = self.annotated, self.boundary
        admits_one = not (boundary.is_guarded or graph.sizes_are_guessed)
        result.unsure = held.shaped_at_run_time(graph, admits_one and bool(self.symbols.sources))
        result.held |= dict.fromkeys(result.unsure, "its shape may not be the one that was traced")
        result.held |= held.reasons(graph, boundary, result.is_edge, result.has_gradients)
        for node in nodes:
            is_size = isinstance(self.values.get(node), _SIZES) and node.op.startswith("call")
            if is_size and node not in result.unsure:
                self._find_size(node)
        calls = [item for item in self.annotated.calls.items() if item[0] not in result.held]
        self.plain_views = {node for node, call in calls if self._is_plain_view(node, call)}
        checks = [node for node, call in self.annotated.calls.items() if _checks_only_type(call)]
        # An exported module's guards are for the layouts that its inputs had.
        guards = [n for n in nodes if n.target == GUARDS] if self.boundary.free_inputs else []
        ignored = {*result.sizes, *checks, *guards}
        result.effects = find_effects(self.annotated, ignored, self.plain_views, result.held)
        attached = {check for check in checks if self._attach(check)}
        result.effects.pinned.update(set(checks) - attached)
        left_out = {*result.sizes, *attached, *guards}
        for node in nodes[:-1]:
            if node not in left_out:
                self.index[node] = self._lower(node)
        result.outputs = nodes_in(nodes[-1].args)
        roots = [
            self._free_output(slot, node)
            if slot in self.boundary.free_outputs
            else self.index[node]
            for slot, node in enumerate(result.outputs)
            if node not in result.sizes
        ]
        watched = [self.index[node] for node in self.boundary.watched if node in self.index]
        result.graph.outputs = (*roots, *watched, *self.last_pinned)
        return result

    def _find_size(self, node: fx.Node) -> None:
        value = self.values[node]
        name = node.args[1] if node.target is getattr else node.target
        if op := schemas.unwrap(name):
            name = schemas.name_of(op)
        sizes = self.result.sizes
        is_derived = is_arithmetic(node) and all(
            source in sizes or source.op == "placeholder" for source in node.all_input_nodes
        )
        items = value if isinstance(value, tuple) else (value,)
        are_integers = all(type(item) in (int, torch.SymInt) for item in items)
        is_size = (is_derived or name in _SIZE_QUERIES) and are_integers
        if is_size and not self._reads_int(node) and not self._is_checked(node):
            dims = tuple(map(self.symbols.dim, items))
            if None not in dims:
                sizes[node] = dims if isinstance(value, tuple) else dims[0]

    def _reads_int(self, node: fx.Node) -> bool:
        """A plain number that is an input may be another at the next call."""
        return any(
            source.op == "placeholder"
            and not isinstance(self.values.get(source), torch.SymInt | torch.Tensor)
            for source in node.all_input_nodes
        )

    def _is_checked(self, node: fx.Node) -> bool:
        """A test of a guessed size must go on reading the real one."""
        return self.annotated.sizes_are_guessed and any(
            isinstance(self.values.get(user), bool | torch.SymBool) for user in node.users
        )

    def _attach(self, check: fx.Node) -> bool:
        subject = self.annotated.calls[check].arguments["a"]
        while (call := self.annotated.calls.get(subject)) and _is_conversion(call):
            subject = next(iter(call.arguments.values()))
        if subject in self.result.effects.written or not isinstance(subject, fx.Node):
            return False
        self.result.checks[subject].append(check)
        return True

    def _add(
        self, source: fx.Node, op: Op, operands: list[fx.Node], type: Type, *after: int
    ) -> int:
        nodes = self.result.graph.nodes
        inputs = (*map(self.index.__getitem__, operands), *after)
        nodes.append(Node(op, inputs, type, origin=len(nodes), equals=len(nodes)))
        self.result.sources.append(source)
        self.result.operands.append(operands)
        return len(nodes) - 1

    def _lower(self, node: fx.Node) -> int:
        type = self._type(node)
        if node.op in ("placeholder", "get_attr"):
            return self._leaf(node, type)
        is_pinned = node in self.result.effects.pinned
        if not is_pinned and type != UNKNOWN and node not in self.result.held:
            try:
                term = self._term(node, type)
            except _NoTerm:
                pass
            else:
                operands = list(map(_NODE, term.operands))
                return self._add(node, term.op, operands, term.type)
        op = Op(self._name(node), {}, OPAQUE, (node.name,))
        operands = [source for source in node.all_input_nodes if source not in self.result.sizes]
        # Each pinned node reads the one before it, which keeps them all, and in order.
        index = self._add(node, op, operands, type, *(self.last_pinned if is_pinned else ()))
        if is_pinned:
            self.last_pinned = [index]
        return index

    def _name(self, node: fx.Node) -> str:
        if call := self.annotated.calls.get(node):
            name = spelling.plain_name(schemas.name_of(call.op))
            return spelling.RESPELLED.get(name, name)
        return str(getattr(node.target, "__name__", node.target))

    def _type(self, node: fx.Node) -> Type:
        value: Any = self.values.get(node)
        type = self.symbols.type(value)
        if not self.result.is_edge or type == UNKNOWN:
            return type
        # A runtime's kernels need the dim orders of their operands to agree.
        is_plain = all(map(fakes.has_default_dim_order, value if type.items else [value]))
        order: Any = node.kwargs.get("dim_order") or ()
        return type if is_plain and sorted(order) == list(order) else UNKNOWN

    def _leaf(self, node: fx.Node, type: Type) -> int:
        tensor = self.annotated.stored.get(node)
        is_changing = node in self.result.effects.written or node in self.boundary.changing
        if node in self.boundary.free_inputs:
            if not type.dtype or is_changing or node in self.result.effects.exposed:
                raise ModelError(
                    f"input `{node.name}` is no plain, read-only tensor: its layout is fixed"
                )
            op = Op("free_input", {"order": tuple(range(len(type.shape)))}, "", (node.name,))
            return self._add(node, op, [], type)
        if node in self.boundary.variables:
            # Delegates know a quantised weight by its being constant. It is not folded either way.
            is_weight = not is_changing and all(map(self._dequantises, node.users))
            type = type._replace(constant=is_weight and type != UNKNOWN)
        elif tensor is not None and is_plain_tensor(tensor) and type.dtype and not is_changing:
            is_final = self.boundary.folds_constants or node in self.annotated.literals
            number = _number(tensor) if is_final else None
            type = Type(*type[:3], constant=True, number=number, stored=True)
        name = "weight" if tensor is not None else "input"
        return self._add(node, Op(name, {}, OPAQUE, (node.op, node.target)), [], type)

    def _dequantises(self, node: fx.Node) -> bool:
        call = self.annotated.calls.get(node)
        return call is not None and "dequantize" in schemas.name_of(call.op)

    def _free_output(self, slot: int, node: fx.Node) -> int:
        type = self.result.graph.nodes[self.index[node]].type
        if not type.dtype or node in self.result.effects.written:
            raise ModelError(
                f"output `{node.name}` is no plain, read-only tensor: its layout is fixed"
            )
        params = {"self": OPERAND, "order": tuple(range(len(type.shape)))}
        return self._add(
            node, Op("free_output", params, "", (slot,)), [node], type._replace(constant=False)
        )

    def _term(self, node: fx.Node, type: Type) -> Term:
        if is_item(node, self.values) and isinstance(node.args[1], int):
            whole = self._argument(node.args[0])
            arguments = {"self": whole, "index": node.args[1] % len(whole.type.items)}
            return spelling.make_term("getitem", "", arguments, type)
        call = self.result.effects.functional.get(node) or self.annotated.calls.get(node)
        if call is None or call.arguments.get("memory_format") not in _STRIDELESS_FORMATS:
            raise _NoTerm
        if call.arguments.get("pin_memory"):
            raise _NoTerm
        arguments = {name: self._argument(value) for name, value in call.arguments.items()}
        op = call.op
        if node in self.plain_views:
            op = torch.ops.aten.view.default
        term = spelling.normal_term(op, arguments, type, self._notes(node, call))
        _check_conversion(term, node)
        return self.result.dialect.normalised(term)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, _LITERALS):
            return value
        if isinstance(value, fx.Node):
            if value in self.result.sizes:
                return self.result.sizes[value]
            if (known := self.result.graph.nodes[self.index[value]].type) != UNKNOWN:
                return _Operand(known, value)
            if isinstance(size := self.values.get(value), torch.SymInt):
                return self._argument(size)
        elif isinstance(value, (list, tuple)):
            is_plain = INTEGERS.issuperset(map(type, value))
            return tuple(value if is_plain else map(self._argument, value))
        elif isinstance(value, torch.SymInt):
            if (dim := self.symbols.dim(value)) is not None:
                return dim
        elif isinstance(value, _LITERALS_OF_TORCH):
            return plain(value)
        raise _NoTerm

    def _notes(self, node: fx.Node, call: Call) -> tuple[Hashable, ...]:
        notes: list[Hashable] = []
        for key in MEANINGFUL_META:
            if node.meta.get(key):
                text = repr(node.meta[key])
                # Parameters per channel name an axis, which nothing here would move.
                if "tensor(" in text or "per_channel=True" in text or "..." in text:
                    raise _NoTerm
                notes.append((MEANINGFUL, key, text))
        # A dequantise belongs to its reader's group; a custom op may be random without saying so.
        if _stays_apart(call.op):
            notes.append(node.name)
        return tuple(notes)


def _may_train(annotated: Annotated, boundary: Boundary) -> bool:
    if boundary.exact_strides:
        return False  # The graph is a part of something that has a gradient of its own.
    leaves = [*annotated.stored.values(), *map(annotated.values.get, annotated.placeholders)]
    return annotated.has_gradients or any(getattr(leaf, "requires_grad", False) for leaf in leaves)


@functools.cache
def _stays_apart(op: Any) -> bool:
    return op.namespace not in _KNOWN_NAMESPACES or "quantize" in schemas.name_of(op)


def _is_conversion(call: Call) -> bool:
    name = spelling.plain_name(schemas.name_of(call.op))
    is_bitcast = schemas.variant_of(call.op) == "dtype"
    return spelling.RESPELLED.get(name, name) in ("permute", "view", "clone") and not is_bitcast


def _checks_only_type(call: Call) -> bool:
    return (
        call.op is torch.ops.aten._assert_tensor_metadata.default
        and call.arguments["size"] is None
        and call.arguments["stride"] is None
    )


def _number(tensor: torch.Tensor) -> float | None:
    """The value of a scalar that tracing has turned into a tensor."""
    if tensor.dim() or tensor.is_meta or isinstance(tensor, torch.nn.Parameter | FakeTensor):
        return None
    return None if tensor.is_complex() else tensor.item()


def _check_conversion(term: Term, node: fx.Node) -> None:
    """Stale metadata would make sound rules unsound."""
    if term.name not in ("permute", "view"):
        return
    before = term.operands[0].shape
    if term.name == "permute":
        if sorted(term["dims"]) != list(range(len(before))):
            raise ModelError(f"node `{node.name}` permutes a tensor of shape {before} wrongly")
        if tuple([before[axis] for axis in term["dims"]]) == term.shape:
            return
    elif product(before) == product(term.shape):
        return
    if all(isinstance(size, int) for size in before + term.shape):
        raise ModelError(
            f'the meta["val"] of node `{node.name}` is out of date: it cannot make {term.shape} '
            f"of {before}. Pass example inputs to have it worked out again."
        )
    raise _NoTerm
