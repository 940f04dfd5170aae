"""DP-SGD (Abadi et al. 2016) with the patient as its unit, as in the user-level sampling of Charles et al. 2024.

Each step takes a Poisson sample of the patients, clips each one's mean gradient, and adds noise to their sum.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import structlog
import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from fedcore.analyses.edits import Cues
from fedcore.analyses.loader import Loader
from fedcore.analyses.training.history import Settings, spend_of_round
from fedcore.analyses.training.local_trainer import GradientHook, LocalOptimiser, Loss, batch_loss
from fedcore.analyses.training.strategies.base import SiteHalf
from fedcore.analyses.training.trainable import Trainable
from fedcore.models.devices import fit_for_vmap
from fedcore.models.networks import Network
from fedcore.privacy.csprng import Keystream
from fedcore.protocol.site import Site
from fedcore.protocol.tasks import Noise
from fedcore.spec.train import TrainSpec

MAX_HELD = 2**26  # the most numbers of per-example gradients that are held at once

log = structlog.get_logger()


def train_with_noise(
    network: Network,
    site: Site,
    spec: TrainSpec,
    settings: Settings,
    parts: Trainable,
    noise: Noise,
    half: SiteHalf | None,
    cues: Cues | None = None,
) -> int:
    """Trains in place, and returns the site's number of training examples. `half` sees only noised gradients."""
    # Whoever knew the draws for dropout and augmentation could tell from them where an example fell in its batch.
    site, csprng = replace(site, random=np.random.default_rng()), Keystream()
    torch.manual_seed(site.random.integers(2**63))
    loader = Loader(network, site, "train", parts.has_fixed_features, spec.augmentation, cues)
    examples, parameters = len(loader.labels), network.set_to_train(parts.parameters, with_batch_norm=False)
    for module in network.modules():  # any layer that could keep running statistics of the data
        if any(buffer.is_floating_point() for buffer in module.buffers(recurse=False)):
            module.training = False
    in_float32, hook = spec.model_copy(update={"mixed_precision": False}), GradientHook(network, half) if half else None
    loss = batch_loss(network, spec, settings)
    clipper = Clipper(network, lambda inputs, labels: loss(loader.logits(inputs), labels), noise.bound)
    order = loader.patients.argsort(kind="stable")
    patients = np.split(order, np.unique(loader.patients[order], return_index=True)[1][1:])  # each one's rows
    spend = spend_of_round(noise.multiplier, spec, settings, len(patients))
    optimiser = LocalOptimiser(parameters, in_float32, settings.learning_rate, spend.steps, hook)

    def batches(rows: np.ndarray, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        for start in range(0, len(rows), size):
            yield loader.batch(rows[start : start + size])

    for step in range(spend.steps):
        site.progress(step, spend.steps)
        drawn = [patients[n] for n in np.flatnonzero(csprng.uniform(len(patients)) <= spend.sample_rate)]
        sums = [torch.from_numpy(csprng.normal(p.numel())).to(p.device).view(p.shape) for p in parameters]
        torch._foreach_mul_(sums, noise.std)
        for batch in batches(np.array([rows[0] for rows in drawn if len(rows) == 1], np.int64), clipper.at_once):
            torch._foreach_add_(sums, clipper.summed(*batch))
        for rows in (rows for rows in drawn if len(rows) > 1):
            torch._foreach_add_(sums, clipper.of_patient(batches(rows, network.batch_size)))
        optimiser.step([summed / (spend.sample_rate * len(patients)) for summed in sums])
    return examples


class Clipper(nn.Module):
    """Sums patients' gradients, each clipped to an L2 norm.

    Each patient goes through the network alone, so that no layer can mix their examples with another's.
    """

    def __init__(self, network: Network, loss: Loss, clip_norm: float) -> None:
        super().__init__()
        self.network, self._loss, self._clip_norm, self._can_vectorise = network, loss, clip_norm, True
        self._trained = {name: tensor for name, tensor in self.named_parameters() if tensor.requires_grad}
        self.at_once = max(1, min(network.batch_size, MAX_HELD // sum(map(torch.numel, self._trained.values()))))

    def forward(self, example: Tensor, label: Tensor) -> Tensor:
        return self._loss(example[None], label[None])

    def summed(self, inputs: Tensor, labels: Tensor) -> list[Tensor]:
        """For patients who have one example each."""
        vectorised = self._vectorised(inputs, labels) if self._can_vectorise else None
        return self._clipped(vectorised or list(self._one_by_one(inputs, labels)))

    def of_patient(self, batches: Iterable[tuple[Tensor, Tensor]]) -> list[Tensor]:
        """The mean gradient of one patient's examples, clipped."""
        parameters, examples = list(self._trained.values()), 0
        sums = [torch.zeros_like(parameter) for parameter in parameters]
        for inputs, labels in batches:
            summed_loss, examples = self._loss(inputs, labels) * len(labels), examples + len(labels)
            torch._foreach_add_(sums, list(torch.autograd.grad(summed_loss, parameters, materialize_grads=True)))
        return self._clipped([part[None] / examples for part in sums])

    def _clipped(self, gradients: list[Tensor]) -> list[Tensor]:
        norms = torch.stack([part.reshape(len(part), -1).norm(dim=1) for part in gradients]).norm(dim=0)
        factors = (self._clip_norm / norms).clamp(max=1).nan_to_num(0)
        if not norms.isfinite().all():  # such a patient counts for nothing: an error would give them away
            gradients = [part.nan_to_num(0, 0, 0) for part in gradients]
        return [torch.tensordot(factors, part, dims=1) for part in gradients]

    def _vectorised(self, inputs: Tensor, labels: Tensor) -> list[Tensor] | None:
        gradient = grad(lambda weights, *example: functional_call(self, weights, example))
        weights = {name: tensor.detach() for name, tensor in self._trained.items()}
        try:
            with fit_for_vmap():
                return list(vmap(gradient, (None, 0, 0), randomness="different")(weights, inputs, labels).values())
        except RuntimeError as error:  # vmap cannot follow some operation
            log.warning("takes gradients one example at a time, which is slower", reason=f"{error!s:.300}")
            self._can_vectorise = False
            return None

    def _one_by_one(self, inputs: Tensor, labels: Tensor) -> Iterator[Tensor]:
        parameters = list(self._trained.values())
        by_example = [
            torch.autograd.grad(self(*example), parameters, materialize_grads=True)
            for example in zip(inputs, labels, strict=True)
        ]
        return map(torch.stack, zip(*by_example, strict=True))
