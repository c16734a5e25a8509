"""How much data a small model moves once it is optimized."""

import math

import torch
from optimizing import Function, assert_equivalent, export
from torch.utils._pytree import tree_leaves

from rewrite_engine import optimize

KERNELS = ["layout", "matmul", "kernels"]
_MOVING = {"permute", "transpose", "t", "mT", "movedim", "pixel_shuffle", "pixel_unshuffle"}
_MOVING |= {"slice", "select", "narrow", "split", "split_with_sizes", "chunk", "unbind", "expand"}
_MOVING |= {"cat", "stack", "roll", "index", "index_select", "embedding", "channel_shuffle"}


def first(x):
    return x.movedim(-1, 1)


def last(x):
    return x.movedim(1, -1)


def shuffle(x, groups, axis=1):
    axis %= x.dim()
    return x.unflatten(axis, (groups, -1)).transpose(axis, axis + 1).flatten(axis, axis + 1)


def rank_limit(rank):
    return lambda term: math.inf if any(v.rank > rank for v in (term, *term.operands)) else None


def rewritten(function, *shapes, weights=(), decompose=True, dynamic=None, **options):
    """A tuple among the shapes or the weights stands for random floats. Values are compared."""

    def made(spec):
        return torch.randn(spec) if isinstance(spec, tuple) else spec

    module = Function(function, **{name: made(spec) for name, spec in dict(weights).items()})
    inputs = tuple(map(made, shapes))
    program = export(module, *inputs, decompose=decompose, dynamic_shapes=dynamic and (dynamic,))
    result = optimize(program, **options)
    assert_equivalent(result.model, program, *inputs)
    return result, program, inputs


def moved(*args, **options):
    """Elements, of values that depend on an input. Copies that only strides call for are free."""
    program = rewritten(*args, **options)[0].model
    live, count = set(program.graph_signature.user_inputs), 0
    for node in program.graph.nodes:
        if node.op == "call_function" and any(n.name in live for n in node.all_input_nodes):
            live.add(node.name)
            if node.target.__name__.partition(".")[0] in _MOVING:
                count += sum(tensor.numel() for tensor in tree_leaves(node.meta["val"]))
    return count
