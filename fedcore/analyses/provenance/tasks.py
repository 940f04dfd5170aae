"""What a site does for provenance: gradients along the run's line, and counts of the model's mistakes."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Annotated, ClassVar

import numpy as np

from fedcore.analyses.concepts.kmeans import Centres
from fedcore.analyses.concepts.recipe import Recipe
from fedcore.analyses.concepts.segmentation.collection import collection_of
from fedcore.analyses.concepts.segmentation.masks import filled
from fedcore.analyses.provenance.questions import Question, margin, preference
from fedcore.core.values import Array, Value
from fedcore.models.classifier import Classifier
from fedcore.models.contributions import Layout, OwnAccount
from fedcore.protocol.site import Site
from fedcore.protocol.sums import GROUPS, Counts
from fedcore.protocol.tasks import Queries, Task, task
from fedcore.spec.privacy import Consent

EDGES = np.sinh(np.linspace(-4, 4, 63))  # in logits
Pair = tuple[int, int]  # of classes
Sample = tuple[Question, int, int]  # a question, on how many examples it is put, and for how many they stand


class Slopes(Value):
    """For each of a task's scores, summed over the site's examples that have it."""

    gradients: Array  # (scores, layout.size), each averaged along the line from the first weights to the model's
    changes: Array
    examples: Annotated[Array, GROUPS]


class Differentiate(Task[Slopes]):
    """A gradient for each score leaves. It tells about as much of its few examples as a step of training on them."""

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
        """Masks do not help: a secure sum of gradients on a handful of examples still picks those examples out."""
        return "gradients"

    def run(self, site: Site) -> Slopes:
        from fedcore.analyses.provenance.integrated_gradients import Line, Tolerance

        line, slopes = Line(self.model, self.first, self.layout), self.zero()
        for index, sample in enumerate(self.samples(site)):
            if sample:
                question, taken, held = sample
                tolerance = Tolerance(share=0.05, logits=0.05 * taken, most_steps=32)  # finer than so small a sample
                gradient, change = line.slope(question, tolerance, partial(site.progress, index, self.scores))
                slopes.gradients[index], slopes.changes[index] = gradient * (held / taken), change * (held / taken)
                slopes.examples[index] = held
        return slopes

    def zero(self) -> Slopes:
        gradients = np.zeros((self.scores, self.layout.size), np.float32)
        return Slopes(gradients=gradients, changes=np.zeros(self.scores), examples=np.zeros(self.scores, np.int64))


@task("DifferentiateEffects")
class DifferentiateEffects(Differentiate):
    """The scores are concepts' effects: how far the class's margin falls when their segments are filled in."""

    recipe: Recipe
    centres: Centres
    concepts: list[int]

    @property
    def scores(self) -> int:
        return len(self.concepts)

    def samples(self, site: Site) -> Iterator[Sample | None]:
        card, segments = self.model.card, collection_of(site, self.recipe)
        owners = segments.owners(self.centres)
        for concept in self.concepts:
            images = np.unique(segments.images[owners == concept])  # in the order of their digests, and so at random
            taken = site.sample([segments.examples[image] for image in images], self.sample_size)
            rows = np.flatnonzero((owners == concept) & np.isin(segments.images, images[: len(taken)]))
            pairs = [
                [card.framing(image), card.framing(filled(image, np.max(masks, axis=0)))]
                for _, image, masks in segments.by_image(rows)
            ]
            factors = np.outer([1, -1] * len(pairs), margin(card, self.centres.classes[concept]))
            yield (Question(np.concatenate(pairs), factors), len(pairs), len(images)) if pairs else None


class OwnPart(Value):
    """For each concept, summed over the site's images that have it."""

    added: Array  # to the concept's effect, by the site's own updates
    changes: Array  # of that effect, by all sites' updates
    examples: Annotated[Array, GROUPS]


@task("WeighOwnEffects")
class WeighOwnEffects(Task[OwnPart]):
    """Two numbers and a count leave for each concept. The site takes the gradients, and keeps them to itself."""

    work: ClassVar[str] = "provenance"
    effects: DifferentiateEffects

    def run(self, site: Site) -> OwnPart:
        account, slopes = OwnAccount.load(site.records, site.run), self.effects.run(site)
        added = account.scores(slopes.gradients, is_credited=False)
        return OwnPart(added=added, changes=slopes.changes, examples=slopes.examples)

    def zero(self) -> OwnPart:
        added, changes = np.zeros((2, self.effects.scores))
        return OwnPart(added=added, changes=changes, examples=np.zeros(self.effects.scores, np.int64))

    def cost(self, site: Site) -> Queries:
        return Queries(run=site.run, count=self.effects.scores)


@task("DifferentiateMistakes")
class DifferentiateMistakes(Differentiate):
    """The scores are how far the model prefers its answer to the label, where it mistakes a validation example so."""

    pairs: list[Pair]  # a label and an answer

    @property
    def scores(self) -> int:
        return len(self.pairs)

    def samples(self, site: Site) -> Iterator[Sample | None]:
        inputs, labels, logits = _validation(self.model, site)
        examples = site.data.examples("val", classes=self.model.card.classes)
        for label, answer in self.pairs:
            rows = np.flatnonzero((labels == label) & (logits.argmax(axis=1) == answer))
            taken = inputs[rows[: len(site.sample([examples[row] for row in rows], self.sample_size))]]
            factors = np.tile(preference(self.model.card, answer, over=label), (len(taken), 1))
            yield (Question(taken, factors), len(taken), len(rows)) if len(taken) else None


@task("CountMistakes")
class CountMistakes(Task[Counts]):
    """The confusion matrix of the validation examples leaves."""

    work: ClassVar[str] = "provenance"
    model: Classifier

    def run(self, site: Site) -> Counts:
        (_, labels, logits), confusion = _validation(self.model, site), self.zero()
        np.add.at(confusion.counts, (labels, logits.argmax(axis=1)), 1)
        return confusion

    def zero(self) -> Counts:
        return Counts(counts=np.zeros((len(self.model.card.classes),) * 2, np.int64))


@task("SpreadPreferences")
class SpreadPreferences(Task[Counts]):
    """For each pair a histogram leaves: on examples of its second class, how far the model prefers it to the first."""

    work: ClassVar[str] = "provenance"
    model: Classifier
    pairs: list[Pair]

    def run(self, site: Site) -> Counts:
        (_, labels, logits), spread = _validation(self.model, site), self.zero()
        for counts, (other, label) in zip(spread.counts, self.pairs, strict=True):
            np.add.at(counts, EDGES.searchsorted((logits[:, label] - logits[:, other])[labels == label]), 1)
        return spread

    def zero(self) -> Counts:
        return Counts(counts=np.zeros((len(self.pairs), len(EDGES) + 1), np.int64))


def _validation(model: Classifier, site: Site) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Inputs, labels and logits. Provenance asks about one model in a run, so they are worked out once."""
    from fedcore.models.networks import network_of

    card = model.card
    inputs, labels = site.data.labelled("val", card.classes, card.preparation)
    return inputs, labels, site.remember("validation logits", lambda: network_of(model).logits(inputs)[:, card.outputs])
