"""The sites behind the model's most common mistakes, and whether one of them seems to have wrong labels.

Having taught a mistake is no sign of that: a site with many nines and no fours teaches that fours are nines. So a site
is named only if the examples that it labels "nine" also look more like fours than the other sites' nines do.

That test needs only histograms. Where the mistakes cannot be traced, as that takes gradients, every site is tested.
"""

from collections.abc import Mapping

import numpy as np

from fedcore.analyses.provenance.rankings import Ranking
from fedcore.analyses.provenance.site_scores import Attributor
from fedcore.analyses.provenance.tasks import CountMistakes, DifferentiateMistakes, Pair, SpreadPreferences
from fedcore.core.values import Value
from fedcore.protocol.federation import Federation

MAX_PAIRS = 5
LEVEL = 0.01  # after correcting for the number of tests
LEANING_LEVEL = 0.05  # uncorrected, as this test only ever clears a site
MIN_SIMILARITY = 0.6  # the chance that one of the site's examples looks more like the other class than another site's


class Mistake(Value):
    label: int
    answer: int
    count: int
    of: int  # validation examples with that label
    ranking: Ranking  # by how far each site made the model prefer the answer to the label, in the mean such mistake


class Suspect(Value):
    site: str
    truth: int  # what its examples seem to be
    label: int  # what it calls them
    p: float


class Inquiry(Value):
    mistakes: list[Mistake]  # the most common first
    overall: Ranking | None
    suspects: list[Suspect]


async def inquire(fed: Federation, attributor: Attributor) -> Inquiry:
    fed.announce("Counting mistakes")
    count, counted = CountMistakes(model=attributor.model), None
    if not fed.sites:
        total = count.zero()
    elif attributor.consenting:  # each site's own counts say which of them to ask for gradients
        total, counted = await fed.itemise("mistakes", count)
    else:
        total = await fed.sum("mistakes", count)
    if not (pairs := most_common(confusion := total.counts)):
        return Inquiry(mistakes=[], overall=None, suspects=[])

    traced: dict[Pair, np.ndarray] = {}
    for done, start in enumerate(starts := range(0, len(pairs), attributor.at_once)):
        fed.announce("Tracing mistakes to sites", done, len(starts))
        some = pairs[start : start + attributor.at_once]
        holdings = {site: sum(own.counts[pair] for pair in some) for site, own in (counted or {}).items()}
        task = attributor.task(DifferentiateMistakes, pairs=some)
        means = await attributor.means(fed, f"mistakes-{start}", holdings, task)
        traced |= {pair: scores for pair, scores in zip(some, means, strict=True) if scores is not None}

    suspects = [] if fed.protection.is_strict else await _suspects(fed, attributor, pairs, traced)
    mislabelled = {(suspect.label, suspect.truth) for suspect in suspects}
    weights = [confusion[pair] * (-1 if pair in mislabelled else 1) for pair in traced]
    rankings = {pair: attributor.ranked(traced.get(pair)) for pair in pairs}
    return Inquiry(
        mistakes=[
            Mistake(label=a, answer=b, count=confusion[a, b], of=confusion[a].sum(), ranking=ranking)
            for (a, b), ranking in rankings.items()
        ],
        overall=attributor.ranked(np.dot(weights, list(traced.values())) / np.abs(weights).sum()) if traced else None,
        suspects=suspects,
    )


async def _suspects(
    fed: Federation, attributor: Attributor, pairs: list[Pair], traced: Mapping[Pair, np.ndarray]
) -> list[Suspect]:
    # Where the other sites outvote the one with wrong labels, the "mistakes" are its own, and it taught their opposite.
    leads = [*pairs, *((answer, label) for label, answer in pairs)]
    fed.announce("Comparing the sites' labels")
    spreads = await fed.collect("preferences", SpreadPreferences(model=attributor.model, pairs=leads))
    histograms = {site: own.counts for site, own in spreads.items()}
    if not attributor.is_complete:
        found = outliers(leads, histograms, [list(histograms)] * len(leads))
        return [suspect for suspect in found if not leans_as_a_whole(suspect, leads, histograms)]
    teachers = [
        [first.site for first in attributor.ranked(sign * traced[pair]).sites[:1] if first.score > 0]
        if pair in traced
        else []
        for sign in (1, -1)
        for pair in pairs
    ]
    return outliers(leads, histograms, teachers)


def outliers(leads: list[Pair], histograms: Mapping[str, np.ndarray], candidates: list[list[str]]) -> list[Suspect]:
    """Tests each lead's `candidates` against all other sites, with Bonferroni's correction. The surest is first."""
    tests, found = sum(max(1, len(sites)) for sites in candidates), dict[tuple[str, Pair], Suspect]()
    for index, ((truth, label), sites) in enumerate(zip(leads, candidates, strict=True)):
        of_lead = {site: own[index] for site, own in histograms.items()}
        for site in sites:
            likeness, p = compared(of_lead, site)
            if likeness >= MIN_SIMILARITY and p * tests < LEVEL:
                found[site, (truth, label)] = Suspect(site=site, truth=truth, label=label, p=p * tests)
    return sorted(found.values(), key=lambda suspect: suspect.p)


def leans_as_a_whole(suspect: Suspect, leads: list[Pair], histograms: Mapping[str, np.ndarray]) -> bool:
    """Do even the site's examples of `truth` look more like it than the other sites' do?

    Then all its images lean that way, as under another camera. Wrong labels would leave those examples as they are.
    """
    reverse = leads.index((suspect.label, suspect.truth))
    likeness, p = compared({site: own[reverse] for site, own in histograms.items()}, suspect.site)
    return likeness < 0.5 and p > 1 - LEANING_LEVEL


def most_common(confusion: np.ndarray) -> list[Pair]:
    wrong = confusion - np.diag(confusion.diagonal())
    order = np.argsort(-wrong, axis=None, kind="stable")[:MAX_PAIRS]
    return [divmod(int(cell), len(wrong)) for cell in order if wrong.flat[cell]]


def compared(histograms: Mapping[str, np.ndarray], site: str) -> tuple[float, float]:
    """The chance that a value of the site's is lower than one of the others', and its p by the Mann–Whitney test."""
    from scipy.stats import mannwhitneyu

    if site not in histograms:
        return 0.5, 1
    others = np.sum(list(histograms.values()), axis=0) - histograms[site]
    there, elsewhere = (np.repeat(np.arange(len(counts)), counts) for counts in (histograms[site], others))
    if not (len(there) and len(elsewhere)):
        return 0.5, 1
    test = mannwhitneyu(elsewhere, there, alternative="greater", method="asymptotic")
    return float(test.statistic) / len(there) / len(elsewhere), float(np.nan_to_num(test.pvalue, nan=1))
