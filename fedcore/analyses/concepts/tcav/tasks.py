"""A site's tasks that fit, score and test CAVs at one layer of one model. The first stages activations for the rest."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

import numpy as np

from fedcore.analyses.concepts.lbfgs import Losses
from fedcore.analyses.concepts.microaggregation import group_means
from fedcore.analyses.concepts.tcav.cav import CavSums, Sensitivities, fit_cav, logistic_losses, unit
from fedcore.analyses.concepts.tcav.examples import Curation
from fedcore.analyses.concepts.tcav.uncertainty import HALVES, SHUFFLES, contrasts
from fedcore.core.values import Array, Value
from fedcore.models.classifier import Classifier
from fedcore.models.tensor_files import weights_digest
from fedcore.protocol.site import Site, staged
from fedcore.protocol.sums import Bounds
from fedcore.protocol.tasks import Task, task

BATCH_SIZE = 16
FITS = 1 + HALVES  # each CAV is fitted on all of its examples, and again on each half
GroupSizes = Annotated[Array, Bounds(0, 10**7, are_groups=True)]


@staged("Probed")
class Probed(Value):
    """The activations of a site's examples. They are staged at the site and never leave it."""

    activations: Array  # (examples, channels). An example that is not held out has its group's mean.
    roles: Array  # (concepts, examples): 1 for a positive, -1 for a negative, else 0
    is_held_out: Array
    units: Array  # the units that the permutation test shuffles
    halves: Array  # (HALVES, examples)

    def sides(self, held_out: bool = False) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each concept, the activations of its positives and of its negatives."""
        for roles in self.roles * (self.is_held_out == held_out):
            yield self.activations[roles > 0].astype(float), self.activations[roles < 0].astype(float)

    def members(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each concept, masks (FITS, examples) of the positives and of the negatives that each fit uses."""
        is_in = np.vstack([np.ones(len(self.units), bool), self.halves])
        for roles in self.roles * (self.is_held_out == 0):
            yield is_in[:, roles > 0], is_in[:, roles < 0]


def _recalled(site: Site, concepts: int, channels: int) -> Probed:
    """The staged activations, or empty ones if the site has lost its disk. The hub then repeats the assessment."""
    none = np.empty(0, np.int64)
    return site.state.recall(Probed) or Probed(
        activations=np.empty((0, channels)),
        roles=np.empty((concepts, 0)),
        is_held_out=none,
        units=none,
        halves=np.empty((HALVES, 0), bool),
    )


class Sides(Value):
    """Counts and summed activations of each concept's positives and negatives, without the held-out ones."""

    counts: GroupSizes  # (concepts, 2)
    sums: Array  # (concepts, 2, channels)

    @property
    def means(self) -> np.ndarray:
        return self.sums / self.counts.clip(min=1)[..., None]

    @property
    def midpoints(self) -> np.ndarray:
        return self.means.mean(axis=1)


@task("ProbeSpecimens")
class ProbeExamples(Task[Sides]):
    """Computes activations. Only counts and sums over each concept's positives and negatives leave the site."""

    work: ClassVar[str] = "concepts"
    curation: Curation
    model: Classifier
    layer: str
    channels: int

    def run(self, site: Site) -> Sides:
        from fedcore.analyses.concepts.tcav.activations import Probe
        from fedcore.models.networks import network_of

        examples, probe = self.curation.examples(site), Probe(network_of(self.model), self.layer)
        choices = self.curation.choices(examples)
        rows = np.unique(np.concatenate([side for choice in choices for side in choice]))
        batches = map(probe.activations, examples.batches(rows, self.model.card.framing))
        activations = np.concatenate([np.empty((0, self.channels)), *batches], dtype=np.float32)
        roles = [np.isin(rows, one.positives) * 1 - np.isin(rows, one.negatives) for one in choices]
        is_held_out = examples.is_held_out[rows]
        probed = Probed(
            activations=np.where(is_held_out[:, None], activations, group_means(activations, examples.groups[rows])),
            roles=np.array(roles, np.int8),
            is_held_out=is_held_out,
            units=examples.units[rows],
            halves=examples.halves()[:, rows],
        )
        site.state.stage(probed)
        found = self.zero()
        for concept, sides in enumerate(probed.sides()):
            found.counts[concept], found.sums[concept] = list(map(len, sides)), [side.sum(axis=0) for side in sides]
        return found

    def zero(self) -> Sides:
        concepts = len(self.curation)
        return Sides(counts=np.zeros((concepts, 2), np.int64), sums=np.zeros((concepts, 2, self.channels)))


@task("DifferentiateCavs")
class DifferentiateCavs(Task[Losses]):
    """One L-BFGS evaluation. Only each fit's summed logistic loss, gradient and count leave the site."""

    work: ClassVar[str] = "concepts"
    cavs: Array  # (concepts × FITS, channels + 1)
    counts: Array  # (concepts, 2), at all sites
    origins: Array  # (concepts, channels). Centring on these changes only the intercepts, and saves many rounds.

    def run(self, site: Site) -> Losses:
        found, probed = self.zero(), _recalled(site, *self.origins.shape)
        for n, (sides, members) in enumerate(zip(probed.sides(), probed.members(), strict=True)):
            if (counts := self.counts[n]).all():
                fits, sizes, is_in = slice(n * FITS, (n + 1) * FITS), list(map(len, sides)), np.hstack(members)
                signs, weights = np.repeat([1, -1], sizes), is_in * np.repeat(counts.mean() / counts, sizes)
                weights[1:] *= 2  # so that a half weighs as much against the penalty as the whole
                centred = np.vstack(sides) - self.origins[n]
                found.losses[fits], found.gradients[fits] = logistic_losses(centred, signs, weights, self.cavs[fits])
                found.examples[fits] = is_in.sum(axis=1)
        return found

    def zero(self) -> Losses:
        return Losses.zero(self.cavs)


@task("FitCavs")
class FitCavs(Task[CavSums]):
    """Fits CAVs on this site alone. Only each CAV, times its number of positives, leaves the site."""

    work: ClassVar[str] = "concepts"
    concepts: int
    channels: int

    def run(self, site: Site) -> CavSums:
        found, probed = self.zero(), _recalled(site, self.concepts, self.channels)
        for cavs, (positives, negatives), members in zip(found.weighted, probed.sides(), probed.members(), strict=True):
            cavs[:] = [
                own.sum() * fit_cav(positives[own], negatives[others]) for own, others in zip(*members, strict=True)
            ]
        return found

    def zero(self) -> CavSums:
        return CavSums(weighted=np.zeros((self.concepts, FITS, self.channels)))


class Scored(Value):
    shared: Sensitivities  # for each target, with the CAVs of all sites
    local: Sensitivities  # the same, with the site's own CAVs
    halves: list[Sensitivities]  # the same, with the CAVs of each half


class Gradients(Value):
    sums: Array  # (classes, channels): the summed unit gradients of the validation and test images


def _gradients(site: Site, model: Classifier, layer: str, labels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yields batches of gradients of each label's validation and test images, and reports progress."""
    from fedcore.analyses.concepts.tcav.activations import Probe
    from fedcore.models.networks import network_of

    card, probe = model.card, Probe(network_of(model), layer)
    done, total = 0, len(site.data.examples("val", "test"))
    for label in np.unique(labels):
        examples = site.data.having(card.classes[label], "val", "test")
        for start in range(0, len(examples), BATCH_SIZE):
            images = np.stack([site.data.prepared(e, card.framing) for e in examples[start : start + BATCH_SIZE]])
            yield label, probe.gradients(images, card.outputs[label])
            site.progress(done := min(total, done + len(images)), total)


def _gradients_key(model: Classifier, layer: str) -> str:
    return f"gradients {layer} {weights_digest(model.weights)}"


@task("ScoreCavs")
class ScoreCavs(Task[Scored]):
    """Computes TCAV scores. Only counts and sums of cosines for each concept leave the site."""

    work: ClassVar[str] = "concepts"
    is_figure: ClassVar[bool] = True
    model: Classifier
    layer: str
    cavs: Array  # (FITS, concepts, channels)
    targets: Array  # (targets, 2): a concept, and a class to score it for

    def run(self, site: Site) -> Scored:
        own = np.array([fit_cav(*sides) for sides in _recalled(site, *self.cavs.shape[1:]).sides()])
        (concepts, classes), found = self.targets.T, self.zero()
        sums = np.zeros((len(self.model.card.classes), self.cavs.shape[2]))
        for label, gradients in _gradients(site, self.model, self.layer, classes):
            for counted, cavs in zip([found.shared, *found.halves], self.cavs, strict=True):
                counted.count(gradients, cavs[concepts], classes == label)
            found.local.count(gradients, own[concepts], classes == label)
            sums[label] += unit(gradients).sum(axis=0)
        site.memory[_gradients_key(self.model, self.layer)] = Gradients(sums=sums)
        return found

    def zero(self) -> Scored:
        shared, local, *halves = (Sensitivities.zero(len(self.targets)) for _ in range(1 + FITS))
        return Scored(shared=shared, local=local, halves=halves)


@task("SumGradients")
class SumGradients(Task[Gradients]):
    """Sums each class's unit gradients. Only that sum leaves the site.

    It is apart from ScoreCavs, whose replies may be shown by site, because only the total of these is needed.
    """

    work: ClassVar[str] = "concepts"
    model: Classifier
    layer: str
    channels: int
    labels: Array

    def run(self, site: Site) -> Gradients:
        if from_scoring := site.memory.pop(_gradients_key(self.model, self.layer), None):
            return from_scoring
        found = self.zero()
        for label, gradients in _gradients(site, self.model, self.layer, self.labels):
            found.sums[label] += unit(gradients).sum(axis=0)
        return found

    def zero(self) -> Gradients:
        return Gradients(sums=np.zeros((len(self.model.card.classes), self.channels)))


class Checks(Value):
    contrasts: Array  # (targets, 1 + SHUFFLES)
    held_out: GroupSizes  # (concepts, 2): positives and negatives
    right: Annotated[Array, Bounds(0, 10**7)]  # how many of those the CAV classifies correctly


@task("CheckCavs")
class CheckCavs(Task[Checks]):
    """Tests the CAVs. Only each concept's statistic under each shuffle, and four held-out counts, leave the site."""

    work: ClassVar[str] = "concepts"
    cavs: Array
    midpoints: Array  # (concepts, channels): the boundary passes through them
    targets: Array
    gradients: Array  # (classes, channels)

    def run(self, site: Site) -> Checks:
        probed, found = _recalled(site, *self.cavs.shape), self.zero()
        for n, sides in enumerate(probed.sides(held_out=True)):
            above, below = ((side - self.midpoints[n]) @ self.cavs[n] for side in sides)
            found.held_out[n], found.right[n] = (len(above), len(below)), ((above > 0).sum(), (below <= 0).sum())
        for row, (concept, label) in zip(found.contrasts, self.targets, strict=True):
            rows = np.flatnonzero(roles := probed.roles[concept])
            along = probed.activations[rows] @ self.gradients[label]
            row[:] = contrasts(along, roles[rows] > 0, probed.units[rows], site.random)
        return found

    def zero(self) -> Checks:
        held_out, right = np.zeros((2, len(self.cavs), 2), np.int64)
        return Checks(contrasts=np.zeros((len(self.targets), 1 + SHUFFLES)), held_out=held_out, right=right)
