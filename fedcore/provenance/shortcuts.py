"""Who taught the model each concept, and which concepts look like one site's shortcut.

Neither a large effect nor a large share marks a shortcut, as some site always taught most of an ordinary concept.
"""

from collections import Counter
from collections.abc import Mapping

from fedcore.census.workflow import Census
from fedcore.concepts.findings import Concept, Findings
from fedcore.federation.steps import Federation
from fedcore.provenance.attributing import Attributor
from fedcore.provenance.shares import Ranking
from fedcore.provenance.tasks import DifferentiateEffects
from fedcore.values import Value

LEVEL, LEAST_EFFECT = 0.01, 1.0  # after correcting for sites × concepts; in logits


class Shortcut(Value):
    concept: str
    site: str
    p: float  # corrected: that chance alone would leave so much of the concept at one site


async def teachers(
    fed: Federation, attributor: Attributor, findings: Findings, least: float, leads: list[Shortcut]
) -> dict[str, Ranking]:
    """By id, for the concepts whose effect is at `least` so large, either way, and for the `leads`."""
    concepts, dictionary, taught = findings.concepts, findings.dictionary, dict[str, Ranking]()
    wanted = [
        index
        for index, concept in enumerate(concepts)
        if concept.effect is not None and (abs(concept.effect) >= least or concept.id in {x.concept for x in leads})
    ]
    for done, start in enumerate(starts := range(0, len(wanted), attributor.at_once)):
        fed.announce("Tracing concepts to sites", done, len(starts))
        some = wanted[start : start + attributor.at_once]
        holdings = sum((Counter(concepts[n].support) for n in some), Counter())
        what = {"recipe": dictionary.recipe, "centres": dictionary.centres, "concepts": some}
        means = await attributor.means(fed, f"concepts-{start}", holdings, DifferentiateEffects, **what)
        taught |= {concepts[n].id: attributor.ranked(scores) for n, scores in zip(some, means, strict=True)}
    return taught


def leads_in(findings: Findings, census: Census) -> list[Shortcut]:
    """The concepts that one site holds and the model uses. The largest effect is first."""
    most, leads = findings.dictionary.recipe.spec.images_per_class, []
    for concept in sorted(findings.concepts, key=lambda concept: -(concept.effect or 0)):
        held = {
            site: max(having, min(most, census.sites[site].images["train"].get(concept.label, 0)))
            for site, having in concept.support.items()
        }
        for site in held if (concept.effect or 0) >= LEAST_EFFECT else ():
            if (p := chance_of(concept, site, held) * len(held) * len(findings.concepts)) < LEVEL:
                leads.append(Shortcut(concept=concept.id, site=site, p=p))
    return leads


def confirmed(leads: list[Shortcut], taught: Mapping[str, Ranking]) -> list[Shortcut]:
    """Those that the same site taught most."""
    firsts = {concept: ranking.sites[0] for concept, ranking in taught.items()}
    return [lead for lead in leads if firsts[lead.concept].site == lead.site and firsts[lead.concept].score > 0]


def chance_of(concept: Concept, site: str, segmented: Mapping[str, int]) -> float:
    """That a site has so many of the images with the concept, were they drawn at random from their class's."""
    from scipy.stats import hypergeom

    everywhere, there = sum(concept.support.values()), concept.support.get(site, 0)
    return float(hypergeom.sf(there - 1, sum(segmented.values()), everywhere, segmented.get(site, 0)))
