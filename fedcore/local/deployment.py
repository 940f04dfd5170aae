"""The programs of a federation on one machine, with fresh credentials. They are the ones that a cluster runs."""

import secrets
import socket
import sys
from pathlib import Path

from fedcore.bus.accounts import server_config
from fedcore.bus.link import Login
from fedcore.federation.host import SiteSettings
from fedcore.federation.settings import CoordinatorSettings, HostedSite, Settings, WorkerSettings
from fedcore.files import write_private
from fedcore.local.cores import thread_limits, usable_cores, workers_and_threads
from fedcore.local.nats_server import server_version
from fedcore.local.processes import Program


class Deployment:
    def __init__(self, folder: Path, sites: list[str]) -> None:
        self._folder, self._port = folder.absolute(), _free_port()
        self.hub = self._login("hub")
        self.sites = {site: self._login(f"site-{number}") for number, site in enumerate(sites, 1)}

    def broker(self, server: Path) -> Program:
        config = self._folder / "nats.conf"
        can_sync = server_version(server) >= (2, 10)
        write_private(config, server_config(self._port, self.hub, self.sites, sync_always=can_sync))
        return Program("nats-server", [server, "--config", config, "--store_dir", self._folder / "broker"])

    def coordinator(self) -> Program:
        return self._service("coordinator", "coordinator", CoordinatorSettings(login=self.hub), threads=1)

    def workers(self, sites: list[SiteSettings]) -> list[Program]:
        count, threads = workers_and_threads(len(sites), usable_cores())
        hosted = [HostedSite(login=self.sites[site.name], site=site) for site in sites]
        return [
            self._service(f"worker-{index + 1}", "worker", WorkerSettings(sites=hosted[index::count]), threads)
            for index in range(count)
        ]

    def _service(self, name: str, program: str, settings: Settings, threads: int) -> Program:
        path = self._folder / f"{name}.json"
        settings.write(path)
        # -P keeps the user's working folder out of the import path.
        return Program(
            name, [sys.executable, "-P", "-m", f"fedcore_services.{program}.main", path], thread_limits(threads)
        )

    def _login(self, user: str) -> Login:
        return Login(url=f"nats://127.0.0.1:{self._port}", user=user, password=secrets.token_hex(24))


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
