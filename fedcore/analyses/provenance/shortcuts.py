"""Spurious correlations: traces concepts to the sites that taught them, and finds those that are a site's shortcut.

Neither a large effect nor a large share is enough to mark a shortcut, as some site always taught most of an ordinary
concept. So a suspected shortcut must also be concentrated at one site, by a hypergeometric test.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from fedcore.analyses.census.workflow import Census
from fedcore.analyses.concepts.findings import DISQUALIFYING, Findings
from fedcore.analyses.provenance.rankings import Ranking
from fedcore.analyses.provenance.site_scores import Attributor
from fedcore.analyses.provenance.tasks import DifferentiateEffects, WeighOwnEffects
from fedcore.core.values import Value
from fedcore.data.manifest import Split
from fedcore.protocol.federation import Federation
from fedcore.spec.experiment import Spec

LEVEL = 0.01  # the significance level, after correcting for sites × concepts
MIN_EFFECT = 1.0  # in logits
GROUP_LEVEL = 0.05  # uncorrected, for the same test on whole groups of patients
POWER_AGAINST = 0.5  # the share of a site's images of a class that have a concept, where no other site's do


class Shortcut(Value):
    concept: str
    site: str
    p: float  # the corrected p-value of finding so much of the concept at one site


class Power(Value):
    """The pairs of a site and a class, and those in which the counts would show a concept of `POWER_AGAINST`."""

    pairs: int
    with_power: int


async def find_shortcuts(
    fed: Federation, attributor: Attributor, census: Census, findings: Findings, spec: Spec
) -> tuple[dict[str, Ranking], list[Shortcut]]:
    """The sites' ranking for each traced concept, and the shortcuts whose site also taught the concept most."""
    assert spec.provenance
    splits = _counted_splits(spec)
    suspected, taught = suspected_shortcuts(findings, census, splits, must_stand_out=False), dict[str, Ranking]()
    if attributor.consenting:
        taught = await trace_concepts(fed, attributor, findings, spec.provenance.least_effect, suspected)
    if attributor.is_complete:
        firsts = {name: top.site for name, ranking in taught.items() for top in ranking.sites[:1] if top.score > 0}
        return taught, [shortcut for shortcut in suspected if firsts.get(shortcut.concept) == shortcut.site]
    suspected = suspected_shortcuts(findings, census, splits, must_stand_out=True)
    if attributor.kept_at and not spec.privacy.noise_multiplier:
        return taught, await confirmed_at_the_sites(fed, attributor, findings, suspected)
    return taught, suspected


async def trace_concepts(
    fed: Federation, attributor: Attributor, findings: Findings, min_effect: float, suspected: list[Shortcut]
) -> dict[str, Ranking]:
    """Ranks the sites for each suspected concept, and for each with an absolute effect of at least `min_effect`."""
    concepts, taught = findings.concepts, dict[str, Ranking]()
    wanted = [
        index
        for index, concept in enumerate(concepts)
        if concept.effect is not None
        and (abs(concept.effect) >= min_effect or concept.id in {one.concept for one in suspected})
    ]
    for done, start in enumerate(starts := range(0, len(wanted), attributor.at_once)):
        fed.announce("Tracing concepts to sites", done, len(starts))
        some = wanted[start : start + attributor.at_once]
        holdings = sum((Counter(concepts[n].support) for n in some), Counter())
        means = await attributor.means(fed, f"concepts-{start}", holdings, _effects(attributor, findings, some))
        taught |= {concepts[n].id: attributor.ranked(scores) for n, scores in zip(some, means, strict=True)}
    return taught


def suspected_shortcuts(
    findings: Findings, census: Census, splits: Sequence[Split], must_stand_out: bool
) -> list[Shortcut]:
    """The suspected shortcuts: concepts that the model uses and one site holds. The largest effect is first.

    `splits` are those whose images the concepts were counted in. Set `must_stand_out` if no ranking will say which site
    taught a concept most, or a concept that two sites share would be listed for both.
    """
    suspected = []
    for concept in sorted(findings.concepts, key=lambda concept: -(concept.effect or 0)):
        segmented = _segmented(findings, census, splits, concept.label)
        held = {site: max(having, segmented[site]) for site, having in concept.support.items()}
        for site in held if (concept.effect or 0) >= MIN_EFFECT and DISQUALIFYING.isdisjoint(concept.flags) else ():
            if must_stand_out and not stands_out(concept.support, held, site):
                continue
            if (p := _significant_p(concept.support, site, held, findings, census)) is not None:
                suspected.append(Shortcut(concept=concept.id, site=site, p=p))
    return suspected


def power_of_counts(findings: Findings, census: Census, spec: Spec) -> Power:
    shown = []
    for label in {concept.label for concept in findings.concepts}:
        held = {site: n for site, n in _segmented(findings, census, _counted_splits(spec), label).items() if n}
        shown += [
            _significant_p({site: int(POWER_AGAINST * n)}, site, held, findings, census) is not None
            for site, n in held.items()
        ]
    return Power(pairs=len(shown), with_power=sum(shown))


def _significant_p(
    support: Mapping[str, int], site: str, held: Mapping[str, int], findings: Findings, census: Census
) -> float | None:
    sizes = {name: holdings.least_group for name, holdings in census.sites.items()}
    p = concentration_p(support, site, held) * len(held) * len(findings.concepts)
    return p if p < LEVEL and concentration_p_in_groups(support, site, held, sizes) < GROUP_LEVEL else None


def stands_out(support: Mapping[str, int], segmented: Mapping[str, int], site: str) -> bool:
    """Whether the concept is at least twice as common among this site's images as among any other's."""
    rates = {name: having / max(1, segmented[name]) for name, having in support.items()}
    return all(rates[site] >= 2 * rate for name, rate in rates.items() if name != site)


def _counted_splits(spec: Spec) -> list[Split]:
    return ["val", "test"] if spec.privacy.noise_multiplier else ["train"]


def _segmented(findings: Findings, census: Census, splits: Sequence[Split], label: str) -> dict[str, int]:
    """How many images of a class each site has segmented."""
    limit = findings.dictionary.recipe.spec.images_per_class
    return {
        site: min(limit, sum(holdings.images.get(split, {}).get(label, 0) for split in splits))
        for site, holdings in census.sites.items()
    }


async def confirmed_at_the_sites(
    fed: Federation, attributor: Attributor, findings: Findings, suspected: list[Shortcut]
) -> list[Shortcut]:
    """Confirms shortcuts without sharing gradients: the site must find that it taught more than the average site.

    A suspicion is kept if its site does not reply, as there is then no evidence against it.
    """
    kept_at, indices = attributor.kept_at or [], {concept.id: n for n, concept in enumerate(findings.concepts)}
    found = []
    for number, shortcut in enumerate(suspected):
        fed.announce("Checking shortcuts", number, len(suspected))
        if shortcut.site in kept_at:
            task = WeighOwnEffects(effects=_effects(attributor, findings, [indices[shortcut.concept]]))
            replies = await fed.among([shortcut.site]).collect(f"lead-{number}", task, "those present")
            part = replies.get(shortcut.site)
            if part is None or part.added[0] > max(0, part.changes[0] / len(kept_at)):
                found.append(shortcut)
    return found


def _effects(attributor: Attributor, findings: Findings, concepts: list[int]) -> DifferentiateEffects:
    recipe, centres = findings.dictionary.recipe, findings.dictionary.centres
    return attributor.task(DifferentiateEffects, recipe=recipe, centres=centres, concepts=concepts)


def concentration_p(support: Mapping[str, int], site: str, segmented: Mapping[str, int]) -> float:
    """The hypergeometric p-value of a site holding so many of its class's images that contain the concept."""
    from scipy.stats import hypergeom

    everywhere, there = sum(support.values()), support.get(site, 0)
    return float(hypergeom.sf(there - 1, sum(segmented.values()), everywhere, segmented.get(site, 0)))


def concentration_p_in_groups(
    support: Mapping[str, int], site: str, segmented: Mapping[str, int], sizes: Mapping[str, int]
) -> float:
    """`concentration_p`, counted in groups of each site's minimum size.

    A group's segments are assigned to a concept together, so a stray group or two would otherwise pass for many images.
    """

    def in_groups(images: Mapping[str, int]) -> dict[str, int]:
        return {name: round(count / sizes[name]) for name, count in images.items()}

    return concentration_p(in_groups(support), site, in_groups(segmented))
