"""Erases regions from the features that the model's last layer reads, by LEACE (Belrose et al. 2023).

Only what goes with a region's presence *within* a class is erased, so what the class itself explains stays. The
projection is folded into the layer's weights, and the result is an ordinary model.
"""

from typing import Annotated, Self

import numpy as np

from fedcore.analyses.shortcuts.discovery import PatchTask
from fedcore.core.values import Array, Value
from fedcore.data.regions import Region
from fedcore.models.classifier import Classifier
from fedcore.models.predicting import problem_of
from fedcore.protocol.site import Site
from fedcore.protocol.sums import GROUPS
from fedcore.protocol.tasks import task

RIDGE = 0.01  # of the features' mean variance


class Scatter(Value):
    """Moments of rows that hold an example's features, and then its presence of each region."""

    counts: Annotated[Array, GROUPS]  # (strata,)
    sums: Array  # (strata, columns)
    products: Array  # (columns, columns)

    @classmethod
    def of(cls, by_stratum: list[np.ndarray]) -> Self:
        counts, sums = np.array(list(map(len, by_stratum))), np.stack([rows.sum(axis=0) for rows in by_stratum])
        return cls(counts=counts, sums=sums, products=(rows := np.concatenate(by_stratum)).T @ rows)

    def projection(self, features: int) -> tuple[np.ndarray, np.ndarray]:
        """The matrix and the offset that map features to ones with no covariance with presence within a stratum."""
        within = self.products - self.sums.T @ (self.sums / self.counts.clip(min=1)[:, None])
        own, cross = within[:features, :features], within[:features, features:]
        ridge = max(RIDGE * np.trace(own) / features, 1e-12)
        probes = np.linalg.solve(own + ridge * np.eye(features), cross)  # that predict each presence
        erased = cross @ np.linalg.pinv(probes.T @ cross, rcond=1e-6) @ probes.T
        return np.eye(features) - erased, erased @ self.sums[:, :features].sum(axis=0) / max(1, self.counts.sum())


@task("SumScatter")
class SumScatter(PatchTask[Scatter]):
    """Sums of the last layer's inputs and of the regions' presence leave, by class, and sums of their products."""

    model: Classifier
    layer: str
    regions: list[Region]

    def run(self, site: Site) -> Scatter:
        from fedcore.analyses.loader import logits_by_example
        from fedcore.models.networks import network_of

        if not (patches := self.patches(site)).examples:
            return self.zero()
        network, inputs = network_of(self.model), []
        with network.get_submodule(self.layer).register_forward_pre_hook(
            lambda _, given: inputs.append(given[0].cpu())
        ):
            list(logits_by_example(network, site, patches.examples))
        features = np.concatenate([batch.reshape(len(batch), -1, batch.shape[-1]).mean(dim=1) for batch in inputs])
        rows = np.hstack([features, patches.presence(self.regions)], dtype=float)
        return Scatter.of([rows[own & (own.sum() >= site.least_patients)] for own in patches.cases.strata().T])

    def zero(self) -> Scatter:
        columns = self.model.weights[f"{self.layer}.weight"].shape[1] + len(self.regions)
        strata = problem_of(self.card).unanswered([], self.card.classes).strata().shape[1]
        return Scatter.of([np.empty((0, columns))] * strata)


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
