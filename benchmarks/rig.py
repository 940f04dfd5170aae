"""A hub of real processes on MNIST, for the benchmarks that disturb or observe one run."""

import asyncio
import json
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.data import real_data
from fedcore.bus.link import connect
from fedcore.data.dataset import freeze, scan
from fedcore.data.shards import Sharding
from fedcore.federation.host import SiteSettings
from fedcore.federation.settings import HostedSite, WorkerSettings
from fedcore.hub.control import Control, request_for
from fedcore.local.deployment import Deployment, Logins, service
from fedcore.local.nats_server import find_server
from fedcore.local.processes import Processes
from fedcore.local.pulling import results_of
from fedcore.logs import log_nothing
from fedcore.pipeline import Results
from fedcore.spec.experiment import Experiment
from fedcore.spec.loading import load_experiment

RUN = "be"
COORDINATORS = ["coordinator-1", "coordinator-2"]


@dataclass
class Rig:
    folder: Path
    processes: Processes
    control: Control
    name: str
    began: float  # seconds since the epoch

    async def until_round(self, number: int) -> None:
        while (await self.control.find(self.name)).status.done < number:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def results(self) -> Results:
        async for standing in self.control.follow(self.name):
            if standing.has_ended or standing.status.failure:
                break
        return await results_of(self.control, standing)

    def said(self, program: str, event: str) -> list[dict[str, Any]]:
        lines = (line for log in self.folder.glob(f"logs/{program}*.log") for line in log.read_text().split("\n")[:-1])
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
) -> AsyncIterator[Rig]:
    """`handicap` gives each worker's arguments for benchmarks.worker. A site keeps at most `images`."""
    log_nothing()
    spec, path = experiment.spec, real_data("mnist")
    hands = Sharding.parse("iid").deal(scan(path), spec.participation.sites, spec.seed)
    names = [f"site-{number}" for number in range(1, len(hands) + 1)]
    with tempfile.TemporaryDirectory() as scratch, Processes((folder := Path(scratch)) / "logs") as processes:
        deployment, hosted = Deployment(folder, Logins.fresh(names)), []
        for name, hand in zip(names, hands, strict=True):
            site = SiteSettings(name=name, datasets={spec.dataset: path}, state=folder / name, cache=folder / "cache")
            step = len(hand.examples) // images if images else 1
            freeze(hand.model_copy(update={"examples": hand.examples[::step]}), site.run_folder(RUN))
            hosted.append(HostedSite(login=deployment.logins.sites[name], site=site))
        for program in (deployment.broker(find_server(print)), *map(deployment.coordinator, COORDINATORS)):
            processes.start(program)
        for index in range(workers):
            program = service(folder, f"worker-{index + 1}", WorkerSettings(sites=hosted[index::workers]), threads=1)
            command = [sys.executable, "-m", "benchmarks.worker", program.command[-1], *handicap(index)]
            processes.start(replace(program, command=command))
        async with connect(deployment.logins.hub) as link:
            rig = Rig(folder, processes, Control(link), experiment.metadata.name, 0)
            while len(rig.said("worker", "warm")) < workers:  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            rig.began = time.time()
            await rig.control.runs.ask(request_for(experiment, RUN), after=None)
            yield rig
