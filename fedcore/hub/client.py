"""The client by which users submit, inspect, suspend, cancel and delete runs.

Each change is one write to the broker, so it holds whether or not a coordinator is up. `HubClient` writes to the store
itself. `SubmitterClient` asks the hub's gateway to do so.
"""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, NamedTuple

from fedcore.bus import subjects
from fedcore.bus.accounts import is_submitter
from fedcore.bus.blobs import BlobRef
from fedcore.bus.codec import Encoded, encode
from fedcore.bus.events import Events
from fedcore.bus.gateway import GatewayJetStream, OpenDraft, Share, Steer, Submit
from fedcore.bus.hub_side import HubSide
from fedcore.bus.jetstream import JetStream, StoreFullError
from fedcore.bus.lease import RENEW_EVERY, TERM
from fedcore.bus.messages import ENDED, DesiredState, Notice, Request, RunStatus
from fedcore.bus.ownership import Owners, Person, Rights
from fedcore.bus.register import Register
from fedcore.bus.runs import Requested, Runs
from fedcore.bus.signing import Submitter
from fedcore.core.errors import FedcoreError, InputError, suggestion
from fedcore.core.values import Json, as_sent
from fedcore.hub.cleanup import END, RESULTS, drop_blobs, lost_runs
from fedcore.hub.config import Access

if TYPE_CHECKING:
    from fedcore.models.classifier import Upload
    from fedcore.spec.experiment import Experiment

TICK = 0.2
UPLOAD = "upload"  # the scope of a run's uploaded files
OVERDUE = 2 * RENEW_EVERY  # seconds, after which a running run's status looks stale
UNATTENDED = "No coordinator is reporting on this run. It goes on when one is up."
LOST = (
    "The hub's store is damaged, and has lost this run's request. Restore a backup of the hub, or remove what is "
    'left of the run with "fedcore delete {}" and submit it again.'
)


class RunView(NamedTuple):
    """A run's request together with its latest status."""

    requested: Requested
    status: RunStatus
    hub_trouble: str | None = None  # why the status is not being updated

    @property
    def is_answered(self) -> bool:
        """Whether the status answers this very request, and not an earlier one or a later one that the store lost."""
        return self.status.request == self.requested.sequence

    @property
    def has_ended(self) -> bool:
        return self.status.state in ("Succeeded", "Cancelled")

    @property
    def state(self) -> str:
        desired = self.requested.request.wish
        if not (self.is_answered or self.has_ended) or (desired != "run" and self.status.state == "Running"):
            return {"run": "Pending", "suspend": "Suspending", "cancel": "Cancelling"}[desired]
        return "Waiting" if self.status.state == "Running" and self.message else self.status.state

    @property
    def message(self) -> str | None:
        if self.hub_trouble:
            return self.hub_trouble
        if not self.is_answered and not self.has_ended:
            return "No coordinator has taken the request up yet."
        return self.status.failure.message if self.status.failure else self.status.waiting

    def as_written(self) -> Json:
        """What `fedcore status --json` prints."""
        request, status = self.requested.request, self.status
        return {
            "name": request.name,
            "id": request.id,
            "state": self.state,
            "stage": status.stage,
            "done": status.done,
            "total": status.total,
            "progress": status.progress,
            "message": self.message,
            "news": status.news,
            "coordinator": status.holder.name if status.holder else None,
            "sites": status.sites,
            "versions": status.versions or {},
            "submitter": request.signature.name if request.signature else None,
        }


class HubClient:
    """The client for the hub's own login, which may do anything. A submitter uses `SubmitterClient`."""

    def __init__(self, js: JetStream) -> None:
        self.hub, self.runs, self.owners = HubSide(js), Runs(js), Owners(js)

    def retrying_forever(self) -> "HubClient":
        """Returns a client that waits for as long as the broker is unreachable."""
        return HubClient(self.hub.js.with_retry_forever(True))

    async def submit(self, experiment: "Experiment", upload: "Upload | None" = None) -> bool:
        """Submits a run. Returns False if the hub already has this Experiment. A cancelled run's name is free."""
        name, (request, stored) = experiment.metadata.name, await self._submit(experiment, upload)
        if stored and stored.request.wish == "cancel":
            raise InputError(f'A run called "{name}" was to be cancelled. "fedcore status {name}" says how it stands.')
        if stored is None or stored.request.upload != request.upload or not _asks_for(stored.request, experiment):
            raise InputError(
                f'The hub has a different Experiment called "{name}". Change metadata.name, '
                f'or free the name with "fedcore cancel {name}" or, once it has succeeded, "fedcore delete {name}".'
            )
        return stored.request.id == request.id

    async def _submit(self, experiment: "Experiment", upload: "Upload | None") -> tuple[Request, Requested | None]:
        """Returns the new request, and the one that holds its name afterwards."""
        request = await self.with_upload(request_for(experiment, uuid.uuid4().hex[:12]), upload)
        stored = await self.enter(request, await self.runs.request(request.name))
        if upload and (stored is None or stored.request.id != request.id):
            await self.hub.kept(request.id).drop(UPLOAD)
        return request, stored

    async def enter(self, request: Request, holder: Requested | None) -> Requested | None:
        """Stores a request, unless the `holder` of its name is not cancelled. Returns the name's holder afterwards."""
        if holder and (await self.runs.status(holder.request.id)).status.state != "Cancelled":
            return holder
        return await self.runs.ask(request, after=holder)

    async def with_upload(self, request: Request, upload: "Upload | None") -> Request:
        """Stores an upload where no site can read it. It is deleted with the run's other blobs when the run ends."""
        ref = await self.hub.kept(request.id).put(UPLOAD, await encoded_upload(upload)) if upload else None
        return request.model_copy(update={"upload": ref})

    async def share(self, run: str, submitter: str, rights: Rights) -> None:
        """Lets a submitter steer or only read a run, or revokes that."""
        if rights == "none":
            return await self.owners.share(run, submitter, None)
        entry = await Register(self.hub.js).entry(submitter, "submitter")
        if entry is None or entry.member.key is None:
            raise InputError(f'The hub has no submitter "{submitter}". Check the name with the hub\'s administrator.')
        is_read_only = rights == "read" or entry.member.is_read_only
        person = Person(name=submitter, key=entry.member.key, is_read_only=is_read_only)
        return await self.owners.share(run, submitter, person)

    def events(self, run: str) -> Events:
        return Events(self.hub.js, run)

    async def look_for(self, name: str) -> RunView | None:
        requested = await self.runs.request(name[:100] or " ")
        return await self._view(requested) if requested else None

    async def find(self, name: str) -> RunView:
        if view := await self.look_for(name):
            return view
        if await self._lost(name):
            raise InputError(f'The hub has no run called "{name}". {LOST.format(name)}')
        names = [requested.request.name async for requested in self.runs.requests()]
        advice = suggestion(name, names) if names else "It has none: submit one."
        raise InputError(f'The hub has no run called "{name}". {advice}')

    async def list_runs(self) -> list[RunView]:
        found = await asyncio.gather(*[self._view(requested) async for requested in self.runs.requests()])
        return sorted([*found, *await self._lost()], key=lambda view: view.requested.request.name)

    async def _lost(self, name: str | None = None) -> list[RunView]:
        """Returns the runs that have lost their requests, as failed runs. Each can only be listed and deleted."""
        views = []
        async for proposal, status in lost_runs(self.hub):
            if name in (None, proposal.name):
                request = Request(name=proposal.name, id=proposal.run, experiment=proposal.experiment)
                failed = RunStatus(request=status.request, state="Failed", stage=status.stage, progress=status.progress)
                views.append(RunView(Requested(status.request, request), failed, LOST.format(proposal.name)))
        return views

    async def follow(self, name: str) -> AsyncIterator[RunView]:
        while True:
            yield await self.find(name)
            await asyncio.sleep(TICK)

    async def until_success(self, name: str, show: Callable[[RunView], None] = lambda view: None) -> None:
        """Follows a run, however long the hub is away, and raises if it fails or is cancelled."""
        async for view in self.retrying_forever().follow(name):
            if view.state == "Succeeded":
                return
            if view.state == "Failed":
                failure = failure_of(view)
                raise type(failure)(f'{failure}\nOnce that is put right, "fedcore resume {name}" goes on from there.')
            if view.state == "Cancelled":
                raise FedcoreError(f'The run "{name}" was cancelled.')
            show(view)

    async def answer(self, name: str, within: float) -> RunView:
        """Returns the run once a coordinator has acted on its latest request, or when the time is up."""
        deadline = time.monotonic() + within
        async for view in self.follow(name):
            if view.state not in ("Pending", "Suspending", "Cancelling") or time.monotonic() > deadline:
                break
        return view

    async def set_desired_state(self, name: str, desired: DesiredState) -> None:
        while True:
            view = await self.find(name)
            request = view.requested.request
            if request.wish == desired and (desired == "cancel" or view.state in ("Running", "Waiting")):
                return
            if view.has_ended or request.wish == "cancel":
                raise InputError(f'The run "{name}" has ended: it is {view.state}. Submit a new one.')
            if await self.try_set_desired_state(view.requested, desired):
                return

    async def try_set_desired_state(self, requested: Requested, desired: DesiredState) -> bool:
        """Sets the desired state by compare-and-set. It does nothing if the request has changed since it was read."""
        try:
            stored = await self.runs.ask(requested.request.model_copy(update={"wish": desired}), after=requested)
        except StoreFullError:  # a cancellation makes room for itself, and the caller then tries again
            if desired != "cancel" or not await drop_blobs(self.hub, requested.request.id, but=(END, RESULTS)):
                raise
            return False
        return stored is not None and stored.request.wish == desired

    async def delete(self, name: str) -> None:
        if lost := await self._lost(name):
            for view in lost:
                await self.remove(view.requested)
                await self.hub.post(view.requested.request.id, Notice(closed_through=ENDED))  # so that sites clean up
            return
        view = await self.find(name)
        if not view.has_ended:
            raise InputError(f'The run "{name}" is {view.state}. Cancel it first: fedcore cancel {name}')
        await self.remove(view.requested)

    async def remove(self, ended: Requested) -> None:
        """Deletes an ended run's request, status, events and blobs. Its journal stays, as none is ever purged."""
        await self.events(ended.request.id).drop()
        await drop_blobs(self.hub, ended.request.id)
        for site in filter(None, map(subjects.uploader, await self.hub.js.streams())):
            stream = subjects.upload_stream(site)
            if await self.hub.js.first(stream, released := subjects.released(site, ended.request.id)):
                await self.hub.js.purge(stream, released)
        await self.runs.forget(ended)

    async def _view(self, requested: Requested) -> RunView:
        """Reads a run's status. The local clock can only suggest that it is stale, so a second read confirms that."""
        earlier = await self.runs.status(requested.request.id)
        view, age = RunView(requested, earlier.status), time.time() - earlier.status.written
        if earlier.status.state == "Running" and age > OVERDUE:
            await asyncio.sleep(OVERDUE)
            if (latest := await self.runs.status(requested.request.id)) != earlier:
                return RunView(requested, latest.status)
            trouble = await self.runs.store_trouble() or (UNATTENDED if age > TERM else None)
            return view._replace(hub_trouble=trouble)
        if view.is_answered or view.has_ended:
            return view
        return view._replace(hub_trouble=await self.runs.store_trouble())


async def encoded_upload(upload: "Upload") -> Encoded:
    """Encodes an upload. An absent dictionary is left out, so that a repeat has the digest of the stored upload."""
    parts = {name: part for name, part in as_sent(upload).items() if name != "dictionary" or part}
    return await asyncio.to_thread(encode, parts)


def request_for(experiment: "Experiment", run: str, most_asks: int | None = None, pool: str | None = None) -> Request:
    name = experiment.metadata.name
    return Request(name=name, id=run, experiment=experiment.as_json(), most_asks=most_asks, pool=pool)


def failure_of(view: RunView) -> FedcoreError:
    failure = view.status.failure
    assert failure
    return (InputError if failure.bad_input else FedcoreError)(failure.message)


class SubmitterClient(HubClient):
    """The client for a submitter's login, which reaches only that submitter's runs, through the gateway."""

    def __init__(self, js: JetStream, submitter: Submitter | None, retry_forever: bool = False) -> None:
        self._js, self._submitter = GatewayJetStream(js.connection, retry_forever), submitter
        super().__init__(self._js)

    def retrying_forever(self) -> "SubmitterClient":
        return SubmitterClient(self._js, self._submitter, retry_forever=True)

    async def _lost(self, name: str | None = None) -> list[RunView]:
        return []  # finding them takes every run's status, which only the hub's own login can read

    async def try_set_desired_state(self, requested: Requested, desired: DesiredState) -> bool:
        steer = Steer(name=requested.request.name, sequence=requested.sequence, action=desired)
        return await self._js.call(bool, steer)

    async def remove(self, ended: Requested) -> None:
        await self._js.call(bool, Steer(name=ended.request.name, sequence=ended.sequence, action="remove"))

    async def share(self, run: str, submitter: str, rights: Rights) -> None:
        await self._js.call(type(None), Share(run=run, submitter=submitter, rights=rights))

    async def _submit(self, experiment: "Experiment", upload: "Upload | None") -> tuple[Request, Requested | None]:
        if self._submitter is None:
            raise InputError('A run must be signed. Give the file from "fedcore submitter add" as --hub, not a URL.')
        files, name = await encoded_upload(upload) if upload else None, experiment.metadata.name
        ref = BlobRef.of(UPLOAD, files) if files else None
        run = await self._js.call(str, OpenDraft(name=name, upload=ref))
        if files:
            await self.hub.kept(run).put(UPLOAD, files)
        request = request_for(experiment, run).model_copy(update={"upload": ref})
        signature = self._submitter.sign(*request.proposal.signed_parts)
        call = Submit(run=run, name=name, experiment=request.experiment, signature=signature)
        return request, await self._js.call(Requested | None, call)  # type: ignore[arg-type]


def client_for(js: JetStream, access: Access) -> HubClient:
    """Returns the client that suits the login. The choice grants no rights: the broker enforces them."""
    return SubmitterClient(js, access.submitter) if is_submitter(access.login) else HubClient(js)


def _asks_for(request: Request, experiment: "Experiment") -> bool:
    """Whether the request is for this Experiment. It is parsed, as its text may lack fields that were added since."""
    try:
        earlier = experiment.model_validate_json(request.experiment)
    except ValueError:
        return False
    return experiment.as_json() == earlier.as_json()
