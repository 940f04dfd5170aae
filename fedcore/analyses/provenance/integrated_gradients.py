"""Between a network's tensors and the vectors in which contributions are kept.

A network's pass with its weights somewhere on a straight line, at one place or at many at once.

Provenance over a whole run: integrated gradients (Sundararajan et al. 2017) in the space of the weights.

Let ḡ be a score's gradient, averaged along the straight line from the first weights to the last. Then the score changed
by ⟨last − first, ḡ⟩, and as the sites' contributions U add up to last − first, their shares ⟨U, ḡ⟩ add up to that.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm, conv2d, embedding, linear
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from fedcore.analyses.provenance.questions import Question
from fedcore.models.classifier import Classifier
from fedcore.models.contributions import Layout
from fedcore.models.devices import fit_for_vmap
from fedcore.models.networks import network_of

_SAME_AT_EVERY_PLACE = {Tensor.dtype.__get__, Tensor.shape.__get__, Tensor.device.__get__}  # type: ignore[attr-defined]
FIRST_STEPS = 8
MIN_AT_ONCE, MAX_AT_ONCE = 8, 32  # places. Each takes more arithmetic together than alone, and far less traffic.
Batches = list[tuple[Tensor, Tensor]]  # inputs, or a frozen backbone's features of them, and their logits' factors


def changing_tensors(network: nn.Module, layout: Layout) -> dict[str, Tensor]:
    """Those that training changed, which alone now take gradients. A tied one goes by its first name, to count once."""
    every, names = network.requires_grad_(False).state_dict(keep_vars=True), dict[int, str]()
    for name, _, _ in layout.places():
        names.setdefault(id(every[name]), name)
    return {name: every[name].requires_grad_() for name in names.values()}


def flattened(tensors: Mapping[str, Tensor], layout: Layout) -> np.ndarray:
    """It is 0 where `tensors` has none."""
    out = np.zeros(layout.size, np.float32)
    for name, place, shape in layout.places():
        if name in tensors:
            torch.from_numpy(out[place]).view(shape).copy_(tensors[name])
    return out


class StatisticsHaveGradients(TorchFunctionMode):
    """torch will not differentiate BatchNorm by its running statistics, so it is written as a scale and a shift."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_scale_and_shift if func is batch_norm else func)(*args, **kwargs or {})


class Moved(TorchFunctionMode):
    """Each tensor that has a way, by its id, acts as if `distance` of that had been added to it.

    With a small input, most of a pass is spent on moving weights through memory. A layer that is linear in its weights
    gives f(x, W + dV) = f(x, W) + d·f(x, V), so under `vmap` all distances share one reading of W and V.
    """

    def __init__(self, ways: Mapping[int, Tensor], distance: Tensor) -> None:
        super().__init__()
        self._ways, self._distance = ways, distance

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (conv2d, linear, embedding) and len(args) > 1 and id(args[1]) in self._ways:
            return self._linear(func, *args, **kwargs)
        if func not in _SAME_AT_EVERY_PLACE:
            args, kwargs = tree_map_only(Tensor, self._moved, (args, kwargs))
        return (_scale_and_shift if func is batch_norm else func)(*args, **kwargs)

    def _linear(self, func: Callable[..., Tensor], given: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        def way_of(bias: Tensor) -> Tensor | None:
            return self._ways.get(id(bias))

        way_args, way_kwargs = tree_map_only(Tensor, way_of, (args, kwargs))
        along = func(self._moved(given), self._ways[id(weight)], *way_args, **way_kwargs)
        return func(self._moved(given), weight, *args, **kwargs) + self._distance * along

    def _moved(self, tensor: Tensor) -> Tensor:
        way = self._ways.get(id(tensor))
        return tensor if way is None else tensor + self._distance * way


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
            if room >= MIN_AT_ONCE and math.isclose(self._together(batches, np.zeros(1)), before, rel_tol=1e-3):
                return min(room, MAX_AT_ONCE)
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
