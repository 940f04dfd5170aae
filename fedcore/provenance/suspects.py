"""The sites behind the model's most common mistakes, and whether one of them seems to have wrong labels.

Having taught a mistake is no sign of that: a site with many nines and no fours teaches that fours are nines. So a site
is named only if the examples that it labels "nine" also look more like fours than the other sites' nines do.
"""

from collections.abc import Mapping

import numpy as np

from fedcore.federation.steps import Federation
from fedcore.provenance.attributing import Attributor
from fedcore.provenance.shares import Ranking
from fedcore.provenance.tasks import CountMistakes, DifferentiateMistakes, Pair, SpreadPreferences
from fedcore.values import Value

MOST_PAIRS = 5
LEVEL = 0.01  # after correcting for the number of tests
LEAST_LIKENESS = 0.6  # the chance that one of the site's examples looks more like the other class than another site's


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
    model = attributor.model
    count = CountMistakes(model=model)
    total, counted = await fed.itemise("mistakes", count) if fed.sites else (count.zero(), {})
    if not (pairs := most_common(confusion := total.counts)):
        return Inquiry(mistakes=[], overall=None, suspects=[])

    scores: dict[Pair, np.ndarray] = {}
    for done, start in enumerate(starts := range(0, len(pairs), attributor.at_once)):
        fed.announce("Tracing mistakes to sites", done, len(starts))
        some = pairs[start : start + attributor.at_once]
        holdings = {site: sum(own.counts[pair] for pair in some) for site, own in (counted or {}).items()}
        means = await attributor.means(fed, f"mistakes-{start}", holdings, DifferentiateMistakes, pairs=some)
        scores |= zip(some, means, strict=True)

    # Where the other sites outvote the one with wrong labels, the "mistakes" are its own, and it taught their opposite.
    leads = [(pair, scores[pair]) for pair in pairs] + [
        ((answer, label), -scores[label, answer]) for label, answer in pairs
    ]
    fed.announce("Comparing the sites' labels")
    spread = SpreadPreferences(model=model, pairs=[pair for pair, _ in leads])
    spreads = {} if fed.is_secure else await fed.collect("preferences", spread)
    suspects: dict[tuple[str, Pair], Suspect] = {}
    for index, ((truth, label), own) in enumerate(leads):
        site = attributor.ranked(own).sites[0].site
        likeness, p = compared({name: theirs.counts[index] for name, theirs in spreads.items()}, site)
        if own.max() > 0 and likeness >= LEAST_LIKENESS and p * len(leads) < LEVEL:
            suspects[site, (truth, label)] = Suspect(site=site, truth=truth, label=label, p=p * len(leads))

    mislabelled = {(suspect.label, suspect.truth) for suspect in suspects.values()}
    weights = [confusion[pair] * (-1 if pair in mislabelled else 1) for pair in pairs]
    return Inquiry(
        mistakes=[
            Mistake(label=a, answer=b, count=confusion[a, b], of=confusion[a].sum(), ranking=attributor.ranked(own))
            for (a, b), own in scores.items()
        ],
        overall=attributor.ranked(np.dot(weights, list(scores.values())) / np.abs(weights).sum()),
        suspects=sorted(suspects.values(), key=lambda suspect: suspect.p),
    )


def most_common(confusion: np.ndarray) -> list[Pair]:
    wrong = confusion - np.diag(confusion.diagonal())
    order = np.argsort(-wrong, axis=None, kind="stable")[:MOST_PAIRS]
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
