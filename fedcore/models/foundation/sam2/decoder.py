"""SAM2's mask decoder for many single-point prompts on one image: the same mathematics, reordered.

A prompt has 8 tokens and the image has thousands of cells, so whatever touches every cell is the cost. Hence:
- until the first layer has written to them, all prompts share the cells, which are projected once;
- after that, a projection of the cells is folded into the tokens instead, as q·(Wx) = (qW)·x;
- only prompts with a confident mask are upscaled.

No cell attends to another. So a sample of the cells, each weighted by how many it stands for, gives an estimate.

Shapes: P prompts, H heads, T tokens, N cells, C channels, and D channels in a head.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedcore.models.foundation.sam2.encoder import ImageFeatures

IOU_TOKEN, MASK_TOKENS = 1, (3, 4, 5)  # the others: object score, the single-mask output, the point and its padding


class Sample(NamedTuple):
    """The cells that stand for the image, for each prompt."""

    rows: Tensor  # (P, N)
    weights: Tensor  # (P, N): how many cells each one stands for


class Cells(NamedTuple):
    values: Tensor  # (P, N, C), or (N, C) while all prompts share them
    positions: Tensor | None = None  # of a sample: (P, N, C)
    log_weights: Tensor | None = None  # of a sample: (P, 1, 1, N)


class Decoded(NamedTuple):
    """The confident ones among the three masks of each prompt."""

    logits: Tensor  # (masks, N, 16): each cell has 4 × 4 pixels, in quadrants of quadrants
    iou: Tensor  # as SAM2 predicts it
    prompts: Tensor  # each mask's index among the points

    def as_images(self) -> Tensor:
        """The logits as (masks, 4 side, 4 side), if all the cells were decoded."""
        masks, side = len(self.logits), math.isqrt(self.logits.shape[1])
        by_row = self.logits.view(masks, side, side, 2, 2, 2, 2).permute(0, 1, 3, 5, 2, 4, 6)
        return by_row.reshape(masks, 4 * side, 4 * side).float()


class PointDecoder:
    def __init__(self, model: Any, input_size: int, dtype: torch.dtype) -> None:
        self.parts = model.mask_decoder.to(dtype)
        self._prompts, self._size, self._dtype = model.prompt_encoder, input_size, dtype
        self._frequencies = self._prompts.shared_embedding.positional_embedding
        self.positions = self._position_code(grid(input_size // 16).to(self._frequencies.device)).to(dtype)

    def tokens(self, points: Tensor) -> Tensor:
        """(P, 2) points as x and y in [0, 1], to (P, T, C)."""
        clicked = self._position_code(points + 0.5 / self._size) + self._prompts.point_embed.weight[1]
        outputs = (self.parts.obj_score_token, self.parts.iou_token, self.parts.mask_tokens)
        learned = torch.cat([token.weight for token in outputs]).expand(len(points), -1, -1)
        padding = self._prompts.not_a_point_embed.weight.expand(len(points), -1, -1)
        return torch.cat([learned, clicked[:, None], padding], dim=1).to(self._dtype)

    def _position_code(self, points: Tensor) -> Tensor:
        phase = 2 * math.pi * (2 * points - 1) @ self._frequencies
        return torch.cat([phase.sin(), phase.cos()], dim=-1)


def grid(side: int) -> Tensor:
    """The centres of side × side cells, row by row, as x and y in [0, 1]."""
    centres = (torch.arange(side) + 0.5) / side
    return torch.cartesian_prod(centres, centres).flip(1)


class ImageDecoder:
    """Decodes prompts on one image, and keeps what they share."""

    def __init__(self, decoder: PointDecoder, features: ImageFeatures) -> None:
        self._decoder, self._parts = decoder, decoder.parts
        self._cells = features.coarse.flatten(0, 1).contiguous()
        self._placed = self._cells + decoder.positions
        self._middle = _quadrants(features.middle).flatten(0, 1) + self._parts.upscale_conv1.bias
        fine = _quadrants(_quadrants(features.fine).flatten(2)).unflatten(-1, (4, -1))
        self._fine = fine.flatten(0, 1) + self._parts.upscale_conv2.bias
        self._shared: dict[nn.Linear, Tensor] = {}

    def __call__(self, points: Tensor, min_iou: float, sample: Sample | None = None) -> Decoded:
        transformer = self._parts.transformer
        tokens = prompt = self._decoder.tokens(points)
        cells = Cells(self._cells)
        if sample:
            values, positions = (F.embedding(sample.rows, own) for own in (self._cells, self._decoder.positions))
            cells = Cells(values, positions, sample.weights.log().to(tokens.dtype)[:, None, None])
        for layer in transformer.layers:
            if layer.skip_first_layer_pe:
                tokens = layer.self_attn(query=tokens[None], key=tokens[None], value=tokens[None])[0][0]
            else:
                placed = (tokens + prompt)[None]
                tokens = tokens + layer.self_attn(query=placed, key=placed, value=tokens[None])[0][0]
            tokens = layer.layer_norm1(tokens)
            tokens = layer.layer_norm2(tokens + self._read(layer.cross_attn_token_to_image, tokens + prompt, cells))
            tokens = layer.layer_norm3(tokens + layer.mlp(tokens))
            written = self._write(layer.cross_attn_image_to_token, tokens + prompt, tokens, cells)
            cells = cells._replace(values=layer.layer_norm4(written))

        wanted = [IOU_TOKEN, *MASK_TOKENS]
        read = self._read(transformer.final_attn_token_to_image, (tokens + prompt)[:, wanted], cells)
        tokens = transformer.layer_norm_final_attn(tokens[:, wanted] + read)
        iou = self._parts.iou_prediction_head(tokens[:, 0])[:, 1:].float()
        passes = iou > min_iou
        useful = passes.any(dim=1)
        logits = self._upscale(cells.values[useful], tokens[useful, 1:], sample.rows[useful] if sample else slice(None))
        return Decoded(logits[passes[useful]], iou[passes], passes.nonzero()[:, 0])

    def _scores(
        self, attention: Any, of_tokens: nn.Linear, tokens: Tensor, of_cells: nn.Linear, cells: Cells
    ) -> Tensor:
        """of_tokens(tokens) · of_cells(cells + positions) in each head, as (P, H, T, N)."""
        heads, are_shared = attention.num_attention_heads, cells.values.ndim == 2
        projected = _by_head(of_tokens(tokens) * attention.scaling, heads)

        def folded_into(own: Tensor) -> Tensor:
            folded = torch.einsum("phtd,hdc->phtc", projected, of_cells.weight.unflatten(0, (heads, -1)))
            return (folded.flatten(1, 2) @ own.mT).unflatten(1, (heads, -1))

        if cells.positions is not None:
            of_bias = (projected * of_cells.bias.view(heads, 1, -1)).sum(dim=-1, keepdim=True)
            return folded_into(cells.values + cells.positions).add_(of_bias)
        common = self._placed if are_shared else self._decoder.positions
        scores = torch.einsum("phtd,hnd->phtn", projected, self._projected(of_cells, common, heads))
        return scores if are_shared else folded_into(cells.values).add_(scores)

    def _projected(self, projection: nn.Linear, common: Tensor, heads: int) -> Tensor:
        """A projection of what all prompts have in common, as (H, N, D). It is made once."""
        if projection not in self._shared:
            self._shared[projection] = _by_head(projection(common), heads).contiguous()
        return self._shared[projection]

    def _read(self, attention: Any, queries: Tensor, cells: Cells) -> Tensor:
        """Token-to-image cross-attention: (P, T, C)."""
        heads, to_values = attention.num_attention_heads, attention.v_proj
        scores = self._scores(attention, attention.q_proj, queries, attention.k_proj, cells)
        weights = (scores if cells.log_weights is None else scores.add_(cells.log_weights)).softmax(dim=-1)
        if cells.values.ndim == 2:
            values = torch.einsum("phtn,hnd->pthd", weights, self._projected(to_values, cells.values, heads))
            return attention.o_proj(values.flatten(2))
        mixed = (weights.flatten(1, 2) @ cells.values).unflatten(1, (heads, -1))
        values = torch.einsum("phtc,hdc->pthd", mixed, to_values.weight.unflatten(0, (heads, -1)))
        return attention.o_proj(values.flatten(2) + to_values.bias)

    def _write(self, attention: Any, keys: Tensor, tokens: Tensor, cells: Cells) -> Tensor:
        """Image-to-token cross-attention, added to the cells: (P, N, C)."""
        heads, to_output = attention.num_attention_heads, attention.o_proj
        weights = self._scores(attention, attention.k_proj, keys, attention.q_proj, cells).softmax(dim=2)
        values = _by_head(attention.v_proj(tokens), heads)
        outputs = torch.einsum("phtd,chd->phtc", values, to_output.weight.unflatten(1, (heads, -1)))
        outputs = outputs + to_output.bias / heads  # each head's weights add up to 1
        return (weights.flatten(1, 2).mT @ outputs.flatten(1, 2)).add_(cells.values)

    def _upscale(self, cells: Tensor, mask_tokens: Tensor, rows: Tensor | slice) -> Tensor:
        """(P, 3, N, 16). A transposed 2 × 2 convolution of stride 2 is a product that gives four quadrants."""
        parts, norm = self._parts, self._parts.upscale_layer_norm
        hidden = _split_in_four(cells, parts.upscale_conv1).add_(self._middle[rows])
        hidden = F.gelu(F.layer_norm(hidden, norm.normalized_shape, norm.weight, norm.bias, norm.eps))
        hidden = F.gelu(_split_in_four(hidden, parts.upscale_conv2).add_(self._fine[rows]))  # (P, N, 4, 4, 32)
        networks = parts.output_hypernetworks_mlps[1:]
        filters = torch.stack([network(mask_tokens[:, index]) for index, network in enumerate(networks)], dim=1)
        return (filters @ hidden.flatten(1, 3).mT).unflatten(2, (-1, 16))


def _by_head(projected: Tensor, heads: int) -> Tensor:
    return projected.unflatten(-1, (heads, -1)).transpose(-3, -2)


def _quadrants(features: Tensor) -> Tensor:
    """(2 side, 2 side, C) as (side, side, 4, C)."""
    return features.unflatten(1, (-1, 2)).unflatten(0, (-1, 2)).transpose(1, 2).flatten(2, 3)


def _split_in_four(hidden: Tensor, convolution: nn.ConvTranspose2d) -> Tensor:
    return (hidden @ convolution.weight.permute(0, 2, 3, 1).flatten(1)).unflatten(-1, (4, convolution.out_channels))
