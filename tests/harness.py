"""A real nats-server with the real accounts, and the coordinator's and workers' code in the test's own process."""

import asyncio
import functools
import inspect
import json
from contextlib import AsyncExitStack, asynccontextmanager

from fedcore.bus.hub_side import HubSide
from fedcore.bus.jetstream import connect
from fedcore.bus.site_side import SiteSide
from fedcore.bus.streams import Storage, Streams
from fedcore.bus.subjects import token
from fedcore.core.aio import alongside, stop
from fedcore.core.files import cache_folder
from fedcore.federation.federation import JournalledFederation
from fedcore.federation.presence import Presence
from fedcore.federation.run import Run
from fedcore.local.deployment import Deployment, Logins
from fedcore.local.processes import Processes
from fedcore.site.audit_log import audit_log
from fedcore.site.config import SiteSettings
from fedcore.site.executor import HISTORY_BYTES, Executor
from fedcore.site.policy import SIMULATION_POLICY
from fedcore.site.preflight import check_run
from fedcore.site.worker import ComputeSlot, Worker
from fedcore.spec.experiment import Experiment
from tests.pictures import write_classes

RUN = "abc123"


def asynchronous(test=None, seconds=180):
    """Runs an async test on an event loop of its own, with a time limit."""
    if test is None:
        return functools.partial(asynchronous, seconds=seconds)

    @functools.wraps(test)
    def run(*args, **kwargs):
        return asyncio.run(asyncio.wait_for(test(*args, **kwargs), seconds))

    return run


def experiment_of(**spec):
    return Experiment.model_validate({"metadata": {"name": "test"}, "spec": {"dataset": "data", **spec}})


class Testbed:
    """A running broker, with the hub's connection to it and the means to start and stop each site's worker."""

    __test__ = False

    def __init__(self, folder, data, deployment, processes, hub, stack, storage):
        self.folder, self.data, self.deployment, self.processes, self.hub = folder, data, deployment, processes, hub
        self.streams, self.workers = Streams(hub.js, storage), {}
        self.presence = Presence(hub, self.streams)
        self._stack, self._slot = stack, ComputeSlot()

    async def link_of(self, site):
        return await self._stack.enter_async_context(connect(self.deployment.logins.sites[site], site))

    async def hub_link(self):
        """Opens another connection with the hub's login."""
        return await self._stack.enter_async_context(connect(self.deployment.logins.hub))

    async def start(self, site, thumbnails=True, slot=None, dataset="data", policy=None):
        settings = SiteSettings(
            name=site,
            datasets={dataset: self.data[site] or write_classes(self.folder / "few", {"cat": 1}, size=8)},
            state=self.folder / "state" / token(site),
            cache=cache_folder(),
            policy=policy or SIMULATION_POLICY.model_copy(update={"thumbnails": thumbnails}),
        )
        executor, connected = Executor(settings, check_run, history_bytes=HISTORY_BYTES), asyncio.Event()

        async def serve():
            async with connect(self.deployment.logins.sites[site], site) as link:
                connected.set()
                await Worker(SiteSide(link, site), executor, slot or self._slot).serve()

        self.workers[site] = asyncio.create_task(serve())
        await connected.wait()

    def sent_by(self, site):
        return list(audit_log(self.folder / "state" / token(site)))

    async def stop(self, site):
        await stop(self.workers.pop(site))

    def coordinator(self, spec=None, privacy=None, **participation):
        """Returns the `Federation` of a new coordinator, which knows only what the broker holds."""
        spec = spec or experiment_of(participation=participation, privacy=privacy or {}).spec
        self.run = Run(RUN, spec, self.hub, self.presence, name="test")
        return JournalledFederation(self.run, list(self.data))

    @asynccontextmanager
    async def meanwhile(self, work):
        """Runs a coroutine in the background for as long as the block lasts."""
        task = asyncio.create_task(work)
        try:
            yield task
        finally:
            await stop(task)

    async def messages_in(self, stream):
        return (await self.hub.js.streams())[stream]["messages"]


@asynccontextmanager
async def federation(server, folder, sites, started=None, store=None, **storage):
    """Yields a `Testbed`.

    `sites` is a list of names, or a dict of each site's data. `started` names those whose workers start, by default
    all. `store` limits the broker's store, in bytes.
    """
    data = sites if isinstance(sites, dict) else dict.fromkeys(sites)
    deployment = Deployment(folder / "work", Logins.fresh(data))
    async with AsyncExitStack() as stack:
        processes = stack.enter_context(Processes(folder / "logs"))
        broker = deployment.broker(server)
        if store:
            config = json.loads((path := folder / "work/nats.conf").read_text())
            path.write_text(json.dumps(config | {"jetstream": {"max_file_store": store}}))
        processes.start(broker)
        hub = HubSide(await stack.enter_async_context(connect(deployment.logins.hub)))
        bed = Testbed(folder, data, deployment, processes, hub, stack, Storage(**storage))
        await bed.streams.prepare()
        await stack.enter_async_context(alongside(bed.presence.serve()))
        for site in data:
            await bed.streams.admit(site)
        for site in data if started is None else started:
            await bed.start(site)
        try:
            yield bed
        finally:
            for site in list(bed.workers):
                await bed.stop(site)


async def eventually(condition):
    async with asyncio.timeout(60):
        while not (await met if inspect.isawaitable(met := condition()) else met):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
