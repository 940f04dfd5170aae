"""Federated unlearning: subtracts one site's contribution from a model.

It is approximate, because the other sites' updates built on that site's. Training again from the start is exact.
"""

import numpy as np
from pydantic import Field

from fedcore.analyses.base import RunContext
from fedcore.analyses.edits import Cues
from fedcore.analyses.evaluation.workflow import EvaluationResult
from fedcore.analyses.shortcuts.intervention import CountFlips, Flips
from fedcore.analyses.shortcuts.workflow import searchers
from fedcore.core.values import Value
from fedcore.models.classifier import Classifier, Cue, Undoing
from fedcore.models.contributions import Contributions
from fedcore.protocol.federation import Federation
from fedcore.protocol.sums import added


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


class CueChange(Value):
    cue: Cue
    before: Flips
    after: Flips


async def measure_cues(fed: Federation, context: RunContext) -> dict[str, CueChange]:
    """Tests the model from before the undo, and today's, on the cues for which the site was named.

    Pixels never travel, so only the removed site can paste its own stamp. It is asked too, but not waited for.
    """
    undoing, upload, spec = context.undoing, context.upload, context.spec
    if not (upload and upload.card and undoing and undoing.cues and spec.shortcuts):
        return {}
    fed.announce(f"Testing what {undoing.site} had taught")
    testers = await fed.among([*searchers(fed, context).sites, undoing.site]).within_reach("testers")
    cues, images = Cues.of([*undoing.cues.values()], spec), spec.shortcuts.test_images

    async def counted(key: str, model: Classifier) -> list[Flips]:
        task = CountFlips(model=model, cues=cues, images=images)
        return added(task.zero(), (await testers.collect(key, task, "those present")).values()).each

    before = await counted("before", Classifier(card=upload.card, weights=upload.weights))
    after = await counted("after", context.model)
    return {
        name: CueChange(cue=cue, before=was, after=now)
        for (name, cue), was, now in zip(undoing.cues.items(), before, after, strict=True)
    }


class UnlearningResult(Value):
    """The test results before a site was unlearned, and after the subtraction but before any repair."""

    run: str
    site: str
    before: EvaluationResult | None
    subtracted: EvaluationResult | None
    retrained: bool = False
    cues: dict[str, CueChange] = Field(default_factory=dict)  # by their ids in the earlier run
    hid_single_examples: bool = False  # did that run's noise, as fedcore 0.1.0's did, protect no whole patient?
