"""Random ONNX graphs. Each node is run as it is added, at several sizes, which gives its shape."""

import math
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper
from onnx_models import is_valid, session

from .onnx_recipes import RECIPES

SIZES = ({"n": 2, "m": 3}, {"n": 3, "m": 2}, {"n": 1, "m": 5}, {"n": 4, "m": 1})
_LARGEST = 3000


class Tensor(NamedTuple):
    name: str
    data: list[Any]
    """At each of the sizes."""
    is_exact: bool
    """Whether its last bits are the same in any layout, so that an op may round or compare it."""

    @property
    def shape(self):
        """With `None` for a size that varies."""
        columns = zip(*[array.shape for array in self.data], strict=True)
        return [sizes[0] if len(set(sizes)) == 1 else None for sizes in columns]

    @property
    def rank(self):
        return self.data[0].ndim


class Refused(Exception):
    """A recipe does not fit its operand."""


class Drawing:
    def __init__(self, random):
        self.random, self.numbers = random, np.random.default_rng(random.getrandbits(32))
        self.opset = random.choice([11, 12, 13, 14, 17, 18, 19, 21, 23])
        self.nodes, self.weights, self.functions, self.inputs, self.pool = [], {}, [], [], []
        self.count = 0
        extents = random.choice([[2], [4], [2, 3, 4, 5], [1, 2, 3, 4], [2, 4, 6]])
        shape = random.choices(extents, k=random.choice([2, 3, 3, 4, 4, 4, 5]))
        for symbol in random.choice(["", "", "n", "nm"]):
            shape[random.randrange(len(shape))] = symbol
        for _ in range(random.choice([1, 1, 2])):
            data = [self.floats([sizes.get(n, n) for n in shape]) for sizes in SIZES]
            self.pool.append(Tensor(self.name(), data, True))
            self.inputs.append(helper.make_tensor_value_info(self.pool[-1].name, 1, shape))
        self.feeds = [{x.name: x.data[i] for x in self.pool} for i in range(len(SIZES))]

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def floats(self, shape):
        return np.asarray(self.numbers.standard_normal(shape), np.float32)

    def require(self, condition):
        if not condition:
            raise Refused

    def weight(self, array):
        array = np.asarray(array, np.int64 if isinstance(array, list | int) else None)
        name = self.name()
        self.weights[name] = onnx.numpy_helper.from_array(array, name)
        return Tensor(name, [array] * len(SIZES), True)

    def op(self, op, *inputs, results=1, is_exact=True, captured=(), since=(), **attributes):
        """`since` has an opset, and the attributes that are inputs from that one on."""
        self.require(onnx.defs.has(op, self.opset) or attributes.get("domain"))
        if since and self.opset >= since[0]:
            inputs += tuple(attributes.pop(name) for name in since[1:])
        tensors = [x if x is None or isinstance(x, Tensor) else self.weight(x) for x in inputs]
        names = [self.name() for _ in range(results)]
        node = helper.make_node(op, [x.name if x else "" for x in tensors], names, **attributes)
        read = {x.name: x for x in (*tensors, *captured) if x}
        values = [_info(x, [None] * x.rank) for x in read.values() if x.name not in self.weights]
        alone = self.model([node], values, [onnx.ValueInfoProto(name=name) for name in names])
        try:
            running = session(alone)
            runs = [
                running.run(None, {x.name: read[x.name].data[i] for x in values})
                for i in range(len(SIZES))
            ]
        except Exception:
            raise Refused from None
        arrays = [array for run in runs for array in run]
        self.require(all(0 < a.size < _LARGEST and np.abs(a * 1.0).max() < 1e4 for a in arrays))
        self.require(len({tuple([array.ndim for array in run]) for run in runs}) == 1)
        self.nodes.append(node)
        is_exact &= all(x.is_exact for x in read.values())
        made = [
            Tensor(name, list(data), is_exact) for name, *data in zip(names, *runs, strict=True)
        ]
        return made if results > 1 else made[0]

    def model(self, nodes, inputs, outputs):
        read = {name for node in nodes for name in node.input}
        weights = [weight for name, weight in self.weights.items() if name in read]
        graph = helper.make_graph(nodes, "drawn", inputs, outputs, weights)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("own", 1)]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=10, functions=self.functions
        )

    def size(self, x, axis):
        """As a list of one, which the graph works out."""
        return self.op("Gather", self.op("Shape", x), [axis])

    def sizes(self, x, groups):
        """A list with a number as it is, and for each list of axes the product of their sizes."""
        parts = []
        for group in groups:
            if isinstance(group, int) or (None not in (dims := [x.shape[a] for a in group])):
                parts.append(self.weight([group if isinstance(group, int) else math.prod(dims)]))
                continue
            parts.append(self.size(x, group[0]))
            for axis in group[1:]:
                parts[-1] = self.op("Mul", parts[-1], self.size(x, axis))
        return self.op("Concat", *parts, axis=0)

    def step(self):
        x = self.pool[-1] if self.random.random() < 0.7 else self.random.choice(self.pool)
        count = len(self.nodes)
        try:
            self.require(x.rank > 0)
            made = self.random.choice(RECIPES)(self, x)
        except Refused:
            del self.nodes[count:]
            return
        self.pool += made if isinstance(made, list) else [made]


def _info(x, shape):
    return helper.make_tensor_value_info(
        x.name, helper.np_dtype_to_tensor_dtype(x.data[0].dtype), shape
    )


def drawn_model(random):
    """A model, and inputs for it."""
    drawing = Drawing(random)
    first, length = len(drawing.pool), random.randint(3, 14)
    while len(drawing.pool) < first + length:
        drawing.step()
    read = {name for node in drawing.nodes for name in node.input}
    made = drawing.pool[first:]
    outputs = {x.name: x for x in made if x.name not in read or random.random() < 0.05}
    values = [_info(x, [None] * x.rank) for x in outputs.values() or made[-1:]]
    model = drawing.model(drawing.nodes, drawing.inputs, values)
    # ONNX's inference and its runtime disagree on a few shapes, and then refuse what follows.
    return (model, drawing.feeds) if is_valid(model) else drawn_model(random)
