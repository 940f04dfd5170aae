"""Concept completeness: the accuracy of a classifier that sees only which concepts are present, against the model's."""

from itertools import chain
from typing import ClassVar

import numpy as np

from fedcore.analyses.concepts.kmeans import Centres, nearest
from fedcore.analyses.concepts.lbfgs import LbfgsState, Losses, minimise
from fedcore.analyses.concepts.microaggregation import group_means
from fedcore.analyses.concepts.recipe import Recipe
from fedcore.analyses.concepts.segmentation.collection import embedded, image_groups, sampled_batches
from fedcore.core.values import Array, Value
from fedcore.data.manifest import Example
from fedcore.models.classifier import Classifier
from fedcore.models.predicting import problem_of
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site
from fedcore.protocol.sums import Counts
from fedcore.protocol.tasks import Task, task


def _presence(site: Site, recipe: Recipe, centres: Centres, examples: list[Example]) -> tuple[np.ndarray, np.ndarray]:
    """The concept-presence features (images, concepts + 1), whose last column is ones, and the labels.

    The label must not leak into the features. So no segment is filtered, and each is assigned to the nearest concept of
    any class.
    """
    present = np.zeros((len(examples), len(centres) + 1))
    for row, embeddings in zip(present, embedded(site, recipe, examples), strict=True):
        row[[*nearest(embeddings, centres.centroids), -1]] = 1
    return present, np.array([recipe.classes.index(example.label) for example in examples], np.int64)


def _grouped_presence(site: Site, recipe: Recipe, centres: Centres) -> tuple[np.ndarray, np.ndarray]:
    """The training features and labels, with each image's features replaced by its group's mean.

    Otherwise the gradients of many rounds could reveal which concepts one image has.
    """
    batches = sampled_batches(site, recipe, recipe.splits[0])
    present, labels = _presence(site, recipe, centres, list(chain.from_iterable(batches)))
    return group_means(present, image_groups(site, batches)), labels


def softmax_loss(present: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    """The cross-entropy summed over images, and its gradient. `weights` is (concepts + 1, classes)."""
    logits, one_hot = present @ weights, labels[:, None] == np.arange(weights.shape[1])
    log_probabilities = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return max(0.0, -float(log_probabilities[one_hot].sum())), present.T @ (np.exp(log_probabilities) - one_hot)


@task("DifferentiatePresence")
class DifferentiatePresence(Task[Losses]):
    """Evaluates a linear classifier on concept presence. Only its summed loss, gradient and count leave the site."""

    work: ClassVar[str] = "concepts"
    recipe: Recipe
    centres: Centres
    weights: Array  # (1, (concepts + 1) × classes)

    def run(self, site: Site) -> Losses:
        key = f"presence {hash(self.centres.centroids.tobytes())}"
        present, labels = site.remember(key, lambda: _grouped_presence(site, self.recipe, self.centres))
        loss, gradient = softmax_loss(present, labels, self.weights.reshape(len(self.centres) + 1, -1))
        return Losses(losses=np.array([loss]), gradients=gradient.reshape(1, -1), examples=np.array([len(labels)]))

    def zero(self) -> Losses:
        return Losses.zero(self.weights)


@task("ComparePresence")
class ComparePresence(Task[Counts]):
    """Tests that classifier against the model. Four counts of test images leave the site for each class.

    They are all images, those that the classifier gets right, those that the model gets right, and those on which the
    two agree.
    """

    work: ClassVar[str] = "concepts"
    recipe: Recipe
    centres: Centres
    weights: Array  # (concepts + 1, classes)
    model: Classifier

    def run(self, site: Site) -> Counts:
        from fedcore.models.networks import network_of

        by_class = site.data.by_class(self.recipe.classes, "test")
        examples = [e for own in by_class for e in site.sample(own, self.recipe.spec.tested_per_class)]
        present, labels = _presence(site, self.recipe, self.centres, examples)
        card, network, found = self.model.card, network_of(self.model), self.zero()
        for example, label, by_concepts in zip(examples, labels, (present @ self.weights).argmax(axis=1), strict=True):
            logits = network.logits(site.data.prepared(example, card.framing)[None])[:, card.outputs]
            [by_model] = problem_of(card).predict(logits).labels
            found.counts[label] += [1, by_concepts == label, by_model == label, by_concepts == by_model]
        return found

    def zero(self) -> Counts:
        return Counts(counts=np.zeros((len(self.recipe.classes), 4), np.int64))


class Completeness(Value):
    """Counts of segmented test images."""

    images: int
    by_concepts: int  # classified correctly from concepts alone
    by_model: int
    by_chance: int  # by always predicting the most common class
    agreed: int

    @property
    def score(self) -> float | None:
        """The completeness score of Yeh et al. 2020: the concepts' share of what the model gains over chance."""
        gain = self.by_model - self.by_chance
        return (self.by_concepts - self.by_chance) / gain if gain > 0 else None


async def completeness(fed: Federation, recipe: Recipe, centres: Centres, model: Classifier) -> Completeness | None:
    """Trains and tests the classifier on concept presence. It needs a task in which each example has one class."""
    if not (recipe.spec.tested_per_class and model.card.has_one_class):
        return None
    fed.announce("Classifying by concepts alone")
    classes = len(recipe.classes)
    start = LbfgsState.from_zero(1, (len(centres) + 1) * classes)
    end = await minimise(
        fed, "presence", start, classes, lambda at: DifferentiatePresence(recipe=recipe, centres=centres, weights=at)
    )
    compare = ComparePresence(recipe=recipe, centres=centres, weights=end.weights.reshape(-1, classes), model=model)
    counts = (await fed.sum("completeness", compare)).counts
    images, by_concepts, by_model, agreed = counts.sum(axis=0).tolist()
    if not images:
        return None
    by_chance = counts[:, 0].max()
    return Completeness(images=images, by_concepts=by_concepts, by_model=by_model, by_chance=by_chance, agreed=agreed)
