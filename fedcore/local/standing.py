"""`fedcore hub run`: a broker, coordinators and workers that stay up on this machine and take any number of runs."""

import asyncio
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fedcore.bus.link import connect
from fedcore.bus.register import Register
from fedcore.bus.runs import Runs
from fedcore.bus.subjects import token
from fedcore.data.scanning import LAYOUT
from fedcore.errors import InputError
from fedcore.federation.host import SiteSettings
from fedcore.federation.policy import OWNERS
from fedcore.federation.settings import CoordinatorSettings, HostedSite, WorkerSettings
from fedcore.files import cache_folder
from fedcore.hub.address import HUB_SETTINGS
from fedcore.local.broker import LOGINS, Broker
from fedcore.local.deployment import Deployment
from fedcore.local.locking import held
from fedcore.local.nats_server import find_server
from fedcore.local.processes import Processes
from fedcore.local.sources import site_and_path
from fedcore.local.supervision import supervise
from fedcore.spec.dataset import DatasetSpec
from fedcore.waiting import first_of


class Options(NamedTuple):
    coordinators: int
    with_workers: bool
    port: int | None
    address: str | None
    web_port: int | None = None


def run_hub(folder: Path, pairs: list[str], options: Options, say: Callable[[str], None]) -> None:
    """Until it is stopped. The folder keeps the runs and the passwords for the next start."""
    sites = [_site(folder, name, datasets) for name, datasets in _datasets(pairs).items()]
    if not (folder / LOGINS).exists() and (folder.is_file() or any(folder.glob("[!.]*"))):
        raise InputError(f"{folder} exists and is not a hub's folder. Give a new or empty one.")
    if options.web_port and not options.address:
        raise InputError("--websocket needs the name by which sites reach the hub. Add --address HOST.")
    server = find_server(say)
    with held(folder) as lock:
        broker = Broker(folder, server, [site.name for site in sites], options.port, options.address)
        if options.web_port:
            broker.open_websocket(options.web_port)
        logins = broker.logins
        CoordinatorSettings(login=logins.hub).write(folder / HUB_SETTINGS)
        for site in sites:
            own = WorkerSettings(sites=[HostedSite(login=logins.sites[site.name], site=site)])
            own.write(folder / "sites" / f"{token(site.name)}.json")
        deployment = Deployment(broker.work, logins)
        programs = [deployment.coordinator(f"coordinator-{number + 1}") for number in range(options.coordinators)]
        programs += deployment.workers(sites) if sites and options.with_workers else []

        async def greet() -> None:
            async with connect(logins.hub) as link:
                await Runs(link).request("any")
                await keeper.has_caught_up.wait()
                for site in sites:
                    if await Register(link).entry(site.name):
                        say(f"{site.name} has been revoked, so its worker here is refused. Leave its --site out.")
                    else:
                        say(f"{site.name} has: {', '.join(site.datasets)}")
            urls = " and ".join([broker.url, *([broker.web.url] if broker.web else [])])
            say(f"The hub is up at {urls}. Submit to it with: fedcore submit EXPERIMENT.yaml --hub {folder}")
            await asyncio.Future()

        with Processes(folder / "logs", [lock], is_standing=True) as processes:
            for program in (broker.program(), *programs):
                processes.start(program)
            keeper = broker.doorkeeper(processes)
            asyncio.run(first_of(greet(), keeper.serve(), supervise(processes, folder, say)))


def _datasets(pairs: list[str]) -> dict[str, dict[str, Path]]:
    by_site: dict[str, dict[str, Path]] = {}
    for site, path in map(site_and_path, pairs):
        if not path.exists():
            raise InputError(f"{path} does not exist. {LAYOUT}")
        path = path.absolute()
        name = re.sub(r"\.(npz|csv|tsv|ya?ml)$", "", path.name if path.name != ".." else path.resolve().name)
        if by_site.setdefault(site, {}).setdefault(name, path) != path:
            raise InputError(f'{site} has two datasets called "{name}". Rename one, or link to it under another name.')
    return by_site


def _site(folder: Path, name: str, datasets: dict[str, Path]) -> SiteSettings:
    state = folder.absolute() / "work" / "sites" / token(name)
    specs = {dataset: DatasetSpec(path=path) for dataset, path in datasets.items()}
    return SiteSettings(name=name, datasets=specs, state=state, cache=cache_folder() / "segments", policy=OWNERS)
