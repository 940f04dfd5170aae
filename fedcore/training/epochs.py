"""A site's own training within a round."""

import math

import numpy as np
import torch
from torch import nn

from fedcore.errors import FedcoreError
from fedcore.federation.site import Site
from fedcore.models.compute import keep_depthwise_in_float32
from fedcore.models.networks import Network
from fedcore.spec.train import TrainSpec
from fedcore.training.feeding import Feed
from fedcore.training.losses import Criterion, inverse_frequencies
from fedcore.training.optimising import Stepper
from fedcore.training.parts import Parts
from fedcore.training.schedule import Settings


def train_epochs(network: Network, site: Site, spec: TrainSpec, settings: Settings, parts: Parts) -> tuple[float, int]:
    """Trains in place with a fresh optimiser. Returns the mean loss, and how many training images the site has."""
    labels = (feed := Feed(network, site, "train", parts.has_fixed_features, spec.augmentation)).labels
    torch.manual_seed(site.random.integers(2**63))  # for dropout
    orders = (site.random.permutation(len(labels)) for _ in range(settings.local_epochs))
    plan = [rows for order in orders for rows in batches(order, spec.batch_size, spec.drop_last)]
    # BatchNorm would learn nothing sound from one image at a time.
    parameters = set_to_train(network, parts, with_batch_norm=not parts.has_fixed_statistics and len(plan[0]) > 1)
    stepper, classes = Stepper(parameters, spec, settings.learning_rate), len(network.card.classes)
    weights = inverse_frequencies(labels, classes) if spec.class_weights else np.ones(classes)
    criterion = criterion_of(network, spec, settings, weights)
    if spec.mixed_precision and network.device.type == "cpu":
        keep_depthwise_in_float32(network)

    summed = torch.zeros((), dtype=torch.float64, device=network.device)
    for done, rows in enumerate(plan):
        site.progress(done, len(plan))
        with stepper.precision:
            logits = feed(rows)
        loss = criterion(logits.float(), torch.from_numpy(labels[rows]).to(logits.device))
        stepper.step(loss)
        summed += loss.detach() * len(rows)
    mean = summed.item() / sum(map(len, plan))
    if not math.isfinite(mean):
        raise FedcoreError("Its training diverged: the loss is not finite. Lower train.learningRate.")
    return mean, len(labels)


def batches(order: np.ndarray, size: int, drop_last: bool = False) -> list[np.ndarray]:
    """A last batch of one joins the one before, as BatchNorm would learn nothing sound from it."""
    if drop_last and len(order) > size:
        order = order[: len(order) - len(order) % size]
    return np.split(order, range(size, len(order) - (size > 1), size))


def criterion_of(network: Network, spec: TrainSpec, settings: Settings, weights: np.ndarray) -> Criterion:
    gamma = spec.focal_gamma if settings.loss == "focal" else 0
    return Criterion(torch.tensor(weights, dtype=torch.float32, device=network.device), gamma, spec.label_smoothing)


def set_to_train(network: Network, parts: Parts, with_batch_norm: bool) -> list[torch.Tensor]:
    """A frozen backbone stays as it is in evaluation. So does BatchNorm, unless it is asked for."""
    trained = set(parts.parameters)
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(name in trained)
    for module in network.modules():  # from the top down, so a dropout follows the block that it is in
        if parameters := list(module.parameters()):
            is_still = not with_batch_norm and isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d)
            module.train(any(parameter.requires_grad for parameter in parameters) and not is_still)
    return [parameter for parameter in network.parameters() if parameter.requires_grad]
