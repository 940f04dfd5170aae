"""Between a network's tensors and the vectors in which contributions are kept."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from fedcore.models.contributions import Layout


def changing_tensors(network: nn.Module, layout: Layout) -> dict[str, Tensor]:
    """Those that training changed, which alone now take gradients. A tied one goes by its first name, to count once."""
    every, names = network.requires_grad_(False).state_dict(keep_vars=True), dict[int, str]()
    for name, _, _ in layout.places():
        names.setdefault(id(every[name]), name)
    return {name: every[name].requires_grad_() for name in names.values()}


def flattened(tensors: Mapping[str, Tensor], layout: Layout) -> np.ndarray:
    """It is 0 where `tensors` has none."""
    out = np.zeros(layout.size, np.float32)
    for name, place, shape in layout.places():
        if name in tensors:
            torch.from_numpy(out[place]).view(shape).copy_(tensors[name])
    return out
