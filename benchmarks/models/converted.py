"""A channels-last CNN as converters from TensorFlow write it: op by op, with Transposes between.

It has inverted residuals, squeeze and excitation, a decoder with skips, and two heads.
"""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

_TO_FIRST, _TO_LAST = [0, 3, 1, 2], [0, 2, 3, 1]


class _Converter:
    def __init__(self) -> None:
        self.tape = ir.tape.Tape()
        self.random = np.random.default_rng(0)

    def op(self, name: str, *inputs: Any, **attributes: Any) -> ir.Value:
        values = [x if x is None or isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        return self.tape.op(name, values, attributes)

    def constant(self, value: Any) -> ir.Value:
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        return self.tape.initializer(ir.tensor(array), f"constant{len(self.tape.initializers)}")

    def channels_first(self, name: str, x: ir.Value, *inputs: Any, **attributes: Any) -> ir.Value:
        y = self.op(name, self.op("Transpose", x, perm=_TO_FIRST), *inputs, **attributes)
        return self.op("Transpose", y, perm=_TO_LAST)

    def conv(
        self, x: ir.Value, before: int, after: int, size: int = 1, stride: int = 1, groups: int = 1
    ) -> ir.Value:
        shape = size, size, before // groups, after
        weight = self.random.normal(0, (2 / np.prod(shape[:3])) ** 0.5, shape)
        if stride > 1:
            x = self.op("Pad", x, [0, 0, 0, 0, 0, 1, 1, 0])
        y = self.channels_first(
            "Conv",
            x,
            self.op("Transpose", weight, perm=[3, 2, 0, 1]),
            group=groups,
            strides=[stride] * 2,
            pads=[size // 2 * (stride == 1)] * 4,
        )
        scaled = self.op("Mul", y, self.random.uniform(0.5, 1, after))
        return self.op("Add", scaled, self.random.normal(0, 0.1, after))

    def relu6(self, x: ir.Value) -> ir.Value:
        return self.op("Clip", x, 0.0, 6.0)

    def block(self, x: ir.Value, before: int, after: int, stride: int) -> ir.Value:
        wide = 4 * before
        y = self.relu6(self.conv(x, before, wide))
        y = self.conv(y, wide, wide, 3, stride, wide)
        y = self.op("Mul", y, self.op("Sigmoid", y))
        means = self.op("ReduceMean", y, axes=[1, 2])
        gate = self.conv(self.op("Relu", self.conv(means, wide, before)), before, wide)
        y = self.conv(self.op("Mul", y, self.op("Sigmoid", gate)), wide, after)
        return self.op("Add", x, y) if (before, stride) == (after, 1) else y

    def doubled(self, x: ir.Value) -> ir.Value:
        return self.channels_first("Resize", x, None, [1.0, 1.0, 2.0, 2.0], mode="linear")


def channels_last_cnn(pixels: int = 192) -> onnx.ModelProto:
    c = _Converter()
    image = ir.val("image", ir.DataType.FLOAT, ["batch", pixels, pixels, 3])
    x = c.op("Sub", c.op("Mul", image, 0.5), [0.485, 0.456, 0.406])
    x = c.relu6(c.conv(x, 3, 16, 3, 2))
    x = c.channels_first("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    fine = c.block(c.block(x, 16, 24, 1), 24, 24, 1)
    middle = c.block(c.block(fine, 24, 40, 2), 40, 40, 1)
    coarse = c.block(c.block(middle, 40, 64, 2), 64, 64, 1)
    means = c.op("ReduceMean", coarse, axes=[1, 2], keepdims=0)
    classes = c.op("Softmax", c.op("MatMul", means, c.random.normal(0, 0.1, (64, 10))))
    x = c.relu6(c.conv(c.op("Concat", c.doubled(coarse), middle, axis=3), 104, 32, 3))
    x = c.relu6(c.conv(c.op("Concat", c.doubled(x), fine, axis=3), 56, 32, 3))
    mask = c.op("Softmax", c.conv(x, 32, 8))
    outputs = {"classes": (classes, [10]), "mask": (mask, [pixels // 4, pixels // 4, 8])}
    for name, (value, shape) in outputs.items():
        value.name, value.dtype, value.shape = name, ir.DataType.FLOAT, ir.Shape(["batch", *shape])
    graph = ir.Graph(
        [image],
        [classes, mask],
        nodes=c.tape.nodes,
        initializers=c.tape.initializers,
        opset_imports={"": 13},
        name="channels_last_cnn",
    )
    return ir.to_proto(ir.Model(graph, ir_version=8))
