"""Small helpers for tests that optimize a function and look at the graph."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from rewrite_engine import optimize


def nchw(x):
    return x.permute(0, 3, 1, 2)


def nhwc(x):
    return x.permute(0, 2, 3, 1)


def captured(function, *inputs):
    return make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)


def op_names(model):
    calls = [node for node in model.graph.nodes if node.op == "call_function"]
    return [node.target.__name__.split(".")[0] for node in calls]


def optimized(function, *inputs, **options):
    """The result for `function`, once it has been seen to give the same values."""
    result = optimize(captured(function, *inputs), **options)
    torch.testing.assert_close(result.model(*inputs), function(*inputs))
    return result
