"""Fits a model's temperature, operating point and conformal threshold on the sites' validation data, from sums."""

import math
from typing import Annotated

import numpy as np

from fedcore.analyses.census.workflow import Census
from fedcore.analyses.evaluation.pooling import Pooled, pool
from fedcore.analyses.evaluation.small_classes import include_small_classes
from fedcore.analyses.evaluation.tasks import Evaluate, Retest
from fedcore.core.errors import InputError, listing, suggestion
from fedcore.core.values import Array, Value
from fedcore.data.class_names import spelt_as
from fedcore.models.classifier import Classifier
from fedcore.problems import calibration
from fedcore.problems.decision import Decision
from fedcore.problems.ranking import SCALE, Bins, first_bins, probability_at, score_of
from fedcore.problems.scores import Scores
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
    warnings: list[str]


class Totals(Value):
    values: Annotated[Array, Bounds(low=0)]


@task("SumLosses")
class SumLosses(Retest[Totals]):
    """The summed loss at each of some fixed temperatures leaves."""

    def run(self, site: Site) -> Totals:
        return Totals(values=calibration.losses_by_temperature(self.test.class_cases(site)).clip(min=0))

    def zero(self) -> Totals:
        return Totals(values=np.zeros((2, len(calibration.TEMPERATURES))))


@task("WeighScores")
class WeighScores(Retest[Totals]):
    """A histogram of scores leaves: each bin's number of examples, and the weight of those that set a threshold."""

    lows: Array
    highs: Array
    # True weighs each class's positives by 1, and False its negatives. With None, the score is an example's
    # conformity, and each patient's examples together weigh 1.
    of_positives: bool | None = None

    def run(self, site: Site) -> Totals:
        bins = Bins(self.lows, self.highs)
        if self.of_positives is None:
            cases = self.test.cases(site)[1]
            scores, weights = score_of(cases.conformity()), calibration.patient_weights(cases)
        else:
            cases = self.test.class_cases(site)
            scores = (cases.scores + SCALE * np.arange(self.classes)).ravel()
            weights = 1.0 * (cases.is_positive == self.of_positives).ravel()
        return Totals(values=np.stack([bins.weigh(scores, np.ones(len(scores))), bins.weigh(scores, weights)]))

    def zero(self) -> Totals:
        return Totals(values=np.zeros((2, len(self.lows))))


class _SiteLostError(Exception):
    """A site left between two sums that must be over the same examples."""


def positive_in(spec: EvaluationSpec, classes: list[str]) -> int | None:
    """The index of the Experiment's positive class, if it names one."""
    if spec.positive is None:
        return None
    if not (found := spelt_as([spec.positive], classes)):
        raise InputError(f'spec.evaluation.positive cannot be "{spec.positive}". {suggestion(spec.positive, classes)}')
    return classes.index(found[spec.positive])


async def fit_decision(
    fed: Federation, census: Census, model: Classifier, spec: EvaluationSpec
) -> tuple[Classifier, Fitted | None]:
    """The model with the decision rule that the spec asks for. If a site leaves meanwhile, the fit starts again."""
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
    return model, Fitted(images=0, patients=0, warnings=[warning])


async def fit_on(pooled: Pooled, spec: EvaluationSpec) -> tuple[Classifier, Fitted]:
    """Fits the temperature first, as both thresholds apply to the probabilities that it gives."""
    model, patients, changes = pooled.test.model, pooled.scores.patients, dict[str, object]()
    left_out = pooled.inclusion.left_out
    warnings = [f"The decision rule was fitted without some validation examples. {left_out}"] if left_out else []
    if not patients:
        raise _SiteLostError
    if spec.recalibrate:
        losses = await _sum(pooled, "temperature", SumLosses(test=pooled.test))
        changes["temperature"] = calibration.best_temperature(losses, patients)
        scaled = model.deciding(model.card.rule.model_copy(update=changes))
        pooled = pooled._replace(test=pooled.test.model_copy(update={"model": scaled}))
    if point := spec.operating_point:
        changes |= await _operating_point(pooled, point, warnings)
    if sets := spec.prediction_sets:
        changes |= {"coverage": sets.coverage, "set_threshold": 0}
        if (allowed := calibration.weight_outside_sets(sets.coverage, patients)) >= 0:
            changes["set_threshold"] = probability_at((await _quantiles(pooled, "sets", None, {0: allowed}))[0][0])
        else:
            needs = f"{100 * sets.coverage:g}% coverage needs {calibration.patients_needed(sets.coverage)}"
            what = "Every prediction set holds all classes"
            if model.card.value_scale:
                what = "The model has no prediction intervals"
            warnings.append(f"{what}: {needs} validation patients, not {patients}.")
    fitted = Fitted(images=pooled.scores.tally.examples, patients=patients, warnings=warnings)
    return model.deciding(Decision(**dict(model.card.rule) | changes)), fitted


async def _operating_point(pooled: Pooled, point: OperatingPoint, warnings: list[str]) -> dict[str, object]:
    """The fields of a `Decision` with the positive class's threshold, or with each label's."""
    assert isinstance(pooled.scores, Scores)
    card, tally, of_positives = pooled.test.model.card, pooled.scores.tally, bool(point.sensitivity)
    sizes = (tally.positives if of_positives else tally.examples - tally.positives).tolist()
    labels = range(len(sizes)) if card.positive is None else [card.positive]
    target = point.sensitivity or point.specificity or 1
    misses = {label: calibration.misses_allowed(target, sizes[label]) for label in labels if sizes[label]}
    below = {label: count + 0.5 if of_positives else sizes[label] - count - 0.5 for label, count in misses.items()}
    thresholds = {
        label: probability_at(low) if of_positives else math.nextafter(probability_at(high), math.inf)
        for label, (low, high) in (await _quantiles(pooled, "threshold", of_positives, below)).items()
    }
    if unset := [card.classes[label] for label in labels if label not in thresholds]:
        which = "no validation example is" if of_positives else "every validation example is"
        warnings.append(f"The model has no operating point for {listing(unset)}, as {which} positive.")
    if card.positive is None:
        return {"thresholds": [thresholds.get(label, 0.5) for label in labels]}
    return {"positive": card.positive, "threshold": thresholds.get(card.positive)}


async def _quantiles(
    pooled: Pooled, name: str, of_positives: bool | None, allowed: dict[int, float]
) -> dict[int, tuple[int, int]]:
    """For each class, the ends of the first bin in which the cumulative weight exceeds what is `allowed`.

    The bin is narrowed in passes until it holds one example or one score. One sum in each pass serves all the classes.
    """
    asked, found, allowed = dict.fromkeys(allowed, first_bins(1)), {}, dict(allowed)
    for passes in range(1, MAX_PASSES + 1):
        if not asked:
            break
        lows, highs = np.hstack([np.array(bins) + label * SCALE for label, bins in asked.items()])
        weigh = WeighScores(test=pooled.test, lows=lows, highs=highs, of_positives=of_positives)
        ends = np.cumsum([len(bins.lows) for bins in asked.values()])
        sums = np.split(await _sum(pooled, f"{name}-{passes}", weigh), ends[:-1], axis=1)
        for (label, bins), (examples, weights) in zip(list(asked.items()), sums, strict=True):
            place = min(int(weights.cumsum().searchsorted(allowed[label], "right")), len(weights) - 1)
            allowed[label] -= weights[:place].sum()
            low, high = found[label] = int(bins.lows[place]), int(bins.highs[place])
            if examples[place] <= 1 or high - low == 1:
                del asked[label]
            else:
                asked[label] = Bins(np.array([low]), np.array([high])).split(np.array([PARTS]))
    return found


async def _sum(pooled: Pooled, name: str, asked: Retest[Totals]) -> np.ndarray:
    if not (total := await pooled.fed.sum_of_all(f"{pooled.key}.{name}", asked)):
        raise _SiteLostError
    return total.values
