"""A real nats-server with the real accounts, and the coordinator's and workers' code in the test's own process."""

import asyncio
import functools
from contextlib import AsyncExitStack, asynccontextmanager

from fedcore.bus.hub import Hub
from fedcore.bus.link import connect
from fedcore.bus.mailbox import Mailbox
from fedcore.bus.subjects import token
from fedcore.data.dataset import freeze
from fedcore.data.manifest import Manifest
from fedcore.federation.answering import Answerer, Workbench
from fedcore.federation.gate import Policy
from fedcore.federation.host import Host, SiteSettings
from fedcore.federation.presence import Presence
from fedcore.federation.run import Run
from fedcore.federation.steps import Federation
from fedcore.files import cache_folder
from fedcore.local.deployment import Deployment
from fedcore.local.processes import Processes
from fedcore.spec.experiment import Experiment

RUN = "abc123"


def asynchronous(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 300))

    return run


def experiment_of(**spec):
    return Experiment.model_validate({"metadata": {"name": "test"}, "spec": {"dataset": "data", **spec}})


class Testbed:
    __test__ = False

    def __init__(self, folder, data, deployment, processes, hub, stack):
        self.folder, self.data, self.deployment, self.processes, self.hub = folder, data, deployment, processes, hub
        self.presence, self.workers = Presence(hub), {}
        self._stack, self._bench = stack, Workbench()

    async def link_of(self, site):
        return await self._stack.enter_async_context(connect(self.deployment.sites[site], site))

    async def start(self, site, thumbnails=True):
        settings = SiteSettings(
            name=site,
            datasets={"data": self.data[site]} if self.data[site] else {},
            state=self.folder / "state" / token(site),
            cache=cache_folder(),
            policy=Policy(thumbnails=thumbnails),
        )
        if not self.data[site]:
            freeze(Manifest(root="", examples=[]), settings.run_folder(RUN))
        answerer = Answerer(Mailbox(await self.link_of(site), site), Host(settings), self._bench)
        self.workers[site] = asyncio.create_task(answerer.serve())

    async def stop(self, site):
        self.workers[site].cancel()
        await asyncio.wait([self.workers.pop(site)])

    def coordinator(self, spec=None, **participation):
        """A new one, which knows only what the broker holds."""
        self.run = Run(RUN, spec or experiment_of(participation=participation).spec, self.hub, self.presence)
        return Federation(self.run, list(self.data))

    async def messages_in(self, stream):
        return (await self.hub.link.jetstream.stream_info(stream)).state.messages


@asynccontextmanager
async def federation(server, folder, sites, started=None):
    """`sites` is names, or each name's data."""
    data = sites if isinstance(sites, dict) else dict.fromkeys(sites)
    deployment = Deployment(folder / "work", list(data))
    async with AsyncExitStack() as stack:
        processes = stack.enter_context(Processes(folder / "logs"))
        processes.start(deployment.broker(server))
        hub = Hub(await stack.enter_async_context(connect(deployment.hub)))
        await hub.prepare()
        bed = Testbed(folder, data, deployment, processes, hub, stack)
        await bed.presence.listen()
        for site in data:
            await hub.admit(site)
        for site in data if started is None else started:
            await bed.start(site)
        try:
            yield bed
        finally:
            for site in list(bed.workers):
                await bed.stop(site)


async def eventually(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.02)
