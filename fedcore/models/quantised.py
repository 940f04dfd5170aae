"""Linear layers in int8 on a CPU, by oneDNN's kernels. This module imports torch."""

import torch
from torch import Tensor, nn

LEVELS = 127  # of an input too: on AVX2, the products of 8 bits could overflow a sum of 16


class Int8Linear(nn.Module):
    """Maps float32 to float32. The weights have a scale for each output, and each input gets one as it comes."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach()
        self._scales = weight.abs().amax(dim=1).clamp(min=1e-12) / LEVELS
        self._weight = torch.ops.onednn.qlinear_prepack((weight / self._scales[:, None]).round().to(torch.int8), None)
        self._zeros = torch.zeros(len(weight), dtype=torch.int64)
        self._bias = None if linear.bias is None else linear.bias.detach()

    def forward(self, inputs: Tensor) -> Tensor:
        low, high = map(float, inputs.aminmax())
        scale = max(max(high, 0) - min(low, 0), 1e-12) / LEVELS
        zero = round(-min(low, 0) / scale)
        levels = (inputs.reshape(-1, inputs.shape[-1]) / scale).add_(zero + 0.5).to(torch.uint8)
        in_float32_and_no_activation: tuple[object, ...] = (1.0, 0, torch.float32, "none", [], "")
        outputs = torch.ops.onednn.qlinear_pointwise(
            levels, scale, zero, self._weight, self._scales, self._zeros, self._bias, *in_float32_and_no_activation
        )
        return outputs.unflatten(0, inputs.shape[:-1])


def quantise(module: nn.Module) -> None:
    """Replaces each linear layer within `module`."""
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                setattr(parent, name, Int8Linear(child))
