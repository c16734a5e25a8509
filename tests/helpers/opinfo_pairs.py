"""Every ATen call that an OpInfo's samples come to, in graphs that tempt the optimizer."""

import contextlib
import itertools
import operator
import warnings
from collections import defaultdict

import torch
from fuzzing import checks, routes
from opinfo_samples import Call, tensors_of
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from rewrite_engine import optimize
from rewrite_engine.frontends.pytorch.ops import fakes, schemas

aten = torch.ops.aten
_LARGEST = 5000
_SAMPLES = 30
# These give memory that nothing was written to, or read past an operand that is not as sampled.
_UNDEFINED = (
    "empty",
    "resize",
    "as_strided",
    "set_",
    "_reshape_alias",
    "_embedding_bag",
    "mkldnn",
    "zerotensor",
)


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = defaultdict(dict)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        call = Call(op, args, kwargs or {})
        is_plain = all(fakes.is_strided(t) and t.numel() < _LARGEST for t in call.tensors)
        if is_plain and op.namespace == "aten" and not any(w in op.name() for w in _UNDEFINED):
            copied = pytree.tree_map_only(torch.Tensor, _contiguous_copy, call)
            self.calls[op].setdefault(str(call), copied)
        return op(*call.args, **call.kwargs)


def _contiguous_copy(tensor):
    with torch.inference_mode(False):
        return tensor.detach().clone(memory_format=torch.contiguous_format)


def calls_by_op(info):
    """Composite ops whole and in parts, the in-place form, and the backward pass."""
    dtypes = info.supported_dtypes("cpu")
    liked = torch.float32, torch.int64, torch.complex64, torch.bool
    dtype = next((dtype for dtype in liked if dtype in dtypes), None)
    has_gradient = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    has_gradient &= dtype in (torch.float32, torch.complex64)
    samples = info.sample_inputs("cpu", dtype, requires_grad=has_gradient) if dtype else ()
    recorder = _Recorder()
    for sample in itertools.islice(samples, _SAMPLES):
        args, kwargs = sample.args, sample.kwargs
        with warnings.catch_warnings(action="ignore"), recorder, contextlib.suppress(RuntimeError):
            with torch.inference_mode():
                info(sample.input, *args, **kwargs)
            results = [y for y in tensors_of(info(sample.input, *args, **kwargs)) if y.grad_fn]
            torch.autograd.backward(results, [torch.ones_like(y).cumsum(-1) for y in results])
            if info.inplace_variant and not sample.broadcasts_input:
                with torch.no_grad():
                    info.inplace_variant(sample.input.clone(), *args, **kwargs)
    return {op: list(calls.values()) for op, calls in recorder.calls.items()}


def _with_other_axes(call):
    """The call with each argument that may name axes changed."""
    arguments = schemas.bind(schemas.parameters(call.op), call.args, call.kwargs) or {}
    rank = max((tensor.dim() for tensor in call.tensors), default=0)
    # A backward kernel takes its arguments on trust, and may crash on others.
    is_trusting = "backward" in call.op.name() and not schemas.name_of(call.op).startswith("s")
    for name, value in arguments.items() if not is_trusting and call.op.name()[6] != "_" else ():
        if name.startswith(("dim", "ax")):
            others = [value[::-1]] if isinstance(value, list | tuple) else []
            others += [value - 1, value + 1, rank - 1] if type(value) is int else []
            for other in others:
                yield Call(call.op, *schemas.unbind(call.op, {**arguments, name: other}))


def family_of(call, others):
    """The call, and calls on its very tensors with other arguments: those that run."""
    types = [(t.shape, t.dtype) for t in call.tensors]
    alike = [
        c for c in others if c is not call and [(t.shape, t.dtype) for t in c.tensors] == types
    ]
    found = {}
    for candidate in [call, *alike[:3], *_with_other_axes(call)]:
        # Other tensors may be indices that do not fit.
        if any(candidate is other for other in alike) and not all(
            t.is_floating_point() for t in call.tensors
        ):
            continue
        supply = iter([tensor.clone() for tensor in call.tensors])
        args, kwargs = pytree.tree_map_only(
            torch.Tensor, lambda _, s=supply: next(s), candidate[1:]
        )
        with contextlib.suppress(RuntimeError, IndexError, ValueError, TypeError):
            if all(map(fakes.is_strided, tensors_of(call.op(*args, **kwargs)))):
                found.setdefault(str(candidate), candidate)
    return list(found.values())


def graph_of(family, order):
    """Each tensor of the highest rank arrives permuted, and is permuted back and copied."""
    graph, inputs, operands = fx.Graph(), [], []
    for number, tensor in enumerate(family[0].tensors):
        node = graph.placeholder(f"x{number}")
        is_moved = tensor.dim() == len(order)
        inputs.append(_contiguous_copy(tensor.permute(order)) if is_moved else tensor)
        operands.append((node, is_moved))
    back, results = sorted(range(len(order)), key=order.__getitem__), []

    def arriving(node, is_moved):
        node = graph.call_function(aten.permute.default, (node, back)) if is_moved else node
        how = {"memory_format": torch.contiguous_format}
        return graph.call_function(aten.clone.default, (node,), how)

    for call in family:
        supply = iter([arriving(*operand) for operand in operands])
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda _, s=supply: next(s), call[1:])
        node = graph.call_function(call.op, args, kwargs)
        real = call.op(*pytree.tree_map_only(torch.Tensor, torch.clone, call.args), **call.kwargs)
        for index, value in enumerate(real) if isinstance(real, list | tuple) else [(None, real)]:
            if torch.is_tensor(value):
                item = (
                    node if index is None else graph.call_function(operator.getitem, (node, index))
                )
                results.append(item)
                if value.dim() == len(order) and len(results) % 2:
                    results[-1] = graph.call_function(aten.permute.default, (item, order))
    graph.output(tuple(results))
    return fx.GraphModule(torch.nn.Module(), graph), inputs


def _annotated(module, inputs):
    """With fake values as tracing gives them, or else as a real run has them."""
    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    try:
        with fakes.quiet():
            FakeTensorProp(module, mode).propagate(*inputs)
    except Exception:
        return routes.with_values(module, checks.copies(inputs))
    return module


def makes_dense(call):
    """Whether the results have no gaps in memory where the operands have some."""

    def with_gaps(tensor):
        return torch.stack([tensor, tensor], -1)[..., 0]

    args, kwargs = pytree.tree_map_only(torch.Tensor, with_gaps, call[1:])
    try:
        results = tensors_of(call.op(*args, **kwargs))
    except RuntimeError:
        return True
    return all(fakes.is_dense(y) for y in results if fakes.is_strided(y))


def try_family(family, order):
    """Raises if the result differs in values, in contiguity or in what it shares."""
    module, inputs = graph_of(family, order)
    with warnings.catch_warnings(action="ignore"):
        expected = checks.Run(module, inputs)
        found = checks.Run(optimize(_annotated(module, inputs)).model, inputs)
    torch.testing.assert_close(
        found.outputs, expected.outputs, rtol=1e-3, atol=1e-4, equal_nan=True
    )
    for new, old in zip(found.outputs, expected.outputs, strict=True):
        assert new.is_contiguous() or not old.is_contiguous(), "an output is no longer contiguous"
    assert found.shared == expected.shared, "the outputs share other memory"
