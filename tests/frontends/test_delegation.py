"""With no target, RewritePass leaves each partitioner every op that it took."""

import copy
import functools
from collections import Counter

import pytest
import torch
import tosa_reference_model
from edge_cases import Model, exported, nchw, nhwc, ops
from executorch.backends.apple.coreml.partition import CoreMLPartitioner
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, to_edge, to_edge_transform_and_lower
from torch import fx, nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from rewrite_engine.frontends.executorch import RewritePass

CONFIG = EdgeCompileConfig(_check_ir_validity=False, preserve_ops=[torch.ops.aten.linear.default])
U85, U55 = "ethos-u85-256", "ethos-u55-128"


def shuffled(m, x):
    y = torch.cat([m.a(x).relu(), x], 1).view(1, 2, 4, 4, 6).transpose(1, 2).reshape(1, 8, 4, 6)
    return nchw(nhwc(y) * m.scale)


def forked(_, x):
    return torch.cat([nhwc(x.sigmoid()), nhwc(x.tanh())], 1)


def read_twice(m, x):
    """Two new permutes read one quantised value."""
    return m.a(nhwc(x).relu().transpose(2, 3)), m.a(nchw(x).tanh().permute(0, 3, 2, 1))


def compared(_, x):
    return nhwc(x).abs() > 0.5, nhwc(x * x).flip(1).permute(0, 3, 1, 2)


def partly_float(m, x):
    return m.a(nchw(m.float_part(nhwc(x)))).transpose(2, 3).amax(2)


def saturating(_, x):
    """Arm would not round or clamp the difference if the sum read it directly."""
    y = x.transpose(2, 3)
    return (x - x.sigmoid()).transpose(2, 3) + y


@functools.cache
def for_arm(function):
    torch.manual_seed(0)
    parts = {"a": nn.Conv2d(4, 4, 1), "scale": torch.randn(8), "float_part": nn.Softplus()}
    x = torch.randn(1, 4, 4, 6)
    quantizer = EthosUQuantizer(EthosUCompileSpec(U85))
    quantizer.set_global(get_symmetric_quantization_config(is_per_channel=True))
    quantizer.set_module_name("float_part", None)
    module = torch.export.export(Model(function, **parts).eval(), (x,)).module(check_guards=False)
    observed = prepare_pt2e(module, quantizer)
    observed(x)
    return torch.export.export(convert_pt2e(observed), (x,)), x


def edge(program):
    return to_edge(program, compile_config=CONFIG).exported_program()


def left_out(program, partitioner):
    graph = partitioner.partition(copy.deepcopy(program)).tagged_exported_program.graph
    calls = [node for node in graph.nodes if node.op == "call_function"]
    return Counter(node.target.__name__ for node in calls if "delegation_tag" not in node.meta)


def assert_safe(program, x, partitioners, **options):
    result = RewritePass(**options)(program).exported_program
    for partitioner in partitioners:
        assert left_out(result, partitioner) <= left_out(program, partitioner)
    torch.testing.assert_close(result.module()(x), program.module()(x), rtol=0, atol=0)
    return result


def ethos(*names):
    return [EthosUPartitioner(EthosUCompileSpec(name)) for name in names]


class ReferenceModel(fx.Interpreter):
    def call_function(self, target, args, kwargs):
        if target is not torch.ops.higher_order.executorch_call_delegate:
            return super().call_function(target, args, kwargs)
        inputs = [tensor.contiguous().numpy() for tensor in args[1:]]
        outputs, status = tosa_reference_model.run(args[0].processed_bytes, inputs)
        assert status == tosa_reference_model.GraphStatus.TOSA_VALID
        return [torch.from_numpy(output) for output in outputs]


def in_tosa(program, x, passes):
    partitioner = TOSAPartitioner(TosaCompileSpec("TOSA-1.0+INT"))
    lowered = to_edge_transform_and_lower(
        copy.deepcopy(program), passes, [partitioner], compile_config=CONFIG
    ).exported_program()
    return ReferenceModel(lowered.graph_module).run(x, enable_io_processing=False)


@pytest.mark.parametrize(
    ("function", "permutes"),
    [(shuffled, 0), (forked, 1), (read_twice, 2), (compared, 3), (partly_float, 2)],
)
def test_ethos_u_takes_all_that_it_took(function, permutes):
    program, x = for_arm(function)
    result = assert_safe(edge(program), x, ethos(U85, U55))
    assert ops(result.graph)["permute_copy"] <= permutes
    read = [node.args[0] for node in result.graph.nodes if "permute" in node.name]
    assert all(len(dequantise.users) == 1 for dequantise in read)


@pytest.mark.parametrize("function", [shuffled, saturating])
def test_arms_reference_model_gives_the_same_bits(function):
    program, x = for_arm(function)
    # Beyond the calibrated range, so that a clamp that went missing shows.
    x = 1.5 * x.flip(1)
    found, expected = in_tosa(program, x, [RewritePass()]), in_tosa(program, x, [])
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_groups_stay_whole_whatever_the_prices():
    def cost(term):
        """By these, a permute is best inside another op's group."""
        return 1e6 if "quantize" in term.name or term.dtype == "int8" else None

    program, x = for_arm(forked)
    assert_safe(edge(program), x, ethos(U85), cost=cost)


def test_a_weight_that_is_not_folded_keeps_its_layout():
    program, x = for_arm(shuffled)
    result = assert_safe(edge(program), x, ethos(U85), fold_constants=False)
    conversions = [n for n in result.graph.nodes if "permute" in n.name or "view" in n.name]
    assert {node.meta["val"].dtype for node in conversions} == {torch.float32}


def test_xnnpack_gets_each_quantised_op_between_its_own_dequantises_and_quantise():
    program, x = exported("mean", "int8")
    graph = assert_safe(edge(program), x, [XnnpackPartitioner()]).graph
    (product,) = [node for node in graph.nodes if "mul" in node.name]
    assert all("dequantize" in source.name for source in product.all_input_nodes)
    assert all("_quantize" in user.name for user in product.users)
    assert ops(graph)["permute_copy"] == 1


def test_a_permute_of_the_input_image_does_not_hide_the_groups():
    quantized, grid = torch.ops.quantized_decomposed, (0.1, 0, -128, 127, torch.int8)

    def requantised(x):
        return quantized.dequantize_per_tensor(quantized.quantize_per_tensor(x, *grid), *grid)

    def function(_, image):
        y = requantised(torch.nn.functional.avg_pool2d(requantised(nchw(image).float()), 2))
        return requantised(requantised(y.transpose(1, 2)).transpose(2, 3))

    x = torch.randint(256, (1, 4, 5, 3), dtype=torch.uint8)
    model = Model(function)
    result = assert_safe(edge(torch.export.export(model, (x,))), x, [XnnpackPartitioner()])
    integers = [n for n in result.graph.nodes if n.op == "call_function" and "quant" not in n.name]
    assert torch.int8 not in {node.meta["val"].dtype for node in integers}


def test_core_ml_gets_no_rank_that_it_lacks():
    def function(_, x):
        """One permute of rank 6 would do for the two."""
        y = x.view(2, 3, 4, 210).permute(2, 1, 0, 3).reshape(24, 5, 6, 7)
        return y.permute(0, 3, 2, 1)

    x = torch.randn(5040)
    program = edge(torch.export.export(Model(function), (x,)))
    graph = assert_safe(program, x, [CoreMLPartitioner()]).graph
    assert max(n.meta["val"].dim() for n in graph.nodes if n.op == "call_function") <= 5
    assert ops(RewritePass(target="xnnpack")(program).exported_program.graph)["permute_copy"] == 1
