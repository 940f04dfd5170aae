"""A classifier's test metrics, from the sites' summed statistics or from one site's own predictions."""

from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from fedcore.analyses.evaluation.intervals import Estimate, auroc, f1_intervals, proportion, small_sample_factor
from fedcore.core.values import Array, IfSet, Value
from fedcore.problems.design_effects import Influences, Products
from fedcore.problems.multiclass import RATES, Cases, ConfusionStats, Proportions, Scores
from fedcore.problems.patients import Moments
from fedcore.problems.ranking import Ranking, average_precision, curve
from fedcore.protocol.sums import Bounds

MAX_CURVES = 30  # classes


class ClassMetrics(Value):
    """One-vs-rest metrics of a class. A metric is None if there are no examples to compute it from."""

    images: int
    sensitivity: Estimate | None
    specificity: Estimate | None
    auroc: Estimate | None
    ppv: Annotated[Estimate | None, IfSet] = None
    npv: Annotated[Estimate | None, IfSet] = None
    average_precision: Annotated[float | None, IfSet] = None
    curve: Annotated[list[tuple[int, int]] | None, IfSet] = None  # false and true positives, as the threshold falls


class SetMetrics(NamedTuple):
    """How the conformal prediction sets did."""

    coverage: Estimate
    mean_size: float
    empty: float  # the share of sets with no class
    single: float  # and with one


class Metrics(Value):
    accuracy: float
    macro_f1: float | None  # None if a class is left out
    weighted_f1: float
    loss: float
    images: int
    intervals: dict[str, tuple[float, float]]  # of accuracy, macro_f1 and weighted_f1
    classes: list[ClassMetrics]
    cells: list[tuple[int, int, int]]  # of the confusion matrix, if not empty: true class, predicted class, count
    calibration_error: float
    brier: float
    reliability: list[tuple[int, float, float]]  # for each bin with images: how many, their accuracy and confidence
    patients: int | None = None  # None in the results of fedcore 0.1.0
    positive: int | None = None  # of two classes
    sets: SetMetrics | None = None
    left_out: str | None = None  # why some examples are not in these figures
    doubts: list[str] = Field(default_factory=list)  # sentences on figures that are less exact than they should be

    @property
    def confusion(self) -> list[list[int]]:
        """The whole matrix. Its rows are the true classes."""
        matrix = [[0] * len(self.classes) for _ in self.classes]
        for true, predicted, count in self.cells:
            matrix[true][predicted] = count
        return matrix

    def leaving_out(self, why: str | None) -> Self:
        """Without its macro figures, if there is a reason: a mean over some of the classes would flatter the model."""
        intervals = {name: interval for name, interval in self.intervals.items() if name != "macro_f1"}
        return self.model_copy(update={"left_out": why, "macro_f1": None, "intervals": intervals}) if why else self

    @model_validator(mode="before")
    @classmethod
    def _from_dense_matrix(cls, given: Any) -> Any:
        """fedcore 0.1.0 stored every cell, as `confusion`."""
        if not (isinstance(given, dict) and "confusion" in given):
            return given
        rest = {name: part for name, part in given.items() if name != "confusion"}
        return rest | {"cells": _cells_of(np.array(given["confusion"], np.int64))}


class ScoreSummary(Value):
    """What the metrics need of `Scores`, without the histograms, which can show whether an image is among them."""

    tally: ConfusionStats
    proportions: Proportions
    areas: Annotated[Array, Bounds(0, 1)]  # (classes, an AUROC's Estimate and the average precision), or 0 for none
    f1_effects: Annotated[Array, Bounds(low=0)]  # the design effects of macro and weighted F1
    calibration: Annotated[Array, Bounds(low=0)]  # as in `Scores`, or with no bins
    calibration_gap: Annotated[float, Bounds(low=0)]  # between correct predictions and confidence, summed over bins
    squared_error: Annotated[float, Bounds(low=0)]

    @classmethod
    def of(cls, scores: Scores, ranking: Ranking, products: Products | None = None) -> Self:
        """Without `products`, each example is a patient of its own."""
        classes, everyone = len(scores.tally.confusion), Moments(*scores.proportions.accuracy)
        effects, areas = products.auroc_effects() if products else None, np.zeros((classes, 4))
        for label in range(classes):
            counts = ranking.of_class(label).counts
            patients = min(Moments(*side).patients for side in scores.proportions.rates[label, :2])
            effect = 1 if effects is None else effects[label] * small_sample_factor(patients)
            if area := auroc(counts, effect, patients):
                areas[label] = *area, average_precision(counts)
        return cls(
            tally=scores.tally,
            proportions=scores.proportions,
            areas=areas.clip(0, 1),
            f1_effects=products.f1_effects() * small_sample_factor(everyone.patients) if products else np.ones(2),
            calibration=scores.calibration,
            calibration_gap=np.abs(scores.calibration[:, 1] - scores.calibration[:, 2]).sum(),
            squared_error=scores.squared_error,
        )

    @classmethod
    def of_cases(cls, cases: Cases, scores: Scores) -> Self:
        """The summary of predictions that are all at hand, and of their `scores`."""
        ranking = Ranking.exact(cases.scores, cases.is_positive)
        influences = Influences.of(scores.tally.confusion, ranking) if has_repeats(scores) else None
        return cls.of(scores, ranking, influences.products(cases) if influences else None)


def has_repeats(scores: Scores) -> bool:
    """Whether some patient has several examples."""
    everyone = Moments(*scores.proportions.accuracy)
    return bool(everyone.patients < everyone.trials)


def metrics_of(summary: ScoreSummary, positive: int | None = None, ranking: Ranking | None = None) -> Metrics:
    """The test metrics of at least one example. With the `ranking`, they have curves."""
    confusion, proportions = summary.tally.confusion, summary.proportions
    images, everyone, plain = int(confusion.sum()), Moments(*proportions.accuracy), summary.tally.metrics()
    accuracy, patients = proportion(everyone) or Estimate(0, 0, 1), proportions.rates[:, 0, -1]
    coverage, (empty, single, members) = proportion(Moments(*proportions.coverage)), proportions.set_sizes / images
    shown = ranking if len(confusion) <= MAX_CURVES else None
    return Metrics(
        **plain.model_dump(exclude={"auroc"}),
        images=images,
        patients=everyone.patients,
        positive=positive,
        intervals={"accuracy": accuracy[1:], **f1_intervals(confusion, summary.f1_effects, patients)},
        classes=[_of_class(summary, label, images, shown) for label in range(len(confusion))],
        cells=_cells_of(confusion),
        calibration_error=summary.calibration_gap / images,
        brier=summary.squared_error / images / (2 if len(confusion) == 2 else 1),  # as scikit-learn scales it
        reliability=[(int(count), hits / count, total / count) for count, hits, total in summary.calibration if count],
        sets=SetMetrics(coverage, members, empty, single) if coverage else None,
    )


def metrics_of_cases(cases: Cases, positive: int | None = None) -> Metrics:
    summary = ScoreSummary.of_cases(cases, Scores.of(cases.logits, cases.labels, cases.patients, cases.decision))
    return metrics_of(summary, positive, Ranking.exact(cases.scores, cases.is_positive))


def _of_class(summary: ScoreSummary, label: int, of_all: int, ranking: Ranking | None) -> ClassMetrics:
    images, (*area, precision) = summary.tally.confusion[label].sum(), summary.areas[label]
    rates = zip(RATES, summary.proportions.rates[label], strict=True)
    has_both_sides, counts = 0 < images < of_all, ranking.of_class(label).counts if ranking else np.zeros((0, 2))
    return ClassMetrics(
        images=images,
        **{name: proportion(Moments(*moments)) for name, moments in rates},
        auroc=Estimate(*area) if has_both_sides else None,
        average_precision=precision if has_both_sides else None,
        curve=curve(counts) if counts.any(axis=0).all() else None,
    )


def _cells_of(confusion: np.ndarray) -> list[tuple[int, int, int]]:
    rows, columns = confusion.nonzero()
    return list(zip(rows.tolist(), columns.tolist(), confusion[rows, columns].tolist(), strict=True))
