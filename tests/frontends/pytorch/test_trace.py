"""Tracing plain functions."""

import copy
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close

from rewrite_engine.errors import ModelError
from rewrite_engine.frontends.pytorch.trace import TensorSpec, primitive, trace

aten = torch.ops.aten
Pair = namedtuple("Pair", ["left", "right"])


@dataclass
class Box:
    content: object


@pytest.fixture
def x():
    return torch.randn(2, 3, generator=torch.Generator().manual_seed(0))


def ops(traced):
    return [node.target for node in traced.graph_module.graph.nodes if node.op == "call_function"]


def placeholders(module):
    return module.graph.find_nodes(op="placeholder")


def assert_well_formed(traced):
    for module in traced.graph_module.modules():
        module.graph.lint()
        assert all("val" in node.meta for node in module.graph.nodes)
    inputs = traced.example_inputs()
    for node, tensor in zip(placeholders(traced.graph_module), inputs, strict=True):
        assert (node.meta["val"].shape, node.meta["val"].dtype) == (tensor.shape, tensor.dtype)
    outputs = traced.graph_module(*inputs)
    assert isinstance(outputs, tuple)
    assert all(type(output) is torch.Tensor for output in outputs)


def test_pytrees_and_immediates_come_back_in_place(x):
    def fn(batch, scale, *, tag):
        total = batch["a"] * scale + batch["b"].left
        return {"total": total, "rest": [tag, None, Pair(total.shape, batch["b"].right)]}

    traced = trace(fn, {"a": x, "b": Pair(x, 7)}, 2, tag="hi")
    result = traced({"a": x + 1, "b": Pair(-x, 7)}, tag="hi", scale=2)
    assert_close(result["total"], x + 2)
    assert result["rest"] == ["hi", None, Pair((2, 3), 7)]
    assert_well_formed(traced)


def test_functions_with_no_tensor_argument_or_result():
    assert trace(lambda n: n + 1, 1)(1) == 2
    traced = trace(lambda: torch.arange(3) + torch.tensor([1, 2, 3]))
    assert traced().tolist() == [1, 3, 5]
    assert traced.captures == ()
    assert_well_formed(traced)


def test_built_ins_and_variadic_functions(x):
    assert_close(trace(torch.add, x, x, alpha=2)(x, -x, alpha=2), -x)
    traced = trace(lambda *rest, **named: rest[0] + named["fn"] - named["self"], x, fn=x, self=x)
    assert_close(traced(x, self=x, fn=2 * x), 2 * x)
    with pytest.raises(ModelError, match=r"rest\[1\] is given, but was not traced"):
        traced(x, x, fn=x, self=x)
    with pytest.raises(ModelError, match="fn was traced, but is missing"):
        traced(x, self=x)


def test_defaults_may_be_spelled_out(x):
    offset = torch.ones(3)

    def fn(x, scale=2, shift=offset):
        return x * scale + shift

    assert_close(trace(fn, x)(x, 2), fn(x))
    assert_close(trace(fn, x, 2)(x), fn(x))
    with pytest.raises(ModelError, match="scale was traced as the int 2"):
        trace(fn, x)(x, scale=3)
    with pytest.raises(ModelError, match="shift was traced with its default"):
        trace(fn, x)(x, shift=torch.zeros(3))


@pytest.mark.parametrize(
    ("first", "second"),
    [(1, 2), (1, 1.0), (1, True), (0.0, -0.0), ("a", None), (Box(1), Box(1.0))],
)
def test_another_immediate_is_refused(x, first, second):
    traced = trace(lambda x, option: x, x, first)
    assert traced(x, copy.deepcopy(first)) is x
    with pytest.raises(ModelError, match="argument option was traced as"):
        traced(x, second)


def test_nan_is_the_same_immediate_as_nan(x):
    assert trace(torch.mul, x, float("nan"))(x, float("nan")).isnan().all()


def test_an_immediate_changed_in_place_is_refused(x):
    table = np.array([1.0, 2.0])
    traced = trace(lambda x, table: x * float(table[0]), x, table)
    assert_close(traced(x, table), x)
    table[0] = 5
    with pytest.raises(ModelError, match="argument table"):
        traced(x, table)


def test_an_object_that_hides_tensors_matches_only_itself(x):
    box = Box(torch.ones(1))
    traced = trace(lambda x, box: x + box.content, x, box)
    assert_close(traced(x, box), x + 1)
    with pytest.raises(ModelError, match="argument box"):
        traced(x, Box(torch.ones(1)))


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"a": [torch.ones(3)]}, r"batch\['a'\]\[0\] .* float32\[2\], but is .* float32\[3\]"),
        ({"a": [torch.ones(2).int()]}, r"but is a tensor int32\[2\]"),
        ({"a": [torch.ones(2, device="meta")]}, "@meta"),
        ({"a": [1.0]}, "but is the float 1.0"),
        ({"a": (torch.ones(2),)}, r"batch\['a'\] was traced as a list .* but is a tuple"),
        ({"a": []}, "but is a list of length 0"),
        ({"b": [torch.ones(2)]}, r"batch was traced as a dict .*'a'.* but is .*'b'"),
        ({"a": [TensorSpec((2,))]}, "must be a dense tensor"),
    ],
)
def test_another_structure_or_type_is_refused(batch, message):
    traced = trace(lambda batch: -batch["a"][0], {"a": [torch.ones(2)]})
    with pytest.raises(ModelError, match=message):
        traced(batch)


def test_a_tensor_given_twice_is_two_inputs(x):
    traced = trace(lambda a, b: a - b, x, x)
    assert_close(traced(x, 3 * x), -2 * x)


def test_a_capture_is_one_input_after_the_parameters(x):
    weight, bias = torch.ones(3), torch.zeros(3)
    traced = trace(lambda x: ((bias + x) * (weight * 2) + weight, weight), x)
    assert [id(tensor) for tensor in traced.captures] == [id(bias), id(weight)]
    assert [node.name for node in placeholders(traced.graph_module)] == [
        "x",
        "capture_0",
        "capture_1",
    ]
    assert not traced.graph_module.graph.find_nodes(op="get_attr")
    assert not traced.graph_module.state_dict()
    weight.fill_(3)
    assert_close(traced(x), (6 * x + 3, weight))
    assert_well_formed(traced)
    weight.data = weight.double()
    with pytest.raises(ModelError, match=r"capture_1 was traced as a tensor float32"):
        traced(x)


def test_an_argument_that_is_also_captured_is_two_inputs(x):
    assert_close(trace(lambda y: y - x, x)(3 * x), 2 * x)


@pytest.mark.parametrize("read", [lambda w: w.item(), lambda w: w.data, lambda w: w.T.detach()])
def test_a_captures_value_is_never_baked_in(x, read):
    weight = torch.ones(1, 1)
    traced = trace(lambda x: x * read(weight), x)
    weight.fill_(4)
    assert_close(traced(x), 4 * x)


def test_tracing_changes_no_state_and_calling_does(x):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(()))

        def forward(self, x):
            self.count += 1
            return x * self.count

    counter = Counter()
    traced = trace(counter, x)
    assert_well_formed(traced)
    assert counter.count.item() == 0
    assert_close([traced(x), traced(x)], [x, 2 * x])
    assert counter.count.item() == 2


def test_a_module_keeps_composite_ops_and_gradients(x):
    model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.GELU())
    traced = trace(model, x)
    assert ops(traced) == [aten.linear.default, aten.layer_norm.default, aten.gelu.default]
    gradients = [torch.autograd.grad(f(x).sum(), [*model.parameters()]) for f in (model, traced)]
    assert_close(*gradients)
    assert_well_formed(traced)


def test_grad_and_autocast_blocks_stay_enclosed(x):
    def fn(x):
        with torch.no_grad():
            frozen = x * 2
        with torch.autocast("cpu", torch.bfloat16):
            return frozen * x, x @ x.T

    with torch.inference_mode():
        traced = trace(fn, x)
    assert_well_formed(traced)
    x.requires_grad_()
    assert_close(traced(x), fn(x))
    assert_close(torch.autograd.grad(traced(x)[0].sum(), x)[0], 2 * x)
    with torch.no_grad():
        assert not traced(x)[0].requires_grad
        assert not torch.is_grad_enabled()


def test_calls_may_use_other_strides(x):
    traced = trace(lambda x: x.add_(1).contiguous().view(-1), x)
    transposed = torch.arange(6.0).view(3, 2).T
    expected = transposed + 1
    assert_close(traced(transposed), expected.flatten())
    assert_close(transposed, expected)


def test_example_inputs_are_copies(x):
    norm = nn.BatchNorm1d(3)
    traced = trace(norm, x)
    traced.graph_module(*traced.example_inputs())
    assert not norm.running_mean.any()


def test_a_traced_function_can_be_traced(x):
    weight = torch.randn(3)
    inner = trace(lambda x: x * weight, x)
    outer = trace(lambda x: inner(x) + weight, x)
    assert len(outer.captures) == 1
    assert_close(outer(x), x * weight + weight)


def test_stand_ins_get_seeded_examples():
    specs = TensorSpec((4, 3), torch.bfloat16), TensorSpec([5], torch.int64)
    traced = trace(lambda table, rows: table[rows], *specs)
    state = torch.get_rng_state()
    table, rows = traced.example_inputs()
    assert torch.equal(state, torch.get_rng_state())
    assert table.unique().numel() > 1
    assert_close(traced.example_inputs(), (table, rows))
    assert_close(traced(table, rows), table[rows])


@pytest.mark.parametrize(
    ("args", "field"),
    [
        ((3,), "shape"),
        (([-1],), "shape"),
        (([1], "float"), "dtype"),
        (([], torch.int8, "?"), "dev"),
    ],
)
def test_a_malformed_stand_in_is_refused(args, field):
    with pytest.raises(ModelError, match=field):
        TensorSpec(*args)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "torch.cond"),
        (lambda x: [x.sum().item()], r"result\[0\] is a number that depends"),
        (lambda x: Box(x), "Box that holds tensors but is no pytree"),
        (lambda x: torch.vmap(torch.dot)(x, x), "vmap"),
        (lambda x: setattr(x, "data", -x), "use copy_"),
        (lambda x: x.missing, "AttributeError"),
        (lambda x, y: x, "missing a required argument: 'y'"),
        (3, "needs a function"),
    ],
)
def test_what_cannot_be_traced_is_explained(x, fn, message):
    with pytest.raises(ModelError, match=message):
        trace(fn, x)


def test_sparse_tensors_are_refused(x):
    with pytest.raises(ModelError, match="x is sparse"):
        trace(lambda x: x, x.to_sparse())


def test_a_size_may_depend_on_data(x):
    traced = trace(lambda x: x[x > 0], x)
    assert_close(traced(-x), -x[x < 0])
    assert "float32[?]" in traced.format(types=True)


def test_dict_keys_stay_text(x):
    batch = dict.fromkeys(["a b", "a-b", "x): pass\n#", "", "größe"], x)
    traced = trace(lambda torch, self: sum(torch.values()).relu() + self, batch, x)
    assert_close(traced(batch, x), 5 * x.relu() + x)
    assert all(node.target.isidentifier() for node in placeholders(traced.graph_module))


@pytest.mark.parametrize(("size", "scale"), [(3, 2.0), (4, 3.0)])
def test_branches_of_a_cond_share_one_order_of_captures(size, scale):
    first, second = torch.randn(size), nn.Parameter(torch.randn(size))

    def fn(x):
        return torch.cond(
            x.sum() > 0, lambda x: x * first - second, lambda x: x * second - scale, (x + first,)
        )

    traced = trace(fn, TensorSpec([size]))
    module = traced.graph_module
    assert [id(tensor) for tensor in traced.captures] == [id(first), id(second)]
    (cond,) = module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.cond)
    assert [len(placeholders(getattr(module, b.target))) for b in cond.args[1:3]] == [3, 3]
    first.add_(1)
    ones = torch.ones(size)
    assert_close(traced(ones), (first + 1) * first - second)
    assert_close(traced(-ones), (first - 1) * second - scale)
    assert "def true_graph_0(" in str(traced)
    assert_well_formed(traced)


def test_signatures_compare_without_positional_names_or_captures(x):
    base = trace(lambda a, n: (a * n, "tag"), x, 2)
    same = trace(lambda b, m, unused=0: (b + x, "tag"), TensorSpec((2, 3)), 2)
    assert base.inputs_match(same) and base.outputs_match(same)
    for args in [(x, 2.0), (x.T, 2), (x.double(), 2), ([x], 2), (x,)]:
        assert not base.inputs_match(trace(lambda *args: None, *args))
    for fn in [lambda a: (a, "other"), lambda a: [a, "tag"], lambda a: (a.T, "tag")]:
        assert not base.outputs_match(trace(fn, x))
    with pytest.raises(ModelError, match="expected a traced function"):
        base.inputs_match(torch.relu)


def test_printing(x):
    weight = torch.ones(3)

    def scaled(x, options):
        return {"y": (x * weight).sum(options["dims"]), "rest": (Pair(x, None),)}

    traced = trace(scaled, x, {"dims": [1]})
    assert str(traced).splitlines() == [
        "def scaled(x, options={'dims': [1]}) captures (capture_0):",
        "    mul = mul(x, capture_0)",
        "    sum_1 = sum(mul, [1])",
        "    return {'y': sum_1, 'rest': (Pair(left=x, right=None),)}",
    ]
    assert "    sum_1: float32[2] = sum(mul, [1])" in traced.format(types=True).splitlines()


def test_with_graph_keeps_signature_and_captures(x):
    weight = torch.ones(3)
    traced = trace(lambda x: {"y": x + weight}, x)
    changed = traced.with_graph(fx.symbolic_trace(lambda a, b: (a - b,)))
    assert_close([traced(x), changed(x)], [{"y": x + 1}, {"y": x - 1}])
    with pytest.raises(ModelError, match="must have 2 inputs and 1 outputs"):
        traced.with_graph(fx.symbolic_trace(lambda a: (a,)))


def test_a_primitive_with_a_shape_function_is_one_node(x):
    @primitive(shape=lambda x, dim: TensorSpec(x.shape, x.dtype))
    def running_total(x, dim=0):
        return torch.from_numpy(np.cumsum(x.numpy(), dim))

    traced = trace(lambda x: running_total(running_total(x), dim=1), x)
    assert [op._schema.name for op in ops(traced)] == ["primitives::running_total"] * 2
    assert_close(traced(x), x.cumsum(0).cumsum(1))
    assert_close(running_total(x), x.cumsum(0))


def test_a_primitive_without_one_is_traced_through(x):
    @primitive
    def twice(x):
        return x + x

    assert ops(trace(twice, x)) == [aten.add.Tensor]


def test_a_primitive_may_return_views_and_several_results(x):
    @primitive(name="trace_tests::both", shape=lambda x: (x, TensorSpec(x.shape[::-1])))
    def both(x) -> tuple[torch.Tensor, torch.Tensor]:
        return x, x.T

    assert_close(trace(lambda x: both(x)[1].view(-1), x)(x), x.T.flatten())


def test_redefining_a_primitive_leaves_earlier_traces_alone(x):
    def traced_scaling(factor):
        return trace(primitive(lambda x: x * factor, shape=lambda x: x, name="trace_tests::s"), x)

    double, triple = traced_scaling(2), traced_scaling(3)
    assert_close([double(x), triple(x)], [2 * x, 3 * x])
    assert ops(double)[0]._schema.name == ops(triple)[0]._schema.name


def test_a_wrong_shape_function_is_caught(x):
    total = primitive(lambda x: x.sum(), shape=lambda x: x, name="trace_tests::total")
    with pytest.raises(ModelError, match=r"returned float32\[\], but .* says float32\[2, 3\]"):
        total(x)
    sizes = primitive(lambda x: x, shape=lambda x: x.shape, name="trace_tests::sizes")
    with pytest.raises(ModelError, match="must return TensorSpecs"):
        trace(sizes, x)


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (lambda x: x, {}, "cannot name an op"),
        (lambda x: x, {"name": "a::b(Tensor y)"}, "cannot name an op"),
        (lambda x: x, {"name": "aten::relu"}, "already exists"),
        (lambda *xs: xs[0], {"name": "trace_tests::variadic"}, "cannot make an op"),
        (lambda x: x, {"name": "a::b", "shape": None}, "needs a shape function"),
        (lambda x: x, {"shape": (2, 3)}, "must be a function"),
    ],
)
def test_a_malformed_primitive_is_refused(fn, options, message):
    with pytest.raises(ModelError, match=message):
        primitive(fn, **{"shape": lambda x: x} | options)


def test_a_fake_left_by_an_earlier_trace_is_refused(x):
    cache = {}

    def fn(x):
        return x + cache.setdefault("ones", torch.ones(3))

    trace(fn, x)
    with pytest.raises(ModelError, match="earlier trace"):
        trace(fn, x)
