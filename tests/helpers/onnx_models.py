"""Small ONNX models from text, and what ONNX Runtime and the checker make of them."""

from collections import Counter

import numpy as np
import onnx
import onnx.parser
import onnxruntime

from rewrite_engine import optimize

LEVELS = onnxruntime.GraphOptimizationLevel


def parsed(graph, opset=17, functions="", **weights):
    """A weight is an array, or the shape of one of floats."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "own": 1, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} main {graph} {functions}")
    random = np.random.default_rng(1)
    for name, weight in weights.items():
        if isinstance(weight, tuple):
            weight = np.asarray(random.standard_normal(weight), np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(weight), name))
    return model


def session(model, level=LEVELS.ORT_DISABLE_ALL, saving_to=""):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, str(saving_to)
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options)


def feed_for(model, **sizes):
    random, feed = np.random.default_rng(0), {}
    for value in model.graph.input:
        type = value.type.tensor_type
        shape = [dim.dim_value or sizes[dim.dim_param] for dim in type.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(type.elem_type)
        numbers = (
            random.standard_normal(shape) if dtype.kind == "f" else random.integers(0, 3, shape)
        )
        feed[value.name] = np.asarray(numbers).astype(dtype)
    return feed


def assert_close(found, expected):
    if isinstance(expected, list):
        assert len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            assert_close(*pair)
        return
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if "float" not in expected.dtype.name:
        np.testing.assert_array_equal(found, expected)
        return
    share = 1e-4 if expected.itemsize > 2 else 2e-2
    found, expected = found.astype(float), expected.astype(float)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-2)
    np.testing.assert_allclose(found, expected, rtol=0, atol=share * scale)


def interface(model):
    return [*model.graph.input, *model.graph.output, *sorted(map(str, model.opset_import))]


def is_valid(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def optimized(model, *sizes, **options):
    """The result, once it has passed the checker and given the same at each of the sizes."""
    before = model.SerializeToString()
    result = optimize(model, **options)
    assert model.SerializeToString() == before
    assert interface(result.model) == interface(model)
    onnx.checker.check_model(result.model, full_check=True)
    old, new = session(model), session(result.model)
    for own in sizes or [{}]:
        feed = feed_for(model, **own)
        assert_close(new.run(None, feed), old.run(None, feed))
    return result


def nodes(graph):
    """With those of its bodies."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes(attribute.g)


def ops(model):
    owners = [model.graph, *model.functions]
    return Counter(node.op_type for owner in owners for node in nodes(owner))


def kernels(model, folder):
    """The ops that ONNX Runtime runs by default."""
    session(model, LEVELS.ORT_ENABLE_ALL, folder / "kernels.onnx")
    return ops(onnx.load(folder / "kernels.onnx"))
