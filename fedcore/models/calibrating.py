"""Statistics for the BatchNorm layers of an untrained network, from synthetic pictures and nobody's data.

Frozen as they start, at a mean of 0 and a variance of 1, they would let the signal fade from layer to layer.
"""

import torch
from torch import nn

from fedcore.models.classifier import Classifier
from fedcore.models.networks import network_of

PICTURES, GRAINS = 64, (2, 4, 8, 16)  # cells along a side


@torch.no_grad()
def calibrated(model: Classifier, seed: int) -> Classifier:
    network = network_of(model)
    if not (layers := [part for part in network.modules() if isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d)]):
        return model
    for layer in layers:
        layer.train().momentum = None  # a plain mean over the batches
    pictures = _blotches(model.card.framing.size, torch.Generator().manual_seed(seed))
    for batch in pictures.split(max(8, network.batch_size)):
        network(network.normalised(batch.to(network.device)))
    return model.with_weights(network.weights())


def _blotches(size: int, random: torch.Generator) -> torch.Tensor:
    """As photographs do, they have detail of every size, and colours that mostly rise and fall together."""

    def of_grain(cells: int) -> torch.Tensor:
        grey, tint = (torch.randn(PICTURES, channels, cells, cells, generator=random) for channels in (1, 3))
        return nn.functional.interpolate(grey + tint / 3, size, mode="bilinear")

    return torch.stack([of_grain(cells) for cells in GRAINS]).sum(dim=0).sigmoid()
