"""The hub's side of the bus: it assigns tasks to sites and reads their replies."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

from nats.aio.msg import Msg

from fedcore.bus import subjects
from fedcore.bus.blobs import INLINE, BlobRef, Blobs
from fedcore.bus.codec import Encoded, MalformedError, pack, unpack
from fedcore.bus.jetstream import JetStream, Stored
from fedcore.bus.journal import Journal
from fedcore.bus.messages import (
    GREETING,
    MAX_ITEMS,
    VERSION_HEADER,
    Assignment,
    Notice,
    Proposal,
    Released,
    SiteStatus,
    incompatibility,
    own_version,
)
from fedcore.bus.ownership import Grants
from fedcore.core.errors import FedcoreError, InputError

CENSUS_INLINE = 2**19  # bytes: the names of some ten thousand classes


class HubSide:
    def __init__(self, js: JetStream) -> None:
        self.js = js

    async def listen_to_sites(self, on_status: Callable[[SiteStatus], Awaitable[None]]) -> None:
        async def check(message: Msg) -> None:
            site = subjects.site_of(message.subject.rpartition(".")[2])  # the broker authenticates only the subject
            version = (message.headers or {}).get(VERSION_HEADER, "")[:60] or None
            try:
                if trouble := incompatibility("site", version):
                    status = SiteStatus(site=site, trouble=trouble)
                else:
                    status = unpack(SiteStatus, message.data, MAX_ITEMS)
            except MalformedError as error:
                status = SiteStatus(site=site, trouble=f"The hub cannot read what it sends. {error!s:.500}")
            await on_status(status.model_copy(update={"site": site, "version": version}))

        await self.js.connection.listen(subjects.EVERY_STATUS, check)

    def journal(self, run: str) -> Journal:
        return Journal(self.js, run)

    def broadcast(self, run: str) -> Blobs:
        """The blobs that the run's participating sites can read."""
        return Blobs(self.js, subjects.BROADCAST, subjects.broadcast(run))

    async def send_out(self, run: str, step: str, task: Encoded, sites: list[str], is_census: bool) -> BlobRef:
        """Stores a step's task, and has the broker let the `sites` read what they need to answer it.

        The census goes to sites that may yet refuse the run. It is inlined in their own queues, so they get no access
        to the broadcast. One that is too large for that is refused.
        """
        if is_census and len(task.body) > CENSUS_INLINE:
            raise InputError(
                f"The names of the run's classes and groups take more than {CENSUS_INLINE // 1024} KiB. "
                "Shorten them, or name fewer in spec.classes."
            )
        ref = await self.broadcast(run).put(step, task, CENSUS_INLINE if is_census else INLINE)
        taking_part = []
        if ref.sizes:  # the task is not all inline
            # All sites of the census get access at once, or a run that samples its sites would often reload the broker.
            census = await self.journal(run).read("census")
            taking_part = [*sites, *(census.entry.attendance.counted if census and census.entry.attendance else ())]
        grants = Grants(self.js)
        if sequence := await grants.extend(run, sites, taking_part):
            await grants.until_in_force(sequence)
        return ref

    def kept(self, run: str) -> Blobs:
        """The blobs that stay at the hub. No site can read them."""
        return Blobs(self.js, subjects.KEPT, subjects.kept(run))

    def uploads(self, site: str, run: str) -> Blobs:
        """The blobs of one site's replies."""
        return Blobs(self.js, subjects.upload_stream(site), f"{subjects.uploads(site)}.{run}")

    async def assign(self, site: str, assignment: Assignment) -> None:
        """Queues a task for a site, unless it is still in the queue."""
        subject = subjects.task(site, assignment.run, assignment.step)
        await self.js.put(subject, pack(assignment), after=0, headers={VERSION_HEADER: own_version()})

    async def greet(self) -> None:
        """Publishes this hub's version for its sites. Failure is ignored, as a hub with a full store must start."""
        with suppress(FedcoreError):
            await self.js.with_retry_forever(False).put(subjects.notice(GREETING), own_version().encode())

    async def propose(self, proposal: Proposal) -> None:
        await self.js.put(subjects.proposal(proposal.run), pack(proposal), after=0)

    async def released(self, site: str, run: str) -> AsyncIterator[Released]:
        """Yields what the site has released about a run, oldest first. A malformed message is skipped."""
        async for stored in self.js.each(subjects.upload_stream(site), subjects.released(site, run)):
            with suppress(MalformedError):
                yield unpack(Released, stored.content, MAX_ITEMS)

    async def withdraw(self, site: str, assignment: Assignment) -> None:
        await self.js.purge(subjects.TASKS, subjects.task(site, assignment.run, assignment.step))

    async def reply(self, site: str, assignment: Assignment) -> Stored | None:
        """Returns the site's first reply, so that a duplicate changes nothing."""
        return await self.js.first(subjects.upload_stream(site), subjects.reply(site, assignment.run, assignment.step))

    async def post(self, run: str, notice: Notice) -> None:
        """Publishes the run's notice, unless a later one is already stored."""
        while True:
            stored = await self.js.last(subjects.NOTICES, subjects.notice(run))
            if stored and unpack(Notice, stored.content).closed_through >= notice.closed_through:
                return
            if await self.js.put(subjects.notice(run), pack(notice), stored.sequence if stored else 0):
                return

    async def retract_lost_notice(self, run: str) -> None:
        """Resets a notice that closes steps which the journal has lost, or the sites would drop the repeated tasks."""
        stored = await self.js.last(subjects.NOTICES, subjects.notice(run))
        if stored and unpack(Notice, stored.content).closed_through > await self.journal(run).last_sequence():
            await self.js.put(subjects.notice(run), pack(Notice()), stored.sequence)

    async def clear(self, run: str, step: str, sites: list[str]) -> None:
        """Removes a step's tasks, then its replies, then its broadcast, so that no task is left without its data."""
        await self.js.purge(subjects.TASKS, subjects.tasks_of(run, step))
        for site in sites:
            await self.uploads(site, run).drop(step)
        await self.broadcast(run).drop(step)
