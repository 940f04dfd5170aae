"""Configures and supervises the programs of a federation on one machine. A cluster runs the same programs."""

import asyncio
import json
import os
import secrets
import shutil
import socket
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn, Self

from fedcore.bus import subjects
from fedcore.bus.accounts import HUB, server_config, site_user
from fedcore.bus.connection import Login
from fedcore.bus.settings import Settings
from fedcore.core.files import write_private
from fedcore.hub.config import CoordinatorSettings
from fedcore.local.cores import gpus_of_each, thread_limits, usable_cores, workers_and_threads
from fedcore.local.nats_server import MIN_SYNCING, server_version
from fedcore.local.processes import FULL, ROOMY, TICK, Processes, Program
from fedcore.models.gpus import find_gpus, showing
from fedcore.site.config import HostedSite, SiteSettings, WorkerSettings
from fedcore.spec.experiment import Spec

BROKER = "nats-server"
KEEP_FREED_PAGES = {"GODEBUG": "madvdontneed=0"}  # Go keeps freed pages, or each round faults them in again
BROKER_MEMORY, BROKER_MEMORY_PER_SITE = 384, 2  # MiB, for Go's soft memory limit
MIN_FREEING_CACHE = (2, 14)  # the first broker that drops its cache near that limit. An older one would only slow down.


class Logins(Settings):
    """The broker's port, with the hub's login and each site's."""

    port: int
    hub: Login
    sites: dict[str, Login]

    @classmethod
    def fresh(cls, sites: Iterable[str], port: int | None = None) -> Self:
        port = port or free_port()
        return cls(port=port, hub=_login("hub", port), sites={site: _login(site_user(site), port) for site in sites})


class BrokerConfig:
    """The configuration of a nats-server that keeps its files in `folder`. It starts with accounts for `sites`."""

    def __init__(self, folder: Path, server: Path, logins: Logins, sites: Mapping[str, Login]) -> None:
        self._server, self._path, self.store = server, folder / "nats.conf", folder / "broker"
        self._memory = BROKER_MEMORY + BROKER_MEMORY_PER_SITE * len(logins.sites)
        self._version = server_version(server)
        self.settings = server_config(logins.port, logins.hub, sites, sync_always=self._version >= MIN_SYNCING)

    def write(self, **overrides: object) -> None:
        write_private(self._path, json.dumps(self.settings | overrides, indent=1, ensure_ascii=False))

    def program(self, *flags: str | Path) -> Program:
        """Writes the configuration, and removes the stopped broker's delivery state. Its tasks are then redelivered.

        The coordinator creates each queue anew, but only if none exists: nats-server can neither use nor delete one
        whose files are damaged.
        """
        shutil.rmtree(self.store / "jetstream" / HUB / "streams" / subjects.TASKS / "obs", ignore_errors=True)
        self.write()
        can_limit = self._version >= MIN_FREEING_CACHE and "GOMEMLIMIT" not in os.environ
        limit = {"GOMEMLIMIT": f"{self._memory}MiB"} if can_limit else {}
        return Program(BROKER, [self._server, "--config", self._path, *flags], KEEP_FREED_PAGES | limit)


class Deployment:
    """Writes the programs' settings into `folder`, and builds the commands that start them."""

    def __init__(self, folder: Path, logins: Logins) -> None:
        self._folder, self.logins = folder.absolute(), logins

    def broker(self, server: Path) -> Program:
        config = BrokerConfig(self._folder, server, self.logins, self.logins.sites)
        return config.program("--store_dir", config.store)

    def coordinator(self, name: str = "coordinator", webhook: str | None = None) -> Program:
        settings = CoordinatorSettings(login=self.logins.hub, name=name, webhook=webhook)
        return service(self._folder, name, settings, threads=1)

    def workers(self, sites: list[SiteSettings], spec: Spec | None = None) -> list[Program]:
        gpus = list(find_gpus().usable)
        count, threads = workers_and_threads(len(sites), usable_cores(), spec, len(gpus))
        hosted = [HostedSite(login=self.logins.sites[site.name], site=site) for site in sites]
        return [
            service(self._folder, f"worker-{index + 1}", WorkerSettings(sites=hosted[index::count]), threads, own)
            for index, own in enumerate(gpus_of_each(count, gpus))
        ]


def service(
    folder: Path, name: str, settings: CoordinatorSettings | WorkerSettings, threads: int, gpus: Sequence[int] = ()
) -> Program:
    """Writes a coordinator's or a worker's settings into `folder`, and returns the program that reads them."""
    settings.write(path := folder / f"{name}.json")
    module = f"fedcore_services.{'worker' if isinstance(settings, WorkerSettings) else 'coordinator'}.main"
    # -P keeps the user's working folder out of the import path.
    return Program(
        name, [sys.executable, "-P", "-m", module, path], thread_limits(threads) | (showing(gpus) if gpus else {})
    )


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


async def supervise(processes: Processes, store: Path, say: Callable[[str], None]) -> NoReturn:
    """Restarts whatever dies. It stops the broker before the disk fills, or the broker would disable its store."""
    while True:
        if shutil.disk_usage(store).free < FULL:
            processes.kill(BROKER)
            say(f"Paused: the disk that holds {store} is full. Free {ROOMY >> 20} MiB, and it goes on by itself.")
            while shutil.disk_usage(store).free < ROOMY:  # noqa: ASYNC110
                await asyncio.sleep(1)
            say("There is space again. Going on.")
            processes.start(processes.programs[BROKER])
        processes.revive(say)
        await asyncio.sleep(TICK)


def _login(user: str, port: int) -> Login:
    return Login(url=f"nats://127.0.0.1:{port}", user=user, password=secrets.token_hex(24))
