"""The hub's side of TCAV: every concept's CAV, score and significance, at one layer of one model."""

from typing import NamedTuple

import numpy as np
from pydantic import Field

from fedcore.analyses.concepts.lbfgs import MAX_PASSES, LbfgsState, minimise
from fedcore.analyses.concepts.planning import Layer
from fedcore.analyses.concepts.tcav import tasks
from fedcore.analyses.concepts.tcav.cav import Sensitivities, unit
from fedcore.analyses.concepts.tcav.examples import Curation
from fedcore.analyses.concepts.tcav.uncertainty import (
    Interval,
    against_random_directions,
    combine_tests,
    permutation_test,
    score_interval,
    sensitivity_interval,
)
from fedcore.core.errors import listing
from fedcore.core.values import Value
from fedcore.models.classifier import Classifier
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import staged_name

MAX_REPEATS = 3


class Tcav(Value):
    """The TCAV results of one concept for one class. A value is None where there was no data for it."""

    images: int = 0
    score: float | None = None
    interval: Interval | None = None  # fedcore 0.1.0 stored none
    sensitivity: float | None = None
    sensitivity_interval: Interval | None = None
    by_site: dict[str, float] | None = Field(default_factory=dict)  # None under secure aggregation
    local_by_site: dict[str, float] | None = Field(default_factory=dict)  # with each site's own CAV
    p: float | None = None
    q: float | None = None  # the p-value, corrected for the number of concepts
    z: float | None = None  # above 0 if the concept supports the class
    accuracy: float | None = None  # the CAV's balanced accuracy on held-out examples
    held_out: int = 0  # positives among those


class Assessment(NamedTuple):
    cavs: np.ndarray  # (concepts, channels)
    scores: list[Tcav]  # for each target
    warnings: list[str]


async def assess(
    fed: Federation, curation: Curation, targets: np.ndarray, model: Classifier, layer: Layer, where: str = ""
) -> Assessment:
    """Fits, scores and tests CAVs for the (concept, class) `targets`. It repeats if a site loses its activations.

    `where` is added to the stage's name and to warnings, as in " at layer2".
    """
    for repeat in range(1 + MAX_REPEATS):
        attempt = fed.within(f"again-{repeat}") if repeat else fed
        found = await _assess_once(attempt, curation, targets, model, layer, where)
        setbacks = (await attempt.participation("checks")).setbacks or {}
        if not (wiped := [site for site, own in setbacks.items() if staged_name(tasks.Probed) in own.lost]):
            return found
    warning = f"The CAVs{where} lack the examples of {listing(wiped)}, whose state was lost in every attempt."
    return found._replace(warnings=[*found.warnings, warning])


async def _assess_once(
    fed: Federation, curation: Curation, targets: np.ndarray, model: Classifier, layer: Layer, where: str
) -> Assessment:
    fed.announce(f"Fitting CAVs{where}")
    probe = tasks.ProbeExamples(curation=curation, model=model, layer=layer.name, channels=layer.channels)
    sides = await fed.sum("cavs", probe)
    fed = fed.recalling(await fed.staged_in("cavs"))
    if curation.recipe.spec.cav == "exact":
        fits, unconverged = await _exact(fed, sides)
    else:
        fit = tasks.FitCavs(concepts=len(curation), channels=layer.channels)
        fits, unconverged = (await fed.sum("fit", fit)).averaged(), 0

    fed.announce(f"Scoring with TCAV{where}")
    cavs = fits[:, 0]
    score = tasks.ScoreCavs(model=model, layer=layer.name, cavs=fits.swapaxes(0, 1), targets=targets)
    total, by_site = await fed.itemise("scores", score)
    sum_gradients = tasks.SumGradients(model=model, layer=layer.name, channels=layer.channels, labels=targets[:, 1])
    gradients = await fed.sum("gradients", sum_gradients)
    check = tasks.CheckCavs(cavs=cavs, midpoints=sides.midpoints, targets=targets, gradients=unit(gradients.sums))
    checks = await fed.sum("checks", check)
    differences = sides.means[:, 0] - sides.means[:, 1]
    directed = [against_random_directions(differences[concept], gradients.sums[label]) for concept, label in targets]
    tests = combine_tests(list(map(permutation_test, checks.contrasts)), directed, len(curation.centres))
    scores = []
    for n, ((concept, _), (p, z, q)) in enumerate(zip(targets, tests, strict=True)):
        images, held_out = int(total.shared.images[n]), checks.held_out[concept]
        positive, cosines = np.transpose([(fit.positive[n], fit.cosine[n]) for fit in (total.shared, *total.halves)])
        scores.append(
            Tcav(
                images=images,
                score=total.shared.positive[n] / images if images else None,
                interval=score_interval(positive, images),
                sensitivity=total.shared.cosine[n] / images if images else None,
                sensitivity_interval=sensitivity_interval(cosines, total.shared.square[n], images),
                by_site=by_site and _scores({site: own.shared for site, own in by_site.items()}, n),
                local_by_site=by_site and _scores({site: own.local for site, own in by_site.items()}, n),
                p=p,
                q=q,
                z=z,
                accuracy=np.mean(checks.right[concept] / held_out) if held_out.all() and cavs[concept].any() else None,
                held_out=held_out[0],
            )
        )
    warning = (
        f"{unconverged} CAVs{where} had not converged after {MAX_PASSES} rounds, and may differ from the pooled fit."
    )
    return Assessment(cavs, scores, [warning] if unconverged else [])


async def _exact(fed: Federation, sides: tasks.Sides) -> tuple[np.ndarray, int]:
    """The pooled logistic regressions (concepts, FITS, channels) by L-BFGS, and how many did not converge."""
    concepts, channels = (origins := sides.midpoints).shape
    start = LbfgsState.from_zero(concepts * tasks.FITS, channels + 1)
    end = await minimise(
        fed, "fit", start, 1, lambda at: tasks.DifferentiateCavs(cavs=at, counts=sides.counts, origins=origins)
    )
    return unit(end.weights[:, :-1]).reshape(concepts, -1, channels), int((~end.is_done[:: tasks.FITS]).sum())


def _scores(by_site: dict[str, Sensitivities], n: int) -> dict[str, float]:
    return {site: sums.positive[n] / sums.images[n] for site, sums in by_site.items() if sums.images[n]}
