"""Answers the hub's tasks for the sites in its settings. It only dials out."""

import asyncio
from importlib.metadata import entry_points

import structlog

import fedcore.analyses.site_results  # noqa: F401  (registers its task, as it has no entry point)
from fedcore.bus.jetstream import connect
from fedcore.bus.site_side import SiteSide
from fedcore.models.gpus import find_gpus
from fedcore.protocol.tasks import ANALYSES
from fedcore.site.config import HostedSite, WorkerSettings, worker_settings
from fedcore.site.executor import HISTORY_BYTES, Executor
from fedcore.site.preflight import check_run
from fedcore.site.turns import Turns
from fedcore.site.worker import ComputeSlot, Worker

from ..program import Health, run_program

# Loading an analysis registers its tasks. A plug-in is loaded only once the hub names a task that is still unknown.
for entry in entry_points(group=ANALYSES):
    if entry.module.startswith("fedcore.analyses."):
        entry.load()


async def serve(settings: WorkerSettings, health: Health) -> None:
    gpus = find_gpus()
    structlog.get_logger().info("computes", on=gpus.in_words())
    slot, connections = ComputeSlot(len(settings.sites), None if gpus.usable else Turns.of_this_process()), []

    async def serve_site(hosted: HostedSite) -> None:
        async with connect(hosted.login, hosted.site.name) as link:
            connections.append(link.connection)
            if len(connections) == len(settings.sites):
                health.unready_reason = lambda: next(filter(None, (one.unready_reason() for one in connections)), None)
            executor = Executor(hosted.site, check_run, hosted.login.password, HISTORY_BYTES // len(settings.sites))
            await Worker(SiteSide(link, hosted.site.name), executor, slot, hosted.site.webhook).serve()

    await asyncio.gather(*map(serve_site, settings.sites))


def main() -> None:
    run_program(__doc__, worker_settings, serve)


if __name__ == "__main__":
    main()
