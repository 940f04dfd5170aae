"""Evaluation's tasks: a site runs a model on its own examples, and sends summable statistics of the predictions."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Self

import numpy as np

from fedcore.analyses.evaluation.metrics import ScoreSummary
from fedcore.core.errors import FedcoreError
from fedcore.core.values import Array, IfSet, Value
from fedcore.data.class_names import spelt_as
from fedcore.data.manifest import Example, Split
from fedcore.data.patients import patient_numbers
from fedcore.models.classifier import Classifier, Weights
from fedcore.models.predicting import problem_of
from fedcore.models.tensor_files import weights_digest
from fedcore.problems.base import Metric
from fedcore.problems.decision import ARGMAX
from fedcore.problems.design_effects import Influences, Products
from fedcore.problems.multiclass import Cases, ConfusionStats, Scores
from fedcore.problems.ranking import Bins, histogram
from fedcore.protocol.site import Site, staged
from fedcore.protocol.sums import Bounds, Counts
from fedcore.protocol.tasks import R, Task, task

MAX_CHECKED = 50  # images of each class: enough to tell a right output from a wrong one


@staged("Personal")
class Personal(Value):
    """A site's personalised layers. They stay at the site."""

    weights: Weights


class ModelTask(Task[R]):
    """A task that runs a model over whole splits."""

    work: ClassVar[str] = "evaluate"
    model: Classifier
    has_fixed_features: bool = False
    small_classes: Annotated[list[str] | None, IfSet] = None  # whose withheld examples count too

    def with_small(self, classes: Sequence[str]) -> Self:
        return self.model_copy(update={"small_classes": list(classes)})

    def reads_small_groups(self) -> bool:
        return bool(self.small_classes)

    def _cases(self, site: Site, splits: list[Split]) -> tuple[list[Example], Cases]:
        card = self.model.card
        small = [one for one in withheld(site, splits, card.classes) if one.label in (self.small_classes or ())]
        examples = [one for split in splits for one in site.data.examples(split, classes=card.classes)] + small
        index = {name: label for label, name in enumerate(card.classes)}
        labels = np.array([index[example.label] for example in examples], np.int64)
        logits = _logits(personalised(self.model, site), site, splits, small, self.has_fixed_features)
        return examples, Cases(logits, labels, np.array(patient_numbers(examples), np.int64), card.rule)


@task("Validate")
class Validate(ModelTask[ConfusionStats]):
    """Evaluates the validation split. A confusion matrix and a summed loss leave the site."""

    def run(self, site: Site) -> ConfusionStats:
        _, cases = self._cases(site, ["val"])
        return _metric(self.model, "validation").of(cases.logits, cases.labels)

    def zero(self) -> ConfusionStats:
        return _metric(self.model, "validation").zero(len(self.model.card.classes))


@task("Examine")
class Evaluate(ModelTask[Scores]):
    """Tests the model. A confusion matrix, a summed loss, sums by patient and histograms of scores leave the site."""

    splits: list[Split]

    def cases(self, site: Site) -> tuple[list[Example], Cases]:
        return self._cases(site, self.splits)

    def run(self, site: Site) -> Scores:
        _, cases = self.cases(site)
        scores: Scores = _metric(self.model, "test").of(cases.logits, cases.labels, cases.patients)
        return scores.with_small_bins_rounded(site.least_group)

    def zero(self) -> Scores:
        return _metric(self.model, "test").zero(len(self.model.card.classes))


class Retest(Task[R]):
    """Another sum over the examples of a `test`."""

    work: ClassVar[str] = "evaluate"
    test: Evaluate

    def reads_small_groups(self) -> bool:
        return self.test.reads_small_groups()

    @property
    def classes(self) -> int:
        return len(self.test.model.card.classes)


@task("SummariseScores")
class SummariseScores(Retest[ScoreSummary]):
    """Tests the model for the site's own figures. A confusion matrix, AUROCs and sums leave, and no score's bin."""

    has_reliability: bool = False  # do the bins of the reliability diagram leave too?

    def run(self, site: Site) -> ScoreSummary:
        if not len((cases := self.test.cases(site)[1]).labels):
            return self.zero()
        return self._as_asked(ScoreSummary.of_cases(cases, self.test.run(site)))

    def zero(self) -> ScoreSummary:
        return self._as_asked(ScoreSummary.of(scores := self.test.zero(), scores.ranking()))

    def _as_asked(self, summary: ScoreSummary) -> ScoreSummary:
        return summary if self.has_reliability else summary.model_copy(update={"calibration": np.empty((0, 3))})


@task("CountScores")
class CountScores(Retest[Counts]):
    """A finer histogram of some ranges of the scores leaves."""

    lows: Array
    highs: Array

    def run(self, site: Site) -> Counts:
        _, cases = self.test.cases(site)
        return Counts(counts=histogram(Bins(self.lows, self.highs), cases.scores, cases.is_positive))

    def zero(self) -> Counts:
        return Counts(counts=np.zeros((len(self.lows), 2), np.int64))


@task("SumInfluences")
class SumInfluences(Retest[Products]):
    """Sums of squares over the patients leave, from which the variances of F1 and AUROC follow."""

    influences: Influences

    def run(self, site: Site) -> Products:
        return self.influences.products(self.test.cases(site)[1])

    def zero(self) -> Products:
        return Products.zero(self.classes)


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
            np.add.at(counts[index], problem_of(self.model.deciding(ARGMAX).card).predict(logits).labels, 1)
        return PredictionCounts(counts=counts)

    def zero(self) -> PredictionCounts:
        return PredictionCounts(counts=np.zeros((len(self.model.card.classes), self.model.card.logits), np.int64))


def personalised(model: Classifier, site: Site) -> Classifier:
    """The model with the site's personalised layers, if the hub has named a step in which the site staged some."""
    own = site.state.recall(Personal)
    return model.with_weights(model.weights | own.weights) if own else model


def withheld(site: Site, splits: list[Split], classes: list[str]) -> list[Example]:
    """The examples that the site's policy keeps out of all other tasks, with their labels spelt as in `classes`."""
    small = [example for example in site.data.manifest.withheld if example.split in splits]
    names = spelt_as({example.label for example in small}, classes)
    return [example._replace(label=names[example.label]) for example in small if example.label in names]


def _metric(model: Classifier, name: str) -> Metric[Any]:
    return problem_of(model.card).metrics[name]


def _logits(
    model: Classifier, site: Site, splits: list[Split], more: list[Example], has_fixed_features: bool
) -> np.ndarray:
    """The logits of the splits and of some `more` examples. The latest model's stay in memory, for further sums."""
    from fedcore.analyses.loader import logits_by_example, logits_of
    from fedcore.models.networks import network_of

    which = (weights_digest(model.weights), model.deciding(ARGMAX).card, splits, more, has_fixed_features)
    if site.memory.get("logits", [None])[0] != which:
        network = network_of(model)
        parts = [logits_of(network, site, split, has_fixed_features)[0] for split in splits]
        logits = np.concatenate([*parts, *(row[None] for _, row in logits_by_example(network, site, more))])
        if not np.isfinite(logits).all():
            raise FedcoreError("The model has diverged: its outputs are not finite. Lower train.learningRate.")
        site.memory["logits"] = which, logits
    return site.memory["logits"][1]
