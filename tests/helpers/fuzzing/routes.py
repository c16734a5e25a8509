"""Each way into the optimizer. The costly ones get a small share of the programs."""

from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.split_module import split_module

from fuzzing.programs import DYNAMIC
from rewrite_engine import trace


class Model(NamedTuple):
    model: Any
    examples: Any = None
    """For a model that does not know its inputs' types."""


class Plain(nn.Module):
    """No `GraphModule`, so that the optimizer exports it."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *inputs):
        return self.inner(*inputs)


def by_hand(program, is_dynamic):
    """ATen ops with their `meta["val"]`, which is had from a real run since that is quickest."""
    return Model(with_values(program.graph_module(), examples(program)))


def examples(program):
    return tuple(
        x.requires_grad_(program.trains and x.is_floating_point()) for x in program.inputs()
    )


@torch.no_grad()
def with_values(module, inputs):
    mode, inputs, values, storages = FakeTensorMode(), iter(inputs), {}, {}

    def fake(value):
        if isinstance(value, list | tuple):
            return type(value)(map(fake, value))
        if not isinstance(value, torch.Tensor):
            return value
        real = value.untyped_storage()
        storage = storages.setdefault(real._cdata, torch.UntypedStorage(real.size(), device="meta"))
        place = value.storage_offset(), value.shape, value.stride()
        meta = torch.empty(0, dtype=value.dtype, device="meta").set_(storage, *place)
        torch._C._set_conj(meta, value.is_conj())
        return FakeTensor(mode, meta, value.device).requires_grad_(value.requires_grad)

    for node in list(module.graph.nodes)[:-1]:
        if node.op == "call_function":
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.get)
            values[node] = node.target(*args, **kwargs)
        elif node.op == "get_attr":
            values[node] = getattr(module, node.target).detach().clone()
        else:
            values[node] = next(inputs)
        node.meta["val"] = fake(values[node])
    return module


def python(program, is_dynamic):
    return Model(program.graph_module(as_python=True, is_dynamic=is_dynamic), examples(program))


def made(program, is_dynamic):
    module = program.graph_module(is_dynamic=is_dynamic)
    mode = "symbolic" if is_dynamic else "fake"
    return Model(
        make_fx(module, tracing_mode=mode, _allow_non_fake_inputs=True)(*examples(program))
    )


def traced(program, is_dynamic):
    return Model(trace(Plain(program.graph_module()).forward, *program.inputs()))


def module(program, is_dynamic):
    return Model(Plain(program.graph_module()), examples(program))


def compiled(program, is_dynamic):
    return Model(Plain(program.graph_module(is_dynamic=is_dynamic)))


def nested(program, is_dynamic):
    """Exported and decomposed, with every three steps in a module of their own."""
    root = program.graph_module()
    part = {node: index // 3 for index, node in enumerate(root.graph.nodes)}
    parts = split_module(root, root, part.__getitem__, keep_original_order=True)
    return Model(torch.export.export(Plain(parts), examples(program)).run_decompositions())


def exported(program, is_dynamic):
    inputs = examples(program)
    shapes = [
        {axis: Dim.AUTO for axis, n in enumerate(x.shape) if n and not n % DYNAMIC} for x in inputs
    ]
    root = program.graph_module(is_dynamic=is_dynamic)
    return Model(torch.export.export(root, inputs, dynamic_shapes=shapes if is_dynamic else None))


def unlifted(program, is_dynamic):
    return Model(exported(program, is_dynamic).model.module())


def core(program, is_dynamic):
    return Model(exported(program, is_dynamic).model.run_decompositions())


def edge(program, is_dynamic):
    from executorch.exir import EdgeCompileConfig, to_edge

    config = EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=len(program.values) % 2)
    manager = to_edge(exported(program, is_dynamic).model, compile_config=config)
    return Model(manager.exported_program())


SHARES = {by_hand: 1200, python: 80, made: 120, traced: 15, exported: 20, module: 5, unlifted: 5}
SHARES |= {core: 8, nested: 4, edge: 4, compiled: 8}
DYNAMIC_ROUTES = {python, made, exported, unlifted, core, edge, compiled}
