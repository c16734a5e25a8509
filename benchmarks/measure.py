"""What a program does when it runs. No contender's own account of its result is trusted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import tree_leaves

_PERMUTES = {"permute", "transpose", "t", "movedim", "swapaxes", "swapdims", "numpy_T", "mT"}
# These write only elements that they have read. The list is apart from the engine's, to check it.
_MOVES = {
    *_PERMUTES,
    *("split", "split_with_sizes", "chunk", "tensor_split", "unbind", "diagonal", "unfold"),
    *("as_strided", "cat", "concat", "stack", "roll", "flip", "repeat", "repeat_interleave"),
    *("index", "_unsafe_index", "index_select", "gather", "embedding", "im2col", "index_put"),
    *("scatter", "masked_scatter", "slice_scatter", "select_scatter", "pad", "constant_pad_nd"),
    *(f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "clone", "_clone_dim_order", "copy"),
}
_RESIZES = {"slice", "select", "narrow", "expand"}
_CASTS = {"_to", "_to_dim_order"}
_COPY_IF_NEEDED = {"reshape", "flatten", "contiguous", "to"}
# These keep every element where it is. A slice, an expand or a clone writes a new tensor.
_VIEWS = {
    *("view", "_unsafe_view", "reshape", "flatten", "unflatten"),
    *("squeeze", "unsqueeze", "alias", "detach", "getitem"),
}
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
# A reordered sum can tip a rounding, which moves a quantised output by a few steps of 1/255.
QUANTIZED_TOLERANCE = 3e-2


@dataclass
class Counts:
    """Ops on values that depend on an input, and the bytes that they write."""

    permutes: int = 0
    permuted_bytes: int = 0
    other_ops: int = 0
    other_bytes: int = 0
    moved_bytes: int = 0
    """Of the permutes, and the other ops that only move data."""
    multiply_adds: int = 0
    """In matrix products and convolutions."""

    def add(self, size: int, *, permute: bool) -> None:
        if permute:
            self.permutes += 1
            self.permuted_bytes += size
        else:
            self.other_ops += 1
            self.other_bytes += size


@dataclass
class Outcome:
    """One contender on one row."""

    status: Literal["ok", "wrong", "crashed"]
    counts: Counts | None = None
    note: str = ""
    details: dict[str, Any] = field(default_factory=dict)
    times: dict[str, float] = field(default_factory=dict)
    """CPU seconds "cold", "primed" and "warm", in processes of the contender's own."""


@dataclass(frozen=True)
class Verdict:
    target: str
    met: bool
    evidence: str


def run(
    program: ExportedProgram, inputs: tuple[Any, ...], module: fx.GraphModule | None = None
) -> tuple[list[Any], Counts]:
    """The outputs and counts of `program`, or of `module` in place of its graph."""
    signature = program.graph_signature
    stored = {**program.state_dict, **program.constants}
    given = iter(tree_leaves(inputs))
    is_input = [spec.kind == InputKind.USER_INPUT for spec in signature.input_specs]
    values = [
        _copy(next(given)) if user else stored[spec.target]
        for spec, user in zip(signature.input_specs, is_input, strict=True)
    ]
    counter = _Counter(module or program.graph_module, is_input)
    with torch.no_grad():
        outputs = counter.run(*values, enable_io_processing=False)
    pairs = zip(outputs, signature.output_specs, strict=True)
    return [value for value, spec in pairs if spec.kind == OutputKind.USER_OUTPUT], counter.counts


def disagreement(
    actual: Sequence[Any], expected: Sequence[Any], tolerance: float | None = None
) -> str:
    """How two lists of outputs differ, or "" if they agree relative to each output's scale."""
    if len(actual) != len(expected):
        return f"{len(actual)} outputs, expected {len(expected)}"
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        got, want = map(torch.as_tensor, pair)
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return (
                f"output {index} is {got.dtype} {list(got.shape)}, "
                f"expected {want.dtype} {list(want.shape)}"
            )
        if torch.equal(got, want):
            continue
        if not want.is_floating_point():
            return f"output {index} differs in {int((got != want).sum())} places"
        scale = want.nan_to_num(0, 0, 0).abs().max().item()
        allowed = scale * (tolerance or _TOLERANCES[want.dtype])
        if not torch.allclose(got, want, rtol=0, atol=allowed, equal_nan=True):
            return f"output {index} is off by {(got - want).abs().max():.3g} of {scale:.3g}"
    return ""


def geometric_mean(values: Sequence[float]) -> float:
    return math.exp(sum(map(math.log, values)) / len(values))


def describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


class _Counter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, is_input: list[bool]) -> None:
        super().__init__(module)
        self.counts = Counts()
        placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
        self._live = {node for node, user in zip(placeholders, is_input, strict=True) if user}

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        if node.op == "call_function" and not self._live.isdisjoint(node.all_input_nodes):
            self._live.add(node)
            name = _base_name(node.target)
            tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
            size = sum(tensor.nbytes for tensor in tensors)
            if tensors and name not in _VIEWS:
                self.counts.add(size, permute=name in _PERMUTES)
            if tensors and _moves(name, self.env[node.all_input_nodes[0]], tensors[0]):
                self.counts.moved_bytes += size
            if name in ("mm", "bmm", "addmm", "convolution"):
                args, _ = self.fetch_args_kwargs_from_env(node)
                self.counts.multiply_adds += _multiply_adds(name, args, value)
        return value


def _multiply_adds(name: str, args: Sequence[Any], result: torch.Tensor) -> int:
    if name != "convolution":
        return result.numel() * args[-1].shape[-2]
    is_transposed = args[6]
    return (args[0] if is_transposed else result).numel() * args[1][0].numel()


def _moves(name: str, operand: Any, result: torch.Tensor) -> bool:
    if name in _RESIZES:
        # Decompositions write many that do nothing, and dropping those is no gain to boast of.
        return result.numel() != operand.numel()
    if name in _COPY_IF_NEEDED:
        return result.dtype == operand.dtype and result.data_ptr() != operand.data_ptr()
    return result.dtype == operand.dtype if name in _CASTS else name in _MOVES


def _base_name(target: Any) -> str:
    # An edge op wraps the ATen one.
    op = target._op if hasattr(target, "to_out_variant") else target
    return op.__name__.partition(".")[0].removesuffix("_copy")


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value
