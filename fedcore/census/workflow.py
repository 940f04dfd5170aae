"""Sites agree on classes by name, so a site that lacks one shifts no labels."""

from collections.abc import Collection

from fedcore.bus.values import Value
from fedcore.census.tasks import CountImages, Holdings
from fedcore.data.manifest import Split
from fedcore.errors import InputError, listing, suggestion
from fedcore.federation.steps import Federation
from fedcore.spec.experiment import Spec


class Census(Value):
    classes: list[str]
    sites: dict[str, Holdings]

    def sites_with(self, *splits: Split) -> list[str]:
        return [site for site, holdings in self.sites.items() if any(map(holdings.count, splits))]

    def warnings(self) -> list[str]:
        sites_by_class: dict[str, list[str]] = {}
        for site, holdings in self.sites.items():
            for name in holdings.empty_classes:
                sites_by_class.setdefault(name, []).append(site)
        empty = [f'The folder "{name}" holds no usable images at {listing(at)}.' for name, at in sites_by_class.items()]
        idle = [site for site in self.sites if site not in self.sites_with("train")]
        return empty + ([f"No training images fell to {listing(idle)}."] if idle else [])


async def take_census(fed: Federation, spec: Spec) -> Census:
    fed.announce("Counting images")
    sites = await fed.collect("census", CountImages())
    found = {label for holdings in sites.values() for counts in holdings.images.values() for label in counts}
    census = Census(classes=agree_on_classes(found, spec), sites=sites)
    if not census.sites_with("train") and (spec.train or spec.concepts):
        raise InputError("No site has a training image. Add more images: about 70% of them are used for training.")
    return census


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
