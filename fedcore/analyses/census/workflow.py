"""The census, a run's first round: it counts the sites' examples, and agrees on the task and the classes.

Sites agree on classes by name, so a site that lacks one shifts no labels. The census is journalled, so a replay
decides the same.
"""

from collections.abc import Collection, Iterable
from itertools import combinations
from typing import Annotated

from pydantic import Field

from fedcore.analyses.census.classes import agree_on_classes, agree_on_task
from fedcore.analyses.census.geometry import agree_on_resampling
from fedcore.analyses.census.groups import Grouping, agree
from fedcore.analyses.census.tasks import CountImages, CountSplits, Holdings
from fedcore.core.errors import InputError, by_reason, listing, suggestion
from fedcore.core.values import IfSet, Value
from fedcore.data.class_names import are_alike, class_key
from fedcore.data.manifest import Split
from fedcore.data.resampling import Resample
from fedcore.data.targets import SEVERAL
from fedcore.problems.value_scale import ValueScale
from fedcore.protocol.disclosures import asks_of
from fedcore.protocol.federation import Federation, Protection
from fedcore.spec.dataset import ProblemName
from fedcore.spec.experiment import Spec
from fedcore.spec.privacy import Consent

MAX_COMPARED = 300  # how many class names are compared with each other for typos
MAX_WARNINGS = 5  # of one kind
NO_CONSENT = "The run reads single updates, to which its owner has not consented."
# The kinds of labels that a site may have in a run of each task. Any other task needs "multiclass".
LABELLINGS_FOR_TASK = {
    "multilabel": ["multilabel", "multiclass"],
    "regression": ["regression"],
    "segmentation": ["segmentation"],
}


class Census(Value):
    """The run's classes, and the sites that take part with their counts."""

    classes: list[str]
    sites: dict[str, Holdings]
    refused: dict[str, str] = Field(default_factory=dict)  # sites whose data could not be counted, and why
    held_out: list[str] = Field(default_factory=list)
    protection: Protection | None = None  # once it is decided
    intensity_warning: Annotated[str | None, IfSet] = None  # about the scale of deep images
    task: ProblemName = "multiclass"

    def sites_with(self, *splits: Split) -> list[str]:
        """The sites that have examples in one of the splits, and are not held out."""
        return [site for site, held in self.sites.items() if any(map(held.count, splits)) and site not in self.held_out]

    def sites_with_any(self, split: Split) -> list[str]:
        """The same for one split, with the sites whose policy withholds all of theirs."""
        holders = (site for site, held in self.sites.items() if held.count(split) or held.withholds_in(split))
        return [site for site in holders if site not in self.held_out]

    def groupings(self) -> list[Grouping]:
        return agree(held.groups or {} for held in self.sites.values())

    def value_scale(self) -> ValueScale | None:
        """The scale of a number to predict, from the ranges of the sites that are not held out."""
        if self.task != "regression":
            return None
        if not (ends := [end for site in self.sites_with("val", "test") for end in self.sites[site].span or ()]):
            raise InputError(
                f"No site has enough validation and test patients to give the range of {self.classes[0]}. Add examples."
            )
        return ValueScale.spanning(min(ends), max(ends))

    def resampling(self, spec: Spec) -> Resample | None:
        """The preprocessing of a new model, unless it is a classifier of square images or of texts."""
        if any(held.has_texts for held in self.sites.values()):
            return None
        rasters = {site: self.sites[site].rasters for site in self.sites_with("train", "val", "test")}
        return agree_on_resampling(rasters, spec.model, self.task == "segmentation") if rasters else None

    def protection_of(self, spec: Spec) -> Protection:
        return self.protection or Protection.asked_by(spec)

    def without_consent(self, consent: Consent, sites: Iterable[str]) -> list[str]:
        return [site for site in sites if consent not in self.sites[site].consents]

    @property
    def keeping_results(self) -> list[str]:
        """The sites that keep their own copy of the run's results."""
        return [site for site, held in self.sites.items() if held.introduction and held.introduction.keeps_results]

    @property
    def data_seals(self) -> dict[str, str]:
        return {site: held.data_seal for site, held in self.sites.items() if held.data_seal}

    def near_miss_warnings(self) -> list[str]:
        """Warnings about pairs of classes that have nearly the same name, where no site has both."""
        holders: dict[str, list[str]] = {}
        for site, holdings in sorted(self.sites.items()):
            for name in holdings.classes:
                holders.setdefault(name, []).append(site)
        not_everywhere = sorted(name for name, sites in holders.items() if len(sites) < len(self.sites))[:MAX_COMPARED]
        pairs = (sorted(pair, key=lambda name: len(holders[name])) for pair in combinations(not_everywhere, 2))
        return [
            f'"{rare}" at {listing(holders[rare])} and "{usual}" at {listing(holders[usual])} count as two classes. '
            f'If they are one, rename it, or write classes: {{"{rare}": "{usual}"}} in the first\'s dataset file.'
            for rare, usual in pairs
            if are_alike(rare, usual) and set(holders[rare]).isdisjoint(holders[usual])
        ][:MAX_WARNINGS]

    def warnings(self) -> list[str]:
        empty_at: dict[str, list[str]] = {}
        for site, holdings in self.sites.items():
            for name in holdings.empty_classes:
                empty_at.setdefault(name, []).append(site)
        found = self.near_miss_warnings() + ([self.intensity_warning] if self.intensity_warning else [])
        if self.task in SEVERAL:
            found += self._absent_labels()
        else:
            found += [f'The folder "{name}" holds no usable images at {listing(at)}.' for name, at in empty_at.items()]
        if leaked := sum(holdings.leaked or 0 for holdings in self.sites.values()):
            found.append(
                "The data's own splits part some patients or copies of an image. So that the test is not flattered, "
                f"{leaked:,} of the examples were dropped from training or validation."
            )
        if idle := sorted(self.sites.keys() - {*self.sites_with("train"), *self.held_out}):
            found.append(f"No training images fell to {listing(idle)}.")
        found += [f"Took no part: {line}" for line in by_reason(self.refused)]
        found += [
            f"{site} joined after the classes were agreed, so its images of {listing(others)} were not used."
            for site, holdings in self.sites.items()
            if (others := holdings.other_classes)
        ]
        columns = {class_key(column): column for held in self.sites.values() for column in held.groups or ()}
        if lost := columns.keys() - {class_key(grouping.column) for grouping in self.groupings()}:
            names = listing(sorted(columns[key] for key in lost))
            found.append(f"There are no figures by {names}, as no site has enough patients with any one value.")
        if withholding := [site for site, holdings in self.sites.items() if holdings.withholds]:
            leaves = f"The policy of {listing(withholding)} leaves out a class where a split has too few of it."
            counts = " Such examples count only in pooled validation and test figures, if a secure sum can hide them."
            found.append(leaves + counts * any(self.sites[site].withholds_in("val", "test") for site in withholding))
        return found

    def _absent_labels(self) -> list[str]:
        unseen = sorted({name for own in self.sites.values() for name in own.empty_classes} - set(self.classes))
        lacking = {site: [name for name in self.classes if name not in own.classes] for site, own in self.sites.items()}
        return [f"No example at any site has {listing(unseen)}, so the model has no such label."] * bool(unseen) + [
            f"No example that {site} could use has {listing(names)}. If that site never looked for it, the model "
            "learns from wrong negatives there: leave it out of spec.classes."
            for site, names in lacking.items()
            if names
        ][:MAX_WARNINGS]


async def take_census(fed: Federation, spec: Spec) -> Census:
    """Counts the sites' examples, and checks before any other work that the run can go ahead with them."""
    fed.announce("Counting images")
    sites = await fed.collect("census", _counting(fed, None, spec.evaluation.groups))
    census = census_of(sites, (await fed.participation("census")).rejected, spec)
    fed.hold_to(census.data_seals)
    _check_quorums(census, spec)
    _check_groups(census, spec)
    for warning in census.near_miss_warnings()[:1]:
        fed.set_status_line(f"Warning: {warning}")
    if not census.sites_with("train") and (spec.train or spec.concepts):
        raise InputError("No site has a training image. Add more images: about 70% of them are used for training.")
    return census


def census_of(counted: dict[str, Holdings], refused: dict[str, str], spec: Spec) -> Census:
    """The census from the sites' replies. `refused` gives the reason for each site that could not be counted."""
    task = agree_on_task({site: own.labelling for site, own in counted.items()}, spec.task)
    classes = agree_on_classes((own.classes for own in counted.values()), spec, task)
    sites = {site: holdings.spelt_as(classes) for site, holdings in counted.items()}
    return Census(classes=classes, sites=sites, refused=refused, held_out=check_held_out(counted, spec), task=task)


def _check_quorums(census: Census, spec: Spec) -> None:
    """Checks that enough sites' policies allow each kind of work that the run needs."""
    for work in (work for work, ask in asks_of(spec).items() if not ask.is_optional):
        asked = census.sites_with("train") if work == "train" else list(census.sites)
        declined = {site: why for site in asked if (why := census.sites[site].declines(work))}
        if len(asked) - len(declined) < (needed := min(spec.participation.quorum or len(asked), len(asked))):
            enough = f'The run needs {needed} of {len(asked)} sites for its "{work}" work, and cannot have them.'
            raise InputError("\n".join([enough, *by_reason(declined), "Put that right, and start a new run."]))


def _check_groups(census: Census, spec: Spec) -> None:
    found = {column for held in census.sites.values() for column in held.groups or ()}
    if absent := [column for column in spec.evaluation.groups or () if column not in found]:
        raise InputError(
            f'spec.evaluation.groups names "{absent[0]}", which no site has. '
            "Check its spelling, and that the sites' dataset files list it under columns.groups."
        )


async def add_new_sites(fed: Federation, census: Census, with_refused: bool = True) -> Census:
    """Adds the sites that have joined since the census. The classes stay as they were agreed."""
    newcomers = await fed.newcomers("newcomers", [*census.sites, *([] if with_refused else census.refused)])
    if not newcomers.sites:
        return census
    joined = await newcomers.collect("welcome", _counting(fed, census.classes, []), wait_for="those present")
    refused = census.refused | (await fed.participation("welcome")).rejected
    if fed.protection.needs_consent:
        refused |= {site: NO_CONSENT for site, held in joined.items() if "updates" not in held.consents}
        joined = {site: held for site, held in joined.items() if "updates" in held.consents}
    suitable = LABELLINGS_FOR_TASK.get(census.task, ["multiclass"])
    misfits = {site for site, held in joined.items() if held.labelling not in suitable}
    refused |= dict.fromkeys(misfits, f"Its labels do not suit the run's task, {census.task}.")
    joined = {site: held for site, held in joined.items() if site not in misfits}
    sites = dict(sorted((census.sites | joined).items()))
    refused = {site: why for site, why in refused.items() if site not in joined}
    census = census.model_copy(update={"sites": sites, "refused": refused})
    fed.hold_to(census.data_seals)
    return census


async def recount(fed: Federation, census: Census) -> Census:
    """The census of the same sites, once their examples have been split in another way."""
    counted = await fed.collect("census", _counting(fed, census.classes, []))
    return census.model_copy(update={"sites": counted, "held_out": []})


def check_held_out(sites: Collection[str], spec: Spec) -> list[str]:
    """The held-out sites. They must be there from the start, or a misspelt name would let the real site train."""
    held_out = sorted(set(spec.evaluation.held_out_sites or []))
    for name in held_out:
        if name not in sites:
            advice = suggestion(name, sites)
            raise InputError(f'spec.evaluation.heldOutSites names "{name}", which is not here. {advice}')
    if len(held_out) == len(sites):
        raise InputError("spec.evaluation.heldOutSites names every site. Leave at least one in.")
    return held_out


def _counting(fed: Federation, classes: list[str] | None, groups: list[str] | None) -> CountImages:
    return (CountSplits if fed.protection.is_strict else CountImages)(classes=classes, groups=groups)
