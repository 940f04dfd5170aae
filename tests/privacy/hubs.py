"""Whole runs as a standing hub conducts them, at sites with the deployed policy."""

from contextlib import asynccontextmanager

from fedcore.pipeline.conduct import conduct
from fedcore.site.policy import Policy
from tests.harness import experiment_of, federation

BOTH = ["updates", "gradients"]


def deployed(*consent, **policy):
    """A deployed site's policy, without approval: the harness proposes no run, so there is none to approve."""
    return Policy(**{"approval": False, "consent": list(consent)} | policy)


def on_a_hub(sites, participation=(), **spec):
    spec = {"model": {"name": "small_cnn"}, "participation": {"sites": len(sites), **dict(participation)}} | spec
    return experiment_of(**spec)


@asynccontextmanager
async def hub_of(server, folder, sites, consents=(), started=None):
    """Yields a testbed whose sites have the deployed policy. `consents` says what each site consents to, by name."""
    async with federation(server, folder, sites, started=[]) as bed:
        for site in started or sites:
            await bed.start(site, policy=deployed(*dict(consents).get(site, ())))
        yield bed


async def run_at(bed, experiment):
    return await conduct(bed.coordinator(experiment.spec), experiment)


def unmasked(bed):
    """The names of the tasks whose replies some site sent in the open, by the sites' own logs."""
    return {one.task for site in bed.data for one in bed.sent_by(site) if not one.masked and one.kind != "error"}


def masked(bed):
    return {one.task for site in bed.data for one in bed.sent_by(site) if one.masked}
