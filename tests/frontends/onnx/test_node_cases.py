"""The node tests of the installed `onnx` package: as they are, and between Transposes."""

import os
import warnings

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator
from onnx_models import assert_close, interface, is_valid, session

from rewrite_engine import ModelError, optimize
from rewrite_engine.frontends.onnx.reading import working_copy
from rewrite_engine.frontends.onnx.shapes.analysis import Analysis

IS_LONG = "FUZZ_EXAMPLES" in os.environ


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def as_arrays(values):
    return [
        numpy_helper.to_array(v)
        if isinstance(v, onnx.TensorProto)
        else np.array(v)
        if np.isscalar(v)
        else v
        for v in values
    ]


def as_it_is(case):
    names = [value.name for value in case.model.graph.input]
    return case.model, dict(zip(names, as_arrays(case.data_sets[0][0]), strict=False))


def with_constants(case):
    """Axes, sizes and weights are inputs of these tests, and in real files constants."""
    model, feed = as_it_is(case)
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for value in list(model.graph.input)[1:]:
        if isinstance(feed.get(value.name), np.ndarray) and model.ir_version > 3:
            model.graph.initializer.append(
                numpy_helper.from_array(feed.pop(value.name), value.name)
            )
            model.graph.input.remove(value)
    return model, feed


def can_transpose(value):
    type = value.type.tensor_type
    return len(type.shape.dim) > 1 and 0 < type.elem_type <= onnx.TensorProto.UINT64


def between_transposes(model, feed):
    """Its inputs come with their last axis first, and so its outputs go."""
    model, feed = onnx.ModelProto.FromString(model.SerializeToString()), dict(feed)
    graph = model.graph
    for value in filter(can_transpose, [*graph.input, *graph.output]):
        dims, name = value.type.tensor_type.shape.dim, value.name
        order = [len(dims) - 1, *range(len(dims) - 1)]
        dims.insert(0, dims.pop())
        value.name = f"{name}_transposed"
        if name in feed:
            feed[value.name] = np.ascontiguousarray(feed.pop(name).transpose(order))
            back = np.argsort(order).tolist()
            graph.node.insert(0, helper.make_node("Transpose", [value.name], [name], perm=back))
        else:
            graph.node.append(helper.make_node("Transpose", [name], [value.name], perm=order))
    return model, feed


def outcome(model, feed):
    try:
        result = optimize(model)
    except ModelError:
        assert not is_valid(model)
        return "refused"
    if result.model == model:
        return "unchanged"
    assert interface(result.model) == interface(model)
    assert is_valid(result.model) or not is_valid(model)
    # ONNX Runtime lacks the newest opsets, and kernels for some types.
    for runner in (session, ReferenceEvaluator):
        try:
            expected = runner(model).run(None, feed)
        except Exception:
            continue
        if any(node.op_type.startswith(("Random", "Bernoulli")) for node in model.graph.node):
            return "random"
        assert_close(runner(result.model).run(None, feed), expected)
        return "equal"
    return "runs nowhere"


VARIANTS = {
    "as it is": as_it_is,
    "between transposes": lambda case: between_transposes(*as_it_is(case)),
    "with constants, between transposes": lambda case: between_transposes(*with_constants(case)),
}


@pytest.mark.fuzz
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_node_cases_give_the_same_outputs(cases):
    """A short run takes the first case of each op, and in the hardest variant only."""
    if not IS_LONG:
        single = [case for case in cases[::-1] if len(case.model.graph.node) == 1]
        cases = {case.model.graph.node[0].op_type: case for case in single}.values()
    for variant in list(VARIANTS)[0 if IS_LONG else -1 :]:
        outcomes, faults = [], {}
        for case in cases:
            try:
                outcomes.append(outcome(*VARIANTS[variant](case)))
            except Exception as error:
                faults[case.name] = f"{type(error).__name__}: {str(error).strip()[:300]}"
        print(variant, {kind: outcomes.count(kind) for kind in set(outcomes)})
        assert not faults, variant
    assert outcomes.count("equal") > len(outcomes) / 4


@pytest.mark.fuzz
def test_inferred_sizes_are_those_of_the_cases_outputs(cases):
    checked, wrong = 0, []
    for case in cases if IS_LONG else cases[::12]:
        model = working_copy(with_constants(case)[0])
        facts = Analysis(model, {}).facts
        for value, array in zip(model.graph.outputs, as_arrays(case.data_sets[0][1]), strict=False):
            if (shape := facts[value].shape) is not None:
                checked += 1
                known = [
                    n if type(n) is int else m for n, m in zip(shape, array.shape, strict=False)
                ]
                if len(shape) != array.ndim or tuple(known) != array.shape:
                    wrong.append((case.name, shape, array.shape))
    assert not wrong
    assert checked > len(cases) / 15
