"""Models for Ethos-U: small ones that each hold one kind of data movement, and whole networks."""

from collections.abc import Callable
from typing import Any

import timm
import torch
from timm.models.mobilevit import MobileVitBlock
from torch import nn
from torchvision import models, ops

from benchmarks.models.weights import randomize


def _stem(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2), nn.ReLU()]


def _superres() -> list[nn.Module]:
    return [*_stem(3, 32, 5), *_stem(32, 16), _stem(16, 27)[0], nn.PixelShuffle(3)]


def _shufflenet() -> list[nn.Module]:
    unit = models.shufflenetv2.InvertedResidual
    return [*_stem(3, 24, stride=2), unit(24, 48, 2), unit(48, 48, 1), unit(48, 48, 1)]


def _mobilevit() -> list[nn.Module]:
    sizes = {"transformer_dim": 32, "transformer_depth": 1, "num_heads": 2}
    return [
        *_stem(3, 16, stride=2),
        MobileVitBlock(16, transformer_norm_layer=nn.Identity, **sizes),
    ]


def _swin() -> list[nn.Module]:
    windows = models.swin_transformer.ShiftedWindowAttention(32, [4, 4], [2, 2], 2)
    block = ops.Permute([0, 2, 3, 1]), windows, ops.Permute([0, 3, 1, 2])
    return [nn.Conv2d(3, 32, 4, 4), *block, *_stem(32, 8)]


def _convnext() -> list[nn.Module]:
    block = models.convnext.CNBlock(32, layer_scale=1.0, stochastic_depth_prob=0.0)
    return [nn.Conv2d(3, 32, 4, 4), block, nn.Conv2d(32, 64, 2, 2)]


def _mobilenet() -> list[nn.Module]:
    return [models.MobileNetV2(10, 0.5, [[6, 24, 2, 2]])]


Maker = tuple[Callable[[], list[nn.Module]], int]
"""The layers, and the side of the image."""

SMALL: dict[str, Maker] = {
    "superres": (_superres, 64),
    "shufflenet": (_shufflenet, 64),
    "mobilevit": (_mobilevit, 32),
    "swin": (_swin, 64),
    "convnext": (_convnext, 64),
    "mobilenet_v2": (_mobilenet, 96),
}
FULL_SIZE: dict[str, Maker] = {
    "resnet18": (lambda: [models.resnet18()], 224),
    "shufflenet_v2_x0_5": (lambda: [models.shufflenet_v2_x0_5()], 224),
    "convnext_atto": (lambda: [timm.create_model("convnext_atto")], 224),
    "mobilevit_xxs": (lambda: [timm.create_model("mobilevit_xxs")], 256),
}


def build(name: str) -> tuple[nn.Module, tuple[Any, ...]]:
    torch.manual_seed(0)
    layers, side = (SMALL | FULL_SIZE)[name]
    module, inputs = nn.Sequential(*layers()).eval(), (torch.randn(1, 3, side, side),)
    randomize(module, inputs)
    return module, inputs
