"""The result takes the strides that the model took, and what it claims of kernels is true."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from fuzzing.cases import RESTRIDED
from optimizing import NCHW, NHWC, Function, calls, export, nodes_of
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from rewrite_engine import optimize
from rewrite_engine.api.rule_sets import rule_set
from rewrite_engine.frontends.pytorch.ops import schemas
from rewrite_engine.ir.dialect import REQUIRED

FAMILIES = rule_set(None).families
aten = torch.ops.aten


def copy(x):
    return x.clone(memory_format=torch.contiguous_format)


def optimized(route, function, x):
    """The original as this route has it, and the result."""
    if route == "traced":
        return function, optimize(fx.symbolic_trace(function), x).model
    model = Function(lambda _, x: function(x))
    if route == "module":
        return model, optimize(model, x).model
    program = export(model, x, decompose=route == "core")
    return program.module(), optimize(program).model.module()


@pytest.fixture(params=["module", "exported", "core", "traced"])
def route(request):
    return request.param


MISJUDGED = {
    "roll": lambda x: x.roll((1, 1), (0, 3)),
    "group_norm": lambda x: F.group_norm(x, 1),
    "copysign": lambda x: torch.copysign(x, x[0, 0, 0]),
    "floor": lambda x: x.div(x[0, 0, 0], rounding_mode="floor"),
    "batch_norm": lambda x: F.batch_norm(x.mT, x[0, :, 0, 0], x[0, :, 0, 0].abs()),
    "pad": lambda x: F.pad(x, [1] * 6, "replicate"),
    "max_pool3d": lambda x: F.max_pool3d(x, 2),
}


@pytest.mark.parametrize("op", MISJUDGED)
@pytest.mark.parametrize("route", ["exported", "core"])
def test_an_output_stays_contiguous_where_fake_strides_are_wrong(op, route):
    x = torch.randn(2, 4, 6, 3)
    original, result = optimized(route, lambda x: MISJUDGED[op](copy(x.permute(NCHW))), x)
    assert original(x).is_contiguous() and result(x).is_contiguous()
    assert_close(result(x), original(x))


ANY_STRIDES = {
    "view": lambda x: copy(x).relu().view(2, -1).sin(),
    "view of a moved op": lambda x: copy(x.permute(NHWC).cos().permute(NCHW)).view(-1) + 1,
    "view of bits": lambda x: copy(x).view(torch.int16) + 1,
    "output": lambda x: torch.cat([x.transpose(1, 2).transpose(1, 2)]).flip(0),
    "wider output": lambda x: x.repeat(1, 1, 1, 1, 1).mT.cosh().mT,
    "draw": lambda x: torch.rand_like(x.permute(NHWC).relu().permute(NCHW)),
    "dropout": lambda x: F.dropout(copy(x).exp(), 0.5),
    "storage": lambda x: copy(x).neg().as_strided((2, 3), (7, 2)) + 1,
    "write": lambda x: (y := copy(x) * 2, y.reshape(-1).add_(1))[0],
    "kernel": lambda x: aten._scaled_dot_product_flash_attention_for_cpu(copy(x), copy(x), copy(x))[
        0
    ],
}


@pytest.mark.parametrize("kind", ANY_STRIDES)
def test_other_strides_than_the_examples_give_what_they_gave(kind, route):
    def seeded(call, x):
        torch.manual_seed(1)
        return call(x)

    x = torch.randn(2, 3, 4, 8)
    original, result = optimized(route, ANY_STRIDES[kind], x)
    for restrided in RESTRIDED:
        expected, found = seeded(original, restrided(x)), seeded(result, restrided(x))
        assert_close(found, expected)
        assert found.is_contiguous() or not expected.is_contiguous()


@pytest.mark.parametrize("ask", [lambda x: x.stride(0), lambda x: x.storage_offset()])
def test_a_dynamic_stride_is_read_from_the_input_and_not_worked_out_from_its_sizes(ask):
    x = torch.randn(5, 4)[1:]
    program = make_fx(lambda x: x.t().relu().t() * ask(x), tracing_mode="symbolic")(x)
    other = torch.randn(6, 9)[2:, 1:5]
    assert_close(optimize(program, certify=True).model(other), program(other))


def test_draws_for_an_expanded_input_keep_their_places_beside_a_unit_axis():
    def function(x):
        y = x.movedim([1, 3, 2, 0], [0, 1, 2, 3]).expand(1, 4, 5, 3, 2).transpose(0, 2)
        return torch.rand_like(y.movedim([1, 4, 3, 0, 2], [0, 1, 2, 3, 4]))

    x = torch.randn(2, 4, 3, 5)
    draws = []
    for model in optimized("exported", function, x):
        torch.manual_seed(0)
        draws.append(model(x[:1].expand_as(x)))
    assert_close(*draws)


def test_an_outer_product_by_einsum_stays_contiguous():
    def function(x):
        return torch.einsum("ab,bz->zab", x.relu(), x.t())

    x = torch.randn(3, 1)
    original, result = optimized("exported", function, x)
    assert original(x).is_contiguous() and result(x).is_contiguous()


def test_a_module_keeps_a_contiguous_that_its_example_does_not_need():
    model, x = Function(lambda _, x: x.contiguous().view(-1) * 2), torch.randn(3, 4)
    other = torch.randn(4, 3).t()
    assert_close(optimize(model, x).model(other), model(other))


def test_a_view_that_was_legal_needs_no_copy_after_permutes_cancel():
    x = torch.randn(2, 3, 4, 5)
    _, result = optimized("core", lambda x: x.permute(NHWC).relu().permute(NCHW).view(2, -1), x)
    assert calls(result) == ["relu", "view"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.t().clone().t().expand(2, 4, 6),
        lambda x: copy(x.t())[:, :, None] * x[0, :3],
        lambda x: x.clone().view(4, 1, 6).expand(4, 50, 6).transpose(0, 1),
        lambda x: torch.cat([x.t(), x.t().neg()]),
        lambda x: F.pad(copy(x.t()).roll(1, 0), (9, 9)),
    ],
)
@pytest.mark.parametrize("route", ["exported", "core"])
def test_the_copies_that_are_put_back_take_no_more_memory_than_those_that_went(function, route):
    def allocated(call):
        with torch.profiler.profile(profile_memory=True) as profile:
            call(x)
        return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())

    x = torch.randn(4, 6)
    original, result = optimized(route, function, x)
    assert_close(result(x), original(x))
    assert allocated(result) <= allocated(original)


def layouts(*shape):
    """A tensor of this shape in every order of axes, with gaps, and expanded."""
    x = torch.rand(shape) + 0.5
    for order in itertools.permutations(range(len(shape))):
        yield torch.empty_permuted(shape, order).copy_(x)
    yield from (restrided(x) for restrided in RESTRIDED[-2:])


def _zeros(x):
    return torch.zeros_like(x, dtype=torch.int64)


_SQUARE, _REDUCTIONS = (
    (3, 3),
    "sum nansum mean amax amin any all argmax argmin var std var_mean prod",
)
CALLS = {
    **{name: lambda op, x: op(x, x) for name in ["mm", "bmm", "matmul", "linear"]},
    **{name: lambda op, x: op(x, x, x) for name in ("addmm", "baddbmm")},
    **{name: lambda op, x: op(x, dim=0, keepdim=True) for name in _REDUCTIONS.split()},
    **{name: lambda op, x: op(x, 1) for name in ["softmax", "_safe_softmax", "log_softmax"]},
    **{name: lambda op, x: op(x, 1) for name in ["cumsum", "cumprod", "tril", "triu"]},
    **{name: lambda op, x: op(x, 1, False) for name in ("_softmax", "_log_softmax")},
    **{
        name: lambda op, x: op(x, [3], None, None, 0.1)
        for name in ("layer_norm", "native_layer_norm")
    },
    **{name: lambda op, x: op(x, x.shape) for name in ("new_zeros", "new_ones", "new_empty")},
    "new_full": lambda op, x: op(x, x.shape, 1),
    "embedding": lambda op, x: op(torch.rand(2, 2).t(), _zeros(x)),
    "index_select": lambda op, x: op(x, 1, torch.tensor([0, 1])),
    "gather": lambda op, x: op(x, 1, _zeros(x)),
    "repeat": lambda op, x: op(x, [1] * x.dim()),
}
RANKS = {"mm": [2], "addmm": [2], "linear": [2], "bmm": [3], "baddbmm": [3]}


@pytest.mark.parametrize("name", FAMILIES["always_contiguous"])
def test_a_kernel_that_is_always_contiguous_is(name):
    for rank in RANKS.get(name, [2, 3, 4]):
        for x in layouts(*[3] * rank):
            results = CALLS[name](getattr(aten, name), x)
            assert all(y.is_contiguous() for y in torch.utils._pytree.tree_leaves(results))


@pytest.mark.parametrize("name", FAMILIES["contiguous_unless_image"])
def test_a_join_of_few_axes_is_contiguous(name):
    for x, axis, count in itertools.product([*layouts(2, 3), *layouts(2, 3, 4)], (0, 1), (1, 2)):
        joined = getattr(aten, name)([x] * count, axis)
        assert joined.is_contiguous() or joined.dim() > 3


def test_a_linear_of_any_rank_is_contiguous():
    for x, w in itertools.product(layouts(2, 3, 4, 3), layouts(*_SQUARE)):
        assert F.linear(x, w, w[0]).is_contiguous() and (w @ x.mT).is_contiguous()


def _elementwise_calls(name, x, other):
    """Every overload that takes a tensor first, on further tensors or on numbers."""
    for op in schemas.overloads(name):
        needed = [p for p in schemas.parameters(op) if p.default is REQUIRED]
        gives_tensor = str(op._schema.returns[0].type) == "Tensor"
        if gives_tensor and needed[0].is_tensor and not any(p.keyword_only for p in needed):
            supply = [x > 1 if name == "where" else x, other, other]
            args = [supply.pop(0) if p.is_tensor else 0.5 for p in needed]
            bound = other if schemas.variant_of(op) == "Tensor" else 0.5
            yield op(*args, *[bound] * (name == "clamp"))


@pytest.mark.parametrize("name", FAMILIES["ordered_like_operand"])
def test_a_kernel_that_follows_its_operand_does(name):
    seen = 0
    for x in list(layouts(2, 3, 4))[:-1]:
        for other in (torch.rand(4, 3, 2).permute(2, 1, 0), torch.rand(4)):
            for y in _elementwise_calls(name, x, other):
                assert y.shape != x.shape or y.stride() == torch.empty_like(x).stride()
                seen += y.shape == x.shape
    assert seen


@pytest.mark.parametrize("name", FAMILIES["contiguous_or_channels_last"])
def test_a_convolution_keeps_its_pixels_together(name):
    count = 2 if name == "convolution" else int(name[-2])
    rest = [None, [1], [0], [1], False, [0], 1] if name == "convolution" else []
    weights = list(layouts(3, 2, *[2] * count))
    for x, w in zip(layouts(2, 2, *[3] * count), itertools.cycle(weights[::5]), strict=False):
        y = getattr(aten, name)(x, w, *rest)
        assert y.flatten(2).data_ptr() == y.data_ptr()


@pytest.mark.parametrize("name", ["median", "nanmedian"])
def test_a_kernel_that_misreads_an_expanded_axis_keeps_its_copy(name):
    def function(m, x):
        return getattr(x.t().expand(5, 4, 3).contiguous(), name)(0)[0]

    program = export(Function(function), x := torch.randn(3, 4))
    assert torch.equal(optimize(program).model.module()(x), x.t())


def test_attention_is_given_no_expanded_query():
    def function(m, x, key):
        query = x.expand(3, 4, 5, 1).permute(3, 0, 1, 2).contiguous()
        return F.scaled_dot_product_attention(query, key, key)

    inputs = torch.randn(3, 1, 5, 1), torch.randn(1, 3, 4, 5)
    result = optimize(export(Function(function), *inputs))
    (attention,) = nodes_of(result.model, "scaled_dot_product_attention")
    assert 0 not in attention.args[0].meta["val"].stride()


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        (lambda x: F.max_pool3d(x, 2), (3, 4, 4, 4)),
        (lambda x: F.max_pool3d(x, 2, return_indices=True)[0], (3, 4, 4, 4)),
        (lambda x: F.pixel_unshuffle(x, 2), (2, 4, 4, 4, 4)),
        (lambda x: F.pixel_shuffle(x, 2), (2, 4, 4, 4, 4)),
    ],
)
def test_a_kernel_that_fails_on_a_channels_last_volume_keeps_its_copy(op, shape):
    function = Function(lambda m, x: op(x.clone(memory_format=torch.contiguous_format)))
    optimized = optimize(export(function, torch.randn(shape))).model.module()
    x = torch.randn(shape).movedim(1, -1).contiguous().movedim(-1, 1)
    assert_close(optimized(x), function(x))


def shuffled(x):
    return x.unflatten(3, (2, 2)).transpose(3, 4).flatten(3)


def test_an_output_that_a_reshape_made_contiguous_stays_so():
    x = torch.randn(2, 5, 3, 4)
    program = export(Function(lambda m, x: shuffled(shuffled(x).relu())), x)
    optimized = optimize(program).model.module()
    assert all(optimized(restrided(x)).is_contiguous() for restrided in RESTRIDED)


def test_an_output_that_a_shuffle_made_contiguous_stays_so():
    x = torch.randn(2, 2, 3)
    optimized = optimize(export(Function(lambda m, x: torch.channel_shuffle(x.relu(), 2)), x))
    module = optimized.model.module()
    assert all(module(restrided(x)).is_contiguous() for restrided in RESTRIDED)


def test_an_output_that_a_join_of_its_cuts_made_contiguous_stays_so():
    def function(m, x):
        return F.pad(torch.stack([x[..., i : i + 1] for i in range(3)], 2), [0, 1])

    x = torch.randn(4, 4, 3)
    program = export(Function(function), x)
    result = optimize(program)
    assert result.report.rules["join_cuts"].kept
    for model in (program.module(), result.model.module()):
        assert all(model(restrided(x)).is_contiguous() for restrided in RESTRIDED)
