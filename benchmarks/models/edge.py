"""From an nn.Module to the edge-dialect program that every contender starts from."""

from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

FORMS = ("native", "nhwc")


def aten_program(
    module: nn.Module, inputs: tuple[Any, ...], *, fold_batch_norms: bool = True
) -> ExportedProgram:
    program = torch.export.export(module, inputs)
    if fold_batch_norms and any("batch_norm" in str(n.target) for n in program.graph.nodes):
        from torchao.quantization.pt2e.utils import _fuse_conv_bn_

        folded = program.module()
        _fuse_conv_bn_(folded)
        program = torch.export.export(folded, inputs)
    return program


def edge_program(
    module: nn.Module,
    inputs: tuple[Any, ...],
    form: str = "native",
    *,
    fold_batch_norms: bool = True,
) -> ExportedProgram:
    from executorch.exir import EdgeCompileConfig, to_edge

    if form not in FORMS:
        raise ValueError(f"unknown form {form!r}; expected one of {', '.join(FORMS)}")
    program = aten_program(module, inputs, fold_batch_norms=fold_batch_norms)
    config = EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True)
    native = to_edge(program, compile_config=config).exported_program()
    return to_nhwc(native) if form == "nhwc" else native


def to_nhwc(program: ExportedProgram) -> ExportedProgram:
    """Wrap each convolution and pool in permutes, as a channels-last back end does."""
    from executorch.backends.transforms.replace_ops_with_channels_last_variants import (
        ReplaceOpsWithChannelsLastVariants,
    )
    from executorch.exir.program._program import _transform

    return _transform(program, ReplaceOpsWithChannelsLastVariants(program))


def quantize(module: nn.Module, inputs: tuple[Any, ...]) -> nn.Module:
    """The int8 PT2E version of a model, with per-channel weights, calibrated on `inputs`."""
    from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
        XNNPACKQuantizer,
        get_symmetric_quantization_config,
    )
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    quantizer = XNNPACKQuantizer().set_global(
        get_symmetric_quantization_config(is_per_channel=True)
    )
    observed = prepare_pt2e(torch.export.export(module, inputs).module(), quantizer)
    with torch.no_grad():
        observed(*inputs)
    return convert_pt2e(observed)
