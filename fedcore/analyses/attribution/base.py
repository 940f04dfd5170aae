"""The interface of an attribution method, and `saliency_maps`, which runs the one that an Experiment chooses.

Importing this needs no torch.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from fedcore.core.entry_points import entry_point
from fedcore.core.errors import InputError
from fedcore.models.classifier import ModelConfig
from fedcore.models.predicting import explained_score, problem_of
from fedcore.spec.experiment import MonitorSpec

if TYPE_CHECKING:
    from torch import Tensor

    from fedcore.models.networks import Network

ATTRIBUTIONS, DEFAULT_METHOD = "fedcore.attributions", "grad-cam"


@dataclass(frozen=True)
class ForwardPass:
    """A batch of images that has gone through the network once, which is what an attribution method explains."""

    network: "Network"  # a torch module in evaluation mode, with frozen parameters
    inputs: "Tensor"  # (images, channels, height, width), normalised so that 0 is the model's mean colour
    labels: "Tensor"  # (images,): the class to explain in each
    scores: "Tensor"  # (images,): the score of that class
    activations: "Tensor | None"  # with `needs_layer`: the layer's output, by which `scores` can be differentiated

    def score(self, inputs: "Tensor", labels: "Tensor") -> "Tensor":
        """Runs the network on other inputs, such as perturbed ones, and gives each one's score for its label."""
        from fedcore.models.layers import differentiable

        return _class_scores(self.network.card, differentiable(self.network(inputs), inputs), labels)


class Attribution(ABC):
    """A method that makes saliency maps. `spec.monitor.method` names its entry point in "fedcore.attributions".

    It is constructed without arguments before training starts. If it cannot run, its constructor raises `InputError`.

    Attributes:
        needs_layer: Whether the method reads the activations of the layer that `spec.monitor.layer` chooses.

    Example:
        >>> class GradientTimesInput(Attribution):
        ...     def maps(self, batch):
        ...         inputs = batch.inputs.clone().requires_grad_()
        ...         [gradients] = torch.autograd.grad(batch.score(inputs, batch.labels).sum(), inputs)
        ...         return torch.nn.functional.adaptive_avg_pool2d((gradients * inputs).sum(dim=1), 8)
    """

    needs_layer: ClassVar[bool] = False

    @abstractmethod
    def maps(self, batch: ForwardPass) -> "Tensor":
        """Attributes each image's score to the cells of a grid over the image.

        Args:
            batch: The images, the classes to explain, and the network.

        Returns:
            A tensor (images, side, side), positive where a cell speaks for the class. Keep the grid small, as maps are
            stored in every round. Keep negative values, as deletion orders the cells by them. A volume's grid has
            three axes.
        """


class Saliency(NamedTuple):
    probabilities: np.ndarray  # (images, classes)
    labels: np.ndarray  # (images,): the class that is explained
    maps: np.ndarray  # (images, side, side), signed


def saliency_maps(network: "Network", images: np.ndarray, spec: MonitorSpec, label: int | None = None) -> Saliency:
    """Explains preprocessed inputs with the spec's method: the predicted class, unless `label` is given."""
    import torch

    from fedcore.models.layers import last_feature_map, layer_named, logits_from

    card, method, layer, parts = network.card, attribution_named(spec.method), None, []
    if method.needs_layer:
        layer = layer_named(network, spec.layer or last_feature_map(network), "spec.monitor.layer")
    network.requires_grad_(False)
    for inputs in network.batches(images):
        outputs, activations = (network(inputs), None) if layer is None else logits_from(network, layer, inputs)
        probabilities, predicted = problem_of(card).predict(outputs[:, card.outputs])
        labels = predicted if label is None else np.full_like(predicted, label)
        targets = torch.tensor(labels, device=inputs.device)
        maps = method.maps(ForwardPass(network, inputs, targets, _class_scores(card, outputs, targets), activations))
        if maps.ndim != inputs.ndim - 1 or len(maps) != len(inputs):
            raise InputError(
                f"{type(method).__name__}.maps gave the shape {tuple(maps.shape)} for {len(inputs)} images. "
                f"It must be (images, {', '.join(['side'] * (inputs.ndim - 2))})."
            )
        parts.append((probabilities, labels, maps.detach().cpu().numpy()))
    return Saliency(*map(np.concatenate, zip(*parts, strict=True)))


@cache
def attribution_named(name: str | None) -> Attribution:
    """The installed method of that name, or Grad-CAM for None."""
    entry = entry_point(ATTRIBUTIONS, name := name or DEFAULT_METHOD)
    try:
        kind = entry.load()
    except Exception as error:  # a third party's module may raise anything
        raise InputError(f'The method "{name}" cannot be imported ({error!r:.300}). Mend its package.') from error
    if not (isinstance(kind, type) and issubclass(kind, Attribution)):
        raise InputError(f'The entry point "{name}" must name a subclass of fedcore.plugin.Attribution.')
    return kind()


def checked_layer(network: "Network", spec: MonitorSpec) -> str:
    """The name of the layer that the spec's method reads, or "" if it needs none. Raises if the spec cannot work."""
    from fedcore.models.layers import feature_maps, last_feature_map, layer_named

    if not attribution_named(spec.method).needs_layer:
        if spec.layer:
            raise InputError(f'spec.monitor.layer does not apply to the method "{spec.method}". Remove it.')
        return ""
    if spec.layer is None:
        return last_feature_map(network)
    layer_named(network, spec.layer, "spec.monitor.layer")
    if spec.layer not in feature_maps(network):
        raise InputError(
            f"spec.monitor.layer: {spec.layer} gives no feature map. Choose one such as {last_feature_map(network)}."
        )
    return spec.layer


def pixel_cells(shape: Sequence[int], grid: Sequence[int]) -> np.ndarray:
    """For each pixel of an input of that shape, the flat index of its cell in a map of that grid."""
    along = (np.arange(size) * side // size for size, side in zip(shape, grid, strict=True))
    return np.ravel_multi_index(np.ix_(*along), tuple(grid))


def _class_scores(card: ModelConfig, outputs: "Tensor", labels: "Tensor") -> "Tensor":
    return explained_score(card, outputs[:, card.outputs], labels)
