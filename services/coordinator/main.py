"""Conducts every run that the broker holds a request for. It keeps no state, so it may be killed at any moment."""

import asyncio

import structlog

from fedcore.bus.codec import encode, unpack
from fedcore.bus.hub import Hub
from fedcore.bus.link import Stored, connect
from fedcore.bus.messages import Failure, RunStatus
from fedcore.bus.runs import Runs
from fedcore.errors import FedcoreError, InputError
from fedcore.federation.presence import Presence
from fedcore.federation.run import Run
from fedcore.federation.settings import CoordinatorSettings
from fedcore.federation.steps import Federation
from fedcore.pipeline import conduct
from fedcore.spec.experiment import Experiment

from ..program import run_program

TICK = 0.2

log = structlog.get_logger()


async def serve(settings: CoordinatorSettings) -> None:
    async with connect(settings.login) as link, asyncio.TaskGroup() as group:
        hub = Hub(link)
        presence = Presence(hub)
        await hub.prepare()
        await presence.listen()
        busy: dict[str, asyncio.Task[None]] = {}
        while True:
            busy = {run: work for run, work in busy.items() if not work.done()}
            for run, request in (await Runs(link).unfinished()).items():
                if run not in busy:
                    busy[run] = group.create_task(answer(hub, presence, run, request))
            await asyncio.sleep(2 * TICK)


async def answer(hub: Hub, presence: Presence, run_id: str, request: Stored) -> None:
    structlog.contextvars.bind_contextvars(run=run_id)
    runs, status = Runs(hub.link), RunStatus(request=request.sequence)
    try:
        experiment = unpack(Experiment, request.content)
        run = Run(run_id, experiment.spec, hub, presence)
        work = asyncio.create_task(conduct(Federation(run), experiment))
        while not work.done():
            await asyncio.wait([work], timeout=TICK)
            if (latest := run.status(request.sequence)) != status:
                await runs.report(run_id, status := latest)
        end = {"state": "Succeeded", "results": await hub.kept(run_id).put("results", encode(work.result()))}
    except Exception as error:
        expected = isinstance(error, FedcoreError)
        log.error("the run failed", reason=str(error), exc_info=not expected)
        message = str(error) if expected else f"The coordinator failed with {error!r:.300}. Its log has the details."
        end = {"state": "Failed", "failure": Failure(message=message, bad_input=isinstance(error, InputError))}
    await runs.report(run_id, status.model_copy(update=end))


def main() -> None:
    run_program(__doc__, CoordinatorSettings, serve)


if __name__ == "__main__":
    main()
