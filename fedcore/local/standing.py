"""`fedcore hub run`: a broker, coordinators and workers that stay up on this machine and take any number of runs."""

import asyncio
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, get_args

import yaml

from fedcore.bus.connection import Login
from fedcore.bus.link import connect
from fedcore.bus.register import Register
from fedcore.bus.runs import Runs
from fedcore.bus.subjects import token
from fedcore.data.scanning import LAYOUT
from fedcore.errors import InputError, suggestion
from fedcore.federation.host import SiteSettings
from fedcore.federation.policy import OWNERS, Policy
from fedcore.federation.settings import CoordinatorSettings, HostedSite, WorkerSettings
from fedcore.files import cache_folder, write_private
from fedcore.hub.address import HUB_SETTINGS
from fedcore.local.broker import LOGINS, Broker
from fedcore.local.deployment import Deployment, Logins
from fedcore.local.locking import held
from fedcore.local.nats_server import find_server
from fedcore.local.processes import Processes
from fedcore.local.sources import site_and_path
from fedcore.local.supervision import supervise
from fedcore.site.file import FORMAT, SiteFile
from fedcore.spec.dataset import DatasetSpec
from fedcore.spec.privacy import Consent
from fedcore.waiting import first_of

HEADER = '# "fedcore hub run" writes this file at each start. It keeps the policy, which you may edit.\n'


class Options(NamedTuple):
    coordinators: int
    with_workers: bool
    port: int | None
    address: str | None
    web_port: int | None = None
    consent: Sequence[str] = ()


def run_hub(folder: Path, pairs: list[str], options: Options, say: Callable[[str], None]) -> None:
    """Until it is stopped. The folder keeps the runs and the passwords for the next start."""
    datasets, consent = _datasets(pairs), _consents(options.consent)
    if not (folder / LOGINS).exists() and (folder.is_file() or any(folder.glob("[!.]*"))):
        raise InputError(f"{folder} exists and is not a hub's folder. Give a new or empty one.")
    if options.web_port and not options.address:
        raise InputError("--websocket needs the name by which sites reach the hub. Add --address HOST.")
    server = find_server(say, faces_network=bool(options.address))
    with held(folder) as lock, Processes(folder / "logs", [lock], is_standing=True) as processes:
        broker = Broker(folder, server, list(datasets), options.port, options.address)
        if options.web_port:
            broker.open_websocket(options.web_port)
        logins = broker.logins
        CoordinatorSettings(login=logins.hub).write(folder / HUB_SETTINGS)
        own_sites = OwnSites(folder, datasets, consent, logins, processes if options.with_workers else None, say)
        keeper, deployment = broker.doorkeeper(processes), Deployment(broker.work, logins)

        async def greet() -> None:
            async with connect(logins.hub) as link:
                await Runs(link).request("any")
                await keeper.has_caught_up.wait()
                for site, names in datasets.items():
                    if await Register(link).entry(site):
                        say(f"{site} has been revoked, so its worker here is refused. Leave its --site out.")
                    else:
                        say(f"{site} has: {', '.join(names)}")
            urls = " and ".join([broker.url, *([broker.web.url] if broker.web else [])])
            say(f"The hub is up at {urls}. Submit to it with: fedcore submit EXPERIMENT.yaml --hub {folder}")
            await asyncio.Future()

        processes.start(broker.program())
        for number in range(options.coordinators):
            processes.start(deployment.coordinator(f"coordinator-{number + 1}"))
        asyncio.run(first_of(greet(), keeper.serve(own_sites.prepare), supervise(processes, folder, say)))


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


class OwnSites:
    """The sites of `fedcore hub run --site`: their policy, their settings and their workers.

    While the hub's keeper is its only user, they trust it as `fedcore run` does. Before another site or a submitter
    is let in, they take the policy of a deployed site and get a site.yaml each, and they keep both from then on.
    """

    def __init__(
        self,
        folder: Path,
        datasets: Mapping[str, Mapping[str, Path]],
        consent: list[Consent],
        logins: Logins,
        processes: Processes | None,
        say: Callable[[str], None],
    ) -> None:
        """`datasets` is by site and by name. With no `processes`, the user starts the workers."""
        self._folder, self._datasets, self._consent = folder, datasets, consent
        self._logins, self._processes, self._say = logins, processes, say
        self._is_deployed: bool | None = None

    def prepare(self, has_outsiders: bool) -> Mapping[str, Login]:
        """Writes the sites' settings and starts their workers, unless that is done. Returns their logins."""
        is_deployed = has_outsiders or any(self._folder.glob("sites/*/site.yaml"))
        if is_deployed != self._is_deployed and not self._is_deployed:
            self._is_deployed = is_deployed
            if is_deployed:
                self._lock_out_trusting_workers()
            sites = [self._deployed(name) if is_deployed else self._trusting(name) for name in self._datasets]
            for site in sites:
                own = WorkerSettings(sites=[HostedSite(login=self._logins.sites[site.name], site=site)])
                own.write(self._folder / "sites" / f"{token(site.name)}.json")
            self._start_workers(sites)
            if is_deployed and sites:
                self._say(
                    "Others use this hub, so its own sites have a deployed site's policy, and not that of --consent. "
                    f"Approve a run at each, as in: fedcore site approve {self._site_file(sites[0].name)} NAME"
                    + ("" if self._processes else "\nStart again any worker of theirs that is already running.")
                )
        return self._logins.sites

    def _lock_out_trusting_workers(self) -> None:
        """A new password for each site that is not deployed yet, as a worker that the user started cannot be told."""
        stored = Logins.read(self._folder / LOGINS)
        fresh = Logins.fresh([name for name in stored.sites if not self._site_file(name).exists()], stored.port).sites
        stored.model_copy(update={"sites": stored.sites | fresh}).write(self._folder / LOGINS)
        renewed = {
            name: self._logins.sites[name].model_copy(update={"password": fresh[name].password}) for name in fresh
        }
        self._logins = self._logins.model_copy(update={"sites": self._logins.sites | renewed})

    def _trusting(self, name: str) -> SiteSettings:
        return SiteSettings(
            name=name,
            datasets={dataset: DatasetSpec(path=path) for dataset, path in self._datasets[name].items()},
            state=self._folder.absolute() / "work" / "sites" / token(name),
            cache=cache_folder() / "segments",
            policy=OWNERS.model_copy(update={"consent": self._consent}),
        )

    def _deployed(self, name: str) -> SiteSettings:
        file, places = self._site_file(name), self._trusting(name)
        policy = SiteFile.load(file).policy if file.exists() else Policy()
        fields = {
            "format": FORMAT,
            "name": name,
            "datasets": {dataset: str(path) for dataset, path in self._datasets[name].items()},
            "state": str(places.state),
            "cache": str(places.cache),
            "policy": policy.model_dump(mode="json", by_alias=True, exclude_none=True),
        }
        write_private(file.with_name("login.json"), self._logins.sites[name].model_dump_json(exclude_none=True))
        write_private(file, HEADER + yaml.safe_dump(fields, sort_keys=False, allow_unicode=True))
        return SiteFile.load(file).settings()

    def _start_workers(self, sites: list[SiteSettings]) -> None:
        if self._processes and sites:
            for program in Deployment(self._folder / "work", self._logins).workers(sites):
                if program.name in self._processes.running:
                    self._processes.kill(program.name)
                self._processes.start(program)

    def _site_file(self, name: str) -> Path:
        return self._folder / "sites" / token(name) / "site.yaml"
