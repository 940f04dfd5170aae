"""Attention for the foundation models, by whichever of two ways is quicker on the device."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

ANY_KERNEL = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
SCORES_AT_ONCE = 2**20  # so that they stay in the cache


def attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float | None = None) -> Tensor:
    """Unmasked attention on (batch, heads, tokens, channels)."""
    if not is_quicker_unfused(queries.device, queries.dtype):
        with sdpa_kernel(ANY_KERNEL):  # only their backward passes are not deterministic
            return scaled_dot_product_attention(queries, keys, values, scale=scale)
    scaled, heads = queries * (scale or queries.shape[-1] ** -0.5), SCORES_AT_ONCE // (queries.size(2) * keys.size(2))
    blocks = zip(*(tensor.flatten(0, 1).split(max(1, heads)) for tensor in (scaled, keys, values)), strict=True)
    mixed = [(query @ key.mT).softmax(dim=-1) @ value for query, key, value in blocks]
    return torch.cat(mixed).unflatten(0, queries.shape[:2])


def is_quicker_unfused(device: torch.device, dtype: torch.dtype) -> bool:
    """Without AMX, torch's fused kernel gains nothing from bfloat16, and two plain products take under half as long."""
    return device.type == "cpu" and dtype == torch.bfloat16 and not torch.cpu.get_capabilities().get("amx_bf16")


def attend_in_transformers(
    _module: object, query: Tensor, key: Tensor, value: Tensor, mask: None, scaling: float | None = None, **_: object
) -> tuple[Tensor, None]:
    """`attend`, as transformers calls it in a vision tower."""
    assert mask is None
    return attend(query, key, value, scaling).transpose(1, 2).contiguous(), None
