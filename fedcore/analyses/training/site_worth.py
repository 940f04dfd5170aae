"""What a site is worth (data valuation by leave-one-out): how the run's test figures change without its training.

Both models answer the same test examples, so the change is a paired difference, and its interval is by patient.
"""

from typing import Annotated, ClassVar, Self

import numpy as np

from fedcore.analyses.evaluation.tasks import Evaluate
from fedcore.core.values import Array, Value
from fedcore.models.classifier import Classifier
from fedcore.models.predicting import problem_of
from fedcore.problems.cases import Cases
from fedcore.protocol.site import Site
from fedcore.protocol.sums import GROUPS
from fedcore.protocol.tasks import Task, task


class Change(Value):
    value: float
    interval: tuple[float, float] | None  # 95%


class PairedRatio(Value):
    """The moments over patients of a figure's numerator and denominator, under one model and then under another."""

    sums: Array  # (4,)
    products: Array  # (4, 4)

    def change(self, patients: int) -> Change | None:
        """From the first model to the second, by the delta method."""
        from scipy.stats import t

        tops, bottoms = self.sums.reshape(2, 2).T
        if not bottoms.all():
            return None
        first, second = ratios = tops / bottoms
        gradient = (np.stack([np.ones(2), -ratios], axis=1) / bottoms[:, None] * [[-1], [1]]).ravel()
        if patients < 2:
            return Change(value=second - first, interval=None)
        # One more patient who changed is allowed for, or two models that agree on a few would be certain to be equal.
        variance = max(0, gradient @ self.products @ gradient) * patients / (patients - 1) + 1 / bottoms.min() ** 2
        half_width = t.ppf(0.975, patients - 1) * np.sqrt(variance)
        return Change(value=second - first, interval=(second - first - half_width, second - first + half_width))


class PairedFigures(Value):
    patients: Annotated[int, GROUPS]
    figures: dict[str, PairedRatio]

    @classmethod
    def of(cls, first: Cases, second: Cases, positive: int | None) -> Self:
        patients, numbers = np.unique(first.patients, return_inverse=True)
        ours, theirs, figures = first.ratios(positive), second.ratios(positive), {}
        for name in ours:
            parts = np.array(
                [np.bincount(numbers, part, len(patients)) for part in (*ours[name], *theirs[name])], float
            )
            figures[name] = PairedRatio(sums=parts.sum(axis=1), products=parts @ parts.T)
        return cls(patients=len(patients), figures=figures)

    def changes(self) -> dict[str, Change]:
        return {name: change for name, own in self.figures.items() if (change := own.change(self.patients))}


@task("CompareModels")
class CompareModels(Task[PairedFigures]):
    """Tests two models. Their counts of right answers or summed errors leave, with the products of those by patient."""

    work: ClassVar[str] = "evaluate"
    first: Classifier
    second: Classifier

    def run(self, site: Site) -> PairedFigures:
        first, second = (Evaluate(model=model, splits=["test"]).cases(site)[1] for model in (self.first, self.second))
        return PairedFigures.of(first, second, self.first.card.positive)

    def zero(self) -> PairedFigures:
        none = problem_of(self.first.card).unanswered([], self.first.card.classes)
        return PairedFigures.of(none, none, self.first.card.positive)
