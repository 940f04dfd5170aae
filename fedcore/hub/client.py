"""What users ask of a hub. Each wish is one write to the broker, so it holds whether or not a coordinator is up.

`HubClient` for a submitter, who asks the hub's gateway for what the keeper's login does in the store itself.
"""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, NamedTuple

from fedcore.bus import subjects
from fedcore.bus.accounts import is_submitter
from fedcore.bus.blobs import BlobRef
from fedcore.bus.codec import Encoded, encode
from fedcore.bus.gateway import GatewayJetStream, OpenDraft, Share, Steer, Submit
from fedcore.bus.hub_side import HubSide
from fedcore.bus.jetstream import JetStream, StoreFullError
from fedcore.bus.lease import RENEW_EVERY, TERM
from fedcore.bus.messages import DesiredState, Request, RunStatus
from fedcore.bus.ownership import Owners, Person, Rights
from fedcore.bus.register import Register
from fedcore.bus.runs import Requested, Runs
from fedcore.bus.signing import Submitter
from fedcore.core.errors import FedcoreError, InputError, suggestion
from fedcore.core.values import as_sent
from fedcore.hub.cleanup import END, RESULTS, drop_blobs
from fedcore.hub.config import Access

if TYPE_CHECKING:
    from fedcore.models.classifier import Upload
    from fedcore.spec.experiment import Experiment

TICK = 0.2
UPLOAD = "upload"  # its scope
OVERDUE = 2 * RENEW_EVERY
UNATTENDED = "No coordinator is reporting on this run. It goes on when one is up."


class RunView(NamedTuple):
    requested: Requested
    status: RunStatus
    hub_trouble: str | None = None  # why the status is not being kept up

    @property
    def is_answered(self) -> bool:
        """A status that answers a later request does not count: a restored store may have lost that request."""
        return self.status.request == self.requested.sequence

    @property
    def has_ended(self) -> bool:
        return self.status.state in ("Succeeded", "Cancelled")

    @property
    def state(self) -> str:
        wish = self.requested.request.wish
        if not (self.is_answered or self.has_ended) or (wish != "run" and self.status.state == "Running"):
            return {"run": "Pending", "suspend": "Suspending", "cancel": "Cancelling"}[wish]
        return "Waiting" if self.status.state == "Running" and self.message else self.status.state

    @property
    def message(self) -> str | None:
        if self.hub_trouble:
            return self.hub_trouble
        if not self.is_answered and not self.has_ended:
            return "No coordinator has taken the request up yet."
        return self.status.failure.message if self.status.failure else self.status.waiting


class HubClient:
    """With the hub's own login, which may do anything. A submitter has `SubmitterClient`."""

    def __init__(self, link: JetStream) -> None:
        self.hub, self.runs, self.owners = HubSide(link), Runs(link), Owners(link)

    def patient(self) -> "HubClient":
        """One that outlasts the broker's absence."""
        return HubClient(self.hub.link.with_patience(True))

    async def submit(self, experiment: "Experiment", upload: "Upload | None" = None) -> bool:
        """False if the hub already has this very Experiment. Only a cancelled run gives up its name."""
        name, (request, standing) = experiment.metadata.name, await self._submit(experiment, upload)
        if standing and standing.request.wish == "cancel":
            raise InputError(f'A run called "{name}" was to be cancelled. "fedcore status {name}" says how it stands.')
        if standing is None or standing.request.upload != request.upload or not _asks_for(standing.request, experiment):
            raise InputError(
                f'The hub has a different Experiment called "{name}". Change metadata.name, '
                f'or free the name with "fedcore cancel {name}" or, once it has succeeded, "fedcore delete {name}".'
            )
        return standing.request.id == request.id

    async def _submit(self, experiment: "Experiment", upload: "Upload | None") -> tuple[Request, Requested | None]:
        """The new request, and the one that holds its name afterwards."""
        request = await self.with_upload(request_for(experiment, uuid.uuid4().hex[:12]), upload)
        standing = await self.enter(request, await self.runs.request(request.name))
        if upload and (standing is None or standing.request.id != request.id):
            await self.hub.kept(request.id).drop(UPLOAD)
        return request, standing

    async def enter(self, request: Request, holder: Requested | None) -> Requested | None:
        """Stores a request unless `holder` has its name and is not cancelled. Returns the one that has it then."""
        if holder and (await self.runs.status(holder.request.id)).status.state != "Cancelled":
            return holder
        return await self.runs.ask(request, after=holder)

    async def with_upload(self, request: Request, upload: "Upload | None") -> Request:
        """Stores it where no site can read it. It goes with the run's other blobs when the run ends."""
        parcel = await self.hub.kept(request.id).put(UPLOAD, await encoded_upload(upload)) if upload else None
        return request.model_copy(update={"upload": parcel})

    async def share(self, run: str, submitter: str, rights: Rights) -> None:
        """Lets a submitter steer or only read a run, or takes that back."""
        if rights == "none":
            return await self.owners.share(run, submitter, None)
        entry = await Register(self.hub.link).entry(submitter, "submitter")
        if entry is None or entry.member.key is None:
            raise InputError(f'The hub has no submitter "{submitter}". Check the name with the hub\'s keeper.')
        is_read_only = rights == "read" or entry.member.is_read_only
        return await self.owners.share(
            run, submitter, Person(name=submitter, key=entry.member.key, is_read_only=is_read_only)
        )

    async def look_for(self, name: str) -> RunView | None:
        requested = await self.runs.request(name[:100] or " ")
        return await self._standing(requested) if requested else None

    async def find(self, name: str) -> RunView:
        if standing := await self.look_for(name):
            return standing
        names = [requested.request.name async for requested in self.runs.requests()]
        advice = suggestion(name, names) if names else "It has none: submit one."
        raise InputError(f'The hub has no run called "{name}". {advice}')

    async def everything(self) -> list[RunView]:
        found = await asyncio.gather(*[self._standing(requested) async for requested in self.runs.requests()])
        return sorted(found, key=lambda standing: standing.requested.request.name)

    async def follow(self, name: str) -> AsyncIterator[RunView]:
        while True:
            yield await self.find(name)
            await asyncio.sleep(TICK)

    async def answer(self, name: str, within: float) -> RunView:
        """How the run stands once a coordinator has done what was last asked, or when the time is up."""
        deadline = time.monotonic() + within
        async for standing in self.follow(name):
            if standing.state not in ("Pending", "Suspending", "Cancelling") or time.monotonic() > deadline:
                break
        return standing

    async def wish(self, name: str, wish: DesiredState) -> None:
        while True:
            standing = await self.find(name)
            request = standing.requested.request
            if request.wish == wish == "cancel" or (request.wish == wish and standing.state in ("Running", "Waiting")):
                return
            if standing.has_ended or request.wish == "cancel":
                raise InputError(f'The run "{name}" has ended: it is {standing.state}. Submit a new one.')
            if await self.try_wish(standing.requested, wish):
                return

    async def try_wish(self, requested: Requested, wish: DesiredState) -> bool:
        """It changes nothing if someone else has asked anything of that name since."""
        try:
            stands = await self.runs.ask(requested.request.model_copy(update={"wish": wish}), after=requested)
        except StoreFullError:
            if wish != "cancel" or not await drop_blobs(self.hub, requested.request.id, but=(END, RESULTS)):
                raise
            return False
        return stands is not None and stands.request.wish == wish

    async def delete(self, name: str) -> None:
        standing = await self.find(name)
        if not standing.has_ended:
            raise InputError(f'The run "{name}" is {standing.state}. Cancel it first: fedcore cancel {name}')
        await self.remove(standing.requested)

    async def remove(self, ended: Requested) -> None:
        """Its journal stays, as a journal is never purged."""
        await drop_blobs(self.hub, ended.request.id)
        for site in filter(None, map(subjects.uploader, await self.hub.link.streams())):
            stream = subjects.upload_stream(site)
            if await self.hub.link.first(stream, released := subjects.released(site, ended.request.id)):
                await self.hub.link.purge(stream, released)
        await self.runs.forget(ended)

    async def _standing(self, requested: Requested) -> RunView:
        """This machine's clock can only suggest that a status is old. Watching it stand still confirms that."""
        earlier = await self.runs.status(requested.request.id)
        standing, age = RunView(requested, earlier.status), time.time() - earlier.status.written
        if earlier.status.state == "Running" and age > OVERDUE:
            await asyncio.sleep(OVERDUE)
            if (latest := await self.runs.status(requested.request.id)) != earlier:
                return RunView(requested, latest.status)
            trouble = await self.runs.store_trouble() or (UNATTENDED if age > TERM else None)
            return standing._replace(hub_trouble=trouble)
        if standing.is_answered or standing.has_ended:
            return standing
        return standing._replace(hub_trouble=await self.runs.store_trouble())


async def encoded_upload(upload: "Upload") -> Encoded:
    """Without a dictionary it has no such field, as stored uploads have none, so that a repeat is recognised."""
    parts = {name: part for name, part in as_sent(upload).items() if name != "dictionary" or part}
    return await asyncio.to_thread(encode, parts)


def request_for(experiment: "Experiment", run: str, most_asks: int | None = None, pool: str | None = None) -> Request:
    name = experiment.metadata.name
    return Request(name=name, id=run, experiment=experiment.as_json(), most_asks=most_asks, pool=pool)


def failure_of(standing: RunView) -> FedcoreError:
    failure = standing.status.failure
    assert failure
    return (InputError if failure.bad_input else FedcoreError)(failure.message)


class SubmitterClient(HubClient):
    def __init__(self, link: JetStream, submitter: Submitter | None, is_patient: bool = False) -> None:
        self._link, self._submitter = GatewayJetStream(link.connection, is_patient), submitter
        super().__init__(self._link)

    def patient(self) -> "SubmitterClient":
        return SubmitterClient(self._link, self._submitter, is_patient=True)

    async def try_wish(self, requested: Requested, wish: DesiredState) -> bool:
        return await self._link.call(bool, Steer(name=requested.request.name, sequence=requested.sequence, action=wish))

    async def remove(self, ended: Requested) -> None:
        await self._link.call(bool, Steer(name=ended.request.name, sequence=ended.sequence, action="remove"))

    async def share(self, run: str, submitter: str, rights: Rights) -> None:
        await self._link.call(type(None), Share(run=run, submitter=submitter, rights=rights))

    async def _submit(self, experiment: "Experiment", upload: "Upload | None") -> tuple[Request, Requested | None]:
        if self._submitter is None:
            raise InputError('A run must be signed. Give the file from "fedcore submitter add" as --hub, not a URL.')
        files, name = await encoded_upload(upload) if upload else None, experiment.metadata.name
        parcel = BlobRef.of(UPLOAD, files) if files else None
        run = await self._link.call(str, OpenDraft(name=name, upload=parcel))
        if files:
            await self.hub.kept(run).put(UPLOAD, files)
        request = request_for(experiment, run).model_copy(update={"upload": parcel})
        signature = self._submitter.sign(*request.proposal.signed_parts)
        call = Submit(run=run, name=name, experiment=request.experiment, signature=signature)
        return request, await self._link.call(Requested | None, call)  # type: ignore[arg-type]


def client_for(link: JetStream, access: Access) -> HubClient:
    """The kind that suits the login. The choice gives no rights: the broker refuses a submitter the other kind."""
    return SubmitterClient(link, access.submitter) if is_submitter(access.login) else HubClient(link)


def _asks_for(request: Request, experiment: "Experiment") -> bool:
    """Its text may lack fields that have been added since."""
    try:
        earlier = experiment.model_validate_json(request.experiment)
    except ValueError:
        return False
    return experiment.as_json() == earlier.as_json()
