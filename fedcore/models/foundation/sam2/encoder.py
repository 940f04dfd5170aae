"""SAM2's image encoder at any input size, without the work that only video needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedcore.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from fedcore.models.devices import Precision, activation_type, lower
from fedcore.models.foundation.attention import attend
from fedcore.models.foundation.loading import normalised


@dataclass(frozen=True)
class ImageFeatures:
    coarse: Tensor  # (side, side, 256)
    middle: Tensor  # (2 side, 2 side, 64)
    fine: Tensor  # (4 side, 4 side, 32)


class WindowAttention(nn.Module):
    """Hiera's attention. transformers' own also computes the weights outside the fused kernel, and drops them."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.qkv, self.proj = original.qkv, original.proj
        self.heads, self.query_stride = original.num_attention_heads, original.query_stride

    def forward(self, hidden_states: Tensor, **_: object) -> Tensor:  # (windows, height, width, channels)
        queries, keys, values = self.qkv(hidden_states).chunk(3, dim=-1)
        if self.query_stride:
            queries = F.max_pool2d(queries.permute(0, 3, 1, 2), self.query_stride).permute(0, 2, 3, 1)
        by_head = (x.flatten(1, 2).unflatten(-1, (self.heads, -1)).transpose(1, 2) for x in (queries, keys, values))
        mixed = attend(*by_head)
        return self.proj(mixed.transpose(1, 2).reshape(queries.shape))


class ImageEncoder:
    def __init__(self, model: Any, input_size: int, precision: Precision) -> None:
        self._size, self._dtype = input_size, activation_type(precision)
        self._trunk, self._neck = model.vision_encoder.backbone, model.vision_encoder.neck
        self._narrow_fine, self._narrow_middle = model.mask_decoder.conv_s0, model.mask_decoder.conv_s1
        self._positions = self._trunk._get_pos_embed((input_size // 4, input_size // 4)).to(self._dtype)
        no_prior = model.no_memory_embedding.flatten() + model.prompt_encoder.no_mask_embed.weight.flatten()
        self._no_prior = no_prior.to(self._dtype)
        for block in self._trunk.blocks:
            block.attn = WindowAttention(block.attn)
        for part in (self._trunk, self._neck, self._narrow_fine, self._narrow_middle):
            lower(part, precision)

    def __call__(self, images: Sequence[np.ndarray]) -> list[ImageFeatures]:
        pixels = torch.cat([self._resized(image) for image in images])
        hidden = self._trunk.patch_embed(pixels.to(self._dtype)) + self._positions
        stages = []
        for index, block in enumerate(self._trunk.blocks):
            hidden = block(hidden)
            if index in self._trunk.stage_ends:
                stages.append(hidden.permute(0, 3, 1, 2))
        fine, middle, coarse, coarsest = (conv(x) for conv, x in zip(self._neck.convs[::-1], stages, strict=True))
        coarse = coarse + F.interpolate(coarsest, scale_factor=2.0)
        maps = (x.permute(0, 2, 3, 1) for x in (coarse, self._narrow_middle(middle), self._narrow_fine(fine)))
        return [ImageFeatures(own + self._no_prior, *finer) for own, *finer in zip(*maps, strict=True)]

    def _resized(self, image: np.ndarray) -> Tensor:
        pixels = normalised(image[None], IMAGENET_MEAN, IMAGENET_STD, self._positions.device)
        return F.interpolate(pixels, (self._size, self._size), mode="bilinear", antialias=True)
