"""What a site does for evaluation: it runs a model on its own examples, and counts the outcomes."""

from typing import Annotated, ClassVar

import numpy as np

from fedcore.core.errors import FedcoreError
from fedcore.core.values import Array, Value
from fedcore.data.manifest import Split
from fedcore.models.classifier import Classifier, Weights
from fedcore.problems.multiclass import ConfusionStats, Scores
from fedcore.protocol.site import Site, staged
from fedcore.protocol.sums import Bounds
from fedcore.protocol.tasks import Task, task

MAX_CHECKED = 50  # images of each class: enough to tell a right output from a wrong one


@staged("Personal")
class Personal(Value):
    weights: Weights


@task("Validate")
class Validate(Task[ConfusionStats]):
    """A confusion matrix and a summed loss leave."""

    work: ClassVar[str] = "evaluate"
    model: Classifier
    has_fixed_features: bool

    def run(self, site: Site) -> ConfusionStats:
        return ConfusionStats.of(*_answers(self.model, site, "val", self.has_fixed_features))

    def zero(self) -> ConfusionStats:
        return ConfusionStats.zero(len(self.model.card.classes))


@task("Examine")
class Evaluate(Task[Scores]):
    """A confusion matrix, a summed loss and histograms of the model's scores leave."""

    work: ClassVar[str] = "evaluate"
    model: Classifier
    splits: list[Split]

    def run(self, site: Site) -> Scores:
        logits, labels = zip(*(_answers(self.model, site, split) for split in self.splits), strict=True)
        return Scores.of(np.concatenate(logits), np.concatenate(labels))

    def zero(self) -> Scores:
        return Scores.zero(len(self.model.card.classes))


class Answers(Value):
    counts: Annotated[Array, Bounds(0, MAX_CHECKED)]  # (classes, all of the model's outputs)


@task("CountAnswers")
class CountAnswers(Task[Answers]):
    """For a sample of each class, how often each output comes first. Only those counts leave."""

    work: ClassVar[str] = "evaluate"
    model: Classifier

    def run(self, site: Site) -> Answers:
        from fedcore.models.networks import network_of

        card, network, counts = self.model.card, network_of(self.model), self.zero().counts
        for index, name in enumerate(card.classes):
            site.progress(index, len(card.classes))
            sample = site.data.examples("train", "val", classes=[name])[:MAX_CHECKED]
            if not site.has_enough_patients(sample):
                continue
            logits = network.logits(np.array([site.data.prepared(example, card.preparation) for example in sample]))
            np.add.at(counts[index], logits.argmax(axis=1), 1)
        return Answers(counts=counts)

    def zero(self) -> Answers:
        return Answers(counts=np.zeros((len(self.model.card.classes), self.model.card.logits), np.int64))


def personalised(model: Classifier, site: Site) -> Classifier:
    """With the site's own layers, if the hub has named a step in which it staged some."""
    own = site.state.recall(Personal)
    return model.with_weights(model.weights | own.weights) if own else model


def _answers(
    model: Classifier, site: Site, split: Split, has_fixed_features: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    from fedcore.analyses.loader import logits_of
    from fedcore.models.networks import network_of

    logits, labels = logits_of(network_of(personalised(model, site)), site, split, has_fixed_features)
    if not np.isfinite(logits).all():
        raise FedcoreError("The model has diverged: its outputs are not finite. Lower train.learningRate.")
    return logits, labels
