"""The remote calls by which a submitter uses a hub, and their transport. `hub/gateway.py` handles them.

The broker lets a submitter reach no stream. They may publish to two subjects, one to read and one to steer, and the
broker adds their name and key to each call on its way into the hub's account. Allow lists over the streams themselves
would not be enough: they cannot look inside a request, and nats-server 2.9 treats a `>` in a direct get as a `*`.
"""

from collections.abc import Awaitable, Callable
from typing import Annotated, ClassVar, Literal, TypeVar

import structlog
from nats.aio.msg import Msg
from pydantic import Field

from fedcore.bus import subjects
from fedcore.bus.blobs import BlobRef
from fedcore.bus.codec import pack, unpack
from fedcore.bus.connection import Connection, ForbiddenError
from fedcore.bus.jetstream import BULKY, JetStream, Stored, StoreFullError
from fedcore.bus.messages import MAX_ITEMS, DesiredState, RunId
from fedcore.bus.ownership import Rights
from fedcore.bus.signing import Signature
from fedcore.core.errors import FedcoreError, InputError
from fedcore.core.values import Value

READ_ONLY = "This login is read-only: it can show and pull the runs that are shared with it, and nothing else."

T = TypeVar("T")
RunName = Annotated[str, Field(min_length=1, max_length=100)]
Subject = Annotated[str, Field(max_length=2000)]
Sequence = Annotated[int, Field(ge=0, lt=2**63)]

log = structlog.get_logger()


class ReadingCall(Value):
    access: ClassVar[str] = "read"


class SteeringCall(Value):
    access: ClassVar[str] = "steer"


class Read(ReadingCall):
    """Reads the subject's last message, or its first one after the sequence `after`."""

    call: Literal["read"] = "read"
    subject: Subject
    after: Sequence | None = None


class ProbeStore(ReadingCall):
    """Makes a test write, which shows whether the store is full."""

    call: Literal["probe"] = "probe"


class OpenDraft(SteeringCall):
    """Asks for a new run's id. The hub chooses it, so that no run can impersonate another."""

    call: Literal["draft"] = "draft"
    name: RunName
    upload: BlobRef | None


class PutChunk(SteeringCall):
    """Stores one chunk of a draft's upload."""

    call: Literal["chunk"] = "chunk"
    subject: Subject
    content: bytes


class Submit(SteeringCall):
    """Turns a draft into a run."""

    call: Literal["submit"] = "submit"
    run: RunId
    name: RunName
    experiment: Annotated[str, Field(max_length=2**18)]
    signature: Signature


class Steer(SteeringCall):
    """Suspends, resumes, cancels or removes a run, if its request is still the one of that `sequence`."""

    call: Literal["steer"] = "steer"
    name: RunName
    sequence: Sequence
    action: DesiredState | Literal["remove"]


class Share(SteeringCall):
    """Sets another submitter's rights to a run."""

    call: Literal["share"] = "share"
    run: RunId
    submitter: Annotated[str, Field(min_length=1, max_length=200)]
    rights: Rights


Call = Read | ProbeStore | OpenDraft | PutChunk | Submit | Steer | Share


class Envelope(Value):
    body: Annotated[Call, Field(discriminator="call")]


class Answer(Value):
    result: bytes = b""
    error: str | None = None
    cause: Literal["input", "full store", "other"] = "other"


class Caller(Value):
    """The sender of a call, as authenticated by the broker."""

    name: str
    key: str


class GatewayJetStream(JetStream):
    """JetStream for a submitter. Its operations go through the gateway, and find only that submitter's runs."""

    async def call(self, kind: type[T], call: Call, is_bulky: bool = False) -> T:
        subject, content = subjects.own_gateway(call.access), pack(Envelope(body=call))
        async for attempt in self._attempts():
            with attempt:
                await self._until_up()
                try:
                    message = await self.connection.request(subject, content, None, is_bulky or len(content) > BULKY)
                except ForbiddenError:
                    raise InputError(READ_ONLY) from None
                except ConnectionError as error:  # its text goes into "The hub does not answer (...)"
                    raise ConnectionError(f"from its doorkeeper, which must be of this version: {error}") from None
        answer = unpack(Answer, message.data)
        if answer.error is not None:
            raise {"input": InputError, "full store": StoreFullError, "other": FedcoreError}[answer.cause](answer.error)
        return unpack(kind, answer.result)

    async def last(self, stream: str, subject: str) -> Stored | None:
        return await self._read(Read(subject=subject), is_bulky=stream == subjects.KEPT)

    async def first(self, stream: str, subject: str, after: int = 0) -> Stored | None:
        return await self._read(Read(subject=subject, after=after))

    async def peek(self, stream: str, subject: str, is_bulky: bool = False) -> bytes | None:
        stored = await self._read(Read(subject=subject), is_bulky)
        return stored.content if stored else None

    async def put(
        self, subject: str, content: bytes, after: int | None = None, headers: dict[str, str] | None = None
    ) -> int | None:
        """A submitter writes only the chunks of an upload, and the probe that shows whether the store is full."""
        call = ProbeStore() if subject == subjects.PROBE else PutChunk(subject=subject, content=content)
        return await self.call(int | None, call)  # type: ignore[arg-type]

    async def _read(self, call: Read, is_bulky: bool = False) -> Stored | None:
        return await self.call(Stored | None, call, is_bulky)  # type: ignore[arg-type]


Handler = Callable[[Caller, Call], Awaitable[object]]


class IncomingCall:
    """A submitter's call as it arrives at the hub, not yet parsed."""

    def __init__(self, connection: Connection, message: Msg) -> None:
        self._connection, self._message = connection, message
        _, _, name, key, self._access = message.subject.split(".")
        self.caller = Caller(name=subjects.site_of(name), key=key)
        self.size = max(len(message.data), 2**14)  # the approximate bytes of memory that the queued call takes

    async def answer_with(self, handle: Handler) -> None:
        """Handles the call and sends the response. No failure of a call stops the program."""
        try:
            call = unpack(Envelope, self._message.data, MAX_ITEMS).body
            if call.access != self._access:
                raise InputError(READ_ONLY)
            answer = Answer(result=pack(await handle(self.caller, call)))
        except InputError as error:
            answer = Answer(error=str(error), cause="input")
        except FedcoreError as error:
            answer = Answer(error=str(error), cause="full store" if isinstance(error, StoreFullError) else "other")
        except Exception:
            log.exception("could not answer a submitter", submitter=self.caller.name)
            answer = Answer(error="The hub could not answer. Its doorkeeper's log has the details.")
        if self._message.reply:
            await self._connection.send(self._message.reply, pack(answer))


async def listen_to_submitters(connection: Connection, receive: Callable[[IncomingCall], None]) -> None:
    """Subscribes to submitters' calls in a queue group, so that one of a cluster's doorkeepers receives each."""

    async def deliver(message: Msg) -> None:
        receive(IncomingCall(connection, message))

    await connection.listen(subjects.EVERY_GATEWAY_CALL, deliver, queue="gateway")
