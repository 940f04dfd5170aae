"""Sites agree on classes by name, so a site that lacks one shifts no labels."""

from collections import Counter
from collections.abc import Collection, Iterable
from itertools import combinations

from pydantic import Field

from fedcore.census.tasks import CountImages, CountSplits, Holdings
from fedcore.data.manifest import Split
from fedcore.data.naming import are_alike, spellings, spelt_as
from fedcore.errors import InputError, by_reason, listing, suggestion
from fedcore.federation.protection import Protection
from fedcore.federation.steps import Federation
from fedcore.federation.undertaking import asks_of
from fedcore.spec.experiment import Spec
from fedcore.spec.privacy import Consent
from fedcore.values import Value

MOST_COMPARED, MOST_DOUBTS = 300, 5  # classes that not every site has, and warnings about them
NO_CONSENT = "The run reads single updates, to which its owner has not consented."


class Census(Value):
    classes: list[str]
    sites: dict[str, Holdings]
    refused: dict[str, str] = Field(default_factory=dict)  # sites whose data could not be counted, and why
    held_out: list[str] = Field(default_factory=list)
    protection: Protection | None = None  # once it is decided

    def sites_with(self, *splits: Split) -> list[str]:
        """Other than those that are held out."""
        return [site for site, held in self.sites.items() if any(map(held.count, splits)) and site not in self.held_out]

    def protection_of(self, spec: Spec) -> Protection:
        return self.protection or Protection.asked_by(spec)

    def without_consent(self, consent: Consent, sites: Iterable[str]) -> list[str]:
        return [site for site in sites if consent not in self.sites[site].consents]

    @property
    def keeping_results(self) -> list[str]:
        return [site for site, held in self.sites.items() if held.introduction and held.introduction.keeps_results]

    @property
    def data_seals(self) -> dict[str, str]:
        return {site: held.data_seal for site, held in self.sites.items() if held.data_seal}

    def doubts(self) -> list[str]:
        """About classes with nearly one name, which no site has both of."""
        holders: dict[str, list[str]] = {}
        for site, holdings in sorted(self.sites.items()):
            for name in holdings.classes:
                holders.setdefault(name, []).append(site)
        patchy = sorted(name for name, sites in holders.items() if len(sites) < len(self.sites))[:MOST_COMPARED]
        pairs = (sorted(pair, key=lambda name: len(holders[name])) for pair in combinations(patchy, 2))
        return [
            f'"{rare}" at {listing(holders[rare])} and "{usual}" at {listing(holders[usual])} count as two classes. '
            f'If they are one, rename it, or write classes: {{"{rare}": "{usual}"}} in the first\'s dataset file.'
            for rare, usual in pairs
            if are_alike(rare, usual) and set(holders[rare]).isdisjoint(holders[usual])
        ][:MOST_DOUBTS]

    def warnings(self) -> list[str]:
        sites_by_class: dict[str, list[str]] = {}
        for site, holdings in self.sites.items():
            for name in holdings.empty_classes:
                sites_by_class.setdefault(name, []).append(site)
        empty = [f'The folder "{name}" holds no usable images at {listing(at)}.' for name, at in sites_by_class.items()]
        idle = sorted(self.sites.keys() - {*self.sites_with("train"), *self.held_out})
        refused = [f"Took no part: {line}" for line in by_reason(self.refused)]
        unused = [
            f"{site} joined after the classes were agreed, so its images of {listing(others)} were not used."
            for site, holdings in self.sites.items()
            if (others := holdings.other_classes)
        ]
        if withholding := [site for site, holdings in self.sites.items() if holdings.withholds]:
            unused.append(f"The policy of {listing(withholding)} leaves out a class where a split has too few of it.")
        return (
            self.doubts()
            + empty
            + ([f"No training images fell to {listing(idle)}."] if idle else [])
            + refused
            + unused
        )


async def take_census(fed: Federation, spec: Spec) -> Census:
    fed.announce("Counting images")
    sites = await fed.collect("census", _counting(fed))
    census = census_of(sites, (await fed.attendance("census")).rejected, spec)
    fed.hold_to(census.data_seals)
    check_quorums(census, spec)
    for doubt in census.doubts()[:1]:
        fed.tell(f"Warning: {doubt}")
    if not census.sites_with("train") and (spec.train or spec.concepts):
        raise InputError("No site has a training image. Add more images: about 70% of them are used for training.")
    return census


def census_of(counted: dict[str, Holdings], refused: dict[str, str], spec: Spec) -> Census:
    classes = agree_on_classes((own.classes for own in counted.values()), spec)
    sites = {site: holdings.spelt_as(classes) for site, holdings in counted.items()}
    return Census(classes=classes, sites=sites, refused=refused, held_out=check_held_out(counted, spec))


def check_quorums(census: Census, spec: Spec) -> None:
    """For each kind of work, before any is done."""
    for work in asks_of(spec):
        asked = census.sites_with("train") if work == "train" else list(census.sites)
        declined = {site: why for site in asked if (why := _declined(census.sites[site], work))}
        if len(asked) - len(declined) < (needed := min(spec.participation.quorum or len(asked), len(asked))):
            enough = f'The run needs {needed} of {len(asked)} sites for its "{work}" work, and cannot have them.'
            raise InputError("\n".join([enough, *by_reason(declined), "Put that right, and start a new run."]))


def _declined(holdings: Holdings, work: str) -> str | None:
    return holdings.introduction.declines.get(work) if holdings.introduction else None


async def welcome(fed: Federation, census: Census, with_refused: bool = True) -> Census:
    """Counts in the sites that have come since. The classes stay as they were agreed."""
    newcomers = await fed.newcomers("newcomers", [*census.sites, *([] if with_refused else census.refused)])
    if not newcomers.sites:
        return census
    joined = await newcomers.collect("welcome", _counting(fed, census.classes), wait_for="those present")
    refused = census.refused | (await fed.attendance("welcome")).rejected
    if fed.protection.needs_consent:
        refused |= {site: NO_CONSENT for site, held in joined.items() if "updates" not in held.consents}
        joined = {site: held for site, held in joined.items() if "updates" in held.consents}
    sites = dict(sorted((census.sites | joined).items()))
    refused = {site: why for site, why in refused.items() if site not in joined}
    census = census.model_copy(update={"sites": sites, "refused": refused})
    fed.hold_to(census.data_seals)
    return census


def _counting(fed: Federation, classes: list[str] | None = None) -> CountImages:
    return (CountSplits if fed.is_secure else CountImages)(classes=classes)


def check_held_out(sites: Collection[str], spec: Spec) -> list[str]:
    """They must be there from the start, or a misspelt name would let the real site train."""
    held_out = sorted(set(spec.evaluation.held_out_sites or []))
    for name in held_out:
        if name not in sites:
            raise InputError(
                f'spec.evaluation.heldOutSites names "{name}", which is not here. {suggestion(name, sites)}'
            )
    if len(held_out) == len(sites):
        raise InputError("spec.evaluation.heldOutSites names every site. Leave at least one in.")
    return held_out


def agree_on_classes(held: Iterable[Collection[str]], spec: Spec) -> list[str]:
    """Each in the spelling of spec.classes, or else of most sites."""
    used = Counter(name for names in held for name in names)
    found = set(spellings(used, spec.classes or ()).values())
    for name in spec.classes or []:
        if not spelt_as([name], found):
            raise InputError(f'No site has images of "{name}", which spec.classes names. {suggestion(name, found)}')
    if len(found) < 2:
        raise InputError(
            f'The data has only the class "{listing(found)}". A classifier needs two or more: '
            "give the folder that directly holds the class folders."
        )
    return sorted(found, key=lambda name: (0, len(name), name) if name.isdecimal() else (1, 0, name))
