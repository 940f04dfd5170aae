"""Takes one site's contribution out of a model. It is an approximation: the others' updates built on that site's."""

import numpy as np

from fedcore.analyses.evaluation.workflow import EvaluationResult
from fedcore.core.values import Value
from fedcore.models.classifier import Classifier, Undoing
from fedcore.models.contributions import Contributions


def without_the_site(model: Classifier, undoing: Undoing) -> Classifier:
    """From the parameters alone, as variances could turn negative. A round of repair replaces the statistics."""
    whole = undoing.contributions
    theirs = whole.layout.weights(whole.by_site[whole.sites.index(undoing.site)])
    rest = {name: np.asarray(model.weights[name] - theirs[name]) for name in whole.layout.parameters}
    return model.with_weights(model.weights | rest)


def carried_on(undoing: Undoing, repair: Contributions) -> Contributions:
    """The contributions since the very start. The site's part of the statistics goes to those who replaced them."""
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


class Undone(Value):
    run: str
    site: str
    before: EvaluationResult | None
    subtracted: EvaluationResult | None
