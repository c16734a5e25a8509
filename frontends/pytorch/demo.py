"""A small model that keeps its channels last, as one ported from another framework would."""

import torch
from torch import nn


class _Convolution(nn.Conv2d):
    """Torch's convolution wants channels first, so each one stands between two permutes."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class _Block(nn.Module):
    """A residual block that weighs its channels by their means."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.spatial = _Convolution(width, width, 3, padding=1)
        self.gate = _Convolution(width, width, 1)
        self.mix = _Convolution(width, width, 1)
        self.scale = nn.Parameter(torch.rand(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = torch.relu(self.spatial(x))
        y = y * torch.sigmoid(self.gate(y.mean((1, 2), keepdim=True)))
        mixed: torch.Tensor = self.mix(y)
        return x + mixed * self.scale


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Linear(width, 3 * width)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        parts = self.project(tokens).unflatten(-1, (3, self.heads, -1))
        query, key, value = parts.permute(2, 0, 3, 1, 4).unbind()
        attended = nn.functional.scaled_dot_product_attention(query, key, value)
        return tokens + attended.transpose(1, 2).flatten(2)


class _Classifier(nn.Module):
    def __init__(self, width: int = 16, side: int = 8) -> None:
        super().__init__()
        self.stem = _Convolution(3, width, 4, stride=4)
        self.position = nn.Parameter(torch.randn(side, side, width))
        self.blocks = nn.Sequential(*(_Block(width) for _ in range(3)))
        self.attention = _Attention(width, heads=2)
        self.head = nn.Linear(width, 10)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        features = self.blocks(self.stem(image) + self.position)
        scores: torch.Tensor = self.head(self.attention(features.flatten(1, 2)).mean(1))
        return scores


def demo_model() -> tuple[nn.Module, torch.Tensor]:
    """The model and an input for it, the same each time."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return _Classifier().eval(), torch.randn(1, 32, 32, 3)


def largest_difference(first: nn.Module, second: nn.Module, image: torch.Tensor) -> float:
    with torch.no_grad():
        return float((first(image) - second(image)).abs().max())
