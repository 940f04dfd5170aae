"""Evaluation's tasks: a site runs a model on its own examples, and sends summable statistics of the predictions."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import Annotated, ClassVar, Self

import numpy as np

from fedcore.analyses.evaluation.masks import overlaps_with
from fedcore.analyses.evaluation.metrics import ErrorSummary, ScoreSummary, Summary, summary_of
from fedcore.core.errors import FedcoreError, InputError
from fedcore.core.values import Array, IfSet, Value
from fedcore.data.dataset import Dataset
from fedcore.data.manifest import Example, Progress, Split
from fedcore.data.targets import labels_in
from fedcore.models.classifier import Classifier, Weights
from fedcore.models.predicting import problem_of
from fedcore.models.tensor_files import weights_digest
from fedcore.problems.cases import Cases, ClassCases
from fedcore.problems.decision import ARGMAX
from fedcore.problems.design_effects import Influences, Products
from fedcore.problems.ranking import Bins, histogram
from fedcore.problems.regression import Errors
from fedcore.problems.scores import Scores
from fedcore.problems.segmentation import MaskScores
from fedcore.problems.tallies import Tally, ValidationMetrics
from fedcore.protocol.site import Site, staged
from fedcore.protocol.sums import Bounds, Counts
from fedcore.protocol.tasks import R, Task, task

MAX_CHECKED = 50  # images of each class: enough to tell a right output from a wrong one


@staged("Personal")
class Personal(Value):
    """A site's personalised layers. They stay at the site."""

    weights: Weights


@staged("OwnValidation")
class OwnValidation(Value):
    """A site's own figures in a round, without the classes that its policy withholds."""

    round: int
    metrics: ValidationMetrics | None = None

    def finite(self) -> dict[str, float]:
        written = self.metrics.as_written() if self.metrics else {}
        return {name: value for name, value in written.items() if math.isfinite(value)}


class ModelTask(Task[R]):
    """A task that runs a model over whole splits."""

    work: ClassVar[str] = "evaluate"
    model: Classifier
    has_fixed_features: bool = False
    small_classes: Annotated[list[str] | None, IfSet] = None  # whose withheld examples count too
    noted_round: Annotated[int | None, IfSet] = None  # if set, the site notes its figures as this round's OwnValidation

    def with_small(self, classes: Sequence[str]) -> Self:
        return self.model_copy(update={"small_classes": list(classes)})

    def reads_small_groups(self) -> bool:
        return bool(self.small_classes)

    def _cases(self, site: Site, splits: list[Split], is_exact: bool = True) -> tuple[list[Example], Cases]:
        """The examples and cases. Unless `is_exact`, masks are compared on the model's grid, without distances."""
        card, counted = self.model.card, set(self.small_classes or ())
        small = withheld(site, splits, card.classes) if counted else []
        small = [example for example in small if counted.issuperset(labels_in(example.label, site.data.manifest.task))]
        examples = [one for split in splits for one in site.data.examples(split, classes=card.classes)] + small
        logits = _logits(
            personalised(self.model, site), site, splits, small, self.has_fixed_features, is_exact or not card.segments
        )
        problem, own = problem_of(card), len(examples) - len(small)
        if self.noted_round:
            validation, metrics = problem.metrics["validation"], None
            if own and site.has_enough_patients(examples[:own]):
                metrics = validation.result(validation.of(problem.cases(logits[:own], examples[:own], card.classes)))
            site.state.note(OwnValidation(round=self.noted_round, metrics=metrics))
        return examples, problem.cases(logits, examples, card.classes)


@task("Validate")
class Validate(ModelTask[Tally]):
    """Evaluates the validation split. A summed loss leaves the site, with confusion matrices, errors or Dice."""

    def run(self, site: Site) -> Tally:
        return problem_of(self.model.card).metrics["validation"].of(self._cases(site, ["val"], is_exact=False)[1])

    def zero(self) -> Tally:
        return problem_of(self.model.card).zero("validation", self.model.card.classes)


@task("Examine")
class Evaluate(ModelTask[Scores | Errors | MaskScores]):
    """Tests the model. What validation sends leaves, with sums by patient and histograms of scores or of values."""

    splits: list[Split]

    def cases(self, site: Site) -> tuple[list[Example], Cases]:
        return self._cases(site, self.splits)

    def class_cases(self, site: Site) -> ClassCases:
        if not isinstance(cases := self.cases(site)[1], ClassCases):
            raise FedcoreError("A model of a number or a mask has no scores for classes.")
        return cases

    def run(self, site: Site) -> Scores | Errors | MaskScores:
        found = problem_of(self.model.card).metrics["test"].of(self.cases(site)[1])
        return found.with_small_bins_rounded(site.least_group) if isinstance(found, Scores) else found

    def zero(self) -> Scores | Errors | MaskScores:
        return problem_of(self.model.card).zero("test", self.model.card.classes)


class Retest(Task[R]):
    """A task that computes a further statistic of the examples and predictions of its `test`."""

    work: ClassVar[str] = "evaluate"
    test: Evaluate

    def reads_small_groups(self) -> bool:
        return self.test.reads_small_groups()

    @property
    def classes(self) -> int:
        return len(self.test.model.card.classes)


@task("SummariseScores")
class SummariseScores(Retest[Summary]):
    """Tests the model for the site's own figures. Counts, AUROCs or mean errors leave, and no histogram of scores."""

    has_reliability: bool = False  # whether the bins of the reliability diagram leave too

    def run(self, site: Site) -> Summary:
        if not len((cases := self.test.cases(site)[1]).labels):
            return self.zero()
        return self._as_asked(summary_of(self.test.run(site), cases))

    def zero(self) -> Summary:
        if isinstance(zero := self.test.zero(), MaskScores):
            return zero
        return self._as_asked(
            ErrorSummary.of(zero) if isinstance(zero, Errors) else ScoreSummary.of(zero, zero.ranking())
        )

    def _as_asked(self, summary: Summary) -> Summary:
        if self.has_reliability or not isinstance(summary, ScoreSummary):
            return summary
        return summary.model_copy(update={"calibration": np.empty((0, 3))})


@task("CountScores")
class CountScores(Retest[Counts]):
    """A finer histogram of some ranges of the scores leaves."""

    lows: Array
    highs: Array

    def run(self, site: Site) -> Counts:
        cases = self.test.class_cases(site)
        return Counts(counts=histogram(Bins(self.lows, self.highs), cases.scores, cases.is_positive))

    def zero(self) -> Counts:
        return Counts(counts=np.zeros((len(self.lows), 2), np.int64))


@task("SumInfluences")
class SumInfluences(Retest[Products]):
    """Sums of squares over the patients leave, from which the variances of F1 and AUROC follow."""

    influences: Influences

    def run(self, site: Site) -> Products:
        return self.influences.products(self.test.class_cases(site))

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
    return site.data.relabelled((one for one in site.data.manifest.withheld if one.split in splits), classes)


def cases_of(model: Classifier, data: Dataset, examples: list[Example], progress: Progress) -> Cases:
    """Runs a model over any examples. Nothing is cached."""
    from fedcore.models.networks import network_of

    card, network, parts = model.card, network_of(model), list[np.ndarray]()
    if card.segments:
        overlaps = overlaps_with(network, data, examples, progress, is_exact=True)
        return problem_of(card).cases(overlaps, examples, card.classes)
    prepared = (data.prepared(example, card.preparation) for example in examples)
    while batch := list(islice(prepared, network.batch_size)):
        progress(len(parts) * network.batch_size, len(examples))
        parts.append(network.logits(np.stack(batch))[:, card.outputs])
    if not np.isfinite(logits := np.concatenate(parts)).all():
        raise InputError("The model's outputs on this data are not finite, so it has no figures.")
    return problem_of(card).cases(logits, examples, card.classes)


def _logits(
    model: Classifier, site: Site, splits: list[Split], more: list[Example], has_fixed_features: bool, is_exact: bool
) -> np.ndarray:
    """The logits or overlaps of the splits and of `more` examples. The latest stay in memory, for further sums."""
    from fedcore.analyses.loader import logits_by_example, logits_of
    from fedcore.models.networks import network_of

    which = (weights_digest(model.weights), model.deciding(ARGMAX).card, splits, more, has_fixed_features, is_exact)
    if site.memory.get("logits", [None])[0] == which:
        return site.memory["logits"][1]
    network = network_of(model)
    if model.card.segments:
        examples = [one for split in splits for one in site.data.examples(split, classes=model.card.classes)] + more
        logits = overlaps_with(network, site.data, examples, site.progress, is_exact)
    else:
        parts = [logits_of(network, site, split, has_fixed_features)[0] for split in splits]
        logits = np.concatenate([*parts, *(row[None] for _, row in logits_by_example(network, site, more))])
        if not np.isfinite(logits).all():
            raise FedcoreError("The model has diverged: its outputs are not finite. Lower train.learningRate.")
    site.memory["logits"] = which, logits
    return logits
