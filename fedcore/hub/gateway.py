"""The gateway, which authorises and handles submitters' calls. Each doorkeeper serves it.

It is stateless: the caller and the run's owners are read from the register for each call. A run that is not the
caller's looks like one that does not exist, except that its name cannot be taken.
"""

import asyncio
import re
import uuid
from collections import Counter, defaultdict
from typing import NoReturn, assert_never

from fedcore.bus import subjects
from fedcore.bus.blobs import CHUNK, BlobRef
from fedcore.bus.codec import MalformedError, pack, unpack
from fedcore.bus.gateway import (
    READ_ONLY,
    Call,
    Caller,
    IncomingCall,
    OpenDraft,
    ProbeStore,
    PutChunk,
    Read,
    Share,
    Steer,
    Submit,
    listen_to_submitters,
)
from fedcore.bus.jetstream import JetStream, Stored
from fedcore.bus.journal import Entry
from fedcore.bus.messages import Request
from fedcore.bus.ownership import Draft, Owners, Person
from fedcore.bus.register import Register
from fedcore.bus.runs import Requested, Runs
from fedcore.core.errors import InputError
from fedcore.hub.client import UPLOAD, HubClient

MAX_CALLS = 8  # of one submitter that are handled concurrently
MAX_BACKLOG = 2**24  # bytes of one submitter's queued calls. Further calls are dropped, and their sender retries.
MAX_RUNS = 200  # that one submitter has at the hub
# The steps whose outcome "fedcore pull" needs. The others can hold single sites' replies, and stay at the hub.
PULLED = r"(begin|census|spent-earlier|model|monitor-layer|test|tested|train(\.after-\d+)?|results|end)"

_RUN = r"(?P<run>[0-9a-f]{1,64})"
_JOURNAL = re.compile(rf"fc\.journal\.{_RUN}\.(>|[\w-]+(\.[\w-]+)*)", re.ASCII)
_RELEASED = re.compile(rf"fc\.up\.(?P<site>[a-z0-9_-]+)\.released\.{_RUN}")
_READABLE = {
    re.compile(rf"fc\.run\.{_RUN}"): subjects.STATUSES,
    re.compile(rf"fc\.sites\.owner\.run\.{_RUN}"): subjects.SITES,
    re.compile(rf"fc\.kept\.{_RUN}\.[0-9a-f]{{64}}\.\d+\.{PULLED}", re.ASCII): subjects.KEPT,
    re.compile(rf"fc\.event\.{_RUN}\.>"): subjects.EVENTS,
    _JOURNAL: subjects.JOURNAL,
}
_REQUEST = re.compile(r"fc\.request\.[a-z0-9_-]+")
_CHUNK = re.compile(rf"fc\.kept\.{_RUN}\.(?P<digest>[0-9a-f]{{64}})\.(?P<index>0|[1-9][0-9]{{0,8}})\.{UPLOAD}")
NO_DRAFT = "The hub is not expecting this run's files, or no longer. Submit it again."


class Gateway:
    def __init__(self, js: JetStream) -> None:
        self._js = js = js.with_retry_forever(False)
        self._client, self._runs, self._owners = HubClient(js), Runs(js), Owners(js)
        self._drafting: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by key

    async def serve(self) -> NoReturn:
        """Handles calls. One submitter's calls, however many, neither delay another's nor exhaust the memory."""
        backlog, slots = Counter[str](), defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(MAX_CALLS))

        async def answer(incoming: IncomingCall) -> None:
            async with slots[incoming.caller.key]:
                await incoming.answer_with(self._handle)
            backlog[incoming.caller.key] -= incoming.size

        def receive(incoming: IncomingCall) -> None:
            if backlog[incoming.caller.key] < MAX_BACKLOG and not stopped.done():
                backlog[incoming.caller.key] += incoming.size
                calls.create_task(answer(incoming))

        stopped = asyncio.Future[NoReturn]()  # only by cancellation
        async with asyncio.TaskGroup() as calls:
            await listen_to_submitters(self._js.connection, receive)
            await stopped

    async def _handle(self, caller: Caller, call: Call) -> object:
        entry = await Register(self._js).entry(caller.name, "submitter")
        if entry is None or entry.member.key != caller.key:  # at a node that has not caught up with the register
            raise InputError("This login has been revoked. Ask the hub's administrator for a new one.")
        if entry.member.is_read_only and call.access != "read":
            raise InputError(READ_ONLY)
        match call:
            case Read():
                return await self._read(caller.key, call)
            case ProbeStore():
                return await self._js.put(subjects.PROBE, bytes(subjects.PROBE_SIZE))
            case OpenDraft():
                async with self._drafting[caller.key]:
                    return await self._open_draft(caller.key, call, entry.member.gigabytes)
            case PutChunk():
                return await self._put_chunk(caller.key, call)
            case Submit():
                async with self._drafting[caller.key]:
                    return await self._submit(caller, call)
            case Steer():
                return await self._steer(caller.key, call)
            case Share():
                if not (await self._owners.of(call.run)).is_owned_by(caller.key):
                    raise InputError(
                        "Only a run's submitter, or the hub's administrator, can say whom it is shared with."
                    )
                await self._client.share(call.run, call.submitter, call.rights)
                return None
            case _:
                assert_never(call)

    async def _read(self, key: str, call: Read) -> Stored | None:
        if call.subject == subjects.EVERY_REQUEST:
            async for stored in self._js.each(subjects.REQUESTS, call.subject, call.after or 0):
                if await self._is_readable_request(key, stored):
                    return stored
            return None
        if _REQUEST.fullmatch(call.subject):
            found = await self._js.last(subjects.REQUESTS, call.subject)
            return found if found and await self._is_readable_request(key, found) else None
        stream, run = _stream_and_run(call.subject)
        if not (await self._owners.of(run)).lets_read(key):
            raise InputError("That run is not yours, and is not shared with you.")
        if call.after is None:
            found = await self._js.last(stream, call.subject)
        else:
            found = await self._js.first(stream, call.subject, call.after)
        return _without_replies(found, run) if found and stream == subjects.JOURNAL else found

    async def _is_readable_request(self, key: str, stored: Stored) -> bool:
        try:
            run = unpack(Request, stored.content).id
        except MalformedError:
            return False
        return bool(re.fullmatch(_RUN, run)) and (await self._owners.of(run)).lets_read(key)

    async def _open_draft(self, key: str, call: OpenDraft, gigabytes: float) -> str:
        if call.upload and call.upload.scope != UPLOAD:
            raise InputError("An upload cannot refer to anything else that the hub stores.")
        await self._check_name(key, await self._runs.request(call.name))
        draft = Draft(run=uuid.uuid4().hex[:12], name=call.name, upload=call.upload)
        sizes, drafts = await self._stored_sizes(key), [one async for one in self._owners.drafts(key)]

        def fit(drafts: list[Draft]) -> bool:
            wanted = [*sizes, *(len(pack(one)) + (one.upload.size if one.upload else 0) for one in drafts)]
            return len(wanted) <= MAX_RUNS and sum(wanted) <= gigabytes * 2**30

        if not fit([draft]):
            raise InputError(
                f"A submitter's share of the hub is {MAX_RUNS} runs and {gigabytes:g} GiB. You have {len(sizes)} runs "
                f"and {sum(sizes) / 2**30:.2g} GiB there, and this one does not fit. Pull and delete some of them."
            )
        if not fit([*drafts, draft]):  # the older drafts are left from submissions that were interrupted
            for abandoned in drafts:
                await self._discard(key, abandoned)
        await self._owners.add_draft(key, draft)
        return draft.run

    async def _stored_sizes(self, key: str) -> list[int]:
        """Returns the size of each of a submitter's runs: of its results once it has them, and else of its upload."""
        sizes = []
        async for _, request in self._runs.requests():
            if request.signature and request.signature.key == key:
                status = (await self._runs.status(request.id)).status
                ref = status.results or (None if status.state == "Cancelled" else request.upload)
                sizes.append(len(request.experiment) + (ref.size if ref else 0))
        return sizes

    async def _put_chunk(self, key: str, call: PutChunk) -> int | None:
        """Stores a chunk only if the draft declares it, so that an upload cannot outgrow what was allowed for it."""
        chunk = _CHUNK.fullmatch(call.subject)
        if not (chunk and (draft := await self._owners.draft(key, chunk["run"])) and draft.upload):
            raise InputError(NO_DRAFT)
        remaining = draft.upload.sizes.get(chunk["digest"], 0) - int(chunk["index"]) * CHUNK
        if not 0 < len(call.content) == min(CHUNK, remaining):
            raise InputError(NO_DRAFT)
        sequence = await self._js.put(call.subject, call.content, after=0)
        if not await self._owners.draft(key, draft.run):  # it was discarded meanwhile
            await self._discard(key, draft)
        return sequence

    async def _submit(self, caller: Caller, call: Submit) -> Requested | None:
        """Returns the request that holds the name afterwards. The hub builds the new one, so no field can be forged."""
        holder = await self._runs.request(call.name)
        if (draft := await self._owners.draft(caller.key, call.run)) is None or draft.name != call.name:
            if holder is None:
                raise InputError(NO_DRAFT)
            await self._check_name(caller.key, holder)
            return holder  # the call was repeated, as its first response was lost
        request = Request(
            name=draft.name, id=draft.run, experiment=call.experiment, upload=draft.upload, signature=call.signature
        )
        try:
            signer = request.proposal.signer
            if not (signer and (signer.name, signer.key) == (caller.name, caller.key)):
                raise InputError(f'The run is not signed with the key of "{caller.name}", whose login this is.')
            await self._owners.assign(draft.run, Person(name=caller.name, key=caller.key))
            await self._check_name(caller.key, holder)
            holder = await self._client.enter(request, holder)
            await self._check_name(caller.key, holder)
        except InputError:
            await self._discard(caller.key, draft)
            raise
        await self._discard(caller.key, draft)
        return holder

    async def _discard(self, key: str, draft: Draft) -> None:
        """Removes a draft, and with it its files unless it has become a run."""
        await self._owners.drop_draft(key, draft.run)
        holder = await self._runs.request(draft.name)
        has_begun = (await self._runs.status(draft.run)).sequence
        if not (has_begun or (holder and holder.request.id == draft.run)):
            await self._client.hub.kept(draft.run).drop(UPLOAD)
            await self._owners.forget(draft.run)

    async def _check_name(self, key: str, holder: Requested | None) -> None:
        if holder and not (await self._owners.of(holder.request.id)).lets_steer(key):
            raise InputError(f'Someone else\'s run is called "{holder.request.name}". Change metadata.name.')

    async def _steer(self, key: str, call: Steer) -> bool:
        """Applies the action. Returns False if the run is gone, or its request has changed since the caller read it."""
        requested = await self._runs.request(call.name)
        if requested is None or not (ownership := await self._owners.of(requested.request.id)).lets_read(key):
            return False
        if not ownership.lets_steer(key):
            raise InputError(f'The run "{call.name}" is shared with you only to read.')
        if requested.sequence != call.sequence:
            return False
        has_ended = (await self._runs.status(requested.request.id)).status.state in ("Succeeded", "Cancelled")
        if call.action != "remove":
            is_open = not has_ended and requested.request.wish != "cancel"
            return is_open and await self._client.try_set_desired_state(requested, call.action)
        if not has_ended:
            raise InputError(f'The run "{call.name}" has not ended. Cancel it first: fedcore cancel {call.name}')
        await self._client.remove(requested)
        return True


def _stream_and_run(subject: str) -> tuple[str, str]:
    """Returns the stream and the run of a subject that a run's owners may read, and refuses any other subject."""
    if found := _RELEASED.fullmatch(subject):
        return subjects.upload_stream(subjects.site_of(found["site"])), found["run"]
    for pattern, stream in _READABLE.items():
        if found := pattern.fullmatch(subject):
            return stream, found["run"]
    raise InputError("A submitter can read a run's status, events and results, and nothing else that the hub stores.")


def _without_replies(stored: Stored, run: str) -> Stored:
    """Withholds a journal entry's result, which may be inlined in it, unless `fedcore pull` needs that step."""
    if re.fullmatch(PULLED, stored.subject.removeprefix(subjects.journal(run, ""))):
        return stored
    withheld = BlobRef(scope="withheld", body=b"", sizes={})
    return stored._replace(content=pack(unpack(Entry, stored.content).model_copy(update={"result": withheld})))
