"""`fedcore hub run`: a broker, coordinators and workers that stay up on this machine and take any number of runs."""

import asyncio
import re
import socket
from collections.abc import Callable
from pathlib import Path

from fedcore.bus.link import connect
from fedcore.bus.runs import Runs
from fedcore.bus.subjects import token
from fedcore.data.dataset import LAYOUT
from fedcore.errors import InputError
from fedcore.federation.gate import Policy
from fedcore.federation.host import SiteSettings
from fedcore.federation.settings import CoordinatorSettings, HostedSite, WorkerSettings
from fedcore.files import cache_folder
from fedcore.hub.address import HUB_SETTINGS
from fedcore.local.deployment import Deployment, Logins
from fedcore.local.locking import held
from fedcore.local.nats_server import find_server
from fedcore.local.processes import Processes
from fedcore.local.sources import site_and_path
from fedcore.local.supervision import supervise
from fedcore.waiting import first_of

LOGINS = "logins.json"


def run_hub(
    folder: Path, pairs: list[str], coordinators: int, port: int | None, with_workers: bool, say: Callable[[str], None]
) -> None:
    """Until it is stopped. The folder keeps the runs and the passwords for the next start."""
    sites = [_site(folder, name, datasets) for name, datasets in _datasets(pairs).items()]
    if not (folder / LOGINS).exists() and (folder.is_file() or any(folder.glob("[!.]*"))):
        raise InputError(f"{folder} exists and is not a hub's folder. Give a new or empty one.")
    server = find_server(say)
    with held(folder) as lock:
        logins = _logins(folder, [site.name for site in sites], port)
        CoordinatorSettings(login=logins.hub).write(folder / HUB_SETTINGS)
        for site in sites:
            own = WorkerSettings(sites=[HostedSite(login=logins.sites[site.name], site=site)])
            own.write(folder / "sites" / f"{token(site.name)}.json")
        (work := folder / "work").mkdir(mode=0o700, exist_ok=True)
        deployment = Deployment(work, logins)
        programs = [deployment.coordinator(f"coordinator-{number + 1}") for number in range(coordinators)]
        programs += deployment.workers(sites) if with_workers else []

        async def greet() -> None:
            async with connect(logins.hub) as link:
                await Runs(link).request("any")
            for site in sites:
                say(f"{site.name} has: {', '.join(site.datasets)}")
            say(f"The hub is up at {logins.hub.url}. Submit to it with: fedcore submit EXPERIMENT.yaml --hub {folder}")
            await asyncio.Future()

        with Processes(folder / "logs", [lock], is_standing=True) as processes:
            for program in (deployment.broker(server), *programs):
                processes.start(program)
            asyncio.run(first_of(greet(), supervise(processes, folder, say)))


def _datasets(pairs: list[str]) -> dict[str, dict[str, Path]]:
    by_site: dict[str, dict[str, Path]] = {}
    for site, path in map(site_and_path, pairs):
        if not path.exists():
            raise InputError(f"{path} does not exist. {LAYOUT}")
        path = path.absolute()
        name = re.sub(r"\.(npz|csv|tsv)$", "", path.name if path.name != ".." else path.resolve().name)
        if by_site.setdefault(site, {}).setdefault(name, path) != path:
            raise InputError(f'{site} has two datasets called "{name}". Rename one, or link to it under another name.')
    return by_site


def _site(folder: Path, name: str, datasets: dict[str, Path]) -> SiteSettings:
    state, owner = folder.absolute() / "work" / "sites" / token(name), Policy(thumbnails=True)
    return SiteSettings(name=name, datasets=datasets, state=state, cache=cache_folder() / "segments", policy=owner)


def _logins(folder: Path, sites: list[str], port: int | None) -> Logins:
    earlier = Logins.read(folder / LOGINS) if (folder / LOGINS).exists() else None
    logins = Logins.fresh([*sites, *(earlier.sites if earlier else [])], port or (earlier.port if earlier else None))
    if earlier and earlier.port == logins.port:
        logins = Logins(port=logins.port, hub=earlier.hub, sites=logins.sites | earlier.sites)
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", logins.port))
        except OSError as error:
            raise InputError(f"Cannot listen on port {logins.port}: {error.strerror}. Give another --port.") from None
    logins.write(folder / LOGINS)
    return logins
