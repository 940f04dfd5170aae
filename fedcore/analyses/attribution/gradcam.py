"""Grad-CAM (Selvaraju et al. 2017): a layer's channels, each weighted by the mean gradient of a class's logit."""

from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from fedcore.models.layers import as_map, logits_from
from fedcore.models.networks import Network


class Explained(NamedTuple):
    """Each has a row for each image."""

    chances: np.ndarray  # of each of the run's classes
    labels: np.ndarray  # the class explained
    maps: np.ndarray  # (side, side), before the ReLU, so that cells which speak against the class still have an order


def grad_cam(network: Network, layer: nn.Module, framed: np.ndarray, label: int | None = None) -> Explained:
    """For the predicted class, unless a `label` is given."""
    found = []
    for batch in network.batches(framed):
        logits, leaf = logits_from(network, layer, batch)
        logits = logits[:, network.card.outputs]
        labels = logits.argmax(dim=1) if label is None else logits.new_full([len(batch)], label, dtype=torch.int64)
        # A single output is the second class's logit. The first's is constant, so it is explained by the margin.
        explained = logits - logits.flip(1) if network.card.width == 1 else logits
        [gradients] = torch.autograd.grad(explained.gather(1, labels[:, None]).sum(), leaf)
        maps = (as_map(gradients).mean(dim=(2, 3), keepdim=True) * as_map(leaf)).sum(dim=1)
        found.append([part.detach().cpu().numpy() for part in (logits.double().softmax(dim=1), labels, maps)])
    return Explained(*map(np.concatenate, zip(*found, strict=True)))
