"""Erases regions from the features that the model's last layer reads, by LEACE (Belrose et al. 2023).

Only what goes with a region's presence *within* a class at one site is erased, so what the class itself explains stays.
A mark may fill its class, so it is erased by the changes that pasting it makes: their mean wholly, and the rest by
least squares. The projection is folded into the layer's weights, and the result is an ordinary model.
"""

from itertools import compress
from typing import Annotated, Self

import numpy as np

from fedcore.analyses.edits import Cues, Editor
from fedcore.analyses.shortcuts.discovery import PatchTask
from fedcore.core.values import Array, Value
from fedcore.data.regions import Region
from fedcore.models.classifier import Classifier
from fedcore.protocol.site import Site
from fedcore.protocol.sums import GROUPS
from fedcore.protocol.tasks import task

STEADINESS = 30  # how much more a mark's change to a logit weighs than the erasure's own, as mean squares


class Scatter(Value):
    """Moments of the examples' features, and of the changes that pasting a mark makes to them."""

    counts: Annotated[Array, GROUPS]  # (2,): of examples, and of changes
    sums: Array  # (features,)
    products: Array  # (2, features, features): of each of the two with themselves
    directions: Array  # (features, regions): a mark's summed change, or else the covariance with the region's presence

    @classmethod
    def of(cls, by_class: list[np.ndarray], by_region: list[np.ndarray]) -> Self:
        """A class's rows hold an example's features, and then its presence of each region. A region's hold changes."""
        changes = np.concatenate(by_region)
        features = np.concatenate(by_class)[:, : (width := changes.shape[1])]
        residuals = np.concatenate([rows - rows.sum(axis=0) / max(1, len(rows)) for rows in by_class])[:, width:]
        return cls(
            counts=np.array([len(features), len(changes)]),
            sums=features.sum(axis=0),
            products=np.stack([features.T @ features, changes.T @ changes]),
            directions=features.T @ residuals + np.transpose([own.sum(axis=0) for own in by_region]),
        )

    def projection(self) -> tuple[np.ndarray, np.ndarray]:
        """The matrix and the offset that take the directions out of the features, and otherwise change them least."""
        (examples, pastes), identity = self.counts.clip(min=1), np.eye(len(self.sums))
        mean, changes = self.sums / examples, self.products[1] / pastes
        own = self.products[0] / examples - np.outer(mean, mean)
        # With few examples for each feature, the faintest directions are noise, and would fit no new image.
        own += max(np.trace(own) / examples, 1e-12) * identity
        inverse = np.linalg.inv(own + STEADINESS * changes)
        probes = inverse @ self.directions
        erased = self.directions @ np.linalg.pinv(probes.T @ self.directions, rcond=1e-6) @ probes.T
        matrix = own @ inverse @ (identity - erased)
        return matrix, mean - matrix @ mean


@task("SumScatter")
class SumScatter(PatchTask[Scatter]):
    """Sums leave of the last layer's inputs and of a mark's changes to them, and of products of those and presence."""

    model: Classifier
    layer: str
    regions: list[Region]

    def run(self, site: Site) -> Scatter:
        from fedcore.models.networks import Tap, network_of

        if not (patches := self.patches(site)).examples:
            return self.zero()
        images, tap = np.stack(list(map(patches.image, patches.examples))), Tap(network_of(self.model), self.layer)
        features, is_mark = tap(images)[0].astype(float), np.array([region.is_mark for region in self.regions])
        rows = np.hstack([features, patches.presence(self.regions) * ~is_mark])

        def changes(region: Region, editor: Editor) -> np.ndarray:
            lacks_class = ~patches.cases.against_rest()[0][:, self.card.classes.index(region.label)]
            if not (region.is_mark and editor.can_test and lacks_class.sum() >= site.least_patients):
                return features[:0]
            marked = map(editor.with_cue, images[lacks_class], compress(patches.examples, lacks_class))
            return tap(np.stack(list(marked)))[0] - features[lacks_class]

        editors = Cues(each=list(self.regions), sampling=self.sampling).editors(site, self.card)
        by_class = [rows[own & (own.sum() >= site.least_patients)] for own in patches.cases.strata().T]
        return Scatter.of(by_class, list(map(changes, self.regions, editors)))

    def zero(self) -> Scatter:
        width, regions = self.model.weights[f"{self.layer}.weight"].shape[1], len(self.regions)
        return Scatter.of([np.empty((0, width + regions))], [np.empty((0, width))] * regions)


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
