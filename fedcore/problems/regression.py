"""Regression: each example has a number, and the model's one output is that number in standard units."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np

from fedcore.core.values import Array, Value
from fedcore.data.manifest import Example
from fedcore.problems.base import Metric, Outcomes, Prediction, Problem, as_array, logistic
from fedcore.problems.cases import Cases, Ratio
from fedcore.problems.patients import moments_of
from fedcore.problems.residuals import Residuals
from fedcore.problems.tallies import ErrorStats
from fedcore.protocol.sums import Bounds

if TYPE_CHECKING:
    from torch import Tensor

BAND_EDGES = (-0.5, 0.5)  # between the low, middle and high values, which provenance takes for outcomes
GRID_EDGES = np.linspace(-2.5, 2.5, 11)  # of the table of true against predicted values. The outer cells are open.


@dataclass(frozen=True)
class ValueCases(Cases):
    """The cases of a regression, in which an example's target is its number in standard units."""

    @property
    def errors(self) -> np.ndarray:
        return self.logits[:, 0] - self.labels

    def tally(self) -> ErrorStats:
        sizes = np.abs(self.errors)
        loss = np.where(sizes < 1, sizes**2 / 2, sizes - 0.5).sum()
        return ErrorStats(examples=len(sizes), absolute=sizes.sum(), squared=sizes @ sizes, loss=loss)

    def ratios(self, positive: int | None) -> dict[str, Ratio]:
        everyone = np.ones(len(self.labels), bool)
        return {"mae": (np.abs(self.errors), everyone), "bias": (self.errors, everyone)}

    def outcomes(self) -> tuple[np.ndarray, np.ndarray]:
        edges = np.array([self.scale.standard(self.scale.rounded(edge)) for edge in BAND_EDGES], np.float32)
        return edges.searchsorted(self.labels[:, None], "right"), edges.searchsorted(self.logits, "right")

    def against_rest(self) -> tuple[np.ndarray, np.ndarray]:
        """Treats the examples above the scale's centre as the positives, and the prediction as their score."""
        return self.labels[:, None] > 0, self.logits

    def strata(self) -> np.ndarray:
        return GRID_EDGES.searchsorted(self.labels)[:, None] == np.arange(len(GRID_EDGES) + 1)

    def conformity(self) -> np.ndarray:
        return np.exp(-np.abs(self.errors))


class Errors(Value):
    """The summable statistics of a regression's test metrics."""

    tally: ErrorStats
    residuals: Residuals
    coverage: Annotated[Array, Bounds(low=0)]  # the `Moments` of the prediction intervals, if the model has them
    grid: Annotated[Array, Bounds(low=0)]  # the examples by their true and their predicted value

    @classmethod
    def of(cls, cases: ValueCases) -> Self:
        threshold, grid = cases.decision.set_threshold, np.zeros((len(GRID_EDGES) + 1,) * 2, np.int64)
        np.add.at(grid, tuple(GRID_EDGES.searchsorted([cases.labels, cases.logits[:, 0]], "right")), 1)
        has_interval = np.full(len(cases.labels), bool(threshold))
        return cls(
            tally=cases.tally(),
            residuals=Residuals.of(cases.labels, cases.logits[:, 0], cases.patients),
            coverage=moments_of(cases.conformity() >= (threshold or 0), has_interval, cases.patients),
            grid=grid,
        )

    @property
    def patients(self) -> int:
        return self.residuals.patients


class Regression(Problem):
    """Regression with Huber's (1964) loss, so that an outlier such as 999 pulls no harder than an error of 1 spread."""

    selects_by = ("mae", "rmse", "loss")
    kind_of_cases = ValueCases

    @property
    def metrics(self) -> Mapping[str, Metric[Any]]:
        return {
            "validation": Metric(ValueCases.tally, lambda total: total.metrics(self.scale.spread)),
            "test": Metric(Errors.of, lambda total: total.tally.metrics(self.scale.spread)),
        }

    def targets(self, examples: Sequence[Example], classes: Sequence[str]) -> np.ndarray:
        return self.scale.standard(np.array([example.value for example in examples], float)).astype(np.float32)

    def loss(
        self, outputs: "Tensor", targets: "Tensor", focal_gamma: float = 0.0, label_smoothing: float = 0.0
    ) -> "Tensor":
        sizes = (outputs[:, 0] - targets).abs()
        return (within := sizes.clamp(max=1)) * (sizes - within / 2)

    def predict(self, outputs: "np.ndarray | Tensor") -> Prediction:
        """The logistic of the prediction, as the deletion metric needs a score from 0 to 1 that rises with it."""
        return Prediction(logistic(as_array(outputs)), np.zeros(len(outputs), np.int64))

    def outcomes(self, classes: Sequence[str]) -> Outcomes:
        low, high = (f"{self.scale.rounded(edge):.12g}" for edge in BAND_EDGES)
        names = [f"{classes[0]} {band}" for band in (f"under {low}", f"{low} to under {high}", f"{high} and over")]
        return Outcomes(names, np.array([[-1.0], [0.0], [1.0]]))
