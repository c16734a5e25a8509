"""From an FX graph to the engine's terms."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves

from rewrite_engine.errors import ModelError
from rewrite_engine.ir.terms import OPAQUE, OPERAND, Ahead, Graph, Node, Op, Type, record
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.rule import RuleSet

from ..ops import fakes, schemas, spelling
from ..ops.calls import GUARDS, Annotated, Call, is_item, nodes_in, source_line, tensors_in
from ..ops.dialect import TorchDialect
from ..ops.symbols import UNKNOWN, Symbols, is_plain_tensor
from . import held
from .boundary import Boundary
from .constants import mark_constants
from .effects import Effects, find_effects, is_arithmetic
from .formats import formats
from .groups import OPENS, Groups
from .strides import Strides
from .terms import NoTerm, Terms

_SIZE_QUERIES = {"size", "dim", "numel", "shape", "ndim", "sym_size", "sym_numel"}
_NONE: list[fx.Node] = []
_SIZES = (int, torch.SymInt, tuple)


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
    reformatted: set[fx.Node] = field(default_factory=set)
    """Values in channels-last memory that are lowered as if they were not."""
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
    changes_state: bool = False

    def name(self, origin: int) -> str:
        return self.sources[origin].name

    def describe(self, origin: int) -> str:
        return f"`{self.name(origin)}`"

    def source_line(self, origin: int) -> str:
        return source_line(self.sources[origin])

    def surface(self) -> Hashable:
        outputs = tree_leaves(self.annotated.nodes[-1].args)
        plain = [self.sizes.get(x, "tensor") if isinstance(x, fx.Node) else x for x in outputs]
        return None if self.changes_state else repr(plain)


def lower(
    annotated: Annotated, boundary: Boundary, rules: RuleSet, held: Mapping[fx.Node, str]
) -> Lowered:
    return _Lowering(annotated, boundary, rules, held).run()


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
        kinds = {type(node.target) for node in annotated.calls}
        is_edge = any(kind.__module__.startswith("executorch.") for kind in kinds)
        inputs = {*annotated.placeholders}.difference(annotated.stored, boundary.free_inputs)
        strides = Strides(
            annotated, rules.families, self.symbols, () if boundary.is_guarded else inputs
        )
        has_gradients = not (is_edge or boundary.is_frozen) and _may_train(annotated, boundary)
        # A graph whose weights are all placeholders has no place for an attribute.
        has_place = boundary.first_input or any(n.op == "get_attr" for n in annotated.stored)
        dialect.may_train = has_gradients or boundary.hides_views
        dialect.stores_weights = boundary.folds_constants
        dialect.prices_constants = boundary.folds_constants and rules.target.growth > 0
        dialect.can_fold = dialect.prices_constants and bool(has_place)
        self.result = Lowered(annotated, dialect, is_edge, strides, has_gradients, dict(held))
        self.terms = Terms(annotated, dialect, self.result.sizes, self.result.reformatted)
        self.stored_types: dict[Type, Type] = {}
        self.index: dict[fx.Node, int] = {}
        self.last_pinned: tuple[int, ...] = ()
        self.sealed: set[fx.Node] = set()

    def _is_plain_view(self, node: fx.Node, call: Call) -> bool:
        """An `as_strided` that takes a contiguous tensor whole, as pooling to one pixel leaves."""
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
        result.held |= held.reasons(graph, boundary, result.has_gradients)
        wants_ends = not (result.is_edge or boundary.exact_strides)
        idle, ends = formats(graph, Context(result.dialect.rules, result.dialect), wants_ends)
        if idle.isdisjoint(result.held):
            result.reformatted.update(idle)
        result.held |= dict.fromkeys(ends, "it sets a dim order")
        if OPENS in (families := result.dialect.rules.families):
            result.held |= Groups(graph, families).reasons_to_hold()
            self.sealed = Groups(graph, families, result.held).sealed()
        for node, value in self.values.items():
            is_size = type(value) is not FakeTensor and isinstance(value, _SIZES)
            if is_size and node.op.startswith("call") and node not in result.unsure:
                self._find_size(node)
        views = {
            node: Call(torch.ops.aten.view.default, (call.arguments["self"], ()), {})
            for node, call in graph.calls_named("as_strided", "as_strided_copy").items()
            if node not in result.held and self._is_plain_view(node, call)
        }
        checks = [
            node
            for node, call in graph.calls_named("_assert_tensor_metadata").items()
            if call.arguments["size"] is None and call.arguments["stride"] is None
        ]
        # An exported module's guards are for the layouts that its inputs had.
        guards = [n for n in nodes if n.target == GUARDS] if self.boundary.free_inputs else []
        ignored = {*result.sizes, *checks, *guards}
        result.effects = find_effects(graph, ignored, views, result.held)
        attached = {check for check in checks if self._attach(check)}
        result.effects.pinned.update(set(checks) - attached)
        left_out = {*result.sizes, *attached, *guards}
        calls = graph.calls | result.effects.functional | views
        self._lower([node for node in nodes[:-1] if node not in left_out], calls)
        result.outputs, result.changes_state = nodes_in(nodes[-1].args), bool(boundary.changing)
        roots = [
            self._free_output(slot, node)
            if slot in self.boundary.free_outputs
            else self.index[node]
            for slot, node in enumerate(result.outputs)
            if node not in result.sizes
        ]
        watched = [self.index[node] for node in self.boundary.watched if node in self.index]
        result.graph.outputs = (*roots, *watched, *self.last_pinned)
        final = {
            (node.op, node.target): tensor
            for node, tensor in graph.stored.items()
            if node in graph.literals
            or (boundary.folds_constants and not (result.has_gradients and tensor.requires_grad))
        }
        result.dialect.weight_of = lambda leaf: final.get(leaf.node.op.notes)
        if result.dialect.prices_constants:
            stored = {self.index[node]: tensor for node, tensor in graph.stored.items()}
            mark_constants(result.graph, stored, result.dialect, result.has_gradients)
        return result

    def _find_size(self, node: fx.Node) -> None:
        value = self.values[node]
        name = node.args[1] if node.target is getattr else node.target
        if op := schemas.unwrap(name):
            name = schemas.name_of(op)
        sizes = self.result.sizes
        # What is read off a tensor may be a stride, which other inputs of these sizes do not share.
        is_derived = is_arithmetic(node) and all(
            source in sizes
            or (source.op == "placeholder" and not torch.is_tensor(self.values.get(source)))
            for source in node.all_input_nodes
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

    def _lower(self, nodes: list[fx.Node], calls: Mapping[fx.Node, Call]) -> None:
        result, terms, index = self.result, self.terms, self.index
        pinned, lowered = result.effects.pinned, result.graph.nodes
        closed = pinned.union(result.held)
        for position, (node, type) in enumerate(zip(nodes, self._types(nodes), strict=True)):
            op, call, operands = None, calls.get(node), _NONE
            if call or is_item(node, self.values):
                if type is not UNKNOWN and node not in closed:
                    try:  # noqa: SIM105 (`suppress` is slow)
                        op, operands, type = terms.of(node, call, type)
                    except NoTerm:
                        pass
            elif node.op in ("placeholder", "get_attr"):
                op, type = self._leaf(node, type)
            if op is None:
                op = Op(self._name(node), {}, OPAQUE, (node.name,))
                operands = [other for other in node._input_nodes if other not in result.sizes]
            inputs = tuple(map(index.__getitem__, operands)) if operands else ()
            if node in pinned:
                # Each pinned node reads the one before it, which keeps them all, and in order.
                inputs, self.last_pinned = inputs + self.last_pinned, (position,)
            own = type._replace(sealed=True) if node in self.sealed and type.dtype else type
            lowered.append(Node(op, inputs, own, position, (), position))
            result.operands.append(operands)
            index[node], terms.types[node] = position, type
            if type.dtype:
                terms.outlines[node] = b"%d" % (2 * len(type.shape) + type.constant)
        result.sources += nodes

    def _name(self, node: fx.Node) -> str:
        if call := self.annotated.calls.get(node):
            return spelling.term_name(call.op)
        return str(getattr(node.target, "__name__", node.target))

    def _types(self, nodes: list[fx.Node]) -> Iterable[Type]:
        values = [*map(self.values.get, nodes)]
        keys = [key or id(value) for value in values for key in [fakes.fingerprint(value)]]
        known = {
            key: self._type(value) for key, value in dict(zip(keys, values, strict=True)).items()
        }
        types = dict(zip(nodes, map(known.__getitem__, keys), strict=True))
        for node in self.annotated.calls_of(lambda op: "dim_order" in schemas.kinds(op)):
            order: Any = node.kwargs.get("dim_order") or ()
            if self.result.is_edge and sorted(order) != list(order):
                types[node] = UNKNOWN
        types |= {node: self.symbols.type(self.values[node]) for node in self.result.reformatted}
        if self.annotated.calls_of(lambda op: op.namespace == "tosa"):
            # Arm's back end notes beside a fake value the dtypes that torch lacks, such as int48.
            types |= {node: UNKNOWN for node in nodes if "tosa_special_dtype" in node.meta}
        return map(types.__getitem__, nodes)

    def _type(self, value: Any) -> Type:
        type = self.symbols.type(value)
        # A runtime's kernels need the dim orders of their operands to agree.
        tensors = tensors_in(value) if self.result.is_edge and type is not UNKNOWN else ()
        return type if all(map(fakes.has_default_dim_order, tensors)) else UNKNOWN

    def _leaf(self, node: fx.Node, type: Type) -> tuple[Op, Type]:
        tensor, boundary = self.annotated.stored.get(node), self.boundary
        is_changing = node in self.result.effects.written or node in boundary.changing
        if node in boundary.free_inputs:
            if not type.dtype or is_changing or node in self.result.effects.exposed:
                raise ModelError(
                    f"input `{node.name}` is no plain, read-only tensor: its layout is fixed"
                )
            return Op(
                "free_input", {"order": tuple(range(len(type.shape)))}, "", (node.name,)
            ), type
        if node in boundary.variables:
            # Delegates know a quantised weight by its being constant. It is not folded either way.
            is_weight = not is_changing and all(map(self._dequantises, node.users))
            type = type._replace(constant=is_weight and type != UNKNOWN)
        elif tensor is not None and type.dtype and not is_changing and is_plain_tensor(tensor):
            is_final = boundary.folds_constants or node in self.annotated.literals
            number = _number(tensor) if is_final and not type.shape else None
            type = record(Type, (*type[:3], True, (), number, True, False, Ahead.ALL))
            if number is None:
                type = self.stored_types.setdefault(type, type)
        return Op("input" if tensor is None else "weight", {}, OPAQUE, (node.op, node.target)), type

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
        op, nodes = Op("free_output", params, "", (slot,)), self.result.graph.nodes
        position = len(nodes)
        nodes.append(
            Node(op, (self.index[node],), type._replace(constant=False), position, (), position)
        )
        self.result.sources.append(node)
        self.result.operands.append([node])
        return position


def _may_train(annotated: Annotated, boundary: Boundary) -> bool:
    if boundary.exact_strides:
        return False  # The graph is a part of something that has a gradient of its own.
    leaves = [*annotated.stored.values(), *map(annotated.values.get, annotated.placeholders)]
    return boundary.has_gradients or any(getattr(leaf, "requires_grad", False) for leaf in leaves)


def _is_conversion(call: Call) -> bool:
    is_bitcast = schemas.variant_of(call.op) == "dtype"
    return spelling.term_name(call.op) in ("permute", "view", "clone") and not is_bitcast


def _number(tensor: torch.Tensor) -> float | None:
    """The value of a scalar that tracing has turned into a tensor."""
    if tensor.dim() or tensor.is_meta or isinstance(tensor, torch.nn.Parameter | FakeTensor):
        return None
    return None if tensor.is_complex() else tensor.item()
