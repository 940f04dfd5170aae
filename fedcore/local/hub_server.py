"""`fedcore hub run`: a broker, coordinators and workers that stay up on this machine and take any number of runs."""

import asyncio
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, get_args

from fedcore.bus.jetstream import connect
from fedcore.bus.register import Register
from fedcore.bus.runs import Runs
from fedcore.core.aio import first_of
from fedcore.core.errors import InputError, suggestion
from fedcore.core.files import held
from fedcore.data.scanning import LAYOUT
from fedcore.hub.config import HUB_SETTINGS, CoordinatorSettings
from fedcore.local.broker import LOGINS, Broker
from fedcore.local.deployment import Deployment, supervise
from fedcore.local.nats_server import find_server
from fedcore.local.own_sites import OwnSites
from fedcore.local.processes import Processes
from fedcore.local.sources import site_and_path
from fedcore.spec.privacy import Consent


class Options(NamedTuple):
    coordinators: int
    with_workers: bool
    port: int | None
    address: str | None
    web_port: int | None = None
    consent: Sequence[str] = ()
    webhook: str | None = None


def run_hub(folder: Path, pairs: list[str], options: Options, say: Callable[[str], None]) -> None:
    """Runs a hub until it is stopped. The folder keeps the runs and the passwords for the next start."""
    datasets, consent = _datasets(pairs), _consents(options.consent)
    if not (folder / LOGINS).exists() and (folder.is_file() or any(folder.glob("[!.]*"))):
        raise InputError(f"{folder} exists and is not a hub's folder. Give a new or empty one.")
    if options.web_port and not options.address:
        raise InputError("--websocket needs the name by which sites reach the hub. Add --address HOST.")
    server = find_server(say, faces_network=bool(options.address))
    with held(folder) as lock, Processes(folder / "logs", [lock], is_long_running=True) as processes:
        broker = Broker(folder, server, list(datasets), options.port, options.address)
        if options.web_port:
            broker.open_websocket(options.web_port)
        logins = broker.logins
        CoordinatorSettings(login=logins.hub).write(folder / HUB_SETTINGS)
        own_sites = OwnSites(folder, datasets, consent, logins, processes if options.with_workers else None, say)
        account_sync, deployment = broker.doorkeeper(processes), Deployment(broker.work, logins)

        async def greet() -> None:
            async with connect(logins.hub) as js:
                await Runs(js).request("any")
                await account_sync.has_caught_up.wait()
                for site, names in datasets.items():
                    if await Register(js).entry(site):
                        say(f"{site} has been revoked, so its worker here is refused. Leave its --site out.")
                    else:
                        say(f"{site} has: {', '.join(names)}")
            urls = " and ".join([broker.url, *([broker.web.url] if broker.web else [])])
            say(f"The hub is up at {urls}. Submit to it with: fedcore submit EXPERIMENT.yaml --hub {folder}")
            await asyncio.Future()

        processes.start(broker.program())
        for number in range(options.coordinators):
            processes.start(deployment.coordinator(f"coordinator-{number + 1}", options.webhook))
        asyncio.run(first_of(greet(), account_sync.serve(own_sites.prepare), supervise(processes, folder, say)))


def _consents(given: Sequence[str]) -> list[Consent]:
    for kind in given:
        if kind not in get_args(Consent):
            raise InputError(f"--consent cannot be {kind!r:.40}. {suggestion(kind, get_args(Consent))}")
    return [kind for kind in get_args(Consent) if kind in given]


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
