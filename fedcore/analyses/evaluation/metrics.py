"""A model's test metrics, from the sites' summed statistics or from one site's own predictions."""

from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from fedcore.analyses.evaluation.error_figures import OF_GRADES, OF_VALUES, ErrorFigures, ErrorSummary
from fedcore.analyses.evaluation.intervals import (
    Estimate,
    auroc,
    f1_intervals,
    mean_auroc,
    proportion,
    small_sample_factor,
)
from fedcore.analyses.evaluation.masks import StructureMetrics, figures_of_masks
from fedcore.core.values import Array, IfSet, Value
from fedcore.problems.cases import RATES, Cases, ClassCases
from fedcore.problems.decision import Decision
from fedcore.problems.design_effects import Influences, Products
from fedcore.problems.patients import Moments
from fedcore.problems.ranking import Ranking, average_precision, curve
from fedcore.problems.regression import GRID_EDGES, Errors, ValueCases
from fedcore.problems.scores import Proportions, Scores
from fedcore.problems.segmentation import MaskCases, MaskScores
from fedcore.problems.tallies import ConfusionStats, LabelStats
from fedcore.problems.value_scale import ValueScale
from fedcore.protocol.sums import Bounds
from fedcore.spec.dataset import ProblemName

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
    """How the conformal prediction sets did. For a number they are intervals, and their size is their width."""

    coverage: Estimate
    mean_size: float
    empty: float = 0  # the share of sets with no class
    single: float = 0  # and with one


class Grid(NamedTuple):
    """The examples by their true value, in rows, and their predicted one. The outer cells are open."""

    edges: list[float]
    counts: list[list[int]]


class Metrics(Value):
    """A model's test metrics. A regression or a segmentation has `errors` in place of the figures of classes."""

    task: ProblemName = "multiclass"
    images: int
    patients: int | None = None  # None in the results of fedcore 0.1.0
    loss: float
    intervals: dict[str, tuple[float, float]]  # for accuracy, F1, mean AUROC and `errors`, where they have one
    accuracy: float | None = None
    macro_f1: float | None = None  # None if a class is left out
    weighted_f1: float | None = None
    classes: list[ClassMetrics] = Field(default_factory=list)
    # The confusion matrix's cells that are not empty: the true class, the predicted class and the count.
    cells: list[tuple[int, int, int]] = Field(default_factory=list)
    calibration_error: float | None = None
    brier: float | None = None
    # For each bin of probabilities that has any: how many, the share that came true, and their mean.
    reliability: list[tuple[int, float, float]] = Field(default_factory=list)
    positive: int | None = None  # of two classes
    errors: dict[str, float | None] = Field(default_factory=dict)  # of numbers, grades or masks
    structures: list[StructureMetrics] = Field(default_factory=list)
    distance_unit: str | None = None
    grid: Grid | None = None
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
        """Records why examples are missing, and drops the means over classes, which would then flatter the model."""
        intervals = {name: interval for name, interval in self.intervals.items() if name not in ("macro_f1", "auroc")}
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

    tally: ConfusionStats | LabelStats
    proportions: Proportions
    areas: Annotated[Array, Bounds(0, 1)]  # (classes, an AUROC's Estimate and the average precision), or 0 for none
    mean_area: Annotated[Array, Bounds(0, 1)]  # the Estimate of several labels' mean AUROC, or 0 for none
    f1_effects: Annotated[Array, Bounds(low=0)]  # the design effects of macro and weighted F1
    calibration: Annotated[Array, Bounds(low=0)]  # as in `Scores`, or with no bins
    calibration_gap: Annotated[float, Bounds(low=0)]  # between correct predictions and confidence, summed over bins
    squared_error: Annotated[float, Bounds(low=0)]
    grades: ErrorFigures | None = None

    @classmethod
    def of(cls, scores: Scores, ranking: Ranking, products: Products | None = None) -> Self:
        """Summarises the scores. Without `products`, the F1 and AUROC intervals take the examples as independent."""
        by_class = [ranking.of_class(label).counts for label in range(scores.classes)]
        smaller_sides = scores.proportions.rates[:, :2, -1].min(axis=1).tolist()  # in patients
        effects, areas, mean = products.auroc_effects() if products else None, np.zeros((scores.classes, 4)), None
        for label, (counts, patients) in enumerate(zip(by_class, smaller_sides, strict=True)):
            effect = 1 if effects is None else effects[label] * small_sample_factor(patients)
            if area := auroc(counts, effect, patients):
                areas[label] = *area, average_precision(counts)
        if isinstance(scores.tally, LabelStats):
            mean = mean_auroc(by_class, products.mean_auroc_effect() if products else 1, smaller_sides)
        return cls(
            tally=scores.tally,
            proportions=scores.proportions,
            areas=areas.clip(0, 1),
            mean_area=np.array(mean or (0, 0, 0), float).clip(0, 1),
            f1_effects=products.f1_effects() * small_sample_factor(scores.patients) if products else np.ones(2),
            calibration=scores.calibration,
            calibration_gap=np.abs(scores.calibration[:, 1] - scores.calibration[:, 2]).sum(),
            squared_error=scores.squared_error,
            grades=scores.residuals and ErrorFigures.of(scores.residuals),
        )


Summary = ScoreSummary | ErrorSummary | MaskScores


def summary_of(statistic: Scores | Errors | MaskScores, cases: Cases) -> Summary:
    """Summarises one site's `statistic`. Its `cases` give the exact ranking and the design effects."""
    if isinstance(statistic, MaskScores):
        return statistic
    if isinstance(statistic, Errors):
        return ErrorSummary.of(statistic)
    assert isinstance(cases, ClassCases)
    ranking = Ranking.exact(cases.scores, cases.is_positive)
    products = Influences.of(statistic.tally, ranking).products(cases) if are_correlated(statistic) else None
    return ScoreSummary.of(statistic, ranking, products)


def are_correlated(scores: Scores) -> bool:
    """Whether some patient counts several times: with several examples, or with several labels."""
    return scores.patients < scores.tally.examples or isinstance(scores.tally, LabelStats)


def metrics_of(summary: ScoreSummary, positive: int | None = None, ranking: Ranking | None = None) -> Metrics:
    """The test metrics of at least one example. With the `ranking`, they have curves."""
    tally, proportions, classes = summary.tally, summary.proportions, len(summary.areas)
    images, everyone = tally.examples, Moments(*proportions.accuracy)
    coverage, (empty, single, members) = proportion(Moments(*proportions.coverage)), proportions.set_sizes / images
    intervals, cells = {"accuracy": (proportion(everyone) or Estimate(0, 0, 1))[1:]}, []
    if isinstance(tally, ConfusionStats):
        claims, squares = images, images * (2 if classes == 2 else 1)  # as scikit-learn scales the Brier score
        intervals |= f1_intervals(tally.confusion, summary.f1_effects, proportions.rates[:, 0, -1])
        cells = _cells_of(tally.confusion)
    else:
        claims = squares = images * classes
        intervals |= {"auroc": tuple(summary.mean_area[1:])} if summary.mean_area.any() else {}
    errors, of_errors = _apart(summary.grades.named(OF_GRADES) if summary.grades else {})
    return Metrics(
        task="multilabel" if isinstance(tally, LabelStats) else "ordinal" if summary.grades else "multiclass",
        **tally.metrics().model_dump(include={"accuracy", "macro_f1", "weighted_f1", "loss"}),
        images=images,
        patients=everyone.patients,
        positive=positive,
        intervals=intervals | of_errors,
        classes=[_of_class(summary, label, ranking if classes <= MAX_CURVES else None) for label in range(classes)],
        cells=cells,
        errors=errors,
        calibration_error=summary.calibration_gap / claims,
        brier=summary.squared_error / squares,
        reliability=[(int(count), hits / count, total / count) for count, hits, total in summary.calibration if count],
        sets=SetMetrics(coverage, members, empty, single) if coverage else None,
    )


def metrics_of_errors(
    summary: ErrorSummary, scale: ValueScale, decision: Decision, grid: np.ndarray | None = None
) -> Metrics:
    """A regression's test metrics of at least one example, in the value's own units."""
    errors, intervals = _apart(summary.figures.named(OF_VALUES, scale.spread))
    coverage, half_width = proportion(Moments(*summary.coverage)), decision.half_width() or 0
    return Metrics(
        task="regression",
        images=summary.tally.examples,
        patients=summary.patients,
        loss=summary.tally.metrics(scale.spread).loss,
        errors=errors,
        intervals=intervals,
        grid=None if grid is None else Grid(scale.in_units(GRID_EDGES).tolist(), grid.tolist()),
        sets=SetMetrics(coverage, 2 * half_width * scale.spread) if coverage else None,
    )


def metrics_of_masks(total: MaskScores, of_volumes: bool) -> Metrics:
    means, structures = figures_of_masks(total)
    errors, intervals = _apart(means)
    return Metrics(
        task="segmentation",
        images=total.tally.examples,
        patients=total.patients,
        loss=total.tally.metrics().loss,
        errors=errors,
        intervals=intervals,
        structures=structures,
        distance_unit="millimetres" if of_volumes else "pixels",
    )


def metrics_of_cases(cases: Cases, positive: int | None = None, of_volumes: bool = False) -> Metrics:
    """The test metrics of predictions that are all on this machine."""
    if isinstance(cases, MaskCases):
        return metrics_of_masks(MaskScores.of(cases), of_volumes)
    if isinstance(cases, ValueCases):
        errors = Errors.of(cases)
        return metrics_of_errors(ErrorSummary.of(errors), cases.scale, cases.decision, errors.grid)
    assert isinstance(cases, ClassCases)
    summary = summary_of(Scores.of(cases), cases)
    assert isinstance(summary, ScoreSummary)
    return metrics_of(summary, positive, Ranking.exact(cases.scores, cases.is_positive))


def _apart(estimates: dict[str, Estimate | None]) -> tuple[dict[str, float | None], dict[str, tuple[float, float]]]:
    """Splits estimates into their values and their intervals."""
    values = {name: found.value if found else None for name, found in estimates.items()}
    return values, {name: found[1:] for name, found in estimates.items() if found and found.has_width}


def _of_class(summary: ScoreSummary, label: int, ranking: Ranking | None) -> ClassMetrics:
    images, (*area, precision) = summary.tally.positives[label], summary.areas[label]
    of_all = summary.tally.examples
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
