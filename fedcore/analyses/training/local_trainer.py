"""Cross-entropy, with class weights, label smoothing and the focal factor (Lin et al. 2017) as options.

One optimiser step, in mixed precision, with FedProx's pull towards the global model (Li et al. 2020).

A site's own training within a round.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedcore.analyses.loader import Loader
from fedcore.analyses.training.history import Settings
from fedcore.analyses.training.trainable import Trainable
from fedcore.core.errors import FedcoreError
from fedcore.models.devices import keep_depthwise_in_float32, mixed_type
from fedcore.models.networks import Network
from fedcore.protocol.site import Site
from fedcore.spec.train import TrainSpec


@dataclass(frozen=True)
class Criterion:
    class_weights: Tensor
    gamma: float = 0.0
    smoothing: float = 0.0

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        losses = cross_entropy(logits, labels, reduction="none", label_smoothing=self.smoothing)
        if self.gamma:
            doubt = 1 - logits.softmax(dim=1).gather(1, labels[:, None])[:, 0]
            losses = losses * doubt.clamp(min=1e-7) ** self.gamma  # below 1, the power has no slope at 0
        weights = self.class_weights[labels]
        return (weights * losses).sum() / weights.sum()


def inverse_frequencies(labels: np.ndarray, classes: int) -> np.ndarray:
    return len(labels) / np.bincount(labels, minlength=classes).clip(min=1)


class Stepper:
    def __init__(self, parameters: list[Tensor], spec: TrainSpec, learning_rate: float) -> None:
        device = parameters[0].device
        dtype = mixed_type(device) if spec.mixed_precision else torch.float32
        self.precision = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
        self._scaler = torch.GradScaler(device.type, enabled=dtype == torch.float16)
        self._parameters, self._views = parameters, [_as_stored(tensor.detach(), tensor) for tensor in parameters]
        self._mu = spec.proximal_mu if spec.strategy == "fedprox" else 0
        self._anchors = [view.clone() if self._mu else view for view in self._views]
        self._optimiser = (
            torch.optim.SGD(self._views, learning_rate, spec.momentum, weight_decay=spec.weight_decay)
            if spec.optimizer == "sgd"
            else torch.optim.AdamW(self._views, learning_rate, weight_decay=spec.weight_decay, fused=True)
        )

    def step(self, loss: Tensor) -> None:
        self.follow(torch.autograd.grad(self._scaler.scale(loss), self._parameters, materialize_grads=True))

    def follow(self, gradients: Sequence[Tensor]) -> None:
        for view, parameter, gradient in zip(self._views, self._parameters, gradients, strict=True):
            view.grad = _as_stored(gradient, parameter).contiguous()
        if self._mu:
            self._scaler.unscale_(self._optimiser)
            for view, anchor in zip(self._views, self._anchors, strict=True):
                view.grad = view.grad + self._mu * (view - anchor)  # type: ignore[operator]
        self._scaler.step(self._optimiser)
        self._scaler.update()


def train_epochs(
    network: Network, site: Site, spec: TrainSpec, settings: Settings, parts: Trainable
) -> tuple[float, int]:
    """Trains in place with a fresh optimiser. Returns the mean loss, and how many training images the site has."""
    labels = (feed := Loader(network, site, "train", parts.has_fixed_features, spec.augmentation)).labels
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


def set_to_train(network: Network, parts: Trainable, with_batch_norm: bool) -> list[torch.Tensor]:
    """A frozen backbone stays as it is in evaluation. So does BatchNorm, unless it is asked for."""
    trained = set(parts.parameters)
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(name in trained)
    for module in network.modules():  # from the top down, so a dropout follows the block that it is in
        if parameters := list(module.parameters()):
            is_still = not with_batch_norm and isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d)
            module.train(any(parameter.requires_grad for parameter in parameters) and not is_still)
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


def _as_stored(tensor: Tensor, parameter: Tensor) -> Tensor:
    """The fused optimiser would transpose each channels-last gradient, which takes longer than its own work."""
    return tensor.permute(0, 2, 3, 1) if parameter.ndim == 4 and not parameter.is_contiguous() else tensor
