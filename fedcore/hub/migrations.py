"""Owners and participants for the runs that fedcore 0.1 stored, which recorded neither."""

from contextlib import suppress

from fedcore.bus import subjects
from fedcore.bus.codec import MalformedError, unpack
from fedcore.bus.jetstream import JetStream
from fedcore.bus.journal import Journal
from fedcore.bus.messages import Proposal
from fedcore.bus.ownership import Grants, Owners, Person
from fedcore.bus.runs import Runs


async def assign_owners(link: JetStream) -> None:
    """Gives each run to whoever signed it, once for each store.

    The proposal that a run's sites saw comes first: any submitter could then store a request with another run's id.
    """
    if await link.last(subjects.SITES, subjects.OWNERS_ASSIGNED):
        return
    proposals = []
    async for stored in link.each(subjects.NOTICES, subjects.notice("*")):
        with suppress(MalformedError):
            if stored.subject.endswith("-proposal"):
                proposals.append(unpack(Proposal, stored.content))
    async for requested in Runs(link).requests():
        with suppress(ValueError):  # an id or a name that no proposal may have
            proposals.append(requested.request.proposal)
    for proposal in proposals:
        signer = proposal.signer
        await Owners(link).assign(proposal.run, Person(name=signer.name, key=signer.key) if signer else None)
    for run in {proposal.run for proposal in proposals}:
        with suppress(MalformedError):
            await Grants(link).extend(run, invited=await _sites_asked(Journal(link, run)))
    await link.put(subjects.OWNERS_ASSIGNED, b"assigned")


async def _sites_asked(journal: Journal) -> set[str]:
    """They may still have to learn that the run has ended."""
    census = await journal.read("census")
    asked = census.entry.attendance if census else None
    return {*asked.counted, *asked.missing, *asked.rejected} if asked else set()
