"""A site's side of the bus. It only pulls, and only from the queue that the hub made for it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

import structlog
from nats.aio.msg import Msg
from nats.errors import Error as NatsError

from fedcore.bus import subjects
from fedcore.bus.blobs import Blobs
from fedcore.bus.codec import MalformedError, pack, unpack
from fedcore.bus.link import Link
from fedcore.bus.messages import Assignment, Reply, SiteStatus

POLL, PAUSE = 2.0, 0.2

log = structlog.get_logger()


class Delivery:
    """A task that is this worker's for as long as it keeps saying so. If a word is lost, the task comes again."""

    def __init__(self, message: Msg) -> None:
        self._message = message
        self.assignment = unpack(Assignment, message.data)

    async def keep(self) -> None:
        with suppress(NatsError):
            await self._message.in_progress()

    async def finish(self) -> None:
        with suppress(NatsError):
            await self._message.ack()


class Mailbox:
    def __init__(self, link: Link, site: str) -> None:
        self._link, self.site = link, site

    async def deliveries(self) -> AsyncIterator[Delivery]:
        client = self._link.client
        inbox = await client.subscribe(client.new_inbox())
        ask = f"$JS.API.CONSUMER.MSG.NEXT.{subjects.TASKS}.{subjects.token(self.site)}"
        while True:
            try:
                if not inbox.pending_msgs:
                    await client.publish(ask, b'{"batch":1,"expires":%d}' % (POLL * 1e9), reply=inbox.subject)
                message = await inbox.next_msg(timeout=POLL + 1)
            except (TimeoutError, NatsError):
                await asyncio.sleep(PAUSE)
                continue
            if not message.reply:  # a status. 408 ends a quiet poll; others mean that the queue is not there yet
                if (message.headers or {}).get("Status") != "408":
                    await asyncio.sleep(PAUSE)
                continue
            try:
                delivery = Delivery(message)
            except MalformedError as error:
                log.error("cannot read a task", reason=str(error))
                await message.term()
            else:
                yield delivery

    def broadcast(self, run: str) -> Blobs:
        return Blobs(self._link, subjects.BROADCAST, subjects.broadcast(run))

    def uploads(self, run: str) -> Blobs:
        return Blobs(self._link, subjects.upload_stream(self.site), f"{subjects.uploads(self.site)}.{run}")

    async def reply(self, assignment: Assignment, reply: Reply) -> None:
        """The first reply to a step stands."""
        await self._link.put(subjects.reply(self.site, assignment.run, assignment.step), pack(reply), after=0)

    async def announce(self, status: SiteStatus) -> None:
        await self._link.announce(subjects.site_status(self.site), pack(status))
