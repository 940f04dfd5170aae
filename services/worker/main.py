"""Answers the hub's tasks for the sites in its settings. It only dials out."""

import asyncio

import fedcore.pipeline.conduct  # noqa: F401  (registers every task)
from fedcore.bus.jetstream import connect
from fedcore.bus.site_side import Mailbox
from fedcore.site.config import HostedSite, WorkerSettings, worker_settings
from fedcore.site.executor import HISTORY_BYTES, Host
from fedcore.site.preflight import vet
from fedcore.site.worker import Answerer, Workbench

from ..health import Health
from ..program import run_program


async def serve(settings: WorkerSettings, health: Health) -> None:
    bench, connections = Workbench(len(settings.sites)), []

    async def serve_site(hosted: HostedSite) -> None:
        async with connect(hosted.login, hosted.site.name) as link:
            connections.append(link.connection)
            if len(connections) == len(settings.sites):
                health.hindrance = lambda: next(filter(None, (one.hindrance() for one in connections)), None)
            host = Host(hosted.site, vet, hosted.login.password, HISTORY_BYTES // len(settings.sites))
            await Answerer(Mailbox(link, hosted.site.name), host, bench).serve()

    await asyncio.gather(*map(serve_site, settings.sites))


def main() -> None:
    run_program(__doc__, worker_settings, serve)


if __name__ == "__main__":
    main()
