"""Arm's own tools as the judges: its quantiser, Vela's command line, and TOSA's reference model."""

import csv
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import tosa_reference_model
from executorch.backends.arm.arm_vela import VelaCompileResult
from executorch.backends.arm.ethosu import EthosUBackend, EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
from executorch.exir.delegate import executorch_call_delegate
from torch import fx, nn
from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e


def quantized(
    module: nn.Module, inputs: tuple[Any, ...], spec: EthosUCompileSpec, config: Any = None
) -> ExportedProgram:
    quantizer = EthosUQuantizer(spec)
    quantizer.set_global(config or get_symmetric_quantization_config(is_per_channel=True))
    observed = prepare_pt2e(
        torch.export.export(module, inputs).module(check_guards=False), quantizer
    )
    observed(*inputs)
    return torch.export.export(convert_pt2e(observed), inputs)


def lowered_to_tosa(lower: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """What `lower` gives, except that each delegate holds the TOSA that Vela would be handed."""

    def keep(tosa: bytes, _: Any) -> VelaCompileResult:
        return VelaCompileResult(tosa, ())

    with mock.patch.object(EthosUBackend, "_compile_tosa_flatbuffer", keep):
        return lower(*args, **options)


def for_device(
    lower: Callable[..., Any], program: ExportedProgram, spec: EthosUCompileSpec, **options: Any
) -> Any:
    return lowered_to_tosa(lower, program, partitioner=[EthosUPartitioner(spec)], **options)


def figures(program: ExportedProgram, spec: EthosUCompileSpec) -> dict[str, int]:
    """Of a program from `lowered_to_tosa`. Raises `CalledProcessError` if Vela fails."""
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    partitions = [node for node in calls if node.target is executorch_call_delegate]
    modules = [getattr(program.graph_module, node.args[0].target) for node in partitions]
    rows = [_summary(module.processed_bytes, spec.compiler_flags) for module in modules]
    kibibytes = [float(r["sram_memory_used"]) + float(r["dram_memory_used"]) for r in rows]
    return {
        "cycles": sum(int(float(row["cycles_total"])) for row in rows),
        "memory": round(1024 * max(kibibytes, default=0)),
        "partitions": len(partitions),
        "cpu_ops": sum(
            node not in partitions and node.target.__name__ != "getitem" for node in calls
        ),
    }


def _summary(tosa: bytes, flags: Sequence[str]) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        (graph := Path(folder, "graph.tosa")).write_bytes(tosa)
        command = [sys.executable, "-m", "ethosu.vela", *flags, "--output-dir", folder, str(graph)]
        subprocess.run(command, check=True, capture_output=True)
        (summary,) = Path(folder).glob("*summary*.csv")
        return next(csv.DictReader(summary.read_text().splitlines()))


class _Reference(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is not executorch_call_delegate:
            return super().call_function(target, args, kwargs)
        delegate, *tensors = args
        arrays = [tensor.contiguous().numpy() for tensor in tensors]
        results, status = tosa_reference_model.run(delegate.processed_bytes, arrays)
        if status != tosa_reference_model.GraphStatus.TOSA_VALID:
            raise ValueError(f"the reference model says {status.name}")
        likes = [node.meta["val"] for node in delegate.original_module.graph.output_node().args[0]]
        return [
            torch.frombuffer(bytearray(result.tobytes()), dtype=like.dtype).reshape(like.shape)
            for result, like in zip(results, likes, strict=True)
        ]


def outputs(program: ExportedProgram, inputs: Sequence[Any]) -> list[torch.Tensor]:
    """Of a program from `lowered_to_tosa`, with each partition run by the reference model."""
    weights = {**program.state_dict, **program.constants}
    given = iter(inputs)
    specs = program.graph_signature.input_specs
    values = [weights[spec.target] if spec.target else next(given) for spec in specs]
    with torch.no_grad():
        return list(_Reference(program.graph_module).run(*values))
