"""The Kubernetes operator, which runs one reconciliation loop for each Experiment.

It is level-triggered: what it does depends only on the current state of the resource and the hub. The watch only wakes
the loops, so a change that it misses is merely handled late.
"""

import asyncio

import structlog

from fedcore.core import prometheus
from fedcore.core.aio import stop, until_set
from fedcore.core.errors import FedcoreError, InputError
from fedcore.hub.cleanup import END
from fedcore.hub.client import HubClient, RunView
from fedcore.kube.api import ApiError, Experiments
from fedcore.kube.resource import FINALIZER, Resource
from fedcore.kube.status import Status, events_between

TAKEN = (
    'The hub has another run called "{0}". This one starts once that is cancelled or deleted: "fedcore status {0}" '
    "shows it. Or give this Experiment another name."
)
REMOVED = "The hub no longer has this run or its results. To run it again, delete the Experiment and apply it anew."
PAUSE, MAX_PAUSE, SETTLED_PAUSE = 1.0, 8.0, 60.0  # seconds
CONFLICT = 409

log = structlog.get_logger()


class Reconciler:
    def __init__(self, experiments: Experiments, client: HubClient) -> None:
        self._experiments, self._client = experiments, client

    async def reconcile(self, name: str) -> Status | None:
        """Reconciles one Experiment. Returns its status, or None once it is gone or no longer has our finalizer."""
        # The hub is read before the resource. So if the hub's run is another resource's, that one is older, and gone.
        found: RunView | FedcoreError | None
        try:
            found = await self._client.look_for(name)
        except FedcoreError as error:
            found = error
        resource = await self._experiments.get(name)
        if resource is None or (resource.is_deleted and FINALIZER not in resource.finalizers):
            return None
        if FINALIZER not in resource.finalizers:
            resource = await self._experiments.set_finalizers(resource, [*resource.finalizers, FINALIZER])

        before = Status.of(resource)
        try:
            if isinstance(found, FedcoreError):
                raise found
            after = await self._steer(resource, before, found)
        except FedcoreError as error:
            after = before.saying(before.phase, "HubUnavailable", str(error), before.observed_generation)

        if after is None:
            await self._experiments.set_finalizers(resource, [one for one in resource.finalizers if one != FINALIZER])
        elif after != before:
            await self._report(resource, before, after)
        return after

    async def _steer(self, resource: Resource, status: Status, found: RunView | None) -> Status | None:
        """Moves the hub's run towards what the resource asks for. Returns None once a deleted one's run is gone."""
        is_ours = found is not None and found.requested.request.id == resource.run
        if resource.is_deleted:
            left = await self._end(found) if found and is_ours else None
            return status.mirroring(left, resource.generation) if left else None
        if not (found and is_ours):
            return await self._start(resource, status, found)

        desired = found.requested.request.wish
        is_retried = found.state == "Failed" and 0 < status.observed_generation < resource.generation
        if not found.has_ended and desired != "cancel" and (desired != resource.desired_state or is_retried):
            if not await self._client.try_set_desired_state(found.requested, resource.desired_state):
                return status
            found = await self._client.find(resource.name)
        return status.mirroring(found, resource.generation)

    async def _start(self, resource: Resource, status: Status, other: RunView | None) -> Status:
        """Submits the resource's run, unless it is invalid, has been removed, or `other` has its name."""
        generation = resource.generation
        if status.has_ended or await self._client.hub.journal(resource.run).read(END):
            return status.saying(status.phase if status.has_ended else "Failed", "Removed", REMOVED, generation)
        try:
            request = resource.request()
        except InputError as error:
            return status.saying("Failed", "Invalid", str(error), generation)
        if other and resource.succeeds(other.requested.request):  # its finalizer was taken off by hand
            other = await self._end(other)
        if other and other.state != "Cancelled":
            return status.saying("Pending", "NameTaken", TAKEN.format(resource.name), generation)
        stored = await self._client.runs.ask(request, after=other.requested if other else None)
        if stored is None or stored.request.id != resource.run:
            return status
        log.info("submitted a run", name=resource.name, run=resource.run)
        return status.mirroring(await self._client.find(resource.name), generation)

    async def _end(self, view: RunView) -> RunView | None:
        """Takes the run a step towards being cancelled and removed. Returns None once it is removed."""
        if view.has_ended:
            await self._client.remove(view.requested)
            log.info("removed a run", name=view.requested.request.name, run=view.requested.request.id)
            return None
        if view.requested.request.wish != "cancel":
            await self._client.try_set_desired_state(view.requested, "cancel")
        return view

    async def _report(self, resource: Resource, before: Status, after: Status) -> None:
        await self._experiments.set_status(resource, after)
        try:
            for event in events_between(before, after):
                await self._experiments.record(resource, event)
        except ApiError as error:
            log.warning("could not record an event", name=resource.name, reason=str(error))


class Operator:
    def __init__(self, experiments: Experiments, client: HubClient) -> None:
        self._experiments, self._reconciler = experiments, Reconciler(experiments, client)
        self._loops: dict[str, tuple[asyncio.Task[None], asyncio.Event]] = {}

    async def serve(self) -> None:
        pause = PAUSE
        prometheus.EXPERIMENTS.set_function(lambda: len(self._loops))
        try:
            while True:
                try:
                    async for name in self._experiments.changed_names():
                        self._wake(name)
                        pause = PAUSE
                except ApiError as error:
                    log.warning("listing the Experiments again", reason=str(error))
                await asyncio.sleep(pause)
                pause = min(2 * pause, MAX_PAUSE)
        finally:
            await stop(*(loop for loop, _ in self._loops.values()))

    def _wake(self, name: str) -> None:
        if name not in self._loops:
            changed = asyncio.Event()
            self._loops[name] = asyncio.create_task(self._reconcile_forever(name, changed)), changed
        self._loops[name][1].set()

    async def _reconcile_forever(self, name: str, changed: asyncio.Event) -> None:
        while True:
            changed.clear()
            try:
                status = await self._reconciler.reconcile(name)
            except ApiError as error:
                if error.status != CONFLICT:
                    log.warning("could not reconcile", name=name, reason=str(error))
                rest = 0 if error.status == CONFLICT else MAX_PAUSE
            except Exception:  # one Experiment must not stop the others
                log.error("could not reconcile", name=name, exc_info=True)
                rest = SETTLED_PAUSE
            else:
                if status is None and not changed.is_set():
                    del self._loops[name]
                    return
                rest = SETTLED_PAUSE if status and status.is_settled else 0
            await asyncio.sleep(PAUSE)  # writing a status wakes this loop, which must not spin
            await until_set(changed, rest)
