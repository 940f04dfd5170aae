"""The programs of a federation on one machine. They are the ones that a cluster runs.

The state of the sites' queues in a single broker's store.
"""

import asyncio
import json
import secrets
import shutil
import socket
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NoReturn, Self

from fedcore.bus import subjects
from fedcore.bus.accounts import HUB, server_config, site_user
from fedcore.bus.connection import Login
from fedcore.bus.settings import Settings
from fedcore.core.files import write_private
from fedcore.hub.config import CoordinatorSettings
from fedcore.local.cores import thread_limits, usable_cores, workers_and_threads
from fedcore.local.nats_server import can_sync
from fedcore.local.processes import FULL, ROOMY, TICK, Processes, Program
from fedcore.site.config import HostedSite, SiteSettings, WorkerSettings
from fedcore.spec.experiment import Spec

BROKER = "nats-server"
KEEPS_ITS_PAGES = {"GODEBUG": "madvdontneed=0"}  # until the kernel wants them, or each round faults them in again


class Logins(Settings):
    port: int
    hub: Login
    sites: dict[str, Login]

    @classmethod
    def fresh(cls, sites: Iterable[str], port: int | None = None) -> Self:
        port = port or free_port()
        return cls(port=port, hub=_login("hub", port), sites={site: _login(site_user(site), port) for site in sites})


class Deployment:
    def __init__(self, folder: Path, logins: Logins) -> None:
        self._folder, self.logins = folder.absolute(), logins

    def broker(self, server: Path) -> Program:
        path, logins = self._folder / "nats.conf", self.logins
        forget_queues(self._folder / "broker")
        write_private(
            path, json.dumps(server_config(logins.port, logins.hub, logins.sites, can_sync(server)), indent=1)
        )
        return Program(BROKER, [server, "--config", path, "--store_dir", self._folder / "broker"], KEEPS_ITS_PAGES)

    def coordinator(self, name: str = "coordinator") -> Program:
        return service(self._folder, name, CoordinatorSettings(login=self.logins.hub, name=name), threads=1)

    def workers(self, sites: list[SiteSettings], spec: Spec | None = None) -> list[Program]:
        count, threads = workers_and_threads(len(sites), usable_cores(), spec)
        hosted = [HostedSite(login=self.logins.sites[site.name], site=site) for site in sites]
        return [
            service(self._folder, f"worker-{index + 1}", WorkerSettings(sites=hosted[index::count]), threads)
            for index in range(count)
        ]


def service(folder: Path, name: str, settings: CoordinatorSettings | WorkerSettings, threads: int) -> Program:
    settings.write(path := folder / f"{name}.json")
    module = f"fedcore_services.{'worker' if isinstance(settings, WorkerSettings) else 'coordinator'}.main"
    # -P keeps the user's working folder out of the import path.
    return Program(name, [sys.executable, "-P", "-m", module, path], thread_limits(threads))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def forget_queues(store: Path) -> None:
    """Removes what the stopped broker remembers of its deliveries. The tasks stay, and are delivered again.

    The coordinator makes each queue anew, but only if none is in the way: nats-server can neither use nor delete one
    whose files are damaged.
    """
    shutil.rmtree(store / "jetstream" / HUB / "streams" / subjects.TASKS / "obs", ignore_errors=True)


async def supervise(processes: Processes, store: Path, say: Callable[[str], None]) -> NoReturn:
    """Restarts whatever dies. A broker that meets a full disk turns its store off for good, so it is stopped first."""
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
