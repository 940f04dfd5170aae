"""Carries out one request under its run's lease: executes, suspends or cancels the run, and reports its status."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import structlog
from pydantic import ValidationError

from fedcore.bus.blobs import BlobMissingError, DamagedError
from fedcore.bus.codec import MalformedError, decode, encoded
from fedcore.bus.hub_side import HubSide
from fedcore.bus.lease import Lease, LeaseLostError
from fedcore.bus.messages import Failure, RunStatus
from fedcore.bus.ownership import Owners
from fedcore.bus.register import Register
from fedcore.bus.runs import Requested, Runs
from fedcore.core.aio import stop
from fedcore.core.errors import FedcoreError, InputError, OtherVersionError, duration
from fedcore.core.values import Value
from fedcore.federation.federation import JournalledFederation
from fedcore.federation.presence import Presence
from fedcore.federation.run import Run
from fedcore.federation.torch_process import TORCH_PROCESS
from fedcore.hub.cleanup import END, RESULTS, drop_blobs, end, ending_of, sweep
from fedcore.hub.notifications import Notifier
from fedcore.models.classifier import Upload
from fedcore.pipeline import conduct
from fedcore.pipeline.results import Results
from fedcore.runs.events import found_so_far
from fedcore.spec.experiment import Experiment

TICK = 0.2
MAX_REPLAYS = 5
STALLED_AFTER = 120.0  # seconds without progress, after which the status says so

T = TypeVar("T")

log = structlog.get_logger()


class RunController:
    def __init__(
        self, bus: HubSide, presence: Presence, lease: Lease, requested: Requested, webhook: str | None = None
    ) -> None:
        self._bus, self._unguarded = HubSide(bus.js.guarded(lease.until_held)), bus
        self._presence, self._lease = presence, lease
        self._sequence, self._request = requested
        self._notifier = Notifier(webhook, self._request)
        self._run: Run | None = None
        self._inherited = lease.status
        self._position: object = None
        self._moved_at = time.monotonic()

    async def answer(self) -> bool:
        """Carries out the request. Returns False if another coordinator took the run."""
        structlog.contextvars.bind_contextvars(run=self._request.id)
        if self._request.wish == "cancel" and await self._is_store_full():
            await drop_blobs(self._unguarded, self._request.id, but=(END, RESULTS))  # or not even the lease would fit
        work = asyncio.create_task(self._outcome())
        try:
            await self._lease.hold(self._status())
            log.info("took the lease", name=self._request.name)
            while not (await asyncio.wait([work], timeout=TICK))[0]:
                await self._lease.hold(self._status())
            quiet: dict[str, Any] = {"waiting": None, "sites": {}, "versions": None, "troubles": []}
            quiet |= {"awaited": None, "more_awaited": None}
            await self._lease.release(last := self._status().model_copy(update=quiet | work.result()))
            self._notifier.ended(last)
        except LeaseLostError:
            log.info("another coordinator has the lease")
            return False
        except asyncio.CancelledError:
            await stop(work)
            with suppress(LeaseLostError, TimeoutError):  # so that a replica need not wait for the lease to expire
                await asyncio.wait_for(self._lease.release(self._status()), 0.5)
            raise
        finally:
            await stop(work)
            TORCH_PROCESS.dismiss()
        return True

    async def _is_store_full(self) -> bool:
        try:
            return await Runs(self._unguarded.js).store_trouble() is not None
        except FedcoreError:  # the broker is unreachable, which the lease waits out
            return False

    def _status(self) -> RunStatus:
        """Returns the status to publish. A run that makes no progress says so, even if the cause is unforeseen."""
        status, run = self._reported_status(), self._run
        position = (status.stage, status.progress, run and run.position)
        if position != self._position or (run and run.is_resting):
            self._position, self._moved_at = position, time.monotonic()
        is_stalled = (still := time.monotonic() - self._moved_at) >= STALLED_AFTER
        if is_stalled and not status.waiting:
            causes = (run and run.awaited_sites()) or ["It waits for no site: the coordinator's log may say why."]
            stalled = " ".join([f"The run has made no progress for {duration(still)}.", *causes])
            status = status.model_copy(update={"waiting": stalled})
        self._notifier.observe(status, is_stalled)
        return status

    def _reported_status(self) -> RunStatus:
        """Returns the run's own status or, until a replay has caught up, the one that its last coordinator left."""
        if self._run and not (self._run.is_replaying and self._inherited.checks_passed):
            return self._run.status(self._sequence)
        fresh = {"state": "Running", "failure": None, "waiting": self._bus.js.trouble}
        return self._inherited.model_copy(update={"request": self._sequence, **fresh})

    async def _outcome(self) -> dict[str, Any]:
        """Does the work, and returns the fields of the final status."""
        await self._lease.until_held()
        try:
            return await self._fulfil()
        except DamagedError as error:
            message = (
                f"The hub's store has lost part of this run. {error} Restore the hub from a backup, or start the "
                f'run afresh: "fedcore cancel {self._request.name}", then submit it again.'
            )
            log.error("the run failed", reason=message)
            return {"state": "Failed", "failure": Failure(message=message, store_is_damaged=True)}
        except OtherVersionError as error:
            began_with = await conduct.version_that_began(self._bus, self._request.id)
            message = (
                f"This coordinator, {conduct.this_version()}, cannot go on with the run: {error}. "
                f"Nothing is lost: {began_with or 'the version that submitted it'} can finish it, from the backup of "
                "the hub and its sites that was made before the upgrade. "
                f'"fedcore pull {self._request.name} --out RUN --so-far" writes its last committed model.'
            )
            log.warning("suspended the run", reason=message)
            return {"state": "Suspended", "failure": Failure(message=message)}
        except Exception as error:
            expected = isinstance(error, FedcoreError)
            log.error("the run failed", reason=str(error), exc_info=not expected)
            message = (
                str(error) if expected else f"The coordinator failed with {error!r:.300}. Its log has the details."
            )
            return {"state": "Failed", "failure": Failure(message=message, bad_input=isinstance(error, InputError))}

    async def _fulfil(self) -> dict[str, Any]:
        bus, run, desired = self._bus, self._request.id, self._request.wish
        if (ending := await ending_of(bus, run)) is None:
            if desired == "suspend":
                return {"state": "Suspended"}
            await bus.retract_lost_notice(run)
            results = await replaying(self._execute) if desired == "run" else None
            ending = await end(bus, run, await bus.kept(run).put(RESULTS, await encoded(results)) if results else None)
        await sweep(bus, only=run)
        if ending.results is None:
            return {"state": "Cancelled"}
        return {"state": "Succeeded", "results": ending.results, "stage": "Finished", "done": 1, "total": 1}

    async def _execute(self) -> Value:
        request = self._request
        try:
            experiment = Experiment.model_validate_json(request.experiment)
        except ValidationError as error:
            where = ".".join(map(str, error.errors()[0]["loc"]))
            raise OtherVersionError(f"it cannot read {where} in the Experiment") from None
        self._run = Run(
            request.id,
            experiment.spec,
            self._bus,
            self._presence,
            most_asks=request.most_asks,
            name=request.name,
            is_proposed=True,
            on_event=self._notifier.published,
        )
        fed = JournalledFederation(self._run)
        await self._propose()
        try:
            upload = decode(Upload, await self._bus.kept(request.id).get(request.upload)) if request.upload else None
            if upload and upload.query:
                await self._check_may_ask_about(upload.query.run)
                return await conduct.relay(fed, upload.query)
            if upload and upload.comparing:
                for run in upload.comparing.runs:
                    await self._check_may_ask_about(run)
                return await conduct.compare(fed, experiment, upload)
            if experiment.spec.drift:
                return await conduct.watch_for_drift(fed, experiment, upload)
            if (earlier := experiment.spec.goes_on_from) and earlier.run:
                await self._check_may_ask_about(earlier.run)
            return await conduct.conduct(fed, experiment, upload, request.pool, partial(_publish_findings, fed))
        except DamagedError:
            raise
        except MalformedError as error:
            raise OtherVersionError(f"it cannot read a step in the journal ({error})") from None

    async def _check_may_ask_about(self, run: str) -> None:
        """Checks that the submitter may steer the run whose model a query makes the sites answer about."""
        signature, is_id = self._request.signature, re.fullmatch(r"[\w-]{1,64}", run, re.ASCII)
        if signature and not (is_id and (await Owners(self._bus.js).of(run)).lets_steer(signature.key)):
            raise InputError(
                "The sites can be asked only about a run that you may steer. Its submitter or the hub's administrator "
                'can allow that with "fedcore share".'
            )

    async def _propose(self) -> None:
        """Posts the proposal. Its signature is checked only once, so revoking a submitter stops no run under way."""
        proposal = self._request.proposal
        if (signature := proposal.signature) and not await self._bus.journal(proposal.run).read("begin"):
            entry = await Register(self._bus.js).entry(signature.name, "submitter")
            if not (proposal.signer and entry and entry.member.key == signature.key):
                raise InputError(f'The run is signed as "{signature.name}", but not with that submitter\'s key.')
        await self._bus.propose(proposal)


async def _publish_findings(fed: JournalledFederation, key: str, results: Results) -> None:
    try:
        found = await asyncio.to_thread(found_so_far, results)
    except Exception:  # they are only shown, and a run of days must not fail for that
        log.exception("cannot word the findings so far")
    else:
        await fed.publish(f"findings.{key}", found)


async def replaying(workflow: Callable[[], Awaitable[T]]) -> T:
    """Reruns the workflow if another replica's commit supersedes a result that it is reading. The replay skips it."""
    for _ in range(MAX_REPLAYS - 1):
        try:
            return await workflow()
        except BlobMissingError as error:
            log.info("replaying", reason=str(error))
    return await workflow()
