"""Sites agree on classes by name, so a site that lacks one shifts no labels."""

from collections.abc import Collection

from pydantic import Field

from fedcore.bus.values import Value
from fedcore.census.tasks import CountImages, Holdings
from fedcore.data.manifest import Split
from fedcore.errors import InputError, by_reason, listing, suggestion
from fedcore.federation.steps import Federation
from fedcore.spec.experiment import Spec


class Census(Value):
    classes: list[str]
    sites: dict[str, Holdings]
    refused: dict[str, str] = Field(default_factory=dict)  # sites whose data could not be counted, and why
    held_out: list[str] = Field(default_factory=list)

    def sites_with(self, *splits: Split) -> list[str]:
        """Other than those that are held out."""
        return [site for site, held in self.sites.items() if any(map(held.count, splits)) and site not in self.held_out]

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
        return empty + ([f"No training images fell to {listing(idle)}."] if idle else []) + refused + unused


async def take_census(fed: Federation, spec: Spec) -> Census:
    fed.announce("Counting images")
    sites = await fed.collect("census", CountImages())
    found = {label for holdings in sites.values() for counts in holdings.images.values() for label in counts}
    refused = (await fed.attendance("census")).rejected
    held_out = check_held_out(sites, spec)
    census = Census(classes=agree_on_classes(found, spec), sites=sites, refused=refused, held_out=held_out)
    if not census.sites_with("train") and (spec.train or spec.concepts):
        raise InputError("No site has a training image. Add more images: about 70% of them are used for training.")
    return census


async def welcome(fed: Federation, census: Census, with_refused: bool = True) -> Census:
    """Counts in the sites that have come since. The classes stay as they were agreed."""
    newcomers = await fed.newcomers("newcomers", [*census.sites, *([] if with_refused else census.refused)])
    if not newcomers.sites:
        return census
    joined = await newcomers.collect("welcome", CountImages(classes=census.classes), wait_for="those present")
    refused = census.refused | (await fed.attendance("welcome")).rejected
    return Census(
        classes=census.classes,
        sites=dict(sorted((census.sites | joined).items())),
        refused={site: why for site, why in refused.items() if site not in joined},
        held_out=census.held_out,
    )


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


def agree_on_classes(found: Collection[str], spec: Spec) -> list[str]:
    for name in spec.classes or []:
        if name not in found:
            raise InputError(f'No site has images of "{name}", which spec.classes names. {suggestion(name, found)}')
    if len(found) < 2:
        raise InputError(
            f'The data has only the class "{listing(found)}". A classifier needs two or more: '
            "give the folder that directly holds the class folders."
        )
    return sorted(found, key=lambda name: (0, len(name), name) if name.isdecimal() else (1, 0, name))
