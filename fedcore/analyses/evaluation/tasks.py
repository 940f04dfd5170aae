"""Evaluation's tasks: a site runs a model on its own examples, and sends summable statistics of the predictions."""

from typing import Annotated, Any, ClassVar

import numpy as np

from fedcore.analyses.evaluation.intervals import ScoreSummary
from fedcore.core.errors import FedcoreError
from fedcore.core.values import Array, Value
from fedcore.data.manifest import Split
from fedcore.models.classifier import Classifier, Weights
from fedcore.models.predicting import problem_of
from fedcore.problems.base import Metric
from fedcore.problems.multiclass import ConfusionStats, Scores
from fedcore.protocol.site import Site, staged
from fedcore.protocol.sums import Bounds
from fedcore.protocol.tasks import Task, task

MAX_CHECKED = 50  # images of each class: enough to tell a right output from a wrong one


@staged("Personal")
class Personal(Value):
    """A site's personalised layers. They stay at the site."""

    weights: Weights


@task("Validate")
class Validate(Task[ConfusionStats]):
    """Evaluates the validation split. A confusion matrix and a summed loss leave the site."""

    work: ClassVar[str] = "evaluate"
    model: Classifier
    has_fixed_features: bool

    def run(self, site: Site) -> ConfusionStats:
        logits, labels = _logits_and_labels(self.model, site, "val", self.has_fixed_features)
        return _metric(self.model, "validation").of(logits, labels)

    def zero(self) -> ConfusionStats:
        return _metric(self.model, "validation").zero(len(self.model.card.classes))


@task("Examine")
class Evaluate(Task[Scores]):
    """Tests the model. A confusion matrix, a summed loss and histograms of its scores leave the site."""

    work: ClassVar[str] = "evaluate"
    model: Classifier
    splits: list[Split]

    def run(self, site: Site) -> Scores:
        logits, labels = zip(*(_logits_and_labels(self.model, site, split) for split in self.splits), strict=True)
        scores: Scores = _metric(self.model, "test").of(np.concatenate(logits), np.concatenate(labels))
        return scores.with_small_bins_rounded(site.least_group)

    def zero(self) -> Scores:
        return _metric(self.model, "test").zero(len(self.model.card.classes))


@task("SummariseScores")
class SummariseScores(Task[ScoreSummary]):
    """Tests the model for the site's own figures. A confusion matrix, AUROCs and sums leave, and no histogram."""

    work: ClassVar[str] = "evaluate"
    test: Evaluate

    def run(self, site: Site) -> ScoreSummary:
        return ScoreSummary.of(self.test.run(site))

    def zero(self) -> ScoreSummary:
        return ScoreSummary.of(self.test.zero())


class PredictionCounts(Value):
    counts: Annotated[Array, Bounds(0, MAX_CHECKED)]  # (classes, all of the model's outputs)


@task("CountAnswers")
class CountPredictions(Task[PredictionCounts]):
    """Counts how often each output is predicted for a sample of each class. Only those counts leave the site."""

    work: ClassVar[str] = "evaluate"
    model: Classifier

    def run(self, site: Site) -> PredictionCounts:
        from fedcore.models.networks import network_of

        card, network, counts = self.model.card, network_of(self.model), self.zero().counts
        for index, name in enumerate(card.classes):
            site.progress(index, len(card.classes))
            sample = site.data.examples("train", "val", classes=[name])[:MAX_CHECKED]
            if not site.has_enough_patients(sample):
                continue
            logits = network.logits(np.array([site.data.prepared(example, card.preparation) for example in sample]))
            np.add.at(counts[index], problem_of(card).predict(logits).labels, 1)
        return PredictionCounts(counts=counts)

    def zero(self) -> PredictionCounts:
        return PredictionCounts(counts=np.zeros((len(self.model.card.classes), self.model.card.logits), np.int64))


def personalised(model: Classifier, site: Site) -> Classifier:
    """The model with the site's personalised layers, if the hub has named a step in which the site staged some."""
    own = site.state.recall(Personal)
    return model.with_weights(model.weights | own.weights) if own else model


def _metric(model: Classifier, name: str) -> Metric[Any]:
    return problem_of(model.card).metrics[name]


def _logits_and_labels(
    model: Classifier, site: Site, split: Split, has_fixed_features: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    from fedcore.analyses.loader import logits_of
    from fedcore.models.networks import network_of

    logits, labels = logits_of(network_of(personalised(model, site)), site, split, has_fixed_features)
    if not np.isfinite(logits).all():
        raise FedcoreError("The model has diverged: its outputs are not finite. Lower train.learningRate.")
    return logits, labels
