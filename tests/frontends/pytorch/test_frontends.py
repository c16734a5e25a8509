"""Every kind of model goes in, and comes out as the same kind with all that it had."""

import copy
import subprocess
import sys
from types import MappingProxyType

import pytest
import torch
import torchvision
from fuzzing import checks
from fuzzing.programs import running_sum
from optimizing import (
    NCHW,
    NHWC,
    Function,
    assert_equivalent,
    calls,
    checked,
    export,
    nodes_of,
    weight,
)
from torch import fx, nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import BatchEncoding

from rewrite_engine import ModelError, OptionError, optimize, trace

aten = torch.ops.aten


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return (self.conv(x).permute(NHWC).relu().permute(NCHW).permute(NHWC) * 2).permute(NCHW)


class Biased(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias, self.scale = weight(4, 3, 5), weight(4)

    def forward(self, x):
        return (x.permute(NCHW) + self.bias).relu().permute(NHWC) * self.scale


@pytest.fixture
def x():
    return torch.randn(2, 3, 5, 4)


def edge(module, x):
    from executorch.exir import to_edge

    return to_edge(export(module, x)).exported_program()


def made(mode):
    return lambda module, x: make_fx(module, tracing_mode=mode, _allow_non_fake_inputs=True)(x)


KINDS = {
    "exported": export,
    "core": lambda module, x: export(module, x, decompose=True),
    "edge": edge,
    "make_fx real": made("real"),
    "make_fx fake": made("fake"),
    "make_fx symbolic": made("symbolic"),
    "unlifted": lambda module, x: export(module, x).module(),
    "symbolic_trace": lambda module, x: fx.symbolic_trace(module),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_comes_back_as_itself_without_its_permutes(kind, x):
    module = Biased()
    model = KINDS[kind](module, x)
    result = checked(model, x, examples=(x,))
    assert type(result.model).__name__ == type(model).__name__
    assert [name for name in calls(result.model) if name in ("permute", "add")] == ["add"]
    assert (result.report.before.permutes, result.report.after.permutes) == (2, 0)
    old = {tensor.data_ptr() for tensor in checks.weights(model).values()}
    new = {tuple(t.shape): t.data_ptr() in old for t in checks.weights(result.model).values()}
    assert new == {(1, 3, 5, 4): False, (4,): True}
    homes = {type(n.target) for n in checks.graph_module(model).graph.nodes}
    assert kind != "edge" or {type(n.target) for n in result.model.graph.nodes} == homes


def test_a_traced_function_goes_on_reading_its_captures(x):
    module = Biased()
    result = optimize(trace(module.forward, x))
    assert result.report.after.permuted_bytes == module.bias.nbytes
    module.bias.data += 1
    torch.testing.assert_close(result.model(x), module(x))


def test_a_module_comes_back_as_a_graph_module(x):
    module = Biased()
    model = checked(module, x, examples=x).model
    assert isinstance(model, fx.GraphModule)
    assert calls(model) == ["add", "relu", "mul"]
    assert model.scale.data_ptr() == module.scale.data_ptr()


def test_an_input_may_have_the_name_of_a_builtin():
    x = torch.randn(2, 3)
    model = optimize(export(nn.Linear(3, 3), x, decompose=True)).model
    assert model.graph_signature.user_inputs == ("input",)
    assert calls(checked(nn.Embedding(2, 2), torch.tensor([1]), examples=torch.tensor([1])).model)


def test_a_graph_built_by_hand_needs_only_examples(x):
    graph = fx.Graph()
    there = graph.call_function(aten.permute.default, (graph.placeholder("x"), NCHW))
    relu = graph.call_function(aten.relu.default, (there,))
    graph.output(graph.call_function(aten.permute.default, (relu, NHWC)))
    module = fx.GraphModule(nn.Module(), graph)
    assert calls(checked(module, x, examples=(x,)).model) == ["dim", "eq", "_assert", "relu"]
    with pytest.raises(ModelError, match="needs example inputs"):
        optimize(module)


class Nested(nn.Module):
    def forward(self, pair, *, options, factor):
        y = (pair[0].t() + pair[1].t()).t() * factor
        return {"sum": y, "rest": [options["z"].t().t().neg(), None, 3]}


@pytest.mark.parametrize("unlift", [False, True])
def test_pytrees_and_keywords_survive(unlift):
    a, b, z = torch.randn(3, 2, 3)
    args, kwargs = ((a, b),), {"options": {"z": z}, "factor": 2}
    program = torch.export.export(Nested(), args, kwargs)
    model = optimize(program.module() if unlift else program).model
    assert calls(model) == ["add", "mul", "neg"]
    found = checks.runnable(model)(*args, factor=2, options={"z": z})
    assert found["rest"][1:] == [None, 3]
    torch.testing.assert_close((found["sum"], found["rest"][0]), ((a + b) * 2, -z))


@pytest.mark.parametrize("mapping", [dict, MappingProxyType, BatchEncoding])
def test_a_mapping_of_examples_is_keywords(x, mapping):
    module = Biased()
    result = optimize(module, mapping({"x": x}), verify=True)
    torch.testing.assert_close(result.model(x=x), module(x))


def test_node_metadata_survives(x):
    program = export(Biased(), x)
    nodes_of(program, "relu")[0].meta |= {"custom": {"tag": 1}, "debug_handle": 7}
    old, new = (nodes_of(model, "relu")[0].meta for model in (program, optimize(program).model))
    assert all(new[key] == old[key] for key in old.keys() - {"val", "tensor_meta"})
    assert new["custom"] is not old["custom"]
    assert new["val"].shape == x.shape and new["val"].fake_mode is old["val"].fake_mode


def test_no_rewrite_crosses_a_preserved_signature(x):
    first = Function(lambda m, x: (x.permute(NCHW) + m.w).mT.neg().mT * 2, w=weight(4, 3, 5))
    module = Function(lambda m, x: m.first(x).relu().permute(NHWC), first=first)
    model = checked(export(module, x, preserve_module_call_signature=("first",)), x).model
    assert calls(model) == ["permute", "add", "neg", "mul", "relu", "permute"]
    unflattened = torch.export.unflatten(model)
    torch.testing.assert_close(unflattened(x), module(x))
    unflattened.first = Function(lambda m, x: x.permute(NCHW))
    torch.testing.assert_close(unflattened(x), x.relu())


def test_sizes_may_be_inputs_outputs_or_known_only_from_data():
    def function(m, x, rows):
        y = x.t().sin().t()
        return y.repeat(rows, 1).t().neg().t(), x.shape[0] * 2, y.nonzero().t()

    module, shapes = Function(function), (({0: 2 * Dim("half", min=1)}, Dim.DYNAMIC),)
    model = optimize(export(module, torch.randn(4, 3), 5, dynamic_shapes=shapes)).model
    assert calls(model).count("permute") == 1
    x = torch.randn(6, 3)
    torch.testing.assert_close(model.module()(x, 3), module(x, 3))


def test_without_folding_parameters_are_shared_and_trainable(x):
    module = Biased()
    expected = torch.autograd.grad(module(x).sum(), [module.bias, module.scale])
    model = optimize(module, x, fold_constants=False).model
    assert model.bias is module.bias
    model(x).sum().backward()
    torch.testing.assert_close((module.bias.grad, module.scale.grad), expected)


def test_an_unknown_op_gets_what_it_got(x):
    module = Function(lambda m, x: running_sum(x.permute(NCHW).contiguous()).permute(NHWC))
    model = checked(export(module, x), x).model
    assert calls(model) == ["permute", "clone", "running_sum", "permute"]


def test_executorch_is_not_imported_for_other_models():
    script = (
        "import sys, torch, rewrite_engine\n"
        "rewrite_engine.optimize(torch.fx.symbolic_trace(lambda x: x.t().t()), torch.ones(2, 3))\n"
        "sys.exit('executorch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_result_with_dynamic_sizes_saves_and_loads(x):
    program = export(Biased(), x, dynamic_shapes=({0: Dim("batch")},))
    loaded = checks.reloaded(optimize(checks.reloaded(program)).model)
    assert calls(loaded) == ["add", "relu", "mul"]
    assert_equivalent(loaded, program, torch.randn(5, 3, 5, 4))


def twisted(x):
    return x.permute(1, 0).sin().permute(1, 0)


CONTROL_FLOW = {
    "cond": lambda m, x: torch.cond(
        x.sum() > 0, lambda x: twisted(x[0]), lambda x: x[1].t().cos().t(), (x,)
    ),
    "while_loop": lambda m, x: torch.while_loop(
        lambda i, y: i < 3, lambda i, y: (i + 1, twisted(y)), (torch.tensor(0), x[0].clone())
    )[1],
    "map": lambda m, x: map_rows(twisted, x),
    "scan": lambda m, x: scan(lambda c, y: (twisted(c + y), twisted(y)), x[0].clone(), x),
}


@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_bodies_of_control_flow_are_optimized(name):
    x = torch.rand(2, 3, 4)
    program = export(Function(CONTROL_FLOW[name]), x)
    model = checked(program, x).model
    assert_equivalent(model, program, -x)
    inside = [call for body in model.graph_module.children() for call in calls(body)]
    assert "sin" in inside and "permute" not in inside
    assert_equivalent(checks.reloaded(model), program, x)


@pytest.mark.parametrize("kind", ["exported", "make_fx fake", "unlifted", "symbolic_trace"])
def test_freed_layouts_remove_the_boundary_permutes(kind, x):
    class Convolution(Block):
        def forward(self, x):
            return self.conv(x.permute(NCHW)).permute(NHWC).relu()

    module = Convolution()
    result = optimize(KINDS[kind](module, x), x, free_inputs=[0], free_outputs=[0])
    assert (result.input_orders, result.output_orders) == ({0: NCHW}, {0: NCHW})
    assert "permute" not in calls(result.model)
    found = checks.runnable(result.model)(x.permute(NCHW).contiguous())
    torch.testing.assert_close(found, module(x).permute(NCHW))
    assert found.is_contiguous()


def test_the_right_input_is_freed_without_the_layout_rules():
    module = Function(lambda m, x, y: x.relu() + y.permute(1, 0).sin())
    x, y = torch.randn(4, 5), torch.randn(5, 4)
    result = optimize(export(module, x, y), rules=["fusion"], free_inputs=[0, 1])
    assert result.input_orders[1] == (1, 0) and "permute" not in calls(result.model)
    torch.testing.assert_close(result.model.module()(x, y.t().contiguous()), module(x, y))


def test_weights_need_no_data():
    with torch.device("meta"):
        on_meta = export(Biased(), torch.empty(2, 3, 5, 4))
    with FakeTensorMode():
        fake = export(Biased(), torch.empty(2, 3, 5, 4))
    for program in (on_meta, fake):
        model = optimize(program).model
        assert calls(model) == ["add", "relu", "mul"]
        assert {t.shape for t in model.state_dict.values()} == {(1, 3, 5, 4), (4,)}


def test_a_compiler_may_call_from_inside_its_fake_mode():
    def function(m, x):
        return x.permute(2, 0, 1).clone(memory_format=torch.contiguous_format).view(4, 6) + m.w.t()

    x = torch.randn(2, 3, 4)
    module = made("fake")(Function(function, w=weight(6, 4)), x)
    with FakeTensorMode():
        model = optimize(module).model
    assert_equivalent(model, module, x)


def test_in_place_ops_do_not_stop_a_resnet():
    def channels_last(block):
        return Function(lambda m, x: m.block(x.permute(NCHW)).permute(NHWC), block=block)

    blocks = [torchvision.models.resnet.BasicBlock(4, 4) for _ in range(2)]
    between = Function(lambda m, x: x.relu_())
    x = torch.randn(2, 5, 5, 4)
    module = nn.Sequential(channels_last(blocks[0]), between, channels_last(blocks[1])).eval()
    program = export(module, x)
    assert {"add_", "relu_"} <= set(calls(program))
    assert calls(checked(program, x).model).count("permute") == 2


def test_buffers_that_share_written_memory_still_do():
    whole, x = torch.randn(3, 3), torch.randn(3, 2)
    graph = fx.Graph()
    given = graph.placeholder("x")
    graph.call_method("add_", (graph.get_attr("whole"), 1))
    graph.output(
        graph.call_function(torch.add, (given, graph.call_method("t", (graph.get_attr("part"),))))
    )
    module = fx.GraphModule({"whole": whole, "part": whole[:2]}, graph)
    assert_equivalent(checked(module, x, examples=x).model, module, x)


def test_a_training_module_keeps_its_own_statistics(x):
    module = Function(lambda m, x: m.norm(x.permute(NCHW)).permute(NHWC), norm=nn.BatchNorm2d(4))
    for model in (export(module, x), export(module, x, decompose=True)):
        assert checked(model, x).model.state_dict["norm.num_batches_tracked"] >= 1


class DataDependent(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("model", "examples", "message"),
    [
        (lambda: Biased().state_dict(), None, "holds weights but no graph"),
        (lambda: torch.relu, None, "give a plain function to `trace`"),
        (lambda: "model.pt2", None, "not str"),
        (Biased, None, "needs example inputs"),
        (Biased, torch.ones(3), "Biased cannot be exported"),
        (DataDependent, torch.ones(3), "DataDependent cannot be exported"),
        (lambda: fx.symbolic_trace(Biased()), torch.ones(3), "node `permute` cannot run"),
        (lambda: fx.symbolic_trace(Biased()), (1, 2), "do not fit the model's signature"),
        (lambda: export(nn.ReLU(), torch.ones(2)), torch.ones(3), r"float32\[2\], but .*\[3\]"),
        (lambda: export(nn.ReLU(), torch.ones(2)), (), "takes 1 inputs, but has 0"),
        (lambda: export(nn.ReLU(), torch.ones(2)), {"y": 1}, "keyword inputs"),
        (lambda: fx.GraphModule(nn.Module(), fx.Graph()), (), "does not end in an output"),
    ],
)
def test_a_bad_model_or_example_is_named(model, examples, message):
    with pytest.raises(ModelError, match=message):
        optimize(model(), examples)


def test_a_layout_that_cannot_be_freed_is_named(x):
    program = export(Function(lambda m, x: (x.add_(1).relu(), 3)), x)
    with pytest.raises(OptionError, match="free_inputs has 1, but the model has 1 inputs"):
        optimize(program, free_inputs=[1])
    with pytest.raises(ModelError, match="its layout is fixed"):
        optimize(program, free_inputs=[0])
    with pytest.raises(ModelError, match="its layout is fixed"):
        optimize(Function(lambda m, x: x.as_strided((2, 2), (1, 2))), x, free_inputs=[0])
    with pytest.raises(ModelError, match="only an output that is a tensor"):
        optimize(program, free_outputs=[1])


def test_stale_metadata_is_refused_until_examples_renew_it(x):
    module = made("fake")(Block(), x.permute(NCHW))
    nodes_of(module, "permute")[0].meta["val"] = nodes_of(module, "permute")[1].meta["val"]
    with pytest.raises(ModelError, match="out of date"):
        optimize(module)
    assert "permute" not in calls(optimize(module, x.permute(NCHW)).model)


def test_a_programs_graph_module_runs_its_own_graph_whenever_it_is_first_called():
    class Model(nn.Module):
        def __init__(self, function):
            super().__init__()
            self.function = function

        def forward(self, x):
            return self.function(x.t()).t()

    x = torch.randn(2, 3)
    functions = torch.sin, torch.cos
    programs = [optimize(torch.export.export(Model(f), (x,))).model for f in functions]
    for function, program in zip(functions, programs, strict=True):
        for each in (copy.deepcopy(program), program.run_decompositions(), program):
            assert torch.equal(each.graph_module(x)[0], function(x))
        assert function.__name__ in program.graph_module.code
