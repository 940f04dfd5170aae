"""Provenance over a whole run: integrated gradients (Sundararajan et al. 2017) in the space of the weights.

Let ḡ be a score's gradient, averaged along the straight line from the first weights to the last. Then the score changed
by ⟨last − first, ḡ⟩, and as the sites' contributions U add up to last − first, their shares ⟨U, ḡ⟩ add up to that.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedcore.models.classifier import Classifier
from fedcore.models.compute import fit_for_vmap
from fedcore.models.contributions import Layout
from fedcore.models.networks import network_of
from fedcore.provenance.places import Moved, StatisticsHaveGradients
from fedcore.provenance.questions import Question
from fedcore.provenance.vectors import changing_tensors, flattened

FIRST_STEPS = 8
FEWEST_AT_ONCE, MOST_AT_ONCE = 8, 32  # places. Each takes more arithmetic together than alone, and far less traffic.
Batches = list[tuple[Tensor, Tensor]]  # inputs, or a frozen backbone's features of them, and their logits' factors


class Tolerance(NamedTuple):
    share: float  # of the change in the score
    logits: float  # for a change near 0
    most_steps: int


class Slope(NamedTuple):
    gradient: np.ndarray  # ḡ, (layout.size,)
    change: float  # of the score, from the first weights to the last


class Line:
    def __init__(self, last: Classifier, first: np.ndarray, layout: Layout) -> None:
        self._network, self._layout = network_of(last), layout
        self._tensors = changing_tensors(self._network, layout)
        self._has_fixed_features = not any(name.startswith("backbone.") for name in self._tensors)
        self._way = layout.vector(last.weights) - first
        self._last = [tensor.detach().clone() for tensor in self._tensors.values()]
        ways = layout.weights(self._way)
        self._ways = {id(t): torch.empty_like(t).copy_(torch.tensor(ways[name])) for name, t in self._tensors.items()}

    def slope(self, question: Question, tolerance: Tolerance, tick: Callable[[], None] = lambda: None) -> Slope:
        """The steps along the line are halved until the gradients explain the change.

        They are even in the angle θ of the place (1 − cos θ) / 2. So each halving keeps all earlier points, and these
        lie thickest near the line's end, where BatchNorm's variances bend the score most.
        """
        with torch.no_grad():
            batches = self._batches(question)
            before, after = (sum(map(float, self._scores(batches, place))) for place in (0, 1))
            at_once, change = self._places_at_once(batches, before), after - before
        tensors, steps, total = list(self._tensors.values()), FIRST_STEPS, 0.0
        summed, fresh = list(map(torch.zeros_like, tensors)), np.arange(1, steps)
        while True:
            for angles in np.array_split(math.pi * fresh / steps, math.ceil(len(fresh) / at_once)):
                total += float(np.sin(angles).sum())
                for score in self._weighted_scores(batches, (1 - np.cos(angles)) / 2, np.sin(angles)):
                    tick()
                    torch._foreach_add_(summed, torch.autograd.grad(score, tensors, materialize_grads=True))
            gradient = flattened(dict(zip(self._tensors, summed, strict=True)), self._layout) / total
            error = abs(float(gradient @ self._way) - change)
            if error <= max(tolerance.share * abs(change), tolerance.logits) or steps >= tolerance.most_steps:
                return Slope(gradient, change)
            steps, fresh = 2 * steps, np.arange(1, 2 * steps, 2)

    def _batches(self, question: Question) -> Batches:
        network = self._network
        factors = torch.tensor(question.factors, dtype=torch.float32, device=network.device).split(network.batch_size)
        inputs = network.batches(question.inputs)
        return list(zip(map(network.backbone, inputs) if self._has_fixed_features else inputs, factors, strict=True))

    def _places_at_once(self, batches: Batches, before: float) -> int:
        """One, for large inputs, and for a network that does not give the score `before` when it is `Moved`."""
        room = self._network.batch_size // (4 * len(batches[0][0]))
        try:
            if room >= FEWEST_AT_ONCE and math.isclose(self._together(batches, np.zeros(1)), before, rel_tol=1e-3):
                return min(room, MOST_AT_ONCE)
        except RuntimeError:  # vmap cannot follow some operation
            pass
        return 1

    def _weighted_scores(self, batches: Batches, places: np.ndarray, weights: np.ndarray) -> Iterator[Tensor]:
        if len(places) == 1:
            return (weights.item() * score for score in self._scores(batches, places.item()))
        scores = self._together(batches, places)
        return iter([scores @ scores.new_tensor(weights)])

    def _scores(self, batches: Batches, place: float) -> Iterator[Tensor]:
        """The score at a `place` from 0 to 1, in parts that each fit in memory."""
        with torch.no_grad():
            for tensor, last in zip(self._tensors.values(), self._last, strict=True):
                torch.add(last, self._ways[id(tensor)], alpha=place - 1, out=tensor)
        for batch in batches:
            with StatisticsHaveGradients():
                score = self._score(*batch)
            yield score

    def _together(self, batches: Batches, places: np.ndarray) -> Tensor:
        """The score at each place. The network must hold its last weights."""
        ((inputs, factors),) = batches

        def score(distance: Tensor) -> Tensor:
            with Moved(self._ways, distance):
                return self._score(inputs, factors)

        with fit_for_vmap():
            return torch.vmap(score)(factors.new_tensor(places - 1))

    def _score(self, inputs: Tensor, factors: Tensor) -> Tensor:
        logits = self._network.after_backbone(inputs) if self._has_fixed_features else self._network(inputs)
        return (logits * factors).sum()
