"""Federated unlearning: subtracts one site's contribution from a model.

It is approximate, because the other sites' updates built on that site's. Training again from the start is exact.
"""

import numpy as np

from fedcore.analyses.evaluation.workflow import EvaluationResult
from fedcore.core.values import Value
from fedcore.models.classifier import Classifier, Undoing
from fedcore.models.contributions import Contributions


def unlearn_site(model: Classifier, undoing: Undoing) -> Classifier:
    """Subtracts from the parameters only, as variances could turn negative. A repair round replaces the statistics."""
    whole = undoing.contributions
    theirs = whole.layout.weights(whole.by_site[whole.sites.index(undoing.site)])
    rest = {name: np.asarray(model.weights[name] - theirs[name]) for name in whole.layout.parameters}
    return model.with_weights(model.weights | rest)


def as_first_made(model: Classifier, undoing: Undoing) -> Classifier:
    whole = undoing.contributions
    return model.with_weights(model.weights | whole.layout.weights(whole.weights))


def merged_contributions(undoing: Undoing, repair: Contributions) -> Contributions:
    """The contributions of both runs together. The site's part of the statistics passes to the repairing sites."""
    earlier, layout = undoing.contributions.laid_out_as(repair.layout), repair.layout
    sites = sorted({*earlier.sites, *repair.sites} - {undoing.site})
    rows, by_site = {site: row for row, site in enumerate(sites)}, np.zeros((len(sites), layout.size), np.float32)
    for part in (earlier, repair):
        for site, vector in zip(part.sites, part.by_site, strict=True):
            if site != undoing.site:
                by_site[rows[site]] += vector
    left = earlier.by_site[earlier.sites.index(undoing.site), layout.first_statistic :]
    by_site[[rows[site] for site in repair.sites], layout.first_statistic :] += left / len(repair.sites)
    return Contributions(layout=layout, weights=earlier.weights, sites=sites, by_site=by_site)


class UnlearningResult(Value):
    """The test results before a site was unlearned, and after the subtraction but before any repair."""

    run: str
    site: str
    before: EvaluationResult | None
    subtracted: EvaluationResult | None
    retrained: bool = False
    hid_single_examples: bool = False  # did that run's noise, as fedcore 0.1.0's did, protect no whole patient?
