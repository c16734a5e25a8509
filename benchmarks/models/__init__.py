"""The models of every suite, by name.

program, inputs = load("convnext_tiny", "nhwc")
for name, form in ROWS: ...
"""

import ast
import hashlib
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram

from benchmarks.models import matrix, sweep
from benchmarks.models.architectures import (
    Example,
    from_segmentation,
    from_timm,
    from_torchvision,
    from_transformers,
)
from benchmarks.models.edge import FORMS, edge_program, quantize, to_nhwc
from benchmarks.models.random_graphs import random_graph
from benchmarks.models.weights import randomize

__all__ = ["ROWS", "SUITES", "Row", "build", "edge_program", "load", "rows"]

_HERE = Path(__file__).parent
CACHE = _HERE.parent.parent / ".cache" / "programs"
SUITES = ("main", "matrix", "int8", "random", "sweep")
INT8 = "_int8"


class Row(NamedTuple):
    name: str
    form: str


ROWS = (
    Row("resnet18", "nhwc"),
    Row("mobilenet_v3_small", "nhwc"),
    Row("efficientnet_b0", "nhwc"),
    Row("shufflenet_v2_x0_5", "native"),
    Row("shufflenet_v2_x0_5", "nhwc"),
    Row("squeezenet1_1", "nhwc"),
    Row("lraspp_mobilenet_v3_large", "nhwc"),
    Row("convnext_tiny", "native"),
    Row("convnext_tiny", "nhwc"),
    Row("swin_t", "native"),
    Row("swin_t", "nhwc"),
    Row("mobilevit_xxs", "native"),
    Row("mobilevit_xxs", "nhwc"),
    Row("mixer_s32_224", "native"),
    Row("mixer_s32_224", "nhwc"),
    Row("bert", "native"),
    Row("whisper_encoder", "native"),
)

_MAIN = {
    "resnet18": partial(from_torchvision, "resnet18"),
    "mobilenet_v3_small": partial(from_torchvision, "mobilenet_v3_small"),
    "efficientnet_b0": partial(from_torchvision, "efficientnet_b0"),
    "shufflenet_v2_x0_5": partial(from_torchvision, "shufflenet_v2_x0_5"),
    "squeezenet1_1": partial(from_torchvision, "squeezenet1_1"),
    "lraspp_mobilenet_v3_large": partial(from_segmentation, "lraspp_mobilenet_v3_large"),
    "convnext_tiny": partial(from_torchvision, "convnext_tiny"),
    "swin_t": partial(from_torchvision, "swin_t"),
    "mobilevit_xxs": partial(from_timm, "mobilevit_xxs", 256),
    "mixer_s32_224": partial(from_timm, "mixer_s32_224"),
    "bert": partial(from_transformers, "BertModel", (1, 64), tokens=True, num_hidden_layers=4),
    "whisper_encoder": partial(from_transformers, "WhisperModel", (1, 80, 3000), part="encoder"),
}
_QUANTIZED = ("resnet18" + INT8, "convnext_tiny" + INT8)
_RANDOM = {
    f"random_{steps}_{seed}": partial(random_graph, steps, seed)
    for steps, seed in ((30, 0), (30, 1), (100, 2), (100, 3), (300, 4))
}
PRIMERS = (Row("warm_up", "nhwc"), Row("random_30_0", "native"))
"""Small graphs, in no timed suite, that a process has optimized before a primed call."""
SWINS = {"swin_t", "swinv2_tiny"}
ATTENTION = {
    *SWINS,
    *("mobilevit_xxs", "bert", "whisper_encoder", "edgenext_xx_small", "vit_tiny", "cait_xxs"),
    *("xcit_nano", "pit_ti", "pvt_v2_b0", "levit_128s", "davit_tiny", "mobilevitv2_050"),
    *("segformer", "audio_spectrogram", *sweep.SEQUENTIAL),
}
_BUILDERS: dict[str, Callable[[], Example]] = {
    **_MAIN,
    **_RANDOM,
    **sweep.CONVOLUTIONAL,
    **sweep.SEQUENTIAL,
    "warm_up": partial(random_graph, 8, 5),
}


def rows(suite: str) -> list[Row]:
    match suite:
        case "main":
            return list(ROWS)
        case "matrix":
            return [Row(name, "nhwc") for name in matrix.cases()]
        case "int8":
            return [Row(name, form) for name in _QUANTIZED for form in FORMS]
        case "random":
            return [Row(name, "native") for name in _RANDOM]
        case "sweep":
            both = [Row(name, form) for name in sweep.CONVOLUTIONAL for form in FORMS]
            return both + [Row(name, "native") for name in sweep.SEQUENTIAL]
    raise ValueError(f"unknown suite {suite!r}; expected one of {', '.join(SUITES)}")


def build(name: str) -> Example:
    """A model in eval mode and its example inputs, the same on every call."""
    if name.endswith(INT8):
        module, inputs = build(name.removesuffix(INT8))
        return quantize(module, inputs), inputs
    if name not in _BUILDERS and name not in matrix.cases():
        raise ValueError(f"unknown model {name!r}")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module, inputs = _BUILDERS[name]() if name in _BUILDERS else matrix.from_matrix(name)
        randomize(module.eval(), inputs)
    return module, inputs


def folds_batch_norms(name: str) -> bool:
    """The matrix keeps its batch norms, since some of its modules exist to test them."""
    return name.removesuffix(INT8) in _BUILDERS


def load(name: str, form: str = "native") -> tuple[ExportedProgram, tuple[Any, ...]]:
    """A model's edge program and inputs: exported once, then a fresh copy from disk each call."""
    from benchmarks import cache

    if form not in FORMS:
        raise ValueError(f"unknown form {form!r}; expected one of {', '.join(FORMS)}")
    path = cache_path(name, form)
    if not path.exists():
        if form == "nhwc":
            native, inputs = load(name)
            program = to_nhwc(native)
        else:
            module, inputs = build(name)
            program = edge_program(module, inputs, fold_batch_norms=folds_batch_norms(name))
        cache.write(path, program, inputs)
    return cache.read(path)


def cache_path(name: str, form: str) -> Path:
    return CACHE / f"{name}-{form}-{_fingerprint(name)}.pt"


def _fingerprint(name: str) -> str:
    """Changes when the model's recipe, the code that builds it or its library does."""
    builder = _BUILDERS.get(name.removesuffix(INT8))
    recipe = (builder.args, builder.keywords) if isinstance(builder, partial) else None
    return hashlib.sha256(f"{recipe}{_environment()}".encode()).hexdigest()[:12]


@cache
def _environment() -> str:
    files = ("architectures", "../cache", "edge", "matrix", "random_graphs", "weights")
    code = [ast.dump(ast.parse((_HERE / f"{file}.py").read_text())) for file in files]
    libraries = ("torch", "torchao", "torchvision", "timm", "transformers")
    return repr((code, [version(library) for library in libraries]))
