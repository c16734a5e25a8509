"""Random weights that show faults.

A fresh model holds zero biases and uniform scales, so a constant that was permuted wrongly
still gives the right answer. Here no two values are alike, and the input still reaches the output.
"""

import math
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd


@torch.no_grad()
def randomize(model: nn.Module, inputs: tuple[Any, ...]) -> None:
    """Redraw every parameter and norm statistic from torch's global generator."""
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            _redraw(module, name, parameter)
    norms = [m for m in model.modules() if isinstance(m, _BatchNorm) and m.track_running_stats]
    if norms:
        hooks = [norm.register_forward_pre_hook(_draw_statistics) for norm in norms]
        model(*inputs)
        for hook in hooks:
            hook.remove()


def _redraw(module: nn.Module, name: str, parameter: torch.Tensor) -> None:
    if isinstance(module, nn.Embedding):
        parameter.normal_()
    elif "weight" in name and parameter.dim() > 1:
        gain = 2.0 if isinstance(module, _ConvNd) else 1.0
        parameter.normal_(std=math.sqrt(gain / parameter[0].numel()))
    elif name == "weight":
        parameter.uniform_(0.5, 1.5)
    elif name.startswith(("gamma", "layer_scale")):
        parameter.uniform_(0.1, 0.5)
    else:
        parameter.add_(torch.randn_like(parameter), alpha=0.1)


def _draw_statistics(norm: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
    # Statistics of the activation's own scale keep a deep net from dying out or overflowing.
    power = args[0].square().mean().item() + 1e-6
    norm.running_mean.normal_(std=0.1 * math.sqrt(power))
    norm.running_var.uniform_(0.7 * power, 1.3 * power)
