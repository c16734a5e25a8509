"""Seeded graphs whose ops want three different layouts, so that no one layout suits them all."""

import random

import torch
from torch import nn

from benchmarks.models.architectures import Example

# Distinct extents, and orders that are not their own inverses.
_SHAPE = (2, 8, 6, 10)
_LAYOUTS = ((0, 1, 2, 3), (0, 2, 3, 1), (0, 3, 1, 2))
_UNARY = (torch.tanh, torch.relu, torch.neg)
_BINARY = (torch.add, torch.sub, torch.maximum)
# Operands come from the last few values, which makes the graph deep and full of forks.
_REACH = 6


class Anchor(nn.Module):
    """A convolution that runs in one layout only, with permutes there and back."""

    def __init__(self, layout: tuple[int, ...]) -> None:
        super().__init__()
        self.there = layout
        self.back = tuple(layout.index(axis) for axis in range(len(layout)))
        self.conv = nn.Conv2d(_SHAPE[layout[1]], _SHAPE[layout[1]], 3, padding=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.there == _LAYOUTS[0]:
            return self.conv(x).tanh()
        return self.conv(x.permute(self.there)).permute(self.back).tanh()


class RandomGraph(nn.Module):
    def __init__(self, steps: int, seed: int) -> None:
        super().__init__()
        rng = random.Random(seed)
        self.anchors = nn.ModuleList()
        self.steps = []
        for count in range(1, steps + 1):
            recent = range(max(0, count - _REACH), count)
            draw = rng.random()
            if draw < 0.35 or count == 1:
                self.anchors.append(Anchor(rng.choice(_LAYOUTS)))
                self.steps.append((self.anchors[-1], [rng.choice(recent)]))
            elif draw < 0.55:
                self.steps.append((rng.choice(_UNARY), [rng.choice(recent)]))
            else:
                self.steps.append((rng.choice(_BINARY), rng.sample(recent, 2)))
        used = {operand for _, operands in self.steps for operand in operands}
        self.leaves = [index for index in range(steps + 1) if index not in used]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        values = [x]
        for step, operands in self.steps:
            values.append(step(*(values[index] for index in operands)))
        return torch.cat([values[index] for index in self.leaves])


def random_graph(steps: int, seed: int) -> Example:
    return RandomGraph(steps, seed), (torch.randn(_SHAPE),)
