"""Running a graph on fake tensors, to learn its values and what its Python calls come to."""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from rewrite_engine.errors import ModelError, first_line

from ..ops import fakes, schemas
from ..ops.calls import GUARDS, Annotated, Call, Observed, attribute, is_item, nodes_in, tensors_in
from ..ops.natures import aliased_arguments, draws, is_pure, written_by
from ..ops.shells import shell_of
from . import assumptions
from .effects import is_arithmetic

_TORCH_MODULES = ("torch", "_operator", "builtins", "math")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_STRIDE_METHODS = {"stride", "is_contiguous", "storage_offset", "data_ptr", "untyped_storage"}

_Seen = tuple[Any, dict[str, Any] | None, Any]
"""An op that ran, its arguments by name, and its result."""


class _Recorder(TorchDispatchMode):
    """Sees composite ops whole, provided that autograd is out of the way."""

    supports_higher_order_operators = True

    def __init__(self, shapes: ShapeEnv) -> None:
        TorchDispatchMode.__init__(self)
        self.shapes = shapes
        self.seen: list[_Seen] = []
        self._wholes: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(op, HigherOrderOperator):
            self.seen.append((op, None, result := op(*args, **kwargs)))
            return result
        with assumptions.without_needless_guards(op, self.shapes):
            result = op(*args, **kwargs)
        if op.namespace != "prim" and not schemas.name_of(op).startswith("sym_"):
            arguments = schemas.bind(schemas.parameters(op), [*map(self.whole, args)], kwargs)
            if op is torch.ops.aten.slice.Tensor and assumptions.takes_all(arguments or {}):
                self._wholes.append((result, self.whole(args[0])))
            else:
                self.seen.append((op, arguments, result))
        return result

    def whole(self, value: Any) -> Any:
        """Looks through slices that take everything, so that `x[:, 1:]` comes to one op."""
        return next((whole for part, whole in self._wholes if part is value), value)


def needs_running(graph: Annotated) -> bool:
    """Whether the graph's recorded values and targets leave something unknown."""
    modes: set[FakeTensorMode | None] = set()
    for node, value in graph.values.items():
        if type(value) is FakeTensor and (node in graph.calls or node.op == "placeholder"):
            modes.add(value.fake_mode)
            continue
        if node.op in ("placeholder", "get_attr", "output") or node.target == GUARDS:
            is_read = node.op == "placeholder" or (
                node.op == "get_attr" and torch.is_tensor(attribute(graph.module, node.target))
            )
            if node.users and "val" not in node.meta and is_read:
                return True
        elif (node.users and value is None) or not _is_aten_level(node, graph.values):
            return True
        tensors = filter(torch.is_tensor, _flat(value))
        modes.update([t.fake_mode if isinstance(t, FakeTensor) else None for t in tensors])
    return len(modes) > 1 or None in modes


def _flat(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else (value,)


def _is_aten_level(node: fx.Node, values: dict[fx.Node, Any]) -> bool:
    if is_item(node, values) or schemas.unwrap(node.target):
        return True
    reads_tensor = any(torch.is_tensor(values[source]) for source in node.all_input_nodes)
    return isinstance(node.target, HigherOrderOperator) or (
        is_arithmetic(node) and not reads_tensor
    )


def propagate(module: fx.GraphModule, examples: Sequence[Any] | None) -> Annotated:
    """`examples` are flat, one for each placeholder; sizes in `meta["val"]` come before theirs."""
    placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
    if all("val" in node.meta or not node.users for node in placeholders):
        return run_on(module, [node.meta.get("val") for node in placeholders])
    if examples is None:
        raise ModelError('this graph has no meta["val"] for its inputs, so it needs example inputs')
    static = _run(module, examples, FakeTensorMode(shape_env=ShapeEnv()))
    # The graph was made for any size, and its result should be too. A size of 1 may be a batch.
    for widens_batch in (True, False):
        with contextlib.suppress(ModelError):
            shapes = ShapeEnv(duck_shape=False)
            mode = FakeTensorMode(shape_env=shapes)
            general = _run(module, [_symbolic(x, mode, widens_batch) for x in examples], mode)
            general.assumptions = assumptions.simplified(general.assumptions, shapes)
            if _generalises(general, static):
                static = general
                break
    static.sizes_are_guessed = True
    return static


def run_on(module: fx.GraphModule, known: Sequence[Any]) -> Annotated:
    """`known` are values for the placeholders. Their symbols get no new guard."""
    mode = fakes.mode_of(pytree.tree_leaves(known))
    if mode is not None and mode.shape_env is not None:
        with mode.shape_env.suppress_guards():
            return _run(module, known, mode)
    return _run(module, known, FakeTensorMode(shape_env=ShapeEnv()))


def _symbolic(example: Any, mode: FakeTensorMode, widens_batch: bool) -> Any:
    if type(example) is not torch.Tensor or example.layout != torch.strided:
        return example
    shape = [2 if widens_batch and (i, n) == (0, 1) else n for i, n in enumerate(example.shape)]
    with FakeTensorMode():
        like = torch.empty(shape, dtype=example.dtype, device=example.device)
    context: Any = StatelessSymbolicContext(dynamic_sizes=[DimDynamic.DYNAMIC] * len(shape))
    return mode.from_tensor(like, symbolic_context=context)


def _generalises(general: Annotated, static: Annotated) -> bool:
    """Whether what was learnt with symbolic sizes holds at the example's sizes too."""
    actual = general.hints
    for node in general.placeholders:
        if torch.is_tensor(value := general.values[node]):
            for size, number in zip(value.shape, static.values[node].shape, strict=True):
                known = size if isinstance(size, int) else size.node.expr
                if getattr(known, "is_Symbol", False):
                    actual.setdefault(known, sympy.Integer(number))
    for node, value in static.values.items():
        for a, b in zip(_flat(general.values[node]), _flat(value), strict=False):
            if torch.is_tensor(b) and all(isinstance(size, int) for size in b.shape):
                sizes = [n if isinstance(n, int) else n.node.expr.xreplace(actual) for n in a.shape]
                if sizes != list(b.shape):
                    return False
    return all(c.xreplace(actual) is not sympy.false for c in general.assumptions)


def _run(module: fx.GraphModule, inputs: Sequence[Any], mode: FakeTensorMode) -> Annotated:
    graph = Annotated(module, {})
    supply = iter(inputs)
    for node in graph.nodes[:-1]:
        if node.op in ("placeholder", "get_attr"):
            value = next(supply) if node.op == "placeholder" else attribute(module, node.target)
            graph.values[node] = pytree.tree_map_only(torch.Tensor, lambda t: _fake(t, mode), value)
        elif node.target == GUARDS:
            graph.values[node] = None
        else:
            try:
                with fakes.quiet():
                    graph.values[node] = _run_call(node, graph, mode)
            except Exception as error:
                message = f"node `{node.name}` cannot run on inputs of these types"
                raise ModelError(f"{message}: {first_line(error)}") from error
    return graph


def _fake(tensor: torch.Tensor, mode: FakeTensorMode) -> torch.Tensor:
    if isinstance(tensor, FakeTensor) and tensor.fake_mode is mode:
        return tensor
    fake: torch.Tensor = mode.from_tensor(tensor.detach(), static_shapes=True)
    return fake


def run_node(module: fx.GraphModule, node: fx.Node, args: Any, kwargs: Any, mode: Any) -> Any:
    """What a call gives on fake arguments. A module's own tensors are never touched."""
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    if callable(node.target):
        return node.target(*args, **kwargs)
    # A hook may set attributes.
    submodule = shell_of(attribute(module, node.target), {}, {})
    with fakes.for_real():
        state = {
            name: _fake(tensor, mode)
            for name, tensor in [*submodule.named_parameters(), *submodule.named_buffers()]
        }
    return torch.func.functional_call(submodule, state, tuple(args), dict(kwargs))


def _run_call(node: fx.Node, graph: Annotated, mode: FakeTensorMode) -> Any:
    # An op such as `t_` changes the shape of its operand, whose own record must not change.
    given = {
        source: value.detach() if _reshapes_in_place(node, value) else value
        for source in node.all_input_nodes
        for value in [graph.values[source]]
    }
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), given.__getitem__)
    assert mode.shape_env is not None
    guards, recorder = mode.shape_env.guards, _Recorder(mode.shape_env)
    known, is_aten_level = len(guards), _is_aten_level(node, graph.values)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mode)
        stack.enter_context(torch.no_grad())
        stack.enter_context(enable_python_dispatcher())
        if not is_aten_level or node in graph.calls:
            stack.enter_context(torch._C._AutoDispatchBelowAutograd())
            stack.enter_context(recorder)
        result = run_node(graph.module, node, args, kwargs, mode)
    if not is_aten_level:
        _interpret(node, graph, given, recorder.seen, recorder.whole(result))
    cuts = [a for op, a, _ in recorder.seen if a and assumptions.is_piecewise(op, a)]
    # Indexing leaves out a slice that it finds to be whole.
    if cuts or node.target is operator.getitem:
        graph.assumptions += [guard.expr for guard in guards[known:]]
        graph.assumptions += [c for arguments in cuts for c in assumptions.of_cut(arguments)]
    return result


def _reshapes_in_place(node: fx.Node, value: Any) -> bool:
    name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
    return torch.is_tensor(value) and name.endswith("_") and not name.endswith("__")


def _interpret(
    node: fx.Node, graph: Annotated, given: dict[fx.Node, Any], seen: list[_Seen], result: Any
) -> None:
    """Notes the one ATen op that a Python call came to, or else what it was seen to do."""
    inputs = [source for source, value in given.items() if tensors_in(value)]
    written = [t for op, a, _ in seen if a for t in tensors_in(written_by(op, a))]
    storages = {fakes.storage_of(tensor) for tensor in written} - {None}
    writes = [n for n in inputs if storages & set(map(fakes.storage_of, tensors_in(given[n])))]
    is_harmless = all(a is not None and is_pure(op, a) for op, a, _ in seen)
    if not _is_torchs_own(node, graph.module, given) or _shares_state(node, graph, is_harmless):
        graph.observed[node] = Observed(tuple(writes), tuple(inputs), False, is_foreign=True)
        return
    if switched := _switched_by_mode(node, graph.module):
        may_write = any(getattr(part, "inplace", False) for part in switched)
        graph.observed[node] = Observed(tuple(inputs * may_write), tuple(inputs), False)
        return
    name = getattr(node.target, "__name__", node.target)
    if name == "contiguous" and len(node.args) == 1 and not node.kwargs:
        op = torch.ops.aten.contiguous.default
        graph.calls[node] = Call(op, (), {"self": node.args[0], "memory_format": None})
        return
    if len(seen) == 1 and (call := _as_call(node, given, seen[0], result)):
        graph.calls[node] = call
        return
    # Python code may hand back its operand for some strides and a copy for others.
    may_alias = not seen or any(a is None or aliased_arguments(op) for op, a, _ in seen)
    ops = [op for op, a, _ in seen if a is not None and not draws(op, a) and not may_alias]
    firsts = {id(value): source for source, value in reversed(given.items())}
    distinct = {source: given[source] for source in firsts.values()}
    graph.observed[node] = Observed(
        tuple(writes),
        tuple(inputs if tensors_in(result) and (may_alias or writes) else ()),
        is_harmless and result is not None and name not in _STRIDE_METHODS,
        ops[0] if len(ops) == len(seen) == 1 else None,
        alike=_as_call(node, distinct, seen[0], result) if len(seen) == 1 else None,
    )


def _is_torchs_own(node: fx.Node, module: fx.GraphModule, given: dict[fx.Node, Any]) -> bool:
    if node.op == "call_module":
        return all(
            type(part).__module__.startswith("torch.nn.")
            and not any(getattr(part, hooks) for hooks in _HOOKS)
            and "forward" not in vars(part)
            for part in attribute(module, node.target).modules()
        )
    # Torch's own functions run the user's code if they are given some.
    arguments = pytree.tree_leaves(fx.node.map_arg((node.args, node.kwargs), given.__getitem__))
    if any(map(callable, arguments)) or isinstance(getattr(node.target, "__self__", None), type):
        return False
    owner = type(arguments[0]) if node.op == "call_method" else node.target
    home = getattr(owner, "__module__", None) or "torch"
    return home.partition(".")[0] in _TORCH_MODULES


def _shares_state(node: fx.Node, graph: Annotated, is_harmless: bool) -> bool:
    """Whether a called module may write a tensor of its own that the graph reads too."""
    if node.op != "call_module":
        return False
    called = attribute(graph.module, node.target)
    tensors = [*called.buffers(), *(() if is_harmless else called.parameters())]
    state = set(map(fakes.storage_of, tensors))
    read = graph.module.graph.find_nodes(op="get_attr", sort=False) if state else ()
    return any(fakes.storage_of(attribute(graph.module, n.target)) in state for n in read)


def _switched_by_mode(node: fx.Node, module: fx.GraphModule) -> list[torch.nn.Module]:
    """The parts of a called module that draw only in training, which may be switched on later."""
    parts = attribute(module, node.target).modules() if node.op == "call_module" else ()
    return [p for p in parts if any(word in type(p).__name__ for word in ("Dropout", "RReLU"))]


def _as_call(node: fx.Node, given: dict[fx.Node, Any], seen: _Seen, result: Any) -> Call | None:
    op, arguments, returned = seen
    if arguments is None or list(map(id, _flat(returned))) != list(map(id, _flat(result))):
        return None
    # Two nodes may have one fake value, as a tensor and its `contiguous()` do.
    tensors = [(value, source) for source, value in given.items() if torch.is_tensor(value)]
    sources = {id(value): source for value, source in tensors}
    others = [value for value in given.values() if not torch.is_tensor(value)]
    if len(sources) < len(tensors) or not all(map(_is_size, others)):
        return None
    if any(source.op == "placeholder" and not torch.is_tensor(given[source]) for source in given):
        return None
    named = pytree.tree_map_only(torch.Tensor, lambda t: sources.get(id(t), t), arguments)
    is_closed = not any(map(torch.is_tensor, pytree.tree_leaves(named)))
    return Call(op, (), named) if is_closed and len(set(nodes_in(named))) == len(sources) else None


def _is_size(value: Any) -> bool:
    return all(type(item) in (int, torch.SymInt) for item in _flat(value))
