"""A real coordinator that conducts a toy workflow, on a broker whose store can be backed up, restored and damaged."""

import shutil
from contextlib import asynccontextmanager

import numpy as np

from fedcore.analyses.census.workflow import take_census
from fedcore.bus.codec import decode
from fedcore.bus.streams import Storage
from fedcore.core.aio import alongside
from fedcore.core.values import Value
from fedcore.hub.client import HubClient
from fedcore.hub.coordinator import Coordinator
from fedcore.local.deployment import BROKER
from fedcore.pipeline import conduct as pipeline
from fedcore.protocol.site import staged
from fedcore.protocol.tasks import Noise, task
from tests.harness import eventually, experiment_of, federation
from tests.pictures import write_classes
from tests.toys import SITES, WIDE, Scale, Share

PASSES = 12
TOTAL = sum(SITES.values()) * sum(range(1, PASSES + 1))  # in pass n, each site adds n times its own number


@staged("Memory")
class Memory(Value):
    passes: int


@task
class Remember(Scale):
    """It counts its passes in what it stages, so a wrong or a lost recall changes the sum."""

    has_noise: bool = False

    def run(self, site) -> Share:
        passes = 1 + (earlier.passes if (earlier := site.state.recall(Memory)) else 0)
        site.state.stage(Memory(passes=passes))
        return Scale(by=passes).run(site)

    def noise_asked(self):
        return Noise(level="record", multiplier=1, bound=1e-3) if self.has_noise else None


class Progress(Value):
    values: np.ndarray
    passes: int = 0
    staged_at: dict[str, str] = {}  # noqa: RUF012


class ToyHub:
    def __init__(self, bed):
        self.bed, self.control, self.store = bed, HubClient(bed.hub.js), bed.folder / "work/broker"
        self.passes, self.pause_after, self.has_noise = 0, None, False

    async def conduct(self, fed, experiment, *_):
        async def step(fed, state):
            self.passes = state.passes
            await eventually(lambda: self.pause_after != state.passes)
            total = await fed.recalling(state.staged_at).sum("add", Remember(has_noise=self.has_noise))
            staged_at = await fed.staged_in("add")
            return Progress(values=state.values + total.values, passes=state.passes + 1, staged_at=staged_at)

        fed = fed.among(SITES)
        await take_census(fed, experiment.spec)
        return await fed.loop("toy", Progress(values=np.zeros(WIDE)), step, until=lambda state: state.passes == PASSES)

    async def submit(self, pause_after=None, **spec):
        self.pause_after = pause_after
        await self.control.submit(experiment_of(train={}, **spec))
        await self.until_paused(pause_after)

    async def until_paused(self, after):
        self.pause_after = after
        await eventually(lambda: after is None or self.passes == after)

    async def final_view(self):
        """Lets the run go on, and returns its view once it has ended or failed."""
        self.pause_after = None
        async for view in self.control.follow("test"):
            if view.is_answered and (view.has_ended or view.status.failure):
                return view

    async def total(self):
        view = await self.final_view()
        assert view.status.results, view.message
        stored = await self.bed.hub.kept(view.requested.request.id).get(view.status.results)
        return decode(Progress, stored).values[0]

    async def setbacks(self):
        journal = self.bed.hub.journal((await self.control.find("test")).requested.request.id)
        attendances = {key: one.entry.attendance async for key, one in journal.entries()}
        return {
            key: attendance.setbacks for key, attendance in attendances.items() if attendance and attendance.setbacks
        }

    @asynccontextmanager
    async def broker_down(self):
        self.bed.processes.kill(BROKER)
        yield
        self.bed.processes.start(self.bed.processes.programs[BROKER])

    async def back_up(self):
        async with self.broker_down():
            shutil.copytree(self.store, self.bed.folder / "backup")

    async def restore(self):
        async with self.broker_down():
            shutil.rmtree(self.store)
            shutil.copytree(self.bed.folder / "backup", self.store)


@asynccontextmanager
async def toy_hub(server, folder, monkeypatch):
    data = {site: write_classes(folder / f"data-{n}", {"cat": 4, "dog": 4}, 8, n) for n, site in enumerate(SITES)}
    monkeypatch.setattr("fedcore.site.worker.NOTICE_LAG", 0.2)
    async with federation(server, folder, data) as bed:
        monkeypatch.setattr(pipeline, "conduct", (hub := ToyHub(bed)).conduct)
        async with alongside(Coordinator(await bed.hub_link(), "one", Storage()).serve()):
            yield hub
