"""A site's own training within a round."""

import math

import numpy as np
import torch

from fedcore.data.manifest import Progress
from fedcore.errors import FedcoreError
from fedcore.models.networks import Network
from fedcore.spec.experiment import TrainSpec


def train_epochs(
    network: Network,
    images: np.ndarray,
    labels: np.ndarray,
    spec: TrainSpec,
    random: np.random.Generator,
    progress: Progress,
) -> float:
    """Trains in place with a fresh AdamW, and returns the mean loss."""
    torch.manual_seed(random.integers(2**63))  # for dropout
    optimiser = torch.optim.AdamW(network.parameters(), spec.learning_rate, weight_decay=spec.weight_decay, fused=True)
    plan = [
        rows for _ in range(spec.local_epochs) for rows in batches(random.permutation(len(labels)), spec.batch_size)
    ]
    network.train()
    losses = []
    for done, rows in enumerate(plan):
        progress(done, len(plan))
        logits = network(network.inputs(images[rows]))
        loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels[rows]).to(logits.device))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach() * len(rows))
    mean = torch.stack(losses).sum().item() / (spec.local_epochs * len(labels))
    if not math.isfinite(mean):
        raise FedcoreError("Its training diverged: the loss is not finite. Lower train.learningRate.")
    return mean


def batches(order: np.ndarray, size: int) -> list[np.ndarray]:
    """A last batch of one joins the one before, as BatchNorm would learn nothing sound from it."""
    return np.split(order, range(size, len(order) - (size > 1), size))
