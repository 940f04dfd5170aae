"""Provenance over a whole run: integrated gradients (Sundararajan et al. 2017) in the space of the weights.

Let ḡ be a score's gradient, averaged along the straight line from the first weights to the last. Then the score changed
by ⟨last − first, ḡ⟩, and as the sites' contributions U add up to last − first, their shares ⟨U, ḡ⟩ add up to that.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import batch_norm
from torch.overrides import TorchFunctionMode

from fedcore.models.classifier import Classifier
from fedcore.models.contributions import Layout
from fedcore.models.networks import network_of
from fedcore.provenance.questions import Question
from fedcore.provenance.vectors import changing_tensors, flattened

FIRST_STEPS = 8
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
        starts = layout.weights(first)
        self._first = [torch.empty_like(t).copy_(torch.tensor(starts[name])) for name, t in self._tensors.items()]

    def slope(self, question: Question, tolerance: Tolerance, tick: Callable[[], None] = lambda: None) -> Slope:
        """The steps along the line are halved until the gradients explain the change.

        They are even in the angle θ of the place (1 − cos θ) / 2. So each halving keeps all earlier points, and these
        lie thickest near the line's end, where BatchNorm's variances bend the score most.
        """
        with torch.no_grad():
            batches = self._batches(question)
            change = sum(map(float, self._scores(batches, 1))) - sum(map(float, self._scores(batches, 0)))
        tensors, steps, total = list(self._tensors.values()), FIRST_STEPS, 0.0
        summed, fresh = list(map(torch.zeros_like, tensors)), range(1, steps)
        while True:
            for angle in (math.pi * point / steps for point in fresh):
                total += (weight := math.sin(angle))
                for score in self._scores(batches, (1 - math.cos(angle)) / 2):
                    tick()
                    gradients = torch.autograd.grad(score, tensors, materialize_grads=True)
                    torch._foreach_add_(summed, gradients, alpha=weight)
            gradient = flattened(dict(zip(self._tensors, summed, strict=True)), self._layout) / total
            error = abs(float(gradient @ self._way) - change)
            if error <= max(tolerance.share * abs(change), tolerance.logits) or steps >= tolerance.most_steps:
                return Slope(gradient, change)
            steps, fresh = 2 * steps, range(1, 2 * steps, 2)

    def _batches(self, question: Question) -> Batches:
        network = self._network
        factors = torch.tensor(question.factors, dtype=torch.float32, device=network.device).split(network.batch_size)
        inputs = network.batches(question.inputs)
        return list(zip(map(network.backbone, inputs) if self._has_fixed_features else inputs, factors, strict=True))

    def _scores(self, batches: Batches, place: float) -> Iterator[Tensor]:
        """The score at a `place` from 0 to 1, in parts that each fit in memory."""
        with torch.no_grad():
            for tensor, first, last in zip(self._tensors.values(), self._first, self._last, strict=True):
                torch.lerp(first, last, float(place), out=tensor)
        for inputs, factors in batches:
            with _StatisticsHaveGradients():
                logits = self._network.after_backbone(inputs) if self._has_fixed_features else self._network(inputs)
            yield (logits * factors).sum()


class _StatisticsHaveGradients(TorchFunctionMode):
    """torch will not differentiate BatchNorm by its running statistics, so it is written as a scale and a shift."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_scale_and_shift if func is batch_norm else func)(*args, **kwargs or {})


def _scale_and_shift(
    maps: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if running_mean is None or running_var is None:
        return batch_norm(maps, None, None, weight, bias, training, momentum, eps)
    scale = (running_var + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - running_mean * scale
    by_channel = (-1, *[1] * (maps.ndim - 2))
    return torch.addcmul(shift.view(by_channel), maps, scale.view(by_channel))
