"""The sites of `fedcore hub run --site`: their policy, their settings and their workers.

While the hub's administrator is its only user, they trust it as `fedcore run` does. Before another site or a submitter
is admitted, they take the policy of a deployed site and get a site.yaml each, and they keep both from then on.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

import yaml

from fedcore.bus.connection import Login
from fedcore.bus.subjects import token
from fedcore.core.files import cache_folder, write_private
from fedcore.local.broker import LOGINS
from fedcore.local.deployment import Deployment, Logins
from fedcore.local.processes import Processes
from fedcore.site.config import FORMAT, HostedSite, SiteFile, SiteSettings, WorkerSettings
from fedcore.site.policy import SIMULATION_POLICY, Policy
from fedcore.spec.dataset import DatasetSpec
from fedcore.spec.privacy import Consent

HEADER = '# "fedcore hub run" writes this file at each start. It keeps the policy, which you may edit.\n'


class OwnSites:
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
        self._is_deployed: bool | None = None  # None until they are first prepared

    def prepare(self, has_outsiders: bool) -> Mapping[str, Login]:
        """Writes the sites' settings and starts their workers, unless that is done. Returns their logins."""
        is_deployed = has_outsiders or any(self._folder.glob("sites/*/site.yaml"))
        if self._is_deployed is None or (is_deployed and not self._is_deployed):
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
        """Changes the password of each site that is not deployed yet.

        A worker that the user has started with the trusting policy cannot be stopped from here, so it is locked out.
        """
        stored = Logins.read(self._folder / LOGINS)
        fresh = Logins.fresh([name for name in stored.sites if not self._login_file(name).exists()], stored.port).sites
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
            policy=SIMULATION_POLICY.model_copy(update={"consent": self._consent}),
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
        write_private(self._login_file(name), self._logins.sites[name].model_dump_json(exclude_none=True))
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

    def _login_file(self, name: str) -> Path:
        return self._site_file(name).with_name("login.json")
