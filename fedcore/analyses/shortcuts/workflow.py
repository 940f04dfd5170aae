"""The search for shortcuts at the hub: it gathers the sites' candidates, tests each, and fetches pictures."""

from typing import Literal

from pydantic import Field

from fedcore.analyses.confounding.verdict import Confounding
from fedcore.analyses.shortcuts.candidates import NominateLooks
from fedcore.analyses.shortcuts.intervention import Answered, CountFlips, Flips, ShowFlip
from fedcore.core.values import Value
from fedcore.data.looks import SiteLook
from fedcore.models.classifier import Classifier
from fedcore.protocol.federation import Federation
from fedcore.spec.experiment import ShortcutSpec

MAX_SITES_SHOWN = 3


class Tested(Value):
    candidate: SiteLook
    is_controlled: bool  # if not, nothing shows that the look is not the class's own
    flips: Flips
    pictures: dict[str, tuple[Answered, Answered]] = Field(default_factory=dict)  # by the site that they are from


class Search(Value):
    tested: list[Tested] = Field(default_factory=list)
    untried: int = 0  # candidates beyond the Experiment's limit
    why_none: Literal["one site", "alike"] | None = None  # if no site was asked for candidates


async def search(fed: Federation, model: Classifier, confounding: Confounding | None, spec: ShortcutSpec) -> Search:
    if not confounding or confounding.looks == "alike":
        return Search(why_none="alike" if confounding else "one site")
    fed, classes = fed.among(confounding.sites), model.card.classes
    fed.announce("Looking for shortcuts")
    nominate = NominateLooks(card=model.card, described=confounding.described, pooled=confounding.mix)
    replies = await fed.collect("candidates", nominate)
    nominated = [
        (site, one) for site, reply in sorted(replies.items()) for one in reply.found if one.label < len(classes)
    ]
    chosen, tested = sorted(nominated, key=lambda pair: -pair[1].excess)[: spec.max_candidates], []
    for number, (site, nomination) in enumerate(chosen, 1):
        fed.announce("Testing shortcuts", number - 1, len(chosen))
        candidate = SiteLook(site=site, label=classes[nomination.label], look=nomination.look)
        flips = await count_flips(fed, f"flips-{number}", model, candidate, spec)
        is_found = flips.verdict(len(chosen)) == "found"
        pictures = await _pictures(fed, f"pictures-{number}", model, candidate, spec) if is_found else {}
        tested.append(
            Tested(candidate=candidate, is_controlled=nomination.is_controlled, flips=flips, pictures=pictures)
        )
    return Search(tested=tested, untried=len(nominated) - len(chosen))


async def count_flips(fed: Federation, key: str, model: Classifier, candidate: SiteLook, spec: ShortcutSpec) -> Flips:
    """The candidate's own site is asked too, and adds nothing, so that the secure sum has all the run's sites."""
    return await fed.sum(key, CountFlips(model=model, candidate=candidate, images=spec.test_images))


async def _pictures(
    fed: Federation, key: str, model: Classifier, candidate: SiteLook, spec: ShortcutSpec
) -> dict[str, tuple[Answered, Answered]]:
    showing = fed.among([site for site in fed.sites if site != candidate.site][:MAX_SITES_SHOWN])
    sent = await showing.collect(key, ShowFlip(model=model, candidate=candidate, images=spec.test_images), "deadline")
    return {site: pair for site, pairs in sent.items() for pair in pairs.found}
