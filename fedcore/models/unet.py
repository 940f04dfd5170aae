"""The decoder of a U-Net (Ronneberger et al. 2015), whose encoder is the Experiment's model.

It has GroupNorm, which keeps no statistics. So it is the same at every site, for any batch, and under DP-SGD.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from fedcore.core.errors import InputError

WIDTHS, GROUPS = (24, 48, 72, 96), 6  # from the finest level on. The last width holds for all coarser ones.
GAIN = 4  # scales the logits, so that the few steps and the low rate of fine-tuning suffice to make them confident
FIRST_SPREAD, FIRST_LEAD = 0.1, 3  # of the last layer's weights, and of the background's logit, as it is most pixels


class Decoder(nn.Module):
    def __init__(self, channels: Sequence[int], outputs: int) -> None:
        """`channels` are those of the input, and of each of the encoder's feature maps."""
        super().__init__()
        widths = [WIDTHS[min(level, len(WIDTHS) - 1)] for level in range(len(channels) - 1)]
        from_below = [*widths[1:], channels[-1]]
        self.levels = nn.ModuleList(map(Level, from_below[::-1], channels[-2::-1], widths[::-1]))
        self.logits = nn.Conv2d(widths[0], outputs, 1)
        nn.init.normal_(self.logits.weight, std=FIRST_SPREAD / GAIN)
        self.logits.bias = nn.Parameter(FIRST_LEAD / GAIN * torch.eye(outputs)[0])

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        found = maps[-1]
        for level, skipped in zip(self.levels, maps[-2::-1], strict=True):
            found = level(found, skipped)
        return GAIN * self.logits(found)


class Level(nn.Module):
    def __init__(self, from_below: int, skipped: int, width: int) -> None:
        super().__init__()
        self.narrowed = nn.Conv2d(from_below, width, 1, bias=False)  # before the upsampling, where it costs least
        self.block = nn.Sequential(*_convolution(width + skipped, width), *_convolution(width, width))

    def forward(self, below: Tensor, skipped: Tensor) -> Tensor:
        return self.block(torch.cat([interpolate(self.narrowed(below), skipped.shape[2:]), skipped], dim=1))


def channels_of(encoder: Any, name: str) -> list[int]:
    """The channels of each of the `feature_maps`."""
    if isinstance(encoder, nn.Sequential):
        return [[p for p in stage.modules() if isinstance(p, nn.Conv2d)][-1].out_channels for stage in encoder[:-2]]
    if not hasattr(encoder, "forward_intermediates"):
        raise InputError(
            f"{name} cannot be the encoder of a U-Net. Choose a model such as resnet18, or a segmenter of your own."
        )
    return [stage["num_chs"] for stage in encoder.feature_info]


def feature_maps(encoder: Any, inputs: Tensor) -> list[Tensor]:
    """The inputs, and the output of each stage. A plain CNN is a sequence whose last two layers pool."""
    if not isinstance(encoder, nn.Sequential):
        return [inputs, *encoder.forward_intermediates(inputs, intermediates_only=True)]
    maps = [inputs]
    for stage in list(encoder)[:-2]:
        maps.append(stage(maps[-1]))
    return maps


def _convolution(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.GroupNorm(GROUPS, outputs), nn.ReLU()]
