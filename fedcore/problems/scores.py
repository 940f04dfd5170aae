"""The summable statistics of a classifier's test metrics, whether its examples have one class or several labels."""

from typing import Annotated, Self

import numpy as np

from fedcore.core.values import Array, IfSet, Value
from fedcore.problems.cases import ClassCases
from fedcore.problems.patients import moments_of
from fedcore.problems.ranking import Ranking, first_bins, histogram
from fedcore.problems.residuals import Residuals
from fedcore.problems.tallies import ConfusionStats, LabelStats
from fedcore.protocol.sums import Bounds

CONFIDENCE_BINS = 15


class Proportions(Value):
    """The `Moments` of each metric that is a proportion, from which its interval by patient follows."""

    accuracy: Annotated[Array, Bounds(low=0)]
    rates: Annotated[Array, Bounds(low=0)]  # (classes, RATES, moments)
    coverage: Annotated[Array, Bounds(low=0)]  # of the prediction sets. Without those, it has no trials.
    set_sizes: Annotated[Array, Bounds(low=0)]  # the empty sets, those of one class, and the classes in all sets

    @classmethod
    def of(cls, cases: ClassCases) -> Self:
        everyone, sets = np.ones(len(cases.labels), bool), cases.decision.sets(cases.probabilities)
        sizes = np.empty(0, np.int64) if sets is None else sets.sum(axis=1)
        is_covered, has_set = (everyone, ~everyone) if sets is None else (sets[cases.is_positive], everyone)
        return cls(
            accuracy=moments_of(cases.is_right, everyone, cases.patients),
            rates=np.stack([moments_of(*trials, cases.patients) for trials in cases.rate_trials()], axis=1),
            coverage=moments_of(is_covered, has_set, cases.patients),
            set_sizes=np.array([(sizes == 0).sum(), (sizes == 1).sum(), sizes.sum()]),
        )


class Scores(Value):
    """What accuracy, F1, the rates, AUROC, the calibration error and the Brier score are computed from."""

    tally: ConfusionStats | LabelStats
    proportions: Proportions
    histograms: Annotated[Array, Bounds(low=0)]  # (the first bins of all classes, negatives and positives)
    calibration: Annotated[Array, Bounds(low=0)]  # for each bin of probabilities: the claims, the true ones, their sum
    squared_error: Annotated[float, Bounds(low=0)]  # of the probabilities, summed
    residuals: Annotated[Residuals | None, IfSet] = None  # of ordered classes, in steps from one to the next

    @classmethod
    def of(cls, cases: ClassCases) -> Self:
        (claimed, is_so), calibration = cases.claims(), np.zeros((CONFIDENCE_BINS, 3))
        bins = np.ceil(claimed * CONFIDENCE_BINS).clip(min=1).astype(int) - 1
        np.add.at(calibration, bins, np.stack([np.ones(len(claimed)), is_so, claimed], axis=1))
        return cls(
            tally=cases.tally(),
            proportions=Proportions.of(cases),
            histograms=histogram(first_bins(cases.logits.shape[1]), cases.scores, cases.is_positive),
            calibration=calibration,
            squared_error=np.square(cases.probabilities - cases.is_positive).sum(),
            residuals=Residuals.of(cases.labels, cases.predicted, cases.patients) if cases.are_ordered else None,
        )

    @property
    def classes(self) -> int:
        return len(self.tally.positives)

    @property
    def patients(self) -> int:
        return int(self.proportions.accuracy[-1])

    def ranking(self) -> Ranking:
        return Ranking.of(first_bins(self.classes), self.histograms)

    def with_small_bins_rounded(self, min_examples: int) -> Self:
        """Rounds the mean confidence of a bin with too few examples to 0.01, as an exact one would identify them."""
        counts, hits, confidence = self.calibration.T
        rounded = counts * (confidence / counts.clip(min=1)).round(2)
        is_small = counts <= (min_examples - 1) * (self.classes if isinstance(self.tally, LabelStats) else 1)
        calibration = np.stack([counts, hits, np.where(is_small, rounded, confidence)], axis=1)
        return self.model_copy(update={"calibration": calibration})
