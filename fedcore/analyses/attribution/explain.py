"""`fedcore explain`: the saliency map of each single image, with its deletion scores."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from fedcore.analyses.attribution.base import checked_layer, saliency_maps
from fedcore.analyses.attribution.deletion import deletion
from fedcore.analyses.attribution.tasks import hottest_plane, overlaid
from fedcore.data.preprocessing import ResizeCrop
from fedcore.data.readers.images import within
from fedcore.models.classifier import Classifier
from fedcore.models.inputs import Input
from fedcore.models.networks import network_of
from fedcore.spec.experiment import MonitorSpec

MIN_SIDE, MAX_SIDE = 256, 1024  # of a picture's longer side, in pixels


@dataclass(frozen=True)
class Explanation:
    name: str
    outputs: np.ndarray  # the logit of each class
    explained: str  # the class
    saliency: np.ndarray  # (side, side), from 0 to 1
    picture: Image.Image
    deletion_area: float
    faithfulness: float


def explain(
    model: Classifier, inputs: Iterable[Input], spec: MonitorSpec | None, label: str | None
) -> Iterator[Explanation]:
    card, network, spec = model.card, network_of(model), spec or MonitorSpec()
    chosen = card.chosen_class(label)
    spec = spec.model_copy(update={"layer": checked_layer(network, spec)})  # found once, not for each image
    for name, digest, content in inputs:
        images = card.imaging(content)[None]  # type: ignore[arg-type]
        found = saliency_maps(network, images, spec, chosen)
        scores = deletion(network, images, found, spec.deletion_steps, [digest])
        saliency = np.maximum(found.maps[0], 0)
        pixels, heat = (content, saliency) if isinstance(content, np.ndarray) else hottest_plane(images[0], saliency)
        shown = _resized_for_display(pixels)
        window = card.imaging.window(*shown.shape[:2]) if isinstance(card.imaging, ResizeCrop) else None
        yield Explanation(
            name=name,
            outputs=network.logits(images)[0, card.outputs],
            explained=card.classes[found.labels[0]],
            saliency=saliency / (saliency.max() or 1),
            picture=overlaid(shown, heat, window),
            deletion_area=float(scores.area[0]),
            faithfulness=float(scores.faithfulness[0]),
        )


def _resized_for_display(pixels: np.ndarray) -> np.ndarray:
    scale = -(-MIN_SIDE // max(pixels.shape[:2]))
    return within(pixels, MAX_SIDE).repeat(scale, axis=0).repeat(scale, axis=1)
