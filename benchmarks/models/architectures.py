"""Builders for torchvision, timm and transformers models. Nothing is downloaded.

The libraries are imported on use: a program that is already cached needs none of them.
"""

from typing import Any

import torch
from torch import nn

Example = tuple[nn.Module, tuple[Any, ...]]


class Field(nn.Module):
    """One field of a model's structured output, so that every program returns plain tensors."""

    def __init__(self, model: nn.Module, field: str) -> None:
        super().__init__()
        self.model = model
        self.field = field

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)[self.field]


def from_torchvision(name: str, pixels: int = 224, **options: Any) -> Example:
    import torchvision

    return torchvision.models.get_model(name, weights=None, **options), (_image(pixels),)


def from_segmentation(name: str, pixels: int = 224) -> Example:
    model, inputs = from_torchvision(name, pixels, weights_backbone=None)
    return Field(model, "out"), inputs


def from_timm(name: str, pixels: int = 224, **options: Any) -> Example:
    import timm

    return timm.create_model(name, pretrained=False, **options), (_image(pixels),)


def from_transformers(
    name: str,
    shape: tuple[int, ...],
    *,
    tokens: bool = False,
    part: str | None = None,
    field: str = "last_hidden_state",
    **options: Any,
) -> Example:
    """The class `name`, or its submodule `part`, on token ids or floats of the given shape."""
    import transformers

    architecture = getattr(transformers, name)
    config = architecture.config_class(attn_implementation="eager", **options)
    config.use_cache = False
    model = architecture(config)
    example = torch.randint(config.vocab_size, shape) if tokens else torch.randn(shape)
    return Field(getattr(model, part) if part else model, field), (example,)


def _image(pixels: int) -> torch.Tensor:
    return torch.randn(1, 3, pixels, pixels)
