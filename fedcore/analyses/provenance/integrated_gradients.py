"""Provenance over a whole run: integrated gradients (Sundararajan et al. 2017) in weight space.

Let ḡ be a score's gradient, averaged along the straight path from the first weights to the last. Then the score changed
by ⟨last − first, ḡ⟩. The sites' contributions U add up to last − first, so their attributions ⟨U, ḡ⟩ add up to that
change. A position on the path runs from 0 to 1.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.polynomial import Polynomial
from numpy.polynomial.legendre import leggauss
from torch import Tensor, nn
from torch.nn.functional import batch_norm, conv2d, embedding, linear
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from fedcore.analyses.provenance.rankings import AttributionTarget
from fedcore.models.classifier import Classifier
from fedcore.models.contributions import Layout
from fedcore.models.devices import fit_for_vmap, keep_depthwise_in_float32
from fedcore.models.networks import network_of

_SAME_AT_EVERY_POSITION = {Tensor.dtype.__get__, Tensor.shape.__get__, Tensor.device.__get__}  # type: ignore[attr-defined]
FIRST_STEPS = 8
GAUSS_POINTS = (2, 4)
SLOPE_SLACK = 3  # times the tolerance, by which single slopes may be off. Their errors mostly cancel.
MIN_AT_ONCE, MAX_AT_ONCE = 8, 32  # positions in one pass, which takes more arithmetic and far less memory traffic
Batches = list[tuple[Tensor, Tensor]]  # inputs, or a frozen backbone's features, with their logits' coefficients


def changing_tensors(network: nn.Module, layout: Layout) -> dict[str, Tensor]:
    """Enables gradients for only the tensors that training changed, and returns them. A tied tensor counts once."""
    every, names = network.requires_grad_(False).state_dict(keep_vars=True), dict[int, str]()
    for name, _, _ in layout.places():
        names.setdefault(id(every[name]), name)
    return {name: every[name].requires_grad_() for name in names.values()}


def flattened(tensors: Mapping[str, Tensor], layout: Layout) -> np.ndarray:
    """Flattens `tensors` into the layout's vector, with zeros for those that are missing."""
    out = np.zeros(layout.size, np.float32)
    for name, span, shape in layout.places():
        if name in tensors:
            torch.from_numpy(out[span]).view(shape).copy_(tensors[name])
    return out


class DifferentiableBatchNorm(TorchFunctionMode):
    """Rewrites BatchNorm as a scale and a shift, as torch will not differentiate by its running statistics."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (partial(_scale_and_shift, is_fused=True) if func is batch_norm else func)(*args, **kwargs or {})


class ShiftedWeights(TorchFunctionMode):
    """Makes each tensor that has a delta, by its id, act as if `distance` times that delta had been added to it.

    With a small input, most of a pass is spent on moving weights through memory. A layer that is linear in its weights
    gives f(x, W + dV) = f(x, W) + d·f(x, V), so under `vmap` all distances share one reading of W and V.
    """

    def __init__(self, deltas: Mapping[int, Tensor], distance: Tensor) -> None:
        super().__init__()
        self._deltas, self._distance = deltas, distance

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (conv2d, linear, embedding) and len(args) > 1 and id(args[1]) in self._deltas:
            return self._linear(func, *args, **kwargs)
        if func not in _SAME_AT_EVERY_POSITION:
            args, kwargs = tree_map_only(Tensor, self._shifted, (args, kwargs))
        return (_scale_and_shift if func is batch_norm else func)(*args, **kwargs)

    def _linear(self, func: Callable[..., Tensor], inputs: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        def delta_of(bias: Tensor) -> Tensor | None:
            return self._deltas.get(id(bias))

        delta_args, delta_kwargs = tree_map_only(Tensor, delta_of, (args, kwargs))
        along = func(self._shifted(inputs), self._deltas[id(weight)], *delta_args, **delta_kwargs)
        return func(self._shifted(inputs), weight, *args, **kwargs) + self._distance * along

    def _shifted(self, tensor: Tensor) -> Tensor:
        delta = self._deltas.get(id(tensor))
        return tensor if delta is None else tensor + self._distance * delta


class Tolerance(NamedTuple):
    share: float  # the relative error allowed in the score's change
    logits: float  # the absolute error allowed, for a change near 0
    max_steps: int

    def allows(self, error: float, change: float) -> bool:
        return abs(error) <= max(self.share * abs(change), self.logits)


class MeanGradient(NamedTuple):
    gradient: np.ndarray  # ḡ, (layout.size,)
    change: float  # of the score, from the first weights to the last


class WeightPath:
    """The straight path in weight space from the `first` weights to those of the `last` model."""

    def __init__(self, last: Classifier, first: np.ndarray, layout: Layout) -> None:
        self._network, self._layout = network_of(last), layout
        self._tensors = changing_tensors(self._network, layout)
        self._has_fixed_features = not (
            last.card.segments or any(name.startswith("backbone.") for name in self._tensors)
        )
        keep_depthwise_in_float32(self._network)
        self.delta = layout.vector(last.weights) - first
        self._last = [tensor.detach().clone() for tensor in self._tensors.values()]
        deltas = layout.weights(self.delta)
        self._deltas = {
            id(t): torch.empty_like(t).copy_(torch.tensor(deltas[name])) for name, t in self._tensors.items()
        }

    def mean_gradient(
        self, target: AttributionTarget, tolerance: Tolerance, tick: Callable[[], None] = lambda: None
    ) -> MeanGradient:
        """Integrates a score's gradient along the path, halving the steps until it explains the score's change.

        The steps are even in the angle θ of the position (1 − cos θ) / 2. So each halving keeps all earlier points, and
        they are densest near the path's end, where BatchNorm's variances bend the score most.
        """
        with torch.no_grad():
            batches = self._batches(target)
            before, after = (sum(map(float, self._scores(batches, position))) for position in (0, 1))
            at_once, change = self._positions_at_once(batches, before), after - before
        tensors, steps, total = list(self._tensors.values()), FIRST_STEPS, 0.0
        summed, fresh = list(map(torch.zeros_like, tensors)), np.arange(1, steps)
        while True:
            for angles in np.array_split(math.pi * fresh / steps, math.ceil(len(fresh) / at_once)):
                total += float(np.sin(angles).sum())
                for score in self._weighted_scores(batches, (1 - np.cos(angles)) / 2, np.sin(angles)):
                    tick()
                    torch._foreach_add_(summed, torch.autograd.grad(score, tensors, materialize_grads=True))
            gradient = flattened(dict(zip(self._tensors, summed, strict=True)), self._layout) / total
            if tolerance.allows(float(gradient @ self.delta) - change, change) or steps >= tolerance.max_steps:
                return MeanGradient(gradient, change)
            steps, fresh = 2 * steps, np.arange(1, 2 * steps, 2)

    def quick_mean_gradient(
        self, target: AttributionTarget, tolerance: Tolerance, tick: Callable[[], None] = lambda: None
    ) -> MeanGradient:
        """`mean_gradient`, which first tries a few points in mixed precision, if each point is a pass of its own.

        Fine-tuning moves the weights little, so the score is nearly a polynomial of the position, which Gauss-Legendre
        quadrature integrates with two points or four. They are accepted if they explain the change, and not by chance:
        each one's slope must also be near that of the polynomial through the scores at the points and at both ends.
        """
        if self._has_fixed_features or self._room_for(len(target.inputs)) >= MIN_AT_ONCE:
            return self.mean_gradient(target, tolerance, tick)
        with torch.no_grad():
            batches = self._batches(target)
            before, after = (sum(map(float, self._scores(batches, end, is_mixed=True))) for end in (0, 1))
        for points in GAUSS_POINTS:
            nodes, doubled = leggauss(points)
            positions, weights, change = (nodes + 1) / 2, doubled / 2, after - before
            summed = list(map(torch.zeros_like, self._tensors.values()))
            measured = (
                self._at_point(batches, at, weight, summed, tick) for at, weight in zip(positions, weights, strict=True)
            )
            scores, slopes = zip(*measured, strict=True)
            curve = Polynomial.fit([0, *positions, 1], [before, *scores, after], points + 1)
            errors = weights * (slopes - curve.deriv()(positions))
            if tolerance.allows(max(abs(errors.sum()), np.abs(errors).sum() / SLOPE_SLACK), change):
                return MeanGradient(flattened(dict(zip(self._tensors, summed, strict=True)), self._layout), change)
        return self.mean_gradient(target, tolerance, tick)

    def last_gradient(self, target: AttributionTarget) -> np.ndarray:
        """A score's gradient at the path's end."""
        with torch.no_grad():
            batches = self._batches(target)
        score, tensors = torch.stack(list(self._scores(batches, 1))).sum(), list(self._tensors.values())
        gradients = torch.autograd.grad(score, tensors, materialize_grads=True)
        return flattened(dict(zip(self._tensors, gradients, strict=True)), self._layout)

    @torch.no_grad()
    def change(self, target: AttributionTarget) -> float:
        before, after = (sum(map(float, self._scores(self._batches(target), position))) for position in (0, 1))
        return after - before

    def _at_point(
        self, batches: Batches, position: float, weight: float, summed: list[Tensor], tick: Callable[[], None]
    ) -> tuple[float, float]:
        """The score at one position and its slope, in mixed precision. `weight` times its gradient joins `summed`."""
        tensors, total, slope = list(self._tensors.values()), 0.0, 0.0
        for score in self._scores(batches, position, is_mixed=True):
            tick()
            own = torch.autograd.grad(score, tensors, materialize_grads=True)
            torch._foreach_add_(summed, own, alpha=weight)
            products = [(part * self._deltas[id(tensor)]).sum() for part, tensor in zip(own, tensors, strict=True)]
            total, slope = total + score.item(), slope + torch.stack(products).sum().item()
        return total, slope

    def _batches(self, target: AttributionTarget) -> Batches:
        network = self._network
        coefficients = torch.tensor(target.coefficients, dtype=torch.float32, device=network.device)
        batches = network.batches(target.inputs)
        inputs = map(network.backbone, batches) if self._has_fixed_features else batches
        return list(zip(inputs, coefficients.split(network.batch_size), strict=True))

    def _positions_at_once(self, batches: Batches, before: float) -> int:
        """How many positions fit in one pass: 1 for large inputs, or if shifted weights do not give `before`."""
        room = self._room_for(len(batches[0][0]))
        try:
            if room >= MIN_AT_ONCE and math.isclose(self._vmapped_scores(batches, np.zeros(1)), before, rel_tol=1e-3):
                return min(room, MAX_AT_ONCE)
        except RuntimeError:  # vmap cannot follow some operation
            pass
        return 1

    def _room_for(self, inputs: int) -> int:
        return self._network.batch_size // (4 * inputs)

    def _weighted_scores(self, batches: Batches, positions: np.ndarray, weights: np.ndarray) -> Iterator[Tensor]:
        if len(positions) == 1:
            return (weights.item() * score for score in self._scores(batches, positions.item()))
        scores = self._vmapped_scores(batches, positions)
        return iter([scores @ scores.new_tensor(weights)])

    def _scores(self, batches: Batches, position: float, is_mixed: bool = False) -> Iterator[Tensor]:
        """The score at one position, in parts that each fit in memory."""
        with torch.no_grad():
            for tensor, last in zip(self._tensors.values(), self._last, strict=True):
                torch.add(last, self._deltas[id(tensor)], alpha=position - 1, out=tensor)
        for batch in batches:
            with DifferentiableBatchNorm(), self._network.mixed_precision() if is_mixed else nullcontext():
                score = self._score(*batch)
            yield score

    def _vmapped_scores(self, batches: Batches, positions: np.ndarray) -> Tensor:
        """The scores at several positions, in one pass under `vmap`. The network must hold its last weights."""
        ((inputs, coefficients),) = batches

        def score(distance: Tensor) -> Tensor:
            with ShiftedWeights(self._deltas, distance):
                return self._score(inputs, coefficients)

        with fit_for_vmap():
            return torch.vmap(score)(coefficients.new_tensor(positions - 1))

    def _score(self, inputs: Tensor, coefficients: Tensor) -> Tensor:
        logits = self._network.after_backbone(inputs) if self._has_fixed_features else self._network(inputs)
        return (logits * coefficients).sum()


def _scale_and_shift(
    maps: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    is_fused: bool = False,
) -> Tensor:
    if running_mean is None or running_var is None:
        return batch_norm(maps, None, None, weight, bias, training, momentum, eps)
    scale = (running_var + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - running_mean * scale
    if is_fused:  # BatchNorm's own kernel takes one pass in any precision, but vmap cannot follow it
        return batch_norm(maps, torch.zeros_like(scale), torch.full_like(scale, 1 - eps), scale, shift, eps=eps)
    by_channel = (-1, *[1] * (maps.ndim - 2))
    return torch.addcmul(shift.view(by_channel), maps, scale.view(by_channel))
