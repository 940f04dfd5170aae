"""The programs of a federation on one machine. They are the ones that a cluster runs."""

import json
import secrets
import socket
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from fedcore.bus.accounts import server_config, site_user
from fedcore.bus.connection import Login
from fedcore.bus.settings import Settings
from fedcore.federation.host import SiteSettings
from fedcore.federation.settings import CoordinatorSettings, HostedSite, WorkerSettings
from fedcore.files import write_private
from fedcore.local.cores import thread_limits, usable_cores, workers_and_threads
from fedcore.local.nats_server import can_sync
from fedcore.local.processes import Program
from fedcore.local.queues import forget_queues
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


def _login(user: str, port: int) -> Login:
    return Login(url=f"nats://127.0.0.1:{port}", user=user, password=secrets.token_hex(24))
