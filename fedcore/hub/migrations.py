"""Adds owners and participants to the runs that fedcore 0.1 stored, which recorded neither."""

from contextlib import suppress

from fedcore.bus import subjects
from fedcore.bus.codec import MalformedError, unpack
from fedcore.bus.jetstream import JetStream
from fedcore.bus.journal import Journal
from fedcore.bus.messages import Proposal
from fedcore.bus.ownership import Grants, Owners, Person
from fedcore.bus.runs import Runs


async def assign_owners(js: JetStream) -> None:
    """Gives each run to whoever signed it, once for each store.

    The proposal that a run's sites saw counts before any request, as fedcore 0.1 let a submitter store a request with
    another run's id.
    """
    if await js.last(subjects.SITES, subjects.OWNERS_ASSIGNED):
        return
    proposals = []
    async for stored in js.each(subjects.NOTICES, subjects.notice("*")):
        with suppress(MalformedError):
            if stored.subject.endswith("-proposal"):
                proposals.append(unpack(Proposal, stored.content))
    async for requested in Runs(js).requests():
        with suppress(ValueError):  # an id or a name that no proposal may have
            proposals.append(requested.request.proposal)
    for proposal in proposals:
        signer = proposal.signer
        await Owners(js).assign(proposal.run, Person(name=signer.name, key=signer.key) if signer else None)
    for run in {proposal.run for proposal in proposals}:
        with suppress(MalformedError):
            await Grants(js).extend(run, invited=await _sites_asked(Journal(js, run)))
    await js.put(subjects.OWNERS_ASSIGNED, b"assigned")


async def _sites_asked(journal: Journal) -> set[str]:
    """Returns the sites that the census asked. They may still have to learn that the run has ended."""
    census = await journal.read("census")
    asked = census.entry.attendance if census else None
    return {*asked.counted, *asked.missing, *asked.rejected} if asked else set()
