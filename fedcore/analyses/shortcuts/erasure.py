"""Erases regions from the features that the model's last layer reads, by LEACE (Belrose et al. 2023).

Only what goes with a region's presence *within* a class is erased, so what the class itself explains stays. A mark may
fill its class, so what is erased of it is the mean change that pasting it makes. The projection is folded into the
layer's weights, and the result is an ordinary model.
"""

from collections.abc import Callable
from itertools import cycle
from typing import Annotated, Self

import numpy as np

from fedcore.analyses.shortcuts.discovery import PatchTask
from fedcore.core.values import Array, Value
from fedcore.data.regions import Cutout, Region
from fedcore.models.classifier import Classifier
from fedcore.models.predicting import problem_of
from fedcore.protocol.site import Site
from fedcore.protocol.sums import GROUPS
from fedcore.protocol.tasks import task

RIDGE = 0.01  # of the features' mean variance


class Scatter(Value):
    """Moments of rows that hold an example's features, and then its presence of each region.

    The strata are the classes, and then one for each region, with images before and after a mark is pasted on them.
    """

    counts: Annotated[Array, GROUPS]  # (strata,)
    sums: Array  # (strata, columns)
    products: Array  # (columns, columns)

    @classmethod
    def of(cls, by_stratum: list[np.ndarray]) -> Self:
        counts, sums = np.array(list(map(len, by_stratum))), np.stack([rows.sum(axis=0) for rows in by_stratum])
        return cls(counts=counts, sums=sums, products=(rows := np.concatenate(by_stratum)).T @ rows)

    def projection(self, features: int) -> tuple[np.ndarray, np.ndarray]:
        """The matrix and the offset that map features to ones with no covariance with presence within a stratum."""
        regions, total = self.sums.shape[1] - features, self.sums.sum(axis=0)
        cross = (self.products - self.sums.T @ (self.sums / self.counts.clip(min=1)[:, None]))[:features, features:]
        own = (self.products - np.outer(total, total) / max(1, self.counts.sum()))[:features, :features]
        ridge = max(RIDGE * np.trace(own) / features, 1e-12)
        probes = np.linalg.solve(own + ridge * np.eye(features), cross)  # that predict each presence
        erased = cross @ np.linalg.pinv(probes.T @ cross, rcond=1e-6) @ probes.T
        mean = self.sums[:-regions, :features].sum(axis=0) / max(1, self.counts[:-regions].sum())
        return np.eye(features) - erased, erased @ mean


@task("SumScatter")
class SumScatter(PatchTask[Scatter]):
    """Sums of the last layer's inputs and of the regions' presence leave, by class, and sums of their products."""

    model: Classifier
    layer: str
    regions: list[Region]

    def run(self, site: Site) -> Scatter:
        if not (patches := self.patches(site)).examples:
            return self.zero()
        images, features_of = np.stack(list(map(patches.image, patches.examples))), _last_inputs(self.model, self.layer)
        is_mark = np.array([region.is_mark for region in self.regions])
        rows = np.hstack([features_of(images), patches.presence(self.regions) * ~is_mark], dtype=float)
        strata = [rows[own] for own in patches.cases.strata().T]
        for column, (region, cutouts) in enumerate(zip(self.regions, patches.cutouts(self.regions), strict=True)):
            lacks_class = ~patches.cases.against_rest()[0][:, self.card.classes.index(region.label)]
            if not (region.is_mark and cutouts and lacks_class.sum() >= site.least_patients):
                strata.append(rows[:0])
                continue
            pasted = features_of(np.stack(list(map(Cutout.pasted_on, cycle(cutouts), images[lacks_class]))))
            presence = rows[lacks_class, pasted.shape[1] :] + np.eye(len(self.regions))[column]
            strata.append(np.vstack([rows[lacks_class], np.hstack([pasted, presence])]))
        return Scatter.of([own if len(own) >= site.least_patients else own[:0] for own in strata])

    def zero(self) -> Scatter:
        columns = self.model.weights[f"{self.layer}.weight"].shape[1] + len(self.regions)
        strata = problem_of(self.card).unanswered([], self.card.classes).strata().shape[1]
        return Scatter.of([np.empty((0, columns))] * (strata + len(self.regions)))


def _last_inputs(model: Classifier, layer: str) -> Callable[[np.ndarray], np.ndarray]:
    """A function from images to what the layer reads for each, as (images, features)."""
    from fedcore.models.networks import network_of

    network, read = network_of(model), []
    network.get_submodule(layer).register_forward_pre_hook(lambda _, given: read.append(given[0].cpu().numpy()))

    def features_of(images: np.ndarray) -> np.ndarray:
        read.clear()
        network.logits(images)
        return np.concatenate([batch.reshape(len(batch), -1, batch.shape[-1]).mean(axis=1) for batch in read])

    return features_of


class LastLayer(Value):
    name: str


def last_layer(model: Classifier) -> LastLayer:
    from fedcore.models.backbones import last_linear
    from fedcore.models.networks import network_of

    return LastLayer(name=last_linear(network_of(model), model.card))


def erased(model: Classifier, layer: str, scatter: Scatter) -> Classifier:
    weight = model.weights[f"{layer}.weight"]
    matrix, offset = scatter.projection(weight.shape[1])
    changed = {f"{layer}.weight": weight @ matrix}
    if (bias := model.weights.get(f"{layer}.bias")) is not None:
        changed[f"{layer}.bias"] = bias + weight @ offset
    return model.with_weights(model.weights | {name: new.astype(weight.dtype) for name, new in changed.items()})
