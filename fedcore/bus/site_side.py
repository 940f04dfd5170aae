"""A site's side of the bus. It only pulls tasks, and only from the queue that the hub made for it."""

import asyncio
import uuid
from collections.abc import AsyncIterator

import structlog
from nats.aio.msg import Msg

from fedcore.bus import subjects
from fedcore.bus.blobs import Blobs
from fedcore.bus.codec import MalformedError, ProtocolError, pack, unpack
from fedcore.bus.connection import Connection, ForbiddenError
from fedcore.bus.exclusive_login import ExclusiveLogin
from fedcore.bus.jetstream import JetStream
from fedcore.bus.messages import (
    ENDED,
    GREETING,
    MAX_ITEMS,
    VERSION_HEADER,
    Assignment,
    Notice,
    Proposal,
    Reply,
    SiteStatus,
    incompatibility,
    own_version,
)

POLL = 2.0  # seconds for which one request waits for a task
PAUSE = 0.2  # seconds before a queue that is not there yet is asked again
POSTPONED = 2.0  # seconds before a postponed task is redelivered

log = structlog.get_logger()


class Delivery:
    """A delivered task. The broker redelivers it unless the worker keeps reporting that it is in progress."""

    def __init__(self, connection: Connection, message: Msg) -> None:
        self._connection, self._receipt = connection, message.reply
        if reason := incompatibility("hub", (message.headers or {}).get(VERSION_HEADER)):
            raise ProtocolError(reason)
        self.assignment = unpack(Assignment, message.data, MAX_ITEMS)

    async def postpone(self) -> None:
        """Has the task redelivered after a delay, so that other tasks come first."""
        await self._connection.send(self._receipt, b'-NAK {"delay":%d}' % (POSTPONED * 1e9))

    async def keep(self) -> None:
        """Reports that the task is in progress."""
        await self._connection.send(self._receipt, b"+WPI")

    async def finish(self) -> None:
        """Acknowledges the task, which removes it from the queue."""
        await self._connection.send(self._receipt, b"+ACK")


class SiteSide:
    def __init__(self, js: JetStream, site: str) -> None:
        self._js, self.site = js, site
        self.login = ExclusiveLogin(js.connection, site)
        self._unreadable: str | None = None  # why it cannot read its task or its run, for the heartbeat

    async def deliveries(self, slack: float = 1) -> AsyncIterator[Delivery]:
        """Yields the site's tasks by long polling. Once the queue responds, polls last `slack` times as long."""
        connection, arrived = self._js.connection, asyncio.Queue[Msg]()
        inbox = f"{subjects.inbox(self.site)}.{uuid.uuid4().hex}"
        ask = f"$JS.API.CONSUMER.MSG.NEXT.{subjects.TASKS}.{subjects.token(self.site)}"
        await connection.listen(inbox, arrived.put)
        poll = POLL
        while True:
            await connection.until_up()
            if arrived.empty():
                await connection.send(ask, b'{"batch":1,"expires":%d}' % (poll * 1e9), reply=inbox)
            try:
                async with asyncio.timeout(poll + 0.5):
                    message, poll = await arrived.get(), POLL * slack
            except TimeoutError:
                poll = POLL
                continue
            if not message.reply:  # a status. 408 ends an empty poll; others mean that the queue is not there yet
                if (message.headers or {}).get("Status") != "408":
                    await asyncio.sleep(PAUSE * slack)
                continue
            try:
                delivery, self._unreadable = Delivery(connection, message), None
            except MalformedError as error:
                await connection.send(message.reply, b"+ACK")
                if isinstance(error, ProtocolError) and not incompatibility("hub", await self.hub_version()):
                    continue  # the task is from before the hub's upgrade
                log.error("cannot read a task", reason=str(error))
                self._unreadable = f"It cannot read its task. {error!s:.500}"
            else:
                yield delivery

    def broadcast(self, run: str) -> Blobs:
        return Blobs(self._js, subjects.BROADCAST, subjects.broadcast(run), may_ask_leader=False)

    def uploads(self, run: str) -> Blobs:
        return Blobs(self._js, subjects.upload_stream(self.site), f"{subjects.uploads(self.site)}.{run}")

    async def notice(self, run: str) -> Notice:
        try:
            content = await self._js.peek(subjects.NOTICES, subjects.notice(run))
        except ForbiddenError:  # its access has ended, or has not begun yet
            has_ended = await self._js.peek(subjects.SITES, subjects.ended(self.site, run))
            return Notice(closed_through=ENDED) if has_ended else Notice()
        try:
            return unpack(Notice, content, MAX_ITEMS) if content else Notice()
        except MalformedError:
            return Notice()

    async def proposal(self, run: str) -> Proposal | None:
        try:
            content = await self._js.peek(subjects.NOTICES, subjects.proposal(run))
        except ForbiddenError:
            self._unreadable = "The broker does not let it read the run yet. The log of the hub's doorkeeper says why."
            return None
        try:
            return unpack(Proposal, content, MAX_ITEMS).model_copy(update={"run": run}) if content else None
        except MalformedError:
            return None

    async def release(self, run: str, content: bytes) -> None:
        await self._js.put(subjects.released(self.site, run), content)

    async def reply(self, assignment: Assignment, reply: Reply) -> bool:
        """Stores a reply. Returns False if the step already has one from this site, as the first one counts."""
        slot = subjects.reply(self.site, assignment.run, assignment.step)
        return await self._js.put(slot, pack(reply), after=0) is not None

    async def hub_version(self) -> str | None:
        """Returns the hub's version, or None if no coordinator has started yet or the hub is too old to publish it."""
        content = await self._js.peek(subjects.NOTICES, subjects.notice(GREETING))
        return content.decode(errors="replace") if content else None

    async def announce(self, status: SiteStatus) -> None:
        """Sends a heartbeat."""
        trouble = f"It cannot upload its reply. {self._js.trouble}" if self._js.trouble else self._unreadable
        own = {"trouble": trouble or status.trouble, "refused_another_at": self.login.refused_another_at}
        content, header = pack(status.model_copy(update=own)), {VERSION_HEADER: own_version()}
        await self._js.connection.send(subjects.site_status(self.site), content, headers=header)
