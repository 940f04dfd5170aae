"""Erases regions from the features that the model's last layer reads, by LEACE (Belrose et al. 2023).

Only what goes with a region's presence *within* a class at one site is erased, so what the class itself explains stays.
A mark may fill its class, so what is erased of it is the mean change that pasting it makes. The projection is folded
into the layer's weights, and the result is an ordinary model.
"""

from collections.abc import Callable
from itertools import compress
from typing import Annotated, Self

import numpy as np

from fedcore.analyses.edits import Cues
from fedcore.analyses.shortcuts.discovery import PatchTask
from fedcore.core.values import Array, Value
from fedcore.data.regions import Region
from fedcore.models.classifier import Classifier
from fedcore.protocol.site import Site
from fedcore.protocol.sums import GROUPS
from fedcore.protocol.tasks import task


class Scatter(Value):
    """Moments of the features of the examples, and of images before and after a mark is pasted on them."""

    counts: Annotated[Array, GROUPS]  # (2,): of those two kinds of row
    sums: Array  # (2, features)
    products: Array  # (features, features)
    cross: Array  # (features, regions): with each region's presence, less its mean in the row's stratum

    @classmethod
    def of(cls, by_class: list[np.ndarray], by_mark: list[np.ndarray], features: int) -> Self:
        """Each stratum's rows hold an image's features, and then its presence of each region."""
        strata, kinds = [*by_class, *by_mark], [np.concatenate(own)[:, :features] for own in (by_class, by_mark)]
        residuals = np.concatenate([rows - rows.sum(axis=0) / max(1, len(rows)) for rows in strata])[:, features:]
        counts, sums = np.array(list(map(len, kinds))), np.stack([rows.sum(axis=0) for rows in kinds])
        return cls(
            counts=counts, sums=sums, products=(rows := np.concatenate(kinds)).T @ rows, cross=rows.T @ residuals
        )

    def projection(self) -> tuple[np.ndarray, np.ndarray]:
        """The matrix and the offset that map features to ones with no covariance with presence within a stratum."""
        features, total, rows = len(self.products), self.sums.sum(axis=0), max(1, self.counts.sum())
        own = self.products - np.outer(total, total) / rows
        # With few rows for each feature, the faintest directions are noise, and a probe along them fits no new image.
        ridge = max(np.trace(own) / rows, 1e-12)
        probes = np.linalg.solve(own + ridge * np.eye(features), self.cross)  # that predict each presence
        erased = self.cross @ np.linalg.pinv(probes.T @ self.cross, rcond=1e-6) @ probes.T
        return np.eye(features) - erased, erased @ self.sums[0] / max(1, self.counts[0])


@task("SumScatter")
class SumScatter(PatchTask[Scatter]):
    """Sums of the last layer's inputs leave, and of their products with each other and with the regions' presence."""

    model: Classifier
    layer: str
    regions: list[Region]

    def run(self, site: Site) -> Scatter:
        if not (patches := self.patches(site)).examples:
            return self.zero()
        images, features_of = np.stack(list(map(patches.image, patches.examples))), _last_inputs(self.model, self.layer)
        features, is_mark = features_of(images), np.array([region.is_mark for region in self.regions])
        rows, width = np.hstack([features, patches.presence(self.regions) * ~is_mark], dtype=float), features.shape[1]
        by_class = [rows[own & (own.sum() >= site.least_patients)] for own in patches.cases.strata().T]
        by_mark, editors = [rows[:0]], Cues(each=list(self.regions), sampling=self.sampling).editors(site, self.card)
        for column, (region, editor) in enumerate(zip(self.regions, editors, strict=True)):
            lacks_class = ~patches.cases.against_rest()[0][:, self.card.classes.index(region.label)]
            if region.is_mark and editor.can_test and lacks_class.sum() >= site.least_patients:
                marked = map(editor.with_cue, images[lacks_class], compress(patches.examples, lacks_class))
                presence = rows[lacks_class, width:] + np.eye(len(self.regions))[column]
                by_mark.append(np.block([[rows[lacks_class]], [features_of(np.stack(list(marked))), presence]]))
        return Scatter.of(by_class, by_mark, width)

    def zero(self) -> Scatter:
        width = self.model.weights[f"{self.layer}.weight"].shape[1]
        return Scatter.of(none := [np.empty((0, width + len(self.regions)))], none, width)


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
    matrix, offset = scatter.projection()
    changed = {f"{layer}.weight": weight @ matrix}
    if (bias := model.weights.get(f"{layer}.bias")) is not None:
        changed[f"{layer}.bias"] = bias + weight @ offset
    return model.with_weights(model.weights | {name: new.astype(weight.dtype) for name, new in changed.items()})
