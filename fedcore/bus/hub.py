"""The hub's side of the bus: it makes the streams, hands out tasks and reads replies."""

from collections.abc import Awaitable, Callable
from typing import Any

import structlog
from nats.js.api import AckPolicy, ConsumerConfig, DiscardPolicy, RetentionPolicy, StreamConfig

from fedcore.bus import subjects
from fedcore.bus.blobs import Blobs
from fedcore.bus.codec import MalformedError, pack, unpack
from fedcore.bus.journal import Journal
from fedcore.bus.link import Link, patiently
from fedcore.bus.messages import Assignment, Reply, SiteStatus

ACK_WAIT = 6.0  # seconds of silence after which a task is given out again
UPLOAD_CAP = 4 * 2**30  # for each site, so that one cannot fill the store

log = structlog.get_logger()


class Hub:
    def __init__(self, link: Link) -> None:
        self.link = link
        self._admitted: set[str] = set()

    async def prepare(self) -> None:
        special: dict[str, dict[str, Any]] = {
            subjects.TASKS: {"retention": RetentionPolicy.WORK_QUEUE},
            subjects.JOURNAL: {"deny_purge": True, "deny_delete": True},
            subjects.RUNS: {"max_msgs_per_subject": 1},
        }
        for name, subject in subjects.HUB_STREAMS.items():
            await self._add_stream(name, subject, **special.get(name, {}))

    @patiently
    async def admit(self, site: str) -> None:
        """Makes a site's upload stream and task queue. A site's account may make neither."""
        if site in self._admitted:
            return
        limits = {"max_bytes": UPLOAD_CAP, "discard": DiscardPolicy.NEW}
        await self._add_stream(subjects.upload_stream(site), f"{subjects.uploads(site)}.>", **limits)
        queue = ConsumerConfig(
            durable_name=subjects.token(site),
            filter_subject=subjects.every_task(site),
            ack_policy=AckPolicy.EXPLICIT,
            ack_wait=ACK_WAIT,
        )
        await self.link.jetstream.add_consumer(subjects.TASKS, queue)
        self._admitted.add(site)

    async def listen_to_sites(self, hear: Callable[[SiteStatus], Awaitable[None]]) -> None:
        async def check(subject: str, content: bytes) -> None:
            try:
                status = unpack(SiteStatus, content)
            except MalformedError as error:
                log.warning("ignored a status", subject=subject, reason=str(error))
            else:
                if subject == subjects.site_status(status.site):  # the broker vouches for the subject alone
                    await hear(status)

        await self.link.listen(subjects.EVERY_STATUS, check)

    def journal(self, run: str) -> Journal:
        return Journal(self.link, run)

    def broadcast(self, run: str) -> Blobs:
        """What every site can read."""
        return Blobs(self.link, subjects.BROADCAST, subjects.broadcast(run))

    def kept(self, run: str) -> Blobs:
        """What no site can read."""
        return Blobs(self.link, subjects.KEPT, subjects.kept(run))

    def uploads(self, site: str, run: str) -> Blobs:
        return Blobs(self.link, subjects.upload_stream(site), f"{subjects.uploads(site)}.{run}")

    async def assign(self, site: str, assignment: Assignment) -> None:
        await self.link.put(subjects.task(site, assignment.run, assignment.step), pack(assignment), after=0)

    async def reply(self, site: str, run: str, step: str) -> Reply | None:
        stored = await self.link.last(subjects.upload_stream(site), subjects.reply(site, run, step))
        return unpack(Reply, stored.content) if stored else None

    async def clear(self, run: str, step: str, sites: list[str]) -> None:
        """Removes a step's tasks, then its replies, then its broadcast, so that no task is left without its data."""
        await self.link.purge(subjects.TASKS, f"fc.task.*.{run}.{step}")
        for site in sites:
            await self.uploads(site, run).drop(step)
        await self.broadcast(run).drop(step)

    @patiently
    async def _add_stream(self, name: str, subject: str, **settings: Any) -> None:
        await self.link.jetstream.add_stream(StreamConfig(name=name, subjects=[subject], allow_direct=True, **settings))
