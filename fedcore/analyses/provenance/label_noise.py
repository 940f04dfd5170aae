"""Label noise: traces the model's most common mistakes to sites, and tests whether a site has wrong labels.

Having taught a mistake is no evidence of label noise: a site with many nines and no fours teaches that fours are nines.
So a site is named only if the examples that it labels "nine" also look more like fours than the other sites' nines do.

That test needs only histograms. Tracing needs gradients, and where those are not available every site is tested.
"""

from collections.abc import Mapping

import numpy as np

from fedcore.analyses.provenance.rankings import Ranking
from fedcore.analyses.provenance.site_scores import Attributor
from fedcore.analyses.provenance.tasks import CountMistakes, DifferentiateMistakes, HistogramPreferences, Pair
from fedcore.core.values import Value
from fedcore.protocol.federation import Federation

MAX_PAIRS = 5
LEVEL = 0.01  # the significance level, after correcting for the number of tests
DOMAIN_SHIFT_LEVEL = 0.05  # uncorrected, as this test only ever clears a site
MIN_SIMILARITY = 0.6  # the probability that the site's example looks more like the other class than another site's


class Mistake(Value):
    label: int
    answer: int  # the predicted class
    count: int
    of: int  # validation examples with that label
    ranking: Ranking  # by how far each site made the model prefer the prediction to the label, on average


class Suspect(Value):
    """A site that seems to give one class's examples another's label."""

    site: str
    truth: int  # the class that its examples seem to have
    label: int  # the label that it gives them
    p: float


class LabelNoiseResult(Value):
    mistakes: list[Mistake]  # the most common first
    overall: Ranking | None
    suspects: list[Suspect]


async def find_label_noise(fed: Federation, attributor: Attributor, known: list[Suspect] | None) -> LabelNoiseResult:
    """Finds the most common mistakes on the validation data, traces them to sites, and tests for label noise.

    If the search for label errors has been made, its suspects are `known`, and take the place of that test.
    """
    fed.announce("Counting mistakes")
    count, counted = CountMistakes(model=attributor.model), None
    if not fed.sites:
        total = count.zero()
    elif attributor.consenting:  # each site's own counts say which of them to ask for gradients
        total, counted = await fed.itemise("mistakes", count)
    else:
        total = await fed.sum("mistakes", count)
    if not (pairs := most_common(confusion := total.counts)):
        return LabelNoiseResult(mistakes=[], overall=None, suspects=[])

    traced: dict[Pair, np.ndarray] = {}
    for done, start in enumerate(starts := range(0, len(pairs), attributor.at_once)):
        fed.announce("Tracing mistakes to sites", done, len(starts))
        some = pairs[start : start + attributor.at_once]
        holdings = {site: sum(own.counts[pair] for pair in some) for site, own in (counted or {}).items()}
        task = attributor.task(DifferentiateMistakes, pairs=some)
        means = await attributor.means(fed, f"mistakes-{start}", holdings, task)
        traced |= {pair: scores for pair, scores in zip(some, means, strict=True) if scores is not None}

    # A site's values may lie at one end of a band for good reasons, as a children's hospital's ages do. Masks
    # have a check of their own.
    is_untestable = fed.protection.is_strict or attributor.model.card.task in ("regression", "segmentation")
    suspects = (known or []) if is_untestable or known is not None else await _suspects(fed, attributor, pairs, traced)
    mislabelled = {(suspect.label, suspect.truth) for suspect in suspects}
    weights = [confusion[pair] * (-1 if pair in mislabelled else 1) for pair in traced]
    rankings = {pair: attributor.ranked(traced.get(pair)) for pair in pairs}
    return LabelNoiseResult(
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
    class_pairs = [*pairs, *((prediction, label) for label, prediction in pairs)]
    fed.announce("Comparing the sites' labels")
    replies = await fed.collect("preferences", HistogramPreferences(model=attributor.model, pairs=class_pairs))
    histograms = {site: own.counts for site, own in replies.items()}
    if not attributor.is_complete:
        found = outliers(class_pairs, histograms, [list(histograms)] * len(class_pairs))
        return [suspect for suspect in found if not has_domain_shift(suspect, class_pairs, histograms)]
    candidates = [
        [first.site for first in attributor.ranked(sign * traced[pair]).sites[:1] if first.score > 0]
        if pair in traced
        else []
        for sign in (1, -1)
        for pair in pairs
    ]
    return outliers(class_pairs, histograms, candidates)


def outliers(
    class_pairs: list[Pair], histograms: Mapping[str, np.ndarray], candidates: list[list[str]]
) -> list[Suspect]:
    """Tests each class pair's `candidates` against all other sites, with Bonferroni's correction. Lowest p first."""
    tests, found = sum(max(1, len(sites)) for sites in candidates), dict[tuple[str, Pair], Suspect]()
    for index, ((truth, label), sites) in enumerate(zip(class_pairs, candidates, strict=True)):
        of_pair = {site: own[index] for site, own in histograms.items()}
        for site in sites:
            auc, p = mann_whitney(of_pair, site)
            if auc >= MIN_SIMILARITY and p * tests < LEVEL:
                found[site, (truth, label)] = Suspect(site=site, truth=truth, label=label, p=p * tests)
    return sorted(found.values(), key=lambda suspect: suspect.p)


def has_domain_shift(suspect: Suspect, class_pairs: list[Pair], histograms: Mapping[str, np.ndarray]) -> bool:
    """Whether even the site's examples labelled `truth` look more like that class than the other sites' do.

    That is domain shift, as from another camera, and not label noise, which would leave those examples as they are.
    """
    reverse = class_pairs.index((suspect.label, suspect.truth))
    auc, p = mann_whitney({site: own[reverse] for site, own in histograms.items()}, suspect.site)
    return auc < 0.5 and p > 1 - DOMAIN_SHIFT_LEVEL


def most_common(confusion: np.ndarray) -> list[Pair]:
    """The largest off-diagonal cells of a confusion matrix, as (label, prediction) pairs."""
    wrong = confusion - np.diag(confusion.diagonal())
    order = np.argsort(-wrong, axis=None, kind="stable")[:MAX_PAIRS]
    return [divmod(int(cell), len(wrong)) for cell in order if wrong.flat[cell]]


def mann_whitney(histograms: Mapping[str, np.ndarray], site: str) -> tuple[float, float]:
    """The Mann–Whitney test: the probability that a value of the site's is below one of the others', and its p."""
    from scipy.stats import mannwhitneyu

    if site not in histograms:
        return 0.5, 1
    others = np.sum(list(histograms.values()), axis=0) - histograms[site]
    there, elsewhere = (np.repeat(np.arange(len(counts)), counts) for counts in (histograms[site], others))
    if not (len(there) and len(elsewhere)):
        return 0.5, 1
    test = mannwhitneyu(elsewhere, there, alternative="greater", method="asymptotic")
    return float(test.statistic) / len(there) / len(elsewhere), float(np.nan_to_num(test.pvalue, nan=1))
