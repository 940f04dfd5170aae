"""`fedcore explain`: where a model looks in single images, and how far that can be believed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from fedcore.analyses.attribution.deletion import deletion
from fedcore.analyses.attribution.gradcam import grad_cam
from fedcore.analyses.attribution.tasks import overlaid
from fedcore.core.errors import InputError, suggestion
from fedcore.data.readers.images import within
from fedcore.models.classifier import Classifier
from fedcore.models.inputs import Input
from fedcore.models.layers import last_feature_map, layer_named
from fedcore.models.networks import network_of
from fedcore.spec.experiment import MonitorSpec

SMALLEST, LARGEST = 256, 1024  # a picture's longer side


@dataclass(frozen=True)
class Explanation:
    name: str
    chances: dict[str, float]
    explained: str  # the class
    saliency: np.ndarray  # (side, side), from 0 to 1
    picture: Image.Image
    deletion_area: float
    faithfulness: float


def explain(
    model: Classifier, photos: Iterable[Input], spec: MonitorSpec | None, label: str | None
) -> Iterator[Explanation]:
    card, network, spec = model.card, network_of(model), spec or MonitorSpec()
    if label is not None and label not in card.classes:
        raise InputError(f'--class cannot be "{label}". {suggestion(label, card.classes)}')
    layer = layer_named(network, spec.layer or last_feature_map(network), "spec.monitor.layer")
    for name, digest, content in photos:
        pixels = np.asarray(content)
        framed = card.framing(pixels)[None]
        found = grad_cam(network, layer, framed, None if label is None else card.classes.index(label))
        scores = deletion(network, framed, found, spec.deletion_steps, [digest])
        shown, saliency = _easy_to_see(pixels), np.maximum(found.maps[0], 0)
        yield Explanation(
            name=name,
            chances=dict(zip(card.classes, found.chances[0].tolist(), strict=True)),
            explained=card.classes[found.labels[0]],
            saliency=saliency / (saliency.max() or 1),
            picture=overlaid(shown, saliency, card.framing.window(*shown.shape[:2])),
            deletion_area=float(scores.area[0]),
            faithfulness=float(scores.faithfulness[0]),
        )


def _easy_to_see(pixels: np.ndarray) -> np.ndarray:
    times = -(-SMALLEST // max(pixels.shape[:2]))
    return within(pixels, LARGEST).repeat(times, axis=0).repeat(times, axis=1)
