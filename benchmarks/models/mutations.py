"""Results made wrong on purpose. All axes have one size, so no shape gives a fault away."""

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from onnxruntime import GraphOptimizationLevel
from torch import fx

from benchmarks.peers.onnx import session
from rewrite_engine import VerificationError, certify, optimize

NAMES = ("a wrong axis", "an inverse permutation", "a reshaped constant", "swapped operands")
AXIS, INVERSE, RESHAPED, SWAPPED = NAMES
_SIZE, _RANK = 3, 4
_INPUT = np.random.default_rng(0).standard_normal((_SIZE,) * _RANK).astype(np.float32)
_OPS = ["permute"] * 5 + ["scale", "shift", "sub", "matmul", "softmax", "cumsum", "centre", "join"]
_aten = torch.ops.aten
Mutation = tuple[str, Callable[[Any], None]]
"""Its kind, and what edits a copy of the model."""


class Step(NamedTuple):
    op: str
    other: int
    """An earlier value. The first operand is the last one."""
    order: list[int]
    weight: Any


def drawn_steps(seed: int) -> list[Step]:
    chance, numbers = Random(seed), np.random.default_rng(seed)

    def step(position: int) -> Step:
        shape = [chance.choice([1, _SIZE, _SIZE]) for _ in range(_RANK)]
        weight = numbers.uniform(0.5, 1.5, shape).astype(np.float32)
        order = chance.sample(range(_RANK), _RANK)
        return Step(chance.choice(_OPS), chance.randint(0, position), order, weight)

    return list(map(step, range(14)))


def _inverse(order: Any) -> list[int]:
    return np.argsort(order).tolist()


class _Steps(torch.nn.Module):
    def __init__(self, steps: list[Step]) -> None:
        super().__init__()
        self.steps = steps
        self.weights = torch.nn.ParameterList([torch.from_numpy(step.weight) for step in steps])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        values = [x]
        for (op, other, order, _), w in zip(self.steps, self.weights, strict=True):
            x, y, axis = values[-1], values[other], order[0]
            results = {
                "permute": partial(x.permute, order),
                "scale": partial(x.mul, w),
                "shift": partial(x.sub, w),
                "sub": partial(x.sub, y),
                "matmul": lambda x=x, y=y: x.tanh() @ y.sin(),
                "softmax": partial(x.softmax, axis),
                "cumsum": partial(x.cumsum, axis),
                "centre": lambda x=x, axis=axis: x - x.mean([axis], True),
                "join": lambda x=x, y=y, a=axis: torch.cat(
                    [x.narrow(a, 0, 1), y.narrow(a, 1, 2)], a
                ),
            }
            values.append(results[op]())
        return values[-1]


class TorchKind:
    name = "PyTorch"

    @staticmethod
    def model(steps: list[Step]) -> fx.GraphModule:
        program = torch.export.export(_Steps(steps), (torch.from_numpy(_INPUT),))
        return program.module(check_guards=False)

    @staticmethod
    def run(model: fx.GraphModule) -> Any:
        return model(torch.from_numpy(_INPUT)).detach().numpy()

    @staticmethod
    def copy(model: fx.GraphModule) -> fx.GraphModule:
        return copy.deepcopy(model)

    @staticmethod
    def mutations(old: fx.GraphModule, new: fx.GraphModule) -> Iterator[Mutation]:
        def with_arguments(name: str, changes: dict[int, Any], model: fx.GraphModule) -> None:
            node = next(node for node in model.graph.nodes if node.name == name)
            node.args = tuple(
                changes.get(i, lambda a, i=i: a[i])(node.args) for i in range(len(node.args))
            )
            model.recompile()

        def reshaped(name: str, model: fx.GraphModule) -> None:
            folded = model.get_parameter(name)
            source = old.get_parameter(name.partition("_folded")[0].replace("_", "."))
            folded.data = source.data.view(folded.shape)

        for node in new.graph.nodes:
            edit = partial(partial, with_arguments, node.name)
            op = getattr(node.target, "overloadpacket", None)
            if node.op == "get_attr" and "_folded" in node.target:
                yield RESHAPED, partial(reshaped, node.target)
            elif op is _aten.permute:
                yield INVERSE, edit({1: lambda args: _inverse(args[1])})
            elif op in (_aten.sub, _aten.matmul, _aten.bmm, _aten.mm):
                yield SWAPPED, edit({0: lambda args: args[1], 1: lambda args: args[0]})
            elif op is _aten.cat:
                yield SWAPPED, edit({0: lambda args: args[0][::-1]})
            elif op in (_aten.softmax, _aten.cumsum):
                yield AXIS, edit({1: lambda args: (args[1] + 1) % _RANK})
            elif op is _aten.mean:
                yield AXIS, edit({1: lambda args: [(args[1][0] + 1) % _RANK]})


class OnnxKind:
    name = "ONNX"

    @staticmethod
    def model(steps: list[Step]) -> onnx.ModelProto:
        nodes, weights, values = [], [], ["x"]

        def call(op: str, *inputs: Any, **attributes: Any) -> str:
            names = [x if isinstance(x, str) else constant(x) for x in inputs]
            nodes.append(helper.make_node(op, names, [f"v{len(nodes)}"], **attributes))
            return nodes[-1].output[0]

        def constant(array: Any) -> str:
            weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(weights)}"))
            return weights[-1].name

        def result(op: str, x: str, y: str, order: list[int], w: Any) -> str:
            axis = order[0]
            return {
                "permute": lambda: call("Transpose", x, perm=order),
                "scale": lambda: call("Mul", x, w),
                "shift": lambda: call("Sub", x, w),
                "sub": lambda: call("Sub", x, y),
                "matmul": lambda: call("MatMul", call("Tanh", x), call("Sin", y)),
                "softmax": lambda: call("Softmax", x, axis=axis),
                "cumsum": lambda: call("CumSum", x, axis),
                "centre": lambda: call("Sub", x, call("ReduceMean", x, axes=[axis])),
                "join": lambda: call(
                    "Concat",
                    call("Slice", x, [0], [1], [axis]),
                    call("Slice", y, [1], [_SIZE], [axis]),
                    axis=axis,
                ),
            }[op]()

        for op, other, order, weight in steps:
            values.append(result(op, values[-1], values[other], order, weight))
        ends = [
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, _INPUT.shape)]
            for name in (values[0], values[-1])
        ]
        graph = helper.make_graph(nodes, "steps", *ends, weights)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)])

    @staticmethod
    def run(model: onnx.ModelProto) -> Any:
        running = session(model.SerializeToString(), GraphOptimizationLevel.ORT_DISABLE_ALL)
        return running.run(None, {"x": _INPUT})[0]

    @staticmethod
    def copy(model: onnx.ModelProto) -> onnx.ModelProto:
        """Without the inner shapes, which a mutation would contradict."""
        model = copy.deepcopy(model)
        del model.graph.value_info[:]
        return model

    @staticmethod
    def mutations(old: onnx.ModelProto, new: onnx.ModelProto) -> Iterator[Mutation]:
        def inverted(position: int, model: onnx.ModelProto) -> None:
            order = model.graph.node[position].attribute[0].ints
            order[:] = _inverse(order)

        def swapped(position: int, model: onnx.ModelProto) -> None:
            model.graph.node[position].input.reverse()

        def next_axis(position: int, model: onnx.ModelProto) -> None:
            for attribute in model.graph.node[position].attribute:
                if attribute.name == "axis":
                    attribute.i = (attribute.i + 1) % _RANK
                elif attribute.name == "axes":
                    attribute.ints[0] = (attribute.ints[0] + 1) % _RANK

        def reshaped(position: int, model: onnx.ModelProto) -> None:
            folded = model.graph.initializer[position]
            source = folded.name.partition("_rearranged")[0]
            folded.raw_data = next(w for w in old.graph.initializer if w.name == source).raw_data

        edits = dict.fromkeys(["Sub", "MatMul", "Concat"], (SWAPPED, swapped))
        edits |= dict.fromkeys(["Softmax", "ReduceMean"], (AXIS, next_axis))
        edits["Transpose"] = INVERSE, inverted
        for position, node in enumerate(new.graph.node):
            if node.op_type in edits:
                yield edits[node.op_type][0], partial(edits[node.op_type][1], position)
        for position, weight in enumerate(new.graph.initializer):
            if "_rearranged" in weight.name:
                yield RESHAPED, partial(reshaped, position)


def trial(count: int, kind: Any) -> Counter[tuple[str, bool]]:
    """By kind of mutation, and whether it was caught. Only those count that change the values."""
    outcomes: Counter[tuple[str, bool]] = Counter()
    for seed in itertools.takewhile(lambda _: outcomes.total() < count, itertools.count()):
        model = kind.model(drawn_steps(seed))
        result = optimize(model, rules=["layout", "matmul"][: 1 + seed % 2])
        if not certify(model, replace(result, model=kind.copy(result.model))).certified:
            raise AssertionError(f"the right result of seed {seed} is not certified")
        expected = kind.run(model)
        for name, edit in kind.mutations(model, result.model):
            edit(mutant := kind.copy(result.model))
            if _differs(kind, mutant, expected):
                outcomes[name, _is_caught(model, replace(result, model=mutant))] += 1
    return outcomes


def _differs(kind: Any, mutant: Any, expected: Any) -> bool:
    try:
        found = kind.run(mutant)
    except Exception:
        return False  # Then the first run would tell.
    return found.shape == expected.shape and not np.allclose(found, expected, 1e-3, 1e-4)


def _is_caught(model: Any, result: Any) -> bool:
    try:
        certify(model, result)
    except VerificationError:
        return True
    return False
