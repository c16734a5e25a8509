"""Holding the descriptions of a back end's ops to its reference kernels."""

import torch
from graphs import captured, op_names
from rule_helpers import write

from rewrite_engine import optimize
from rewrite_engine.api.rule_sets import rule_set
from rewrite_engine.rules import FOLDER


def integers(*shape, dtype=torch.int8):
    return torch.randint(1, 100, shape).to(dtype)


def described_ops(namespace, folder):
    """By a copy of the built-in file, which is checked against the schemas as a user's is."""
    rules = rule_set(write(folder, (FOLDER / "aten" / f"{namespace}.rules").read_bytes()))
    names = {op for name in rules.descriptions for op in rules.families.get(name, [name])}
    return {name.partition("::")[2] for name in names if name.startswith(f"{namespace}::")}


def permutes_left(op, order, *inputs, **options):
    """Of those around `op`, which runs with its axes in this order. The values must stay."""
    back = [order.index(axis) for axis in range(len(order))]

    def function(*xs):
        return op(*[x.permute(order).contiguous() for x in xs]).permute(back).contiguous()

    model = optimize(captured(function, *inputs), **options).model
    torch.testing.assert_close(model(*inputs), function(*inputs))
    return sum(name in ("permute", "transpose") for name in op_names(model))


def permuted_sizes(program):
    """The bytes of each permute of an edge program."""
    names = ("permute_copy", "transpose_copy", "transpose")
    nodes = [n for n in program.graph.nodes if n.op == "call_function"]
    values = [n.meta["val"] for n in nodes if set(n.target.__name__.split(".")) & set(names)]
    return [value.numel() * value.element_size() for value in values]
