"""Test metrics with 95% confidence intervals, from summed counts and histograms. Examples count as independent."""

import math
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import model_validator

from fedcore.core.values import Array, Value
from fedcore.problems.multiclass import ConfusionStats, Scores, ValidationMetrics, f1_scores
from fedcore.protocol.sums import Bounds

Z = 1.959964
RESAMPLES = 2000
MAX_DRAWN_CELLS = 2**20  # at a time, which bounds the bootstrap's memory


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


class ClassMetrics(Value):
    """One-vs-rest metrics of a class. A metric is None if there are no examples to compute it from."""

    images: int
    sensitivity: Estimate | None
    specificity: Estimate | None
    auroc: Estimate | None


class Metrics(ValidationMetrics):
    images: int
    intervals: dict[str, tuple[float, float]]  # of accuracy, macro_f1 and weighted_f1
    classes: list[ClassMetrics]
    cells: list[tuple[int, int, int]]  # of the confusion matrix, if not empty: true class, predicted class, count
    calibration_error: float
    brier: float
    reliability: list[tuple[int, float, float]]  # for each bin with images: how many, their accuracy and confidence

    @property
    def confusion(self) -> list[list[int]]:
        """The whole matrix. Its rows are the true classes."""
        matrix = [[0] * len(self.classes) for _ in self.classes]
        for true, predicted, count in self.cells:
            matrix[true][predicted] = count
        return matrix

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
    aurocs: Annotated[Array, Bounds(low=0)]  # (classes, the fields of an Estimate), all 0 where there is none
    calibration_gap: Annotated[float, Bounds(low=0)]  # between correct predictions and confidence, summed over bins
    squared_error: Annotated[float, Bounds(low=0)]

    @classmethod
    def of(cls, scores: Scores) -> Self:
        filled = scores.calibration[scores.calibration[:, 0] > 0]
        return cls(
            tally=scores.tally,
            aurocs=np.array([auroc(*histograms) or (0, 0, 0) for histograms in scores.histograms], float),
            calibration_gap=np.abs(filled[:, 1] - filled[:, 2]).sum(),
            squared_error=scores.squared_error,
        )


def metrics_of(scores: Scores | ScoreSummary) -> Metrics:
    """The test metrics. Those of a summary have no reliability diagram."""
    summary = ScoreSummary.of(scores) if isinstance(scores, Scores) else scores
    bins = scores.calibration if isinstance(scores, Scores) else np.empty((0, 3))
    confusion = summary.tally.confusion
    images, correct = int(confusion.sum()), confusion.diagonal()
    true, predicted = confusion.sum(axis=1), confusion.sum(axis=0)
    accuracy = wilson(correct.sum(), images)
    assert accuracy
    return Metrics(
        **dict(summary.tally.metrics()),
        images=images,
        intervals={"accuracy": accuracy[1:], **_bootstrap(confusion)},
        classes=[
            ClassMetrics(
                images=true[label],
                sensitivity=wilson(correct[label], true[label]),
                specificity=wilson(images - true[label] - predicted[label] + correct[label], images - true[label]),
                auroc=Estimate(*summary.aurocs[label]) if 0 < true[label] < images else None,
            )
            for label in range(len(confusion))
        ],
        cells=_cells_of(confusion),
        calibration_error=summary.calibration_gap / images,
        brier=summary.squared_error / images,
        reliability=[(int(count), hits / count, confidence / count) for count, hits, confidence in bins if count],
    )


def wilson(hits: int, trials: int) -> Estimate | None:
    """Wilson's (1927) interval, which stays inside 0 to 1 and does not vanish at either end."""
    if not trials:
        return None
    centre = (hits + Z**2 / 2) / (trials + Z**2)
    half_width = Z * math.sqrt(hits / trials * (trials - hits) + Z**2 / 4) / (trials + Z**2)
    return Estimate(hits / trials, max(0, centre - half_width), min(1, centre + half_width))


def auroc(negatives: np.ndarray, positives: np.ndarray) -> Estimate | None:
    """The AUROC from two histograms, with DeLong's (1988) interval. Scores that share a bin count as ties."""
    if not (negatives.any() and positives.any()):
        return None
    positive_places = (negatives.cumsum() - negatives / 2) / negatives.sum()  # DeLong's placement values, for each bin
    negative_places = 1 - (positives.cumsum() - positives / 2) / positives.sum()
    area = float(np.average(positive_places, weights=positives))
    if min(positives.sum(), negatives.sum()) < 2:
        return Estimate(area, 0, 1)
    variance = sum(
        np.average((v - area) ** 2, weights=n) / (n.sum() - 1)
        for v, n in [(positive_places, positives), (negative_places, negatives)]
    )
    half_width = Z * math.sqrt(variance)
    return Estimate(area, *_widened(min(positives.sum(), negatives.sum()), area - half_width, area + half_width))


def _cells_of(confusion: np.ndarray) -> list[tuple[int, int, int]]:
    rows, columns = confusion.nonzero()
    return list(zip(rows.tolist(), columns.tolist(), confusion[rows, columns].tolist(), strict=True))


def _bootstrap(confusion: np.ndarray) -> dict[str, tuple[float, float]]:
    """Bootstrap intervals of the F1 scores. Resampling the confusion matrix's cells equals resampling the examples."""
    (rows, columns), images, random = confusion.nonzero(), confusion.sum(), np.random.default_rng(0)
    shares, classes, on_diagonal = confusion[rows, columns] / images, len(confusion), rows == columns

    def by_class(draws: np.ndarray, labels: np.ndarray) -> np.ndarray:
        places = (classes * np.arange(len(draws))[:, None] + labels).ravel()
        return np.bincount(places, draws.ravel(), len(draws) * classes).reshape(-1, classes).astype(np.float32)

    def resample(count: int) -> tuple[np.ndarray, np.ndarray]:
        draws = random.multinomial(images, shares, count)
        correct = by_class(draws[:, on_diagonal], rows[on_diagonal])
        return f1_scores(correct, by_class(draws, rows), by_class(draws, columns))

    step = max(1, MAX_DRAWN_CELLS // max(len(rows), classes))
    macro, weighted = np.hstack([resample(min(step, RESAMPLES - done)) for done in range(0, RESAMPLES, step)])
    sizes = confusion.sum(axis=1)[confusion.any(axis=1)]
    effective_size = len(sizes) ** 2 / (1 / sizes).sum()  # the effective sample size when classes weigh the same
    return {
        "macro_f1": _widened(effective_size, *np.quantile(macro, [0.025, 0.975])),
        "weighted_f1": _widened(images, *np.quantile(weighted, [0.025, 0.975])),
    }


def _widened(trials: float, low: float, high: float) -> tuple[float, float]:
    """Widens an interval that has collapsed for lack of errors: faultless trials prove only Wilson's lower bound."""
    provable = trials / (trials + Z**2)
    return float(np.clip(low, 0, provable)), float(np.clip(high, 1 - provable, 1))
