"""Federated training in one process, for comparing many recipes, also ones that fedcore does not offer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from fedcore.analyses.training.local_trainer import LocalOptimiser, batches
from fedcore.analyses.training.logit_adjustment import adjustment, informative_examples
from fedcore.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from fedcore.models.blocks import dense_head
from fedcore.models.download import model_folder
from fedcore.spec.train import TrainSpec

ROUNDS, BATCH, GROUPS = 10, 16, 32
PLAIN_SGD = TrainSpec(optimizer="sgd", momentum=0)
MEAN, STD = 255 * torch.tensor([IMAGENET_MEAN, IMAGENET_STD])


@dataclass(frozen=True)
class Recipe:
    learning_rate: float
    norm: Literal["averaged", "frozen", "group"] = "frozen"
    adjusts_logits: bool = True
    scaffold: bool = False  # with plain SGD, and the same weight for each site
    warmup_steps: int = 0
    cosine: bool = False
    on_features: bool = False  # only a head is trained


class Simulator:
    """One network, which plays each site in turn."""

    def __init__(self, recipe: Recipe, inputs: Tensor, labels: np.ndarray) -> None:
        self._recipe, self._inputs, self._labels, self._classes = recipe, inputs, labels, int(labels.max()) + 1
        self._network = _network(recipe, inputs.shape[1], self._classes)
        self._parameters = list(self._network.parameters())
        tensors = (*self._parameters, *self._network.buffers())
        self._weights = [tensor.data for tensor in tensors if tensor.is_floating_point()]

    def train(self, sites: Sequence[np.ndarray], random: np.random.Generator) -> None:
        """Each site is given by its rows."""
        recipe, model = self._recipe, [tensor.clone() for tensor in self._weights]
        sizes = [informative_examples(self._labels[own]) if recipe.adjusts_logits else len(own) for own in sites]
        shares = np.ones(len(sites)) / len(sites) if recipe.scaffold else np.divide(sizes, sum(sizes))
        variates = [[torch.zeros_like(tensor) for tensor in self._parameters if recipe.scaffold] for _ in sites]
        for number in range(ROUNDS):
            rate = recipe.learning_rate * ((1 + math.cos(math.pi * number / ROUNDS)) / 2 if recipe.cosine else 1)
            control = [torch.stack(tensors).mean(dim=0) for tensors in zip(*variates, strict=True)]
            mean = [torch.zeros_like(tensor) for tensor in model]
            for site, own in enumerate(sites):
                torch._foreach_copy_(self._weights, model)
                corrections = [shared - variate for shared, variate in zip(control, variates[site], strict=True)]
                steps = self._train_an_epoch(random.permutation(own), rate, corrections)
                travel = zip(model, self._weights, corrections, strict=False)
                variates[site] = [(start - end) / (steps * rate) - correction for start, end, correction in travel]
                torch._foreach_add_(mean, self._weights, alpha=shares[site])
            model = mean
        torch._foreach_copy_(self._weights, model)

    @torch.no_grad()
    def probabilities(self, rows: np.ndarray) -> np.ndarray:
        self._network.eval()
        logits = torch.cat([self._logits(batch) for batch in batches(rows, 4 * BATCH)])
        return logits.nan_to_num().softmax(dim=1).numpy()

    def _train_an_epoch(self, order: np.ndarray, rate: float, corrections: list[Tensor]) -> int:
        recipe, plan = self._recipe, batches(order, BATCH)
        for module in self._network.modules():
            module.train(recipe.norm == "averaged" or not isinstance(module, nn.BatchNorm2d))
        spec = PLAIN_SGD if recipe.scaffold else TrainSpec(warmup_steps=recipe.warmup_steps)
        optimiser = LocalOptimiser(self._parameters, spec, rate, len(plan), None)
        adjusted = adjustment(self._labels[order], self._classes, torch.device("cpu"))
        for rows in plan:
            logits, targets = self._logits(rows), torch.from_numpy(self._labels[rows])
            loss = nn.functional.cross_entropy(adjusted(logits) if recipe.adjusts_logits else logits, targets)
            gradients = torch.autograd.grad(loss, self._parameters)
            optimiser.step(torch._foreach_add(gradients, corrections) if corrections else gradients)
        return len(plan)

    def _logits(self, rows: np.ndarray) -> Tensor:
        inputs = self._inputs[rows]
        if not self._recipe.on_features:
            inputs = ((inputs - MEAN) / STD).permute(0, 3, 1, 2)
        with torch.autocast("cpu", torch.bfloat16):
            return self._network(inputs).float()


def _network(recipe: Recipe, features: int, classes: int) -> nn.Module:
    import timm
    from safetensors.torch import load_file

    if recipe.on_features:
        return dense_head(features, classes)
    norm = {"norm_layer": lambda width, **_: nn.GroupNorm(GROUPS, width)} if recipe.norm == "group" else {}
    resnet = timm.create_model("resnet18", **norm)
    resnet.load_state_dict(load_file(model_folder("timm/resnet18.a1_in1k") / "model.safetensors"), strict=not norm)
    resnet.fc = dense_head(resnet.fc.in_features, classes)
    return resnet.to(memory_format=torch.channels_last)
