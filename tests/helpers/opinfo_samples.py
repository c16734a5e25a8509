"""PyTorch's own test samples of an op, and graphs that put each between two changes of layout."""

import contextlib
import functools
import itertools
import operator
import re
import warnings
from random import Random
from typing import NamedTuple

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from rewrite_engine import optimize
from rewrite_engine.frontends.pytorch.ops import schemas
from rewrite_engine.frontends.pytorch.ops.natures import is_pure

aten = torch.ops.aten
MAX_ELEMENTS = 30_000

# What sets an ATen op's name apart from that of the public function that calls it.
_AFFIXES = re.compile(r"^(_?native_|special_|linalg_|re\w+ion_)|(_backward.*|_kernel|\dd)$")
_PUBLIC_NAMES = {"_to_copy": "double", "__and__": "__rand__", "__or__": "__ror__"}
# Fake tensors cannot tell the shapes that these give.
_CUT_BY_A_TENSOR = (aten.narrow.Tensor, aten.tensor_split.tensor_indices_or_sections)


class Call(NamedTuple):
    op: torch._ops.OpOverload
    args: tuple
    kwargs: dict

    @property
    def tensors(self):
        return tensors_of((self.args, self.kwargs))

    def __str__(self):
        shown = pytree.tree_map_only(torch.Tensor, lambda t: f"{t.dtype}{list(t.shape)}", self[1:])
        return f"{self.op}{shown}"


def tensors_of(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class _Recorder(TorchDispatchMode):
    def __init__(self, name):
        super().__init__()
        self.name = name
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if schemas.name_of(op) == self.name and op not in _CUT_BY_A_TENSOR:
            tensors = tensors_of((args, kwargs, result))
            arguments = schemas.bind(schemas.parameters(op), args, kwargs)
            is_plain = all(t.layout == torch.strided and t.numel() < MAX_ELEMENTS for t in tensors)
            if is_plain and tensors_of(result) and is_pure(op, arguments):
                self.calls.append(Call(op, args, kwargs))
        return result


def _stem(name):
    return _AFFIXES.sub("", _PUBLIC_NAMES.get(name, name)).replace("_", "")


@functools.cache
def _functions():
    """Each OpInfo and its function, aliases too, by the last part of the function's name."""
    found = {}
    for info in op_db:
        for function in (info, *info.aliases):
            name = function.name.removesuffix(".default").rpartition(".")[2]
            found.setdefault(_stem(name), []).append((info, function))
    return found


def _fresh(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format)


@functools.cache
def calls_of(name):
    """The distinct calls of an ATen op that running the samples comes to."""
    torch.manual_seed(0)
    recorder, is_backward = _Recorder(name), "backward" in name
    for info, function in _functions().get(_stem(name), ()):
        dtypes = info.supported_dtypes("cpu")
        dtype = next((d for d in (torch.float32, torch.int64, torch.bool) if d in dtypes), None)
        wants_grad = is_backward and info.supports_autograd and "backward" not in info.name
        for sample in info.sample_inputs("cpu", dtype, requires_grad=wants_grad) if dtype else ():
            # Inference mode shows a composite op whole; without it, its parts show.
            for mode in (torch.inference_mode(), contextlib.nullcontext()):
                with warnings.catch_warnings(action="ignore"), mode, recorder:
                    result = function(sample.input, *sample.args, **sample.kwargs)
                    has_graph = wants_grad and not torch.is_inference_mode_enabled()
                    if has_graph and getattr(result, "requires_grad", False):
                        result.backward(torch.randn_like(result))
    distinct = {str(call): call for call in recorder.calls}
    return [pytree.tree_map_only(torch.Tensor, _fresh, call) for call in distinct.values()]


class Permute(NamedTuple):
    dims: tuple

    def fits(self, shape):
        return len(shape) == len(self.dims)

    def add(self, graph, node, shape, *, is_undone):
        dims = sorted(range(len(shape)), key=self.dims.__getitem__) if is_undone else self.dims
        return graph.call_function(aten.permute.default, (node, list(dims)))


class Shuffle(NamedTuple):
    """One axis cut in two, which trade places and are joined again."""

    axis: int
    """Counted from the end."""
    pieces: tuple

    def fits(self, shape):
        return len(shape) >= -self.axis and shape[self.axis] == self.pieces[0] * self.pieces[1]

    def add(self, graph, node, shape, *, is_undone):
        axis = self.axis % len(shape)
        cut = [*shape[:axis], *self.pieces[:: -1 if is_undone else 1], *shape[axis + 1 :]]
        dims = [*range(axis), axis + 1, axis, *range(axis + 2, len(cut))]
        node = graph.call_function(aten.reshape.default, (node, cut))
        node = graph.call_function(aten.permute.default, (node, dims))
        return graph.call_function(aten.reshape.default, (node, list(shape)))


def _changes(shape):
    """A cycle of all the axes, cycles of the leading ones, a swap of the last two, and shuffles."""
    rank = len(shape)
    if rank > 3 and min(shape[-2:]) > 1:
        yield Permute((*range(rank - 2), rank - 1, rank - 2))
    for count in range(rank, 1, -1):
        if shape[0] > 1 and any(size > 1 for size in shape[1:count]):
            yield Permute((*range(1, count), 0, *range(count, rank)))
    for axis, size in enumerate(shape):
        if factor := next((n for n in range(2, size) if size % n == 0), None):
            yield Shuffle(axis - rank, (factor, size // factor))


class Case(NamedTuple):
    """One tensor of the call is the input, and arrives in another layout. The rest are weights."""

    call: Call
    position: int | None
    change: Permute | Shuffle

    def __str__(self):
        return f"{self.change} around tensor {self.position} of {self.call}"


def cases_of(name, seed=0):
    cases = []
    for call in calls_of(name):
        results = tensors_of(call.op(*call.args, **call.kwargs))
        subjects = [] if name.startswith("new_") else list(enumerate(call.tensors))
        for position, tensor in subjects or [(None, results[0])]:
            cases += [Case(call, position, change) for change in _changes(tensor.shape)]
    Random(seed).shuffle(cases)
    return cases


def _module(case):
    """The graph, its inputs, and the results that the change does not fit, whose layout is free."""
    (op, args, kwargs), position, change = case
    root, graph, inputs, counter = torch.nn.Module(), fx.Graph(), [], itertools.count()
    if position is not None:
        arriving = case.call.tensors[position]
        inverse = fx.Graph()
        inverse.output(
            change.add(inverse, inverse.placeholder("x"), arriving.shape, is_undone=True)
        )
        inputs.append(_fresh(fx.GraphModule(root, inverse)(arriving)))
        subject = change.add(graph, graph.placeholder("x"), arriving.shape, is_undone=False)

    def node_for(tensor):
        if (index := next(counter)) == position:
            return subject
        root.register_buffer(f"weight_{index}", tensor)
        return graph.get_attr(f"weight_{index}")

    node = graph.call_function(op, *pytree.tree_map_only(torch.Tensor, node_for, (args, kwargs)))
    results, outputs, free = op(*args, **kwargs), [], []
    # A pool cannot move while its positions are read.
    for index, result in enumerate(tensors_of(results)[: 1 if "max_pool" in op.name() else None]):
        output = node if result is results else graph.call_function(operator.getitem, (node, index))
        if change.fits(result.shape):
            output = change.add(graph, output, result.shape, is_undone=True)
        else:
            free.append(index)
        outputs.append(output)
    graph.output(tuple(outputs))
    module = fx.GraphModule(root, graph)
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    FakeTensorProp(module, mode).propagate(*inputs)
    return module, tuple(inputs), free


def run_case(case, rules=None):
    """Asserts that optimizing keeps the values, and says whether every permute went."""
    module, inputs, free = _module(case)
    result = optimize(module, rules=rules, free_outputs=free)
    with warnings.catch_warnings(action="ignore"):
        expected, found = list(module(*inputs)), list(result.model(*inputs))
    for index, order in result.output_orders.items():
        expected[index] = expected[index].permute(order)
    if "empty" in case.call.op.name():
        expected, found = (list(map(torch.zeros_like, side)) for side in (expected, found))
    torch.testing.assert_close(
        found, expected, rtol=1e-4, atol=1e-4, equal_nan=True, msg=lambda text: f"{case}\n{text}"
    )
    return not any("permute" in str(node.target) for node in result.model.graph.nodes)
