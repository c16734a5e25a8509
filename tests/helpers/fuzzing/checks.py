"""What must hold between a model and its optimized form."""

import io
import itertools

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from fuzzing.programs import EXACT, MOVED


def graph_module(model):
    return getattr(model, "graph_module", model)


def runnable(model):
    return model.module() if isinstance(model, ExportedProgram) else model


def weights(model):
    if isinstance(model, ExportedProgram):
        return {**model.state_dict, **model.constants}
    module = graph_module(model)
    named = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    return named | {name: value for name, value in vars(module).items() if torch.is_tensor(value)}


def shape_env(model):
    module = graph_module(model)
    for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
        if mode := getattr(node.meta.get("val"), "fake_mode", None):
            return mode.shape_env
    return None


def _bits(tensor):
    return tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _bytes(tensor):
    return _bits(tensor).numpy().tobytes() if tensor.numel() else b""


def snapshot(model):
    """All of a model that optimizing it, or running the result, must leave alone."""
    module = graph_module(model)
    nodes = [
        (n.name, n.target, repr((n.args, n.kwargs)), [*n.users], {k: id(n.meta[k]) for k in n.meta})
        for part in module.modules()
        if isinstance(part, fx.GraphModule)
        for n in part.graph.nodes
    ]
    tensors = {name: (id(t), t.shape, t.stride(), _bytes(t)) for name, t in weights(model).items()}
    guards = getattr(shape_env(model), "guards", ())
    return nodes, tensors, str(getattr(model, "graph_signature", "")), len(guards)


def assert_same_value(found, expected, closeness):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), "types differ"
    if not expected.numel():
        return
    if closeness == MOVED:
        assert torch.equal(_bits(found), _bits(expected)), "moved values differ"
    elif closeness == EXACT or not expected.is_floating_point():
        is_same = (found == expected) | (found.isnan() & expected.isnan())
        assert is_same.all(), "exact values differ"
    else:
        scale = max(1.0, expected.nan_to_num(0, 0, 0).abs().max().item())
        assert torch.allclose(found, expected, 0, 2e-4 * scale, True), "rounded values differ"


def _shared(outputs, others):
    """The pairs that share memory: two outputs by position, or an output and a kind of tensor."""
    places = [(i, t.untyped_storage().data_ptr()) for i, t in enumerate(outputs) if t.numel()]
    pairs = {(i, j) for (i, a), (j, b) in itertools.combinations(places, 2) if a == b}
    owners = [(name, t.untyped_storage().data_ptr()) for name, t in others]
    return pairs | {(i, name) for i, a in places for name, b in owners if a == b}


def _overlaps(tensor):
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() and any(size > 1 and not stride for size, stride in steps)


def copies(inputs):
    """With the same strides, and sharing memory as they do."""
    storages = {x.untyped_storage()._cdata: x.untyped_storage().clone() for x in inputs}
    return [
        torch.empty(0, dtype=x.dtype).set_(
            storages[x.untyped_storage()._cdata], x.storage_offset(), x.shape, x.stride()
        )
        for x in inputs
    ]


class Run:
    """One call of a model on its own copy of the inputs."""

    def __init__(self, call, inputs):
        self.inputs = copies(inputs)
        torch.default_generator.manual_seed(0)
        captures = [(tensor, tensor.clone()) for tensor in getattr(call, "captures", ())]
        with torch.no_grad():
            self.outputs, self.structure = pytree.tree_flatten(call(*self.inputs))
            # A traced function and its optimized form both write the closure's own tensors.
            if any(not torch.equal(_bits(t), _bits(old)) for t, old in captures if t.numel()):
                self.outputs = [y.clone() for y in self.outputs]
                for tensor, old in captures:
                    tensor.copy_(old)
        self.next_draw = torch.rand(())
        self.weights = weights(call)
        others = [(f"input {i}", x) for i, x in enumerate(self.inputs)]
        others += [("weight", tensor) for tensor in self.weights.values()]
        self.shared = _shared(self.outputs, others)


def assert_same_run(found, expected, closeness, traced=None):
    """`traced` is the original's run on its example: others may give views by chance."""
    traced = traced or expected
    assert found.structure == expected.structure, "the outputs' structure differs"
    for slot, (new, old) in enumerate(zip(found.outputs, expected.outputs, strict=True)):
        assert_same_value(new, old, closeness[slot])
        is_due = old.is_contiguous() and traced is expected
        assert new.is_contiguous() or not is_due, "an output is no longer contiguous"
        assert _overlaps(old) or not _overlaps(new), "an output now overlaps itself"
    assert found.shared <= expected.shared, "an output shares memory that it did not"
    assert expected.shared & traced.shared <= found.shared, "an output is no longer a view"
    for new, old in zip(found.inputs, expected.inputs, strict=True):
        assert_same_value(new, old, EXACT)
    for name in found.weights.keys() & expected.weights.keys():
        assert_same_value(found.weights[name], expected.weights[name], EXACT)
    assert found.next_draw == expected.next_draw, "the random state differs"


def assert_always_contiguous(runs):
    """Of the outputs that the original makes contiguous whatever its inputs' strides."""
    for slot in range(len(runs[0][0].outputs) if runs else 0):
        found, expected = ([pair[side].outputs[slot] for pair in runs] for side in (0, 1))
        is_due = all(y.is_contiguous() for y in expected)
        assert all(y.is_contiguous() for y in found) or not is_due, "not always contiguous"


def trained(call, inputs):
    """The inputs' gradients, with the outputs written first; and the outputs after a step."""
    leaves = [x.requires_grad_(x.is_floating_point()) for x in copies(inputs)]
    torch.default_generator.manual_seed(0)
    outputs = [y for y in pytree.tree_leaves(call(*[x.clone() for x in leaves])) if y.requires_grad]
    for y in outputs:
        y.mul_(1)
    loss = sum((y * torch.linspace(-1, 1, y.numel()).view(y.shape)).sum() for y in outputs)
    loss.backward()
    with torch.no_grad():
        for parameter in call.parameters():
            if parameter.grad is not None:
                parameter -= 0.05 * parameter.grad.nan_to_num(0, 0, 0).clamp(-1, 1)
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]
    return gradients, Run(call, inputs).outputs


def assert_true_metadata(model):
    for node in graph_module(model).graph.nodes:
        if node.op == "call_function" and node.users:
            assert node.meta.get("val") is not None, "a node has no value"


def reloaded(model):
    file = io.BytesIO()
    is_program = isinstance(model, ExportedProgram)
    (torch.export.save if is_program else torch.save)(model, file)
    file.seek(0)
    return torch.export.load(file) if is_program else torch.load(file, weights_only=False)
