"""Segmentation: the model gives each pixel or voxel a logit for the background, and one for each structure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np

from fedcore.core.values import Array, Value
from fedcore.data.manifest import Example
from fedcore.problems.base import Metric, Outcomes, Prediction, Problem, as_array
from fedcore.problems.cases import Cases, Ratio
from fedcore.problems.multilabel import Multilabel
from fedcore.problems.overlap import overlaps
from fedcore.problems.patients import by_patient, count_patients, moments_of_ratio
from fedcore.problems.tallies import DiceStats
from fedcore.protocol.sums import Bounds

if TYPE_CHECKING:
    from torch import Tensor

BACKGROUND = "background"
FIGURES = ("dice", "hd95", "assd", "sizeBias", "missed", "falseAlarms")
MISTAKEN = 0.2  # of a structure's size. An example in which so much is taken for another outcome counts as a mistake.


@dataclass(frozen=True)
class MaskCases(Cases):
    """The cases of a segmenter. `logits` holds `overlaps` records, and a target marks the example's structures."""

    @cached_property
    def sizes(self) -> tuple[np.ndarray, np.ndarray]:
        """The true and the predicted size of each structure, as (examples, structures)."""
        confusions = self.logits["confusion"]
        return confusions.sum(axis=2)[:, 1:], confusions.sum(axis=1)[:, 1:]

    def figures(self) -> np.ndarray:
        """Each example's figures, as (examples, FIGURES, structures). One that is undefined is NaN."""
        (true, predicted), both = self.sizes, self.logits["confusion"].diagonal(axis1=1, axis2=2)[:, 1:]
        if_present, if_absent = np.where(true > 0, 1, np.nan), np.where(true > 0, np.nan, 1)
        dice, bias = (2 * part / (true + predicted).clip(min=1) * if_present for part in (both, predicted - true))
        errors = (predicted == 0) * if_present, (predicted > 0) * if_absent
        return np.stack([dice, self.logits["hd95"], self.logits["assd"], bias, *errors], axis=1)

    def moments(self) -> np.ndarray:
        """The figures' `Moments` with each patient as one trial, as (FIGURES, 1 + structures, the fields).

        The first place on the second axis is for the mean over the structures.
        """
        figures = self.figures()
        figures = np.concatenate([_mean(figures)[..., None], figures], axis=2)
        counts = by_patient(~np.isnan(figures), self.patients)
        means = by_patient(np.nan_to_num(figures), self.patients) / counts.clip(min=1)
        return moments_of_ratio(means, counts > 0, np.arange(len(counts))).astype(float)

    def tally(self) -> DiceStats:
        dice, patients, *_ = self.moments()[0, 0]
        return DiceStats(examples=len(self.labels), patients=round(patients), dice=dice, loss=self.logits["loss"].sum())

    def ratios(self, positive: int | None) -> dict[str, Ratio]:
        dice = _mean(self.figures()[:, 0])
        return {"dice": (np.nan_to_num(dice), ~np.isnan(dice))}

    def outcomes(self) -> tuple[np.ndarray, np.ndarray]:
        """For the background and each structure: what a notable part of it was taken for, or else itself."""
        confusions = self.logits["confusion"]
        sizes, own = confusions.sum(axis=2).clip(min=1), np.arange(confusions.shape[1])
        shares = confusions / np.where(own[:, None] == 0, sizes[:, None, :], sizes[:, :, None])
        shares[:, own, own] = MISTAKEN
        return np.broadcast_to(own, sizes.shape), shares.argmax(axis=2)

    def against_rest(self) -> tuple[np.ndarray, np.ndarray]:
        """An example is a positive of the structures that it has. Its score is the predicted share of its pixels."""
        return self.labels > 0, self.sizes[1] / self.logits["confusion"].sum(axis=(1, 2)).clip(min=1)[:, None]

    def strata(self) -> np.ndarray:
        """Three strata: the examples that have no structure, some of the structures, and all of them."""
        has = self.labels > 0
        return np.stack([~has.any(axis=1), has.any(axis=1) & ~has.all(axis=1), has.all(axis=1)], axis=1)


class MaskScores(Value):
    """The summable statistics of a segmenter's test metrics."""

    tally: DiceStats
    patients: Annotated[int, Bounds(low=0)]
    examples: Annotated[Array, Bounds(low=0)]  # that have each structure
    moments: Array  # as `MaskCases.moments`

    @classmethod
    def of(cls, cases: MaskCases) -> Self:
        patients = int(count_patients(np.ones(len(cases.labels), bool), cases.patients))
        return cls(
            tally=cases.tally(), patients=patients, examples=(cases.sizes[0] > 0).sum(axis=0), moments=cases.moments()
        )


class Segmentation(Problem):
    """Soft Dice and cross-entropy in equal parts, as in nnU-Net (Isensee et al. 2021)."""

    selects_by = ("dice", "loss")
    kind_of_cases = MaskCases

    @property
    def metrics(self) -> Mapping[str, Metric[Any]]:
        return {
            "validation": Metric(MaskCases.tally, DiceStats.metrics),
            "test": Metric(MaskScores.of, lambda total: total.tally.metrics()),
        }

    def targets(self, examples: Sequence[Example], classes: Sequence[str]) -> np.ndarray:
        """Which structures each example has. Its mask is read only when it is needed."""
        return Multilabel().targets(examples, classes)

    def loss(
        self, outputs: "Tensor", targets: "Tensor", focal_gamma: float = 0.0, label_smoothing: float = 0.0
    ) -> "Tensor":
        """One loss for each example, from its label map."""
        import torch

        logs, indices = outputs.flatten(2).log_softmax(dim=1), targets.flatten(1)[:, None]
        is_true = indices == torch.arange(logs.shape[1], device=logs.device)[:, None]
        of_truth, shares = logs.gather(1, indices), logs[:, 1:].exp()
        entropy = -(1 - label_smoothing) * of_truth - label_smoothing * logs.mean(dim=1, keepdim=True)
        if focal_gamma:
            entropy = entropy * (1 - of_truth.exp()).clamp(min=1e-7) ** focal_gamma
        dice = (2 * (shares * is_true[:, 1:]).sum(dim=2) + 1) / ((shares + is_true[:, 1:]).sum(dim=2) + 1)
        return entropy.mean(dim=(1, 2)) + 1 - dice.mean(dim=1)

    def predict(self, outputs: "np.ndarray | Tensor") -> Prediction:
        """Each structure's share of the window, and the largest structure."""
        found = as_array(outputs).argmax(axis=1).reshape(len(outputs), -1, 1)
        shares = (found == np.arange(1, outputs.shape[1])).mean(axis=1)
        return Prediction(shares, shares.argmax(axis=1))

    def outcomes(self, classes: Sequence[str]) -> Outcomes:
        return Outcomes([BACKGROUND, *classes], np.eye(len(classes) + 1))

    def unanswered(self, examples: Sequence[Example], classes: Sequence[str]) -> Cases:
        return self.cases(overlaps(len(examples), len(classes)), examples, classes)


def _mean(figures: np.ndarray) -> np.ndarray:
    """The mean over the structures that have a figure, or NaN if none has."""
    counts = (~np.isnan(figures)).sum(axis=-1)
    return np.nansum(figures, axis=-1) / np.where(counts, counts, np.nan)
