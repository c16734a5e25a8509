"""Small models from functions, and optimizing one with all of the fuzzer's checks."""

import functools

import torch
from fuzzing import checks
from fuzzing.programs import ROUNDED
from torch import nn

from rewrite_engine import optimize

NHWC, NCHW = (0, 2, 3, 1), (0, 3, 1, 2)

_SAME_OP = {"reshape": "view", "contiguous": "clone", "transpose": "permute", "t": "permute"}


class Function(nn.Module):
    """Calls `function(self, *inputs)`. The other arguments are its parameters and buffers."""

    def __init__(self, function, **state):
        super().__init__()
        self.function = function
        for name, value in state.items():
            if isinstance(value, nn.Module | nn.Parameter):
                setattr(self, name, value)
            else:
                self.register_buffer(name, value)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def weight(*shape):
    return nn.Parameter(torch.randn(shape))


@functools.cache
def _decompositions():
    return torch.export.default_decompositions().materialize()


def export(module, *inputs, decompose=False, **options):
    program = torch.export.export(module, inputs, **options)
    return program.run_decompositions(dict(_decompositions())) if decompose else program


def calls(model):
    """The names of the ops, with one name for the spellings of each."""
    nodes = [n for n in checks.graph_module(model).graph.nodes if n.op.startswith("call")]
    names = [str(getattr(n.target, "__name__", n.target)) for n in nodes]
    names = [name.removeprefix("aten.").partition(".")[0] for name in names]
    names = [name.removesuffix("_copy") if name != "_to_copy" else name for name in names]
    return [_SAME_OP.get(name, name) for name in names if name != "_guards_fn"]


def nodes_of(model, name):
    nodes = checks.graph_module(model).graph.nodes
    return [n for n in nodes if getattr(n.target, "__name__", "").partition(".")[0] == name]


def assert_equivalent(optimized, original, *inputs):
    found = checks.Run(checks.runnable(optimized), inputs)
    expected = checks.Run(checks.runnable(original), inputs)
    checks.assert_same_run(found, expected, [ROUNDED] * len(expected.outputs))


def checked(model, *inputs, examples=None, **options):
    """The result of `optimize`, once it is seen to behave as `model` does and to leave it alone."""
    before = checks.snapshot(model)
    result = optimize(model, examples, **options)
    assert result.report.after.cost <= result.report.before.cost
    found = checks.Run(checks.runnable(result.model), inputs)
    assert checks.snapshot(model) == before
    expected = checks.Run(checks.runnable(model), inputs)
    checks.assert_same_run(found, expected, [ROUNDED] * len(expected.outputs))
    return result
