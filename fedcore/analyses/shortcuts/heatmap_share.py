"""How much of the model's heatmap lies inside the masks that the sites' tables supply."""

from typing import Annotated, ClassVar

import numpy as np
from PIL import Image

from fedcore.analyses.attribution.base import saliency_maps
from fedcore.core.values import Value
from fedcore.models.classifier import Classifier
from fedcore.protocol.site import Site
from fedcore.protocol.sums import GROUPS, Bounds
from fedcore.protocol.tasks import Task, task
from fedcore.spec.experiment import MonitorSpec

SIDE = 64  # at which the two are compared


class HeatmapShare(Value):
    """Sums over images, of shares from 0 to 1."""

    images: Annotated[int, GROUPS] = 0
    inside: Annotated[float, Bounds(low=0)] = 0.0  # of the heatmap
    area: Annotated[float, Bounds(low=0)] = 0.0  # of the image, which is what an even heatmap would give


@task("MeasureHeatmapShare")
class MeasureHeatmapShare(Task[HeatmapShare]):
    """The number of validation and test images with a mask leaves, and two sums over them."""

    work: ClassVar[str] = "shortcuts"
    model: Classifier
    monitor: MonitorSpec  # for its method
    images: int  # at most

    def run(self, site: Site) -> HeatmapShare:
        from fedcore.models.networks import network_of

        card, data = self.model.card, site.data
        examples = [one for one in data.examples("val", "test", classes=card.classes) if one.mask]
        masks = {one: data.mask(one, card.framing, SIDE) for one in site.sample(examples, self.images)}
        masked = {one: mask for one, mask in masks.items() if mask is not None}
        if not (masked and site.has_enough_patients(masked)):
            return self.zero()
        images = np.stack([data.prepared(one, card.framing) for one in masked])
        maps = saliency_maps(network_of(self.model), images, self.monitor).maps
        inside, area = sum(map(share_inside, maps, masked.values())), sum(mask.mean() for mask in masked.values())
        return HeatmapShare(images=len(masked), inside=inside, area=area)

    def zero(self) -> HeatmapShare:
        return HeatmapShare()


def share_inside(saliency: np.ndarray, mask: np.ndarray) -> float:
    """The share of a map's positive part that lies in the mask. A map with no such part counts as an even one."""
    positive = Image.fromarray(saliency.clip(min=0).astype(np.float32)).resize(mask.shape, Image.Resampling.BILINEAR)
    return float(np.average(mask, weights=weights if (weights := np.asarray(positive)).any() else None))
