"""Fits a model's temperature, operating point and conformal threshold on the sites' validation data, from sums."""

import math
from typing import Annotated

import numpy as np

from fedcore.analyses.census.workflow import Census
from fedcore.analyses.evaluation.pooling import Pooled, pool
from fedcore.analyses.evaluation.small_classes import include_small_classes
from fedcore.analyses.evaluation.tasks import Evaluate, Retest
from fedcore.core.errors import InputError, suggestion
from fedcore.core.values import Array, Value
from fedcore.data.class_names import spelt_as
from fedcore.models.classifier import Classifier
from fedcore.problems import calibration
from fedcore.problems.decision import Decision
from fedcore.problems.patients import Moments
from fedcore.problems.ranking import Bins, first_bins, probability_at
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site
from fedcore.protocol.sums import Bounds
from fedcore.protocol.tasks import task
from fedcore.spec.evaluation import EvaluationSpec, OperatingPoint

PARTS, MAX_PASSES = 64, 7  # of the search for a quantile, which are enough to narrow a bin down to one score


class Fitted(Value):
    """The validation data that a model's `Decision` was fitted on."""

    images: int
    patients: int
    by_class: list[int]  # images
    warnings: list[str]


class Totals(Value):
    values: Annotated[Array, Bounds(low=0)]


@task("SumLosses")
class SumLosses(Retest[Totals]):
    """The summed loss at each of some fixed temperatures leaves."""

    def run(self, site: Site) -> Totals:
        return Totals(values=calibration.losses_by_temperature(self.test.cases(site)[1]).clip(min=0))

    def zero(self) -> Totals:
        return Totals(values=np.zeros((2, len(calibration.TEMPERATURES))))


@task("WeighScores")
class WeighScores(Retest[Totals]):
    """A histogram of scores leaves: each bin's examples, and the weight of those that a threshold is set on."""

    lows: Array
    highs: Array
    # The class whose probability is the score, and the class that has weight. By default the score is the true
    # class's probability, and each patient has a weight of 1.
    pair: tuple[int, int] | None = None

    def run(self, site: Site) -> Totals:
        cases, bins = self.test.cases(site)[1], Bins(self.lows, self.highs)
        if self.pair:
            scores, weights = cases.scores[:, self.pair[0]], 1.0 * (cases.labels == self.pair[1])
        else:
            scores, weights = cases.scores[cases.is_positive], calibration.patient_weights(cases)
        return Totals(values=np.stack([bins.weigh(scores, np.ones(len(scores))), bins.weigh(scores, weights)]))

    def zero(self) -> Totals:
        return Totals(values=np.zeros((2, len(self.lows))))


class _SiteLostError(Exception):
    """A site left between two sums that must be over the same examples."""


def positive_in(spec: EvaluationSpec, classes: list[str]) -> int | None:
    """The index of the Experiment's positive class, if it names one. Raises if its settings do not fit the classes."""
    for field, given in (("positive", spec.positive), ("operatingPoint", spec.operating_point)):
        if given is not None and len(classes) != 2:
            raise InputError(
                f"spec.evaluation.{field} is for two classes, and the run has {len(classes)}. "
                "Remove it, or choose two in spec.classes."
            )
    if spec.positive is None:
        return None
    if not (found := spelt_as([spec.positive], classes)):
        raise InputError(f'spec.evaluation.positive cannot be "{spec.positive}". {suggestion(spec.positive, classes)}')
    return classes.index(found[spec.positive])


async def fit_decision(
    fed: Federation, census: Census, model: Classifier, spec: EvaluationSpec
) -> tuple[Classifier, Fitted | None]:
    """The model with what the spec asks to be set on validation data. If a site leaves on the way, it starts again."""
    if not spec.fitted:
        return model, None
    fed.announce("Fitting the decision rule")
    model, sites = model.unfitted(), census.sites_with_any("val")
    for tries in (1, 2, 3) if sites else ():
        key, test = "decision" if tries == 1 else f"decision-{tries}", Evaluate(model=model, splits=["val"])
        inclusion = await include_small_classes(fed.among(sites), f"{key}.patients", census, test, is_read_again=True)
        pooled = await pool(fed.among(inclusion.sites), key, test, inclusion)
        try:
            return await fit_on(pooled, spec)
        except _SiteLostError:
            continue
    warning = f"The model has no {' or '.join(spec.fitted)}, as the sites did not give their validation figures."
    return model, Fitted(images=0, patients=0, by_class=[0] * len(model.card.classes), warnings=[warning])


async def fit_on(pooled: Pooled, spec: EvaluationSpec) -> tuple[Classifier, Fitted]:
    """Fits the temperature first, as both thresholds apply to the probabilities that it gives."""
    model, by_class = pooled.test.model, pooled.scores.tally.confusion.sum(axis=1).tolist()
    patients, changes = Moments(*pooled.scores.proportions.accuracy).patients, dict[str, float]()
    left_out = pooled.inclusion.left_out
    warnings = [f"The decision rule was fitted without some validation examples. {left_out}"] if left_out else []
    if not patients:
        raise _SiteLostError
    if spec.recalibrate:
        losses = await _sum(pooled, "temperature", SumLosses(test=pooled.test))
        changes["temperature"] = calibration.best_temperature(losses, patients)
        scaled = model.deciding(model.card.rule.model_copy(update=changes))
        pooled = pooled._replace(test=pooled.test.model_copy(update={"model": scaled}))
    if (point := spec.operating_point) and (positive := model.card.positive) is not None:
        if by_class[label := positive if point.sensitivity else 1 - positive]:
            changes |= {"positive": positive, "threshold": await _threshold(pooled, point, positive, by_class)}
        else:
            warnings.append(
                f"The model has no operating point, as no validation example is {model.card.classes[label]}."
            )
    if sets := spec.prediction_sets:
        changes |= {"coverage": sets.coverage, "set_threshold": 0}
        if (allowed := calibration.weight_outside_sets(sets.coverage, patients)) >= 0:
            changes["set_threshold"] = probability_at((await _quantile(pooled, "sets", None, allowed))[0])
        else:
            needs = f"{100 * sets.coverage:g}% coverage needs {calibration.patients_needed(sets.coverage)}"
            warnings.append(f"Every prediction set holds all classes: {needs} validation patients, not {patients}.")
    fitted = Fitted(images=sum(by_class), patients=patients, by_class=by_class, warnings=warnings)
    return model.deciding(Decision(**dict(model.card.rule) | changes)), fitted


async def _threshold(pooled: Pooled, point: OperatingPoint, positive: int, by_class: list[int]) -> float:
    if point.sensitivity:
        misses = calibration.misses_allowed(point.sensitivity, by_class[positive])
        return probability_at((await _quantile(pooled, "threshold", (positive, positive), misses + 0.5))[0])
    negatives = by_class[1 - positive]
    cleared = negatives - calibration.misses_allowed(point.specificity or 1, negatives)
    _, above = await _quantile(pooled, "threshold", (positive, 1 - positive), cleared - 0.5)
    return math.nextafter(probability_at(above), math.inf)


async def _quantile(pooled: Pooled, name: str, pair: tuple[int, int] | None, allowed: float) -> tuple[int, int]:
    """The ends of the lowest bin at which the weight exceeds `allowed`. It is narrowed until it has one example."""
    bins = first_bins(1)
    for passes in range(1, MAX_PASSES + 1):
        weigh = WeighScores(test=pooled.test, lows=bins.lows, highs=bins.highs, pair=pair)
        examples, weights = await _sum(pooled, f"{name}-{passes}", weigh)
        place = min(int(weights.cumsum().searchsorted(allowed, "right")), len(weights) - 1)
        allowed, found = allowed - weights[:place].sum(), Bins(bins.lows[[place]], bins.highs[[place]])
        if examples[place] <= 1 or found.highs - found.lows == 1:
            break
        bins = found.split(np.array([PARTS]))
    return int(found.lows[0]), int(found.highs[0])


async def _sum(pooled: Pooled, name: str, asked: Retest[Totals]) -> np.ndarray:
    if not (total := await pooled.fed.sum_of_all(f"{pooled.key}.{name}", asked)):
        raise _SiteLostError
    return total.values
