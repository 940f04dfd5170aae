"""Makes the drift reference as a part of every run, where all of its sites allow that."""

from typing import NamedTuple

from fedcore.analyses.base import Analysis, RunContext
from fedcore.analyses.census.workflow import Census
from fedcore.analyses.drift.reference import MIN_EXAMPLES, MIN_PATIENTS, Reference, width_for
from fedcore.analyses.drift.tasks import CountDistances, SumDescriptors
from fedcore.core.errors import by_reason, listing
from fedcore.data.manifest import Split
from fedcore.protocol.federation import Federation
from fedcore.protocol.tasks import MIN_SITES_FOR_SMALL_GROUPS

PATIENTS = 600  # the sample size that is aimed for, at all sites together
MIN_AT_A_SITE = 100  # each site is asked for at least so many patients, so that its own mean is known well
MIN_VOLUMES_AT_A_SITE = 25  # the same for volumes, each of which takes a second or more
TOO_FEW = f"It takes {MIN_PATIENTS} patients or more."


class NoReference(NamedTuple):
    why: str


class DriftReferenceAnalysis(Analysis):
    run_stage = "evaluation"

    @classmethod
    def is_requested(cls, context: RunContext) -> bool:
        return context.spec.makes_drift_reference

    async def run_in_context(self, fed: Federation, context: RunContext) -> Reference | NoReference:
        census, model = context.census, context.model
        splits: list[Split] = ["val", "test"] if context.spec.privacy.noise_multiplier else ["val", "test", "train"]
        fed = fed.among(census.sites_with(*splits))
        most = max(MIN_AT_A_SITE, PATIENTS // max(1, len(fed.sites)))
        if model.card.reads_volumes:
            most = max(MIN_VOLUMES_AT_A_SITE, most // 8)
        held = (census.sites[site] for site in fed.sites)
        sizes = [min(most, own.patients or most, sum(map(own.count, splits))) for own in held]
        if sum(sizes) < MIN_PATIENTS:
            return NoReference(TOO_FEW)
        # With two sites, the sums would reveal each one's mean, which `secureAggregation: true` promises to hide.
        fewest = MIN_SITES_FOR_SMALL_GROUPS if fed.protection.is_strict else 2
        sample = {"model": model, "splits": splits, "patients": most, "width": width_for(sum(sizes))}
        task = SumDescriptors(**sample, with_site=sum(size >= MIN_EXAMPLES for size in sizes) >= fewest)
        if why := _obstacle(fed, census, task):
            return NoReference(why)
        fed.announce("Describing the data, for the test for drift")
        moments = await fed.sum("reference.moments", task)
        if moments.patients < MIN_PATIENTS:
            return NoReference(TOO_FEW)
        pooled = moments.gaussian(min(task.width, width_for(moments.patients)))
        counted = fed.among((await fed.participation("reference.moments")).counted)
        histogram = await counted.sum("reference.distances", CountDistances(**sample, pooled=pooled))
        return Reference.of(moments, pooled, histogram.counts)


def _obstacle(fed: Federation, census: Census, task: SumDescriptors) -> str | None:
    """Why the sums cannot be taken at all sites, or None. A reference without a site would call its data drift."""
    if declined := {site: why for site in fed.sites if (why := census.sites[site].declines(task.work))}:
        return " ".join(by_reason(declined))
    if fed.masks(task):
        return None if fed.can_mask else "Its sums must be secure, and the sites are too few or too many for that."
    if lacking := census.without_consent("updates", fed.sites):
        return f"Without a secure sum it needs the consent to single updates of {listing(lacking)}."
    return None
