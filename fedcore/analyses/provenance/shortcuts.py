"""Who taught the model each concept, and which concepts look like one site's shortcut.

Neither a large effect nor a large share marks a shortcut, as some site always taught most of an ordinary concept.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from fedcore.analyses.census.tasks import Holdings
from fedcore.analyses.census.workflow import Census
from fedcore.analyses.concepts.findings import Concept, Findings
from fedcore.analyses.provenance.rankings import Ranking
from fedcore.analyses.provenance.site_scores import Attributor
from fedcore.analyses.provenance.tasks import DifferentiateEffects, WeighOwnEffects
from fedcore.core.values import Value
from fedcore.data.manifest import Split
from fedcore.protocol.federation import Federation

LEVEL, MIN_EFFECT = 0.01, 1.0  # after correcting for sites × concepts; in logits
GROUP_LEVEL = 0.05  # uncorrected, for the same test on whole groups of patients


class Shortcut(Value):
    concept: str
    site: str
    p: float  # corrected: that chance alone would leave so much of the concept at one site


async def teachers(
    fed: Federation, attributor: Attributor, findings: Findings, least: float, leads: list[Shortcut]
) -> dict[str, Ranking]:
    """By id, for the concepts whose effect is at `least` so large, either way, and for the `leads`."""
    concepts, taught = findings.concepts, dict[str, Ranking]()
    wanted = [
        index
        for index, concept in enumerate(concepts)
        if concept.effect is not None and (abs(concept.effect) >= least or concept.id in {x.concept for x in leads})
    ]
    for done, start in enumerate(starts := range(0, len(wanted), attributor.at_once)):
        fed.announce("Tracing concepts to sites", done, len(starts))
        some = wanted[start : start + attributor.at_once]
        holdings = sum((Counter(concepts[n].support) for n in some), Counter())
        means = await attributor.means(fed, f"concepts-{start}", holdings, _effects(attributor, findings, some))
        taught |= {concepts[n].id: attributor.ranked(scores) for n, scores in zip(some, means, strict=True)}
    return taught


def leads_in(findings: Findings, census: Census, splits: Sequence[Split], must_stand_out: bool) -> list[Shortcut]:
    """The concepts that one site holds and the model uses. The largest effect is first.

    `splits` are those whose images the concepts were counted in. Where nothing will say which site taught a concept
    most, it `must_stand_out` at its site, or one that two sites share would be listed for both.
    """
    most, leads = findings.dictionary.recipe.spec.images_per_class, []
    sizes = {site: holdings.least_group for site, holdings in census.sites.items()}
    for concept in sorted(findings.concepts, key=lambda concept: -(concept.effect or 0)):
        held = {
            site: max(having, min(most, _images(census.sites[site], splits, concept.label)))
            for site, having in concept.support.items()
        }
        for site in held if (concept.effect or 0) >= MIN_EFFECT else ():
            if must_stand_out and not stands_out(concept.support, held, site):
                continue
            p = chance_of(concept, site, held) * len(held) * len(findings.concepts)
            if p < LEVEL and chance_in_groups(concept, site, held, sizes) < GROUP_LEVEL:
                leads.append(Shortcut(concept=concept.id, site=site, p=p))
    return leads


def stands_out(support: Mapping[str, int], segmented: Mapping[str, int], site: str) -> bool:
    """Is the concept at least twice as common among this site's images as among any other's?"""
    rates = {name: having / max(1, segmented[name]) for name, having in support.items()}
    return all(rates[site] >= 2 * rate for name, rate in rates.items() if name != site)


def _images(holdings: Holdings, splits: Sequence[Split], label: str) -> int:
    return sum(holdings.images.get(split, {}).get(label, 0) for split in splits)


def confirmed(leads: list[Shortcut], taught: Mapping[str, Ranking]) -> list[Shortcut]:
    """Those that the same site taught most."""
    firsts = {
        concept: first.site for concept, ranking in taught.items() for first in ranking.sites[:1] if first.score > 0
    }
    return [lead for lead in leads if firsts.get(lead.concept) == lead.site]


async def confirmed_at_the_sites(
    fed: Federation, attributor: Attributor, findings: Findings, leads: list[Shortcut]
) -> list[Shortcut]:
    """Without gradients: those that the same site taught more than the average site did, by its own account.

    A lead stands if its site does not answer, as nothing then speaks against it.
    """
    keepers, places = attributor.keepers or [], {concept.id: n for n, concept in enumerate(findings.concepts)}
    found = []
    for number, lead in enumerate(leads):
        fed.announce("Checking shortcuts", number, len(leads))
        if lead.site in keepers:
            task = WeighOwnEffects(effects=_effects(attributor, findings, [places[lead.concept]]))
            part = (await fed.among([lead.site]).collect(f"lead-{number}", task, "those present")).get(lead.site)
            if part is None or part.added[0] > max(0, part.changes[0] / len(keepers)):
                found.append(lead)
    return found


def _effects(attributor: Attributor, findings: Findings, concepts: list[int]) -> DifferentiateEffects:
    dictionary = findings.dictionary
    return attributor.task(
        DifferentiateEffects, recipe=dictionary.recipe, centres=dictionary.centres, concepts=concepts
    )


def chance_of(concept: Concept, site: str, segmented: Mapping[str, int]) -> float:
    """That a site has so many of the images with the concept, were they drawn at random from their class's."""
    from scipy.stats import hypergeom

    everywhere, there = sum(concept.support.values()), concept.support.get(site, 0)
    return float(hypergeom.sf(there - 1, sum(segmented.values()), everywhere, segmented.get(site, 0)))


def chance_in_groups(concept: Concept, site: str, segmented: Mapping[str, int], sizes: Mapping[str, int]) -> float:
    """`chance_of`, counted in groups of each site's size.

    A group's segments fall to a concept together, so a stray group or two would otherwise pass for many images.
    """

    def in_groups(images: Mapping[str, int]) -> dict[str, int]:
        return {name: round(count / sizes[name]) for name, count in images.items()}

    return chance_of(concept.model_copy(update={"support": in_groups(concept.support)}), site, in_groups(segmented))
