"""How much of the task the concepts hold: a classifier that knows only which of them an image has, beside the model."""

from typing import ClassVar

import numpy as np

from fedcore.concepts.centres import Centres
from fedcore.concepts.collection import embedded, segmented_examples
from fedcore.concepts.descent import Descent, Losses, minimise
from fedcore.concepts.kmeans import nearest
from fedcore.concepts.recipe import Recipe
from fedcore.data.manifest import Split
from fedcore.federation.site import Site
from fedcore.federation.steps import Federation
from fedcore.federation.sums import Counts
from fedcore.federation.tasks import Task, task
from fedcore.models.classifier import Classifier
from fedcore.values import Array, Value


def _presence(site: Site, recipe: Recipe, centres: Centres, split: Split) -> tuple[np.ndarray, np.ndarray]:
    """(images, concepts + 1) with a last column of ones, and the labels.

    The label must not show in it. So no segment is filtered, and each goes to the nearest concept of any class.
    """

    def work() -> tuple[np.ndarray, np.ndarray]:
        examples = segmented_examples(site, recipe, split)
        present = np.zeros((len(examples), len(centres) + 1))
        for row, embeddings in zip(present, embedded(site, recipe, examples), strict=True):
            row[[*nearest(embeddings, centres.centroids), -1]] = 1
        return present, np.array([recipe.classes.index(example.label) for example in examples], np.int64)

    return site.remember(f"presence {split} {hash(centres.centroids.tobytes())}", work)


def softmax_loss(present: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    """Summed over images, and its gradient. `weights` is (concepts + 1, classes)."""
    logits, truth = present @ weights, labels[:, None] == np.arange(weights.shape[1])
    logs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return max(0.0, -float(logs[truth].sum())), present.T @ (np.exp(logs) - truth)


@task
class DifferentiatePresence(Task[Losses]):
    """The summed loss of a linear classifier on the concepts' presence, and its gradient, leave."""

    work: ClassVar[str] = "concepts"
    recipe: Recipe
    centres: Centres
    weights: Array  # (1, (concepts + 1) × classes)

    def run(self, site: Site) -> Losses:
        present, labels = _presence(site, self.recipe, self.centres, "train")
        loss, gradient = softmax_loss(present, labels, self.weights.reshape(len(self.centres) + 1, -1))
        return Losses(losses=np.array([loss]), gradients=gradient.reshape(1, -1), examples=np.array([len(labels)]))

    def zero(self) -> Losses:
        return Losses.zero(self.weights)


@task
class ComparePresence(Task[Counts]):
    """For each class, four counts of test images leave: all, right by concepts, right by the model, and agreed."""

    work: ClassVar[str] = "concepts"
    recipe: Recipe
    centres: Centres
    weights: Array  # (concepts + 1, classes)
    model: Classifier

    def run(self, site: Site) -> Counts:
        from fedcore.models.networks import network_of

        (present, labels), found = _presence(site, self.recipe, self.centres, "test"), self.zero()
        card, network, examples = self.model.card, network_of(self.model), segmented_examples(site, self.recipe, "test")
        for example, label, guess in zip(examples, labels, (present @ self.weights).argmax(axis=1), strict=True):
            answer = network.logits(card.framing(site.data.image(example))[None])[0, card.outputs].argmax()
            found.counts[label] += [1, guess == label, answer == label, guess == answer]
        return found

    def zero(self) -> Counts:
        return Counts(counts=np.zeros((len(self.recipe.classes), 4), np.int64))


class Completeness(Value):
    """Counts of segmented test images."""

    images: int
    by_concepts: int  # that are right
    by_model: int
    by_chance: int  # always answering the most common class
    agreed: int

    @property
    def score(self) -> float | None:
        """As in Yeh et al. 2020: the concepts' share of what the model gains over chance."""
        gain = self.by_model - self.by_chance
        return (self.by_concepts - self.by_chance) / gain if gain > 0 else None


async def completeness(fed: Federation, recipe: Recipe, centres: Centres, model: Classifier) -> Completeness | None:
    if not recipe.spec.tested_per_class:
        return None
    fed.announce("Classifying by concepts alone")
    classes = len(recipe.classes)
    start = Descent.from_zero(1, (len(centres) + 1) * classes)
    end = await minimise(
        fed, "presence", start, classes, lambda at: DifferentiatePresence(recipe=recipe, centres=centres, weights=at)
    )
    compare = ComparePresence(recipe=recipe, centres=centres, weights=end.weights.reshape(-1, classes), model=model)
    counts = (await fed.sum("completeness", compare)).counts
    images, by_concepts, by_model, agreed = counts.sum(axis=0).tolist()
    found = Completeness(
        images=images, by_concepts=by_concepts, by_model=by_model, by_chance=counts[:, 0].max(), agreed=agreed
    )
    return found if images else None
