"""A site's tasks for provenance: integrated gradients of scores on its examples, and counts of the model's mistakes."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Annotated, ClassVar

import numpy as np

from fedcore.analyses.concepts.kmeans import Centres
from fedcore.analyses.concepts.recipe import Recipe
from fedcore.analyses.concepts.segmentation.collection import collection_of
from fedcore.analyses.concepts.segmentation.masks import filled
from fedcore.analyses.evaluation.masks import overlaps_with
from fedcore.analyses.provenance.rankings import AttributionTarget, margin, over_pixels, preference
from fedcore.core.values import Array, Value
from fedcore.data.dataset import Rows
from fedcore.data.manifest import Example
from fedcore.models.classifier import Classifier
from fedcore.models.contributions import Layout, OwnContribution
from fedcore.models.predicting import problem_of
from fedcore.problems.cases import Cases
from fedcore.protocol.site import Site
from fedcore.protocol.sums import GROUPS, Counts
from fedcore.protocol.tasks import Queries, Task, task
from fedcore.spec.privacy import Consent

EDGES = np.sinh(np.linspace(-4, 4, 63))  # histogram bin edges, in logits
Pair = tuple[int, int]  # of the problem's outcomes, such as classes
Sample = tuple[AttributionTarget, int, int]  # with how many examples were sampled for it, and how many they represent


class ScoreGradients(Value):
    """The integrated gradient of each of a task's scores, summed over the site's examples that have that score."""

    gradients: Array  # (scores, layout.size), each averaged along the path from the first weights to the model's
    changes: Array
    examples: Annotated[Array, GROUPS]


class Differentiate(Task[ScoreGradients]):
    """A gradient for each score leaves the site. It reveals about as much of its few examples as a training step."""

    work: ClassVar[str] = "provenance"
    model: Classifier
    first: Array  # the weights that training began with
    layout: Layout
    sample_size: int

    @property
    @abstractmethod
    def scores(self) -> int: ...

    @abstractmethod
    def samples(self, site: Site) -> Iterator[Sample | None]: ...

    def consent_needed(self, is_masked: bool) -> Consent:
        """Masking does not help: a secure sum of gradients on a handful of examples still identifies them."""
        return "gradients"

    def run(self, site: Site) -> ScoreGradients:
        from fedcore.analyses.provenance.integrated_gradients import Tolerance, WeightPath

        path, summed = WeightPath(self.model, self.first, self.layout), self.zero()
        for index, sample in enumerate(self.samples(site)):
            if sample:
                target, taken, held = sample
                tolerance = Tolerance(share=0.05, logits=0.05 * taken, max_steps=32)  # finer than the sampling error
                tick = partial(site.progress, index, self.scores)
                gradient, change = path.quick_mean_gradient(target, tolerance, tick)
                summed.gradients[index], summed.changes[index] = gradient * (held / taken), change * (held / taken)
                summed.examples[index] = held
        return summed

    def zero(self) -> ScoreGradients:
        gradients, examples = np.zeros((self.scores, self.layout.size), np.float32), np.zeros(self.scores, np.int64)
        return ScoreGradients(gradients=gradients, changes=np.zeros(self.scores), examples=examples)


@task("DifferentiateEffects")
class DifferentiateEffects(Differentiate):
    """A gradient of each concept's effect leaves: the drop in the class's margin when its segments are filled in."""

    recipe: Recipe
    centres: Centres
    concepts: list[int]

    @property
    def scores(self) -> int:
        return len(self.concepts)

    def samples(self, site: Site) -> Iterator[Sample | None]:
        card, segments = self.model.card, collection_of(site, self.recipe)
        assignments = segments.owners(self.centres)
        for concept in self.concepts:
            images = np.unique(segments.images[assignments == concept])  # ordered by digest, and so at random
            taken = site.sample([segments.examples[image] for image in images], self.sample_size)
            rows = np.flatnonzero((assignments == concept) & np.isin(segments.images, images[: len(taken)]))
            pairs = [
                [card.framing(image), card.framing(filled(image, np.max(masks, axis=0)))]
                for _, image, masks in segments.by_image(rows)
            ]
            coefficients = np.outer([1, -1] * len(pairs), margin(card, self.centres.classes[concept]))
            yield (AttributionTarget(np.concatenate(pairs), coefficients), len(pairs), len(images)) if pairs else None


class OwnPart(Value):
    """A site's own part in each concept's effect, summed over its images that contain the concept."""

    added: Array  # to the concept's effect, by the site's own updates
    changes: Array  # of that effect, by all sites' updates
    examples: Annotated[Array, GROUPS]


@task("WeighOwnEffects")
class WeighOwnEffects(Task[OwnPart]):
    """Scores the site's own contribution. Two numbers and a count per concept leave, and the gradients stay."""

    work: ClassVar[str] = "provenance"
    effects: DifferentiateEffects

    def run(self, site: Site) -> OwnPart:
        own, summed = OwnContribution.load(site.records, site.run), self.effects.run(site)
        added = own.scores(summed.gradients, is_credited=False)
        return OwnPart(added=added, changes=summed.changes, examples=summed.examples)

    def zero(self) -> OwnPart:
        added, changes = np.zeros((2, self.effects.scores))
        return OwnPart(added=added, changes=changes, examples=np.zeros(self.effects.scores, np.int64))

    def cost(self, site: Site) -> Queries:
        return Queries(run=site.run, count=self.effects.scores)


@task("DifferentiateMistakes")
class DifferentiateMistakes(Differentiate):
    """A gradient leaves for each kind of validation mistake: that of the predicted logit less the label's."""

    pairs: list[Pair]  # (label, prediction)

    @property
    def scores(self) -> int:
        return len(self.pairs)

    def samples(self, site: Site) -> Iterator[Sample | None]:
        inputs, examples, cases = _validation(self.model, site)
        (labels, predictions), card = cases.outcomes(), self.model.card
        for label, prediction in self.pairs:
            rows = np.flatnonzero(((labels == label) & (predictions == prediction)).any(axis=1))
            if not (taken := site.sample([examples[row] for row in rows], self.sample_size)):
                yield None
                continue
            score = preference(card, prediction, over=label)
            if card.segments:
                target = self._where_mistaken(site, taken, (label, prediction), score)
            else:
                target = AttributionTarget(inputs[rows[: len(taken)]], np.tile(score, (len(taken), 1)))
            yield target, len(taken), len(rows)

    def _where_mistaken(self, site: Site, examples: list[Example], pair: Pair, score: np.ndarray) -> AttributionTarget:
        """The score over each example's pixels that have this mistake, in the window amid them."""
        from fedcore.models.networks import network_of
        from fedcore.models.segmenting import logits_on_grid, window_on

        card, network, windows, coefficients = self.model.card, network_of(self.model), [], []
        for example in examples:
            outlined = site.data.outlined(example, card.classes, card.resampling)
            image, true = outlined[..., :-1], outlined[..., -1]
            predicted = logits_on_grid(network, image).argmax(dim=0).numpy()
            window, where = window_on(image, (true == pair[0]) & (predicted == pair[1]), card)
            windows.append(window)
            coefficients.append(over_pixels(score, where))
        return AttributionTarget(np.stack(windows), np.stack(coefficients))


@task("CountMistakes")
class CountMistakes(Task[Counts]):
    """Only the confusion matrix of the validation examples leaves the site."""

    work: ClassVar[str] = "provenance"
    model: Classifier

    def run(self, site: Site) -> Counts:
        (_, _, cases), found = _validation(self.model, site), self.zero()
        labels, predictions = cases.outcomes()
        np.add.at(found.counts, (labels, predictions), 1)
        for label in np.unique(labels):  # a band of values may have too few patients, as no class can
            found.counts[label] *= _has_enough_patients(site, cases, label)
        return found

    def zero(self) -> Counts:
        card = self.model.card
        return Counts(counts=np.zeros((len(problem_of(card).outcomes(card.classes).names),) * 2, np.int64))


@task("SpreadPreferences")
class HistogramPreferences(Task[Counts]):
    """A histogram leaves for each class pair: the second's logit less the first's, on the second's examples."""

    work: ClassVar[str] = "provenance"
    model: Classifier
    pairs: list[Pair]

    def run(self, site: Site) -> Counts:
        (_, _, cases), histograms, card = _validation(self.model, site), self.zero(), self.model.card
        for counts, (other, label) in zip(histograms.counts, self.pairs, strict=True):
            if _has_enough_patients(site, cases, label):
                logits = cases.logits[(cases.outcomes()[0] == label).any(axis=1)]
                np.add.at(counts, EDGES.searchsorted(logits @ preference(card, label, other)[card.outputs]), 1)
        return histograms

    def zero(self) -> Counts:
        return Counts(counts=np.zeros((len(self.pairs), len(EDGES) + 1), np.int64))


def _has_enough_patients(site: Site, cases: Cases, outcome: int) -> bool:
    return len(set(cases.patients[(cases.outcomes()[0] == outcome).any(axis=1)])) >= site.least_patients


def _validation(model: Classifier, site: Site) -> tuple[np.ndarray | Rows, list[Example], Cases]:
    """The validation inputs, examples and cases. Provenance concerns one model per run, so the logits are cached."""
    from fedcore.analyses.loader import logits_of
    from fedcore.models.networks import network_of

    card = model.card
    inputs, examples = site.data.labelled("val", card.classes, card.preparation)

    def outputs() -> np.ndarray:
        if card.segments:
            return overlaps_with(network_of(model), site.data, examples, site.progress, is_exact=False)
        return logits_of(network_of(model), site, "val")[0]

    logits = site.remember("validation logits", outputs)
    return inputs, examples, problem_of(card).cases(logits, examples, card.classes)
