"""A hub of real processes on MNIST, for the benchmarks that disturb or observe one run."""

import asyncio
import json
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from benchmarks.data import real_data
from fedcore.bus.jetstream import connect
from fedcore.core.logs import log_nothing
from fedcore.data.dataset import freeze
from fedcore.data.manifest import SPLITS, Split
from fedcore.data.partition import Sharding
from fedcore.data.scanning import scan
from fedcore.hub.client import HubClient, request_for
from fedcore.local.deployment import Deployment, Logins, service
from fedcore.local.nats_server import find_server
from fedcore.local.processes import Processes
from fedcore.local.results import results_of
from fedcore.pipeline.results import Results
from fedcore.runs.layout import PRIVATE
from fedcore.site.config import HostedSite, SiteSettings, WorkerSettings
from fedcore.site.policy import Policy
from fedcore.spec.experiment import Experiment
from fedcore.spec.loading import load_experiment
from tests.links import Proxy

RUN = "be"
COORDINATORS = ["coordinator-1", "coordinator-2"]
CONSENTING = Policy(approval=False, consent=["updates", "gradients"])


@dataclass
class Rig:
    folder: Path
    processes: Processes
    control: HubClient
    name: str
    began: float  # seconds since the epoch
    link: Proxy | None  # between the sites and the broker, if its speed is set

    async def until_round(self, number: int) -> None:
        while (await self.control.find(self.name)).status.done < number:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def results(self) -> Results:
        async for view in self.control.follow(self.name):
            if view.has_ended or view.status.failure:
                break
        return await results_of(self.control, view)

    def logged(self, program: str, event: str) -> list[dict[str, Any]]:
        return _logged(self.folder, program, event)

    def commits(self) -> list[tuple[str, float]]:
        return commits_in(self.folder)


def commits_in(folder: Path) -> list[tuple[str, float]]:
    """The key and time of each commit, from the coordinators' logs in a rig's folder or a run's."""
    lines = _logged(folder, "coordinator", "committed")
    return [(line["step"], datetime.fromisoformat(line["timestamp"]).timestamp()) for line in lines]


def _logged(folder: Path, program: str, event: str) -> list[dict[str, Any]]:
    logs = [log for place in (folder, folder / PRIVATE) for log in place.glob(f"logs/{program}*.log")]
    lines = (line for log in logs for line in log.read_text().split("\n")[:-1])
    return [json.loads(line) for line in lines if f'"event": "{event}"' in line]


def digits(train: dict[str, Any] | None = None, **spec: Any) -> Experiment:
    """examples/digits.yaml, with changes."""
    written = load_experiment(Path("examples/digits.yaml")).as_written()
    written["spec"] |= {"train": written["spec"]["train"] | (train or {}), **spec}
    return Experiment.model_validate(written)


@asynccontextmanager
async def running(
    experiment: Experiment,
    workers: int,
    handicap: Callable[[int], Sequence[str]] = lambda worker: (),
    images: int | None = None,
    splits: Sequence[Split] = SPLITS,
    bytes_per_second: float | None = None,
) -> AsyncIterator[Rig]:
    """Starts a hub and its workers, and submits the experiment.

    `handicap` gives each worker's arguments for benchmarks.worker. A site keeps about `images` of its examples in the
    `splits`. `bytes_per_second` limits the sites' links.
    """
    log_nothing()
    experiment = experiment.for_sites(experiment.spec.participation.sites)  # plain, unless it asks for secure sums
    spec, path = experiment.spec, real_data("mnist")
    shards = Sharding.parse("iid").partition(scan(path), spec.participation.sites, spec.seed)
    names = [f"site-{number}" for number in range(1, len(shards) + 1)]
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        processes = stack.enter_context(Processes(folder / "logs"))
        deployment, hosted, through, slow = Deployment(folder, Logins.fresh(names)), [], {}, None
        if bytes_per_second:
            (slow := await stack.enter_async_context(Proxy(deployment.logins.port))).bytes_per_second = bytes_per_second
            through = {"url": f"nats://127.0.0.1:{slow.port}"}
        for name, shard in zip(names, shards, strict=True):
            state, cache = folder / name, folder / "cache"
            site = SiteSettings(name=name, datasets={spec.dataset: path}, state=state, cache=cache, policy=CONSENTING)
            examples = [example for example in shard.examples if example.split in splits]
            step = max(1, len(examples) // images) if images else 1
            freeze(shard.model_copy(update={"examples": examples[::step]}), site.run_folder(RUN))
            hosted.append(HostedSite(login=deployment.logins.sites[name].model_copy(update=through), site=site))
        for program in (deployment.broker(find_server(print)), *map(deployment.coordinator, COORDINATORS)):
            processes.start(program)
        for index in range(workers):
            program = service(folder, f"worker-{index + 1}", WorkerSettings(sites=hosted[index::workers]), threads=1)
            command = [sys.executable, "-m", "benchmarks.worker", program.command[-1], *handicap(index)]
            processes.start(replace(program, command=command))
        async with connect(deployment.logins.hub) as link:
            rig = Rig(folder, processes, HubClient(link), experiment.metadata.name, 0, slow)
            while len(rig.logged("worker", "warm")) < workers:  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            rig.began = time.time()
            await rig.control.runs.ask(request_for(experiment, RUN), after=None)
            yield rig
