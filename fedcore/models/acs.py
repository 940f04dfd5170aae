"""Lifts a network for images to volumes, by axial-coronal-sagittal (ACS) convolutions (Yang et al. 2021).

A third of each layer's filters slide along each of the three planes. Every tensor keeps its name and its shape, so
ImageNet's weights still fit, and an update is no larger than in 2-D.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import conv3d


class AcsConvolution(nn.Conv2d):
    def forward(self, volumes: Tensor) -> Tensor:
        stride, padding, dilation = self.stride[0], int(self.padding[0]), self.dilation[0]
        if self.kernel_size == (1, 1):
            return conv3d(volumes, self.weight[..., None], self.bias, stride)
        parts = [
            conv3d(
                volumes, filters.unsqueeze(2 + axis), None, stride, [padding * (a != axis) for a in range(3)], dilation
            )
            for axis, filters in enumerate(self.weight.tensor_split(3))
        ]
        maps = torch.cat(parts, dim=1)
        return maps if self.bias is None else maps + self.bias[:, None, None, None]


class VolumeBatchNorm(nn.BatchNorm2d):
    def _check_input_dim(self, input: Tensor) -> None:
        """The arithmetic is the same for any number of axes."""


def lift(network: nn.Module) -> None:
    """Changes the network in place. A layer of another kind stays as it is, and fails on its first volume."""
    for name, layer in list(network.named_modules()):
        if type(layer) is nn.Conv2d and layer.groups == 1:
            layer.__class__ = AcsConvolution
        elif type(layer) is nn.BatchNorm2d:
            layer.__class__ = VolumeBatchNorm
        elif type(layer) is nn.MaxPool2d:
            window = layer.kernel_size, layer.stride, layer.padding
            network.set_submodule(name, nn.MaxPool3d(*window, ceil_mode=layer.ceil_mode))
        elif type(layer) is nn.AdaptiveAvgPool2d:
            network.set_submodule(name, nn.AdaptiveAvgPool3d(1))
