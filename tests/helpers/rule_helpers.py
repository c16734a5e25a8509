"""Running rules on small functions, and reading the result back as one expression."""

from typing import NamedTuple

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from rewrite_engine import Report, optimize


class Run(NamedTuple):
    graph: str
    report: Report


def traced(function, *inputs):
    return make_fx(function, tracing_mode="fake")(*inputs)


def spelled(module):
    """The outputs as nested calls of ops without overloads. The inputs are x, y, z and w."""
    inputs = dict(zip(module.graph.find_nodes(op="placeholder"), "xyzw", strict=False))

    def spell(value):
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(spell, value))}]"
        if not isinstance(value, fx.Node):
            return repr(value)
        if not value.op.startswith("call"):
            return inputs.get(value, "constant")
        arguments = [*map(spell, value.args), *(f"{k}={spell(v)}" for k, v in value.kwargs.items())]
        name = getattr(value.target, "__name__", value.target).partition(".")[0]
        return f"{name}({', '.join(arguments)})"

    return spell(module.graph.output_node().args[0]).removeprefix("[").removesuffix("]")


def run(rules, function, *inputs, **options):
    """Optimizes `function`, and checks that its values stay. A tuple for an input is a shape."""
    inputs = [torch.randn(x) if isinstance(x, tuple) else x for x in inputs or [(2, 3)]]
    result = optimize(traced(function, *inputs), rules=rules, **options)
    torch.testing.assert_close(result.model(*inputs), function(*inputs))
    return Run(spelled(result.model), result.report)


def write(folder, text, name="mine.rules"):
    path = folder / name
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path
