"""fedcore's own network blocks: two plain CNNs, two necks and the heads."""

from collections import OrderedDict
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

from fedcore.models.classifier import OwnHead

HEAD_WIDTH, HEAD_DROPOUT = 256, 0.3
TOKEN_WIDTH = 256
WITHOUT_WEIGHTS: dict[str, Callable[[], nn.Module]] = {
    "dropout": lambda: nn.Dropout(HEAD_DROPOUT),
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "hardswish": nn.Hardswish,
    "tanh": nn.Tanh,
}


def small_cnn(channels: int) -> tuple[nn.Module, int]:
    def block(inputs: int, outputs: int) -> nn.Sequential:
        return nn.Sequential(*_convolution(inputs, outputs, stride=2), *_convolution(outputs, outputs, stride=1))

    return _pooled(block1=block(channels, 16), block2=block(16, 32), block3=block(32, 64)), 64


def custom_cnn(channels: int) -> tuple[nn.Module, int]:
    widths = [16, 32, 64, 128, 256]
    blocks = {
        f"block{number}": nn.Sequential(nn.MaxPool2d(2, ceil_mode=True), *_convolution(inputs, outputs, stride=1))
        for number, (inputs, outputs) in enumerate(pairwise(widths), 1)
    }
    return _pooled(stem=nn.Sequential(*_convolution(channels, widths[0], stride=2)), **blocks), widths[-1]


class ResidualChannelAttention(nn.Module):
    """Residual squeeze-and-excitation, x + x·σ(MLP(pool(x))). It can amplify a channel, but never suppress one."""

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__()
        narrow = channels // reduction
        self.gate = nn.Sequential(nn.Linear(channels, narrow), nn.ReLU(), nn.Linear(narrow, channels), nn.Sigmoid())

    def forward(self, maps: Tensor) -> Tensor:
        return maps + maps * self.gate(maps.mean(dim=(2, 3)))[..., None, None]


class TokenEncoder(nn.Module):
    """A small transformer encoder over a feature map's cells, followed by mean pooling."""

    def __init__(self, channels: int, cells: int) -> None:
        from timm.models.vision_transformer import Block

        super().__init__()
        self.projection = nn.Linear(channels, TOKEN_WIDTH)
        self.positions = nn.Parameter(0.02 * torch.randn(cells, TOKEN_WIDTH))
        self.blocks = nn.Sequential(*(Block(TOKEN_WIDTH, num_heads=4, mlp_ratio=2, qkv_bias=True) for _ in range(2)))
        self.norm = nn.LayerNorm(TOKEN_WIDTH)

    def forward(self, maps: Tensor) -> Tensor:
        tokens = self.projection(maps.flatten(2).transpose(1, 2)) + self.positions
        return self.norm(self.blocks(tokens)).mean(dim=1)


def attention_neck(channels: int) -> nn.Module:
    return _pooled(attention=ResidualChannelAttention(channels))


def dense_head(features: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(features, HEAD_WIDTH), nn.ReLU(), nn.Dropout(HEAD_DROPOUT), nn.Linear(HEAD_WIDTH, outputs)
    )


def own_head(head: OwnHead) -> nn.Module:
    def layer(kind: str, shape: tuple[int, ...]) -> nn.Module:
        if kind == "linear":
            return nn.Linear(shape[1], shape[0])
        return nn.BatchNorm1d(shape[0]) if kind == "batchnorm" else WITHOUT_WEIGHTS[kind]()

    return nn.Sequential(*(layer(kind, shape) for kind, shape in head.layers))


def _convolution(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]


def _pooled(**blocks: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(**blocks, pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten()))
