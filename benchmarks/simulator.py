"""Federated training in one process, for comparing many recipes, also ones that fedcore does not offer.

A training is a generator that pauses after each step. On a GPU each step is one CUDA graph, and `side_by_side` gives
each training a stream of its own, as a single one at this batch size would leave the GPU nearly idle.
"""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fedcore.analyses.training.logit_adjustment import informative_examples, log_shares
from fedcore.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from fedcore.models.devices import best_device
from fedcore.models.download import model_folder

T = TypeVar("T")
Pausing = Generator[None, None, T]
ROUNDS, BATCH, WEIGHT_DECAY, GROUPS = 10, 16, 1e-4, 32


@dataclass(frozen=True)
class Recipe:
    learning_rate: float
    norm: Literal["averaged", "frozen", "group"] = "frozen"
    adjusts_logits: bool = True
    scaffold: bool = False  # with plain SGD, and the same weight for each site
    cosine: bool = False
    on_features: bool = False  # only a linear head is trained


class Simulator:
    """One network with its optimiser, which plays each site in turn."""

    def __init__(self, recipe: Recipe, inputs: Tensor, labels: np.ndarray) -> None:
        device, self._recipe, self._inputs, self._labels = best_device(), recipe, inputs, labels
        self._classes = int(labels.max()) + 1
        network = nn.Linear(inputs.shape[1], self._classes) if recipe.on_features else _resnet(recipe, self._classes)
        self._network = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._parameters = list(network.parameters())
        self._weights = [
            tensor.data for tensor in (*self._parameters, *network.buffers()) if tensor.is_floating_point()
        ]
        self._start = [tensor.clone() for tensor in self._weights]
        self._mean, self._std = 255 * torch.tensor([IMAGENET_MEAN, IMAGENET_STD], device=device)
        # What a step reads. A graph holds their addresses, so they change in place.
        self._targets, self._rows = torch.tensor(labels, device=device), torch.arange(BATCH, device=device)
        self._shift = torch.zeros(self._classes, device=device)
        self._is_absent = torch.zeros(self._classes, dtype=torch.bool, device=device)
        self._rate = torch.tensor(recipe.learning_rate, device=device)
        self._corrections = [torch.zeros_like(tensor) for tensor in self._parameters]
        self._adam = torch.optim.AdamW(
            self._parameters, self._rate, weight_decay=WEIGHT_DECAY, fused=True, capturable=device.type == "cuda"
        )
        self._network.train(recipe.norm == "averaged")
        self._step = _as_graph(self._take_step) if device.type == "cuda" else self._take_step

    def train(self, sites: Sequence[np.ndarray], random: np.random.Generator) -> Pausing[None]:
        """Trains from the pretrained weights. Each site is given by its rows."""
        recipe, model = self._recipe, [tensor.clone() for tensor in self._start]
        sizes = [informative_examples(self._labels[own]) if recipe.adjusts_logits else len(own) for own in sites]
        shares = np.ones(len(sites)) / len(sites) if recipe.scaffold else np.divide(sizes, sum(sizes))
        variates = [[torch.zeros_like(tensor) for tensor in self._parameters] for _ in sites if recipe.scaffold]
        plans = [[self._on_device(_batches(own, random)) for own in sites] for _ in range(ROUNDS)]
        shifts = [self._on_device(log_shares(self._labels[own], self._classes)) for own in sites]
        absent = [self._on_device(~np.isin(range(self._classes), self._labels[own])) for own in sites]
        for number, plan in enumerate(plans):
            decay = (1 + math.cos(math.pi * number / ROUNDS)) / 2 if recipe.cosine else 1
            self._rate.fill_(recipe.learning_rate * decay)
            control = [torch.stack(tensors).mean(dim=0) for tensors in zip(*variates, strict=True)]
            mean = [torch.zeros_like(tensor) for tensor in model]
            for site, batches in enumerate(plan):
                self._begin(model, shifts[site] * recipe.adjusts_logits)
                self._is_absent.copy_(absent[site] & recipe.adjusts_logits)
                if recipe.scaffold:
                    torch._foreach_copy_(self._corrections, torch._foreach_sub(control, variates[site]))
                for rows in batches:
                    self._rows.copy_(rows)
                    yield self._step()
                if recipe.scaffold:
                    travel = zip(model, self._weights, self._corrections, strict=False)
                    variates[site] = [(x - y) / (len(batches) * self._rate) - c for x, y, c in travel]
                torch._foreach_add_(mean, self._weights, alpha=shares[site])
            model = mean
        torch._foreach_copy_(self._weights, model)

    @torch.no_grad()
    def probabilities(self, rows: np.ndarray) -> np.ndarray:
        self._network.eval()
        logits = torch.cat([self._logits(batch) for batch in self._on_device(rows).split(256)])
        self._network.train(self._recipe.norm == "averaged")
        return logits.nan_to_num().softmax(dim=1).cpu().numpy()

    def _begin(self, model: list[Tensor], shift: Tensor) -> None:
        """A site starts from the hub's weights, with a fresh optimiser."""
        torch._foreach_copy_(self._weights, model)
        self._shift.copy_(shift)
        if moments := [tensor for state in self._adam.state.values() for tensor in state.values()]:
            torch._foreach_zero_(moments)

    def _take_step(self) -> None:
        logits = self._logits(self._rows)
        adjusted = torch.where(self._is_absent, logits.detach(), logits) + self._shift
        loss = nn.functional.cross_entropy(adjusted, self._targets[self._rows])
        if not self._recipe.scaffold:
            self._adam.zero_grad()
            loss.backward()
            self._adam.step()
            return
        corrected = torch._foreach_add(torch.autograd.grad(loss, self._parameters), self._corrections)
        torch._foreach_add_(self._weights[: len(corrected)], corrected, alpha=-self._recipe.learning_rate)

    def _logits(self, rows: Tensor) -> Tensor:
        inputs = self._inputs[rows]
        if not self._recipe.on_features:
            inputs = ((inputs - self._mean) / self._std).permute(0, 3, 1, 2)
        with torch.autocast(rows.device.type, torch.bfloat16, cache_enabled=False):
            return self._network(inputs).float()

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self._rows.device)


def side_by_side(works: dict[str, Pausing[T]]) -> dict[str, T]:
    """Runs each generator to its end, a step of each in turn, and returns what they return."""
    streams = {name: torch.cuda.Stream() if torch.cuda.is_available() else None for name in works}
    results: dict[str, T] = {}
    while unfinished := [name for name in works if name not in results]:
        for name in unfinished:
            with torch.cuda.stream(streams[name]):
                try:
                    next(works[name])
                except StopIteration as end:
                    results[name] = end.value
    return {name: results[name] for name in works}


def _resnet(recipe: Recipe, classes: int) -> nn.Module:
    import timm
    from safetensors.torch import load_file

    norm = {"norm_layer": lambda width, **_: nn.GroupNorm(GROUPS, width)} if recipe.norm == "group" else {}
    network = timm.create_model("resnet18", **norm)
    network.load_state_dict(load_file(model_folder("timm/resnet18.a1_in1k") / "model.safetensors"), strict=not norm)
    network.reset_classifier(classes)
    return network


def _batches(rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """One epoch, as (steps, BATCH). The last batch is filled up from the first."""
    return np.resize(random.permutation(rows), (math.ceil(len(rows) / BATCH), BATCH))


def _as_graph(step: Callable[[], None]) -> Callable[[], None]:
    for _ in range(3):  # so that the optimiser's state and cuDNN's plans exist
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
        step()
    return graph.replay
