"""The run folder while a run is under way: whose it is, and the broker's and sites' working files."""

import shutil
import uuid
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from fedcore.bus.subjects import token
from fedcore.data.dataset import freeze
from fedcore.data.manifest import Manifest
from fedcore.errors import InputError
from fedcore.federation.host import SiteSettings
from fedcore.federation.policy import OWNERS
from fedcore.files import cache_folder, write_whole
from fedcore.local.sources import Sources
from fedcore.report.folder import SITES, SUMMARY, records_folder
from fedcore.spec.dataset import DatasetSpec
from fedcore.spec.experiment import Experiment
from fedcore.values import Value

ELSEWHERE = "Give another --out, or delete that folder."


class Identity(Value):
    format: Literal[1] = 1
    id: str
    experiment: Experiment
    data: dict[str, str]  # each site's fingerprint
    weights: str | None = None  # the digest of what was uploaded


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder, self.work, self.logs = folder, folder / ".work", folder / "logs"
        self._identity, self.sources = folder / "run.json", folder / "sources.json"

    @property
    def is_finished(self) -> bool:
        return (self.folder / SUMMARY).exists()

    def identity(self) -> Identity | None:
        """None if a new run may go here."""
        if self._identity.exists():
            try:
                return Identity.model_validate_json(self._identity.read_bytes())
            except ValidationError:
                raise InputError(f"{self._identity} is damaged, or from a newer fedcore. {ELSEWHERE}") from None
        if self.folder.is_file() or self.work.exists() or any(self.folder.glob("[!.]*")):
            raise InputError(f"{self.folder} exists and is not a run folder. Give a new or empty folder as --out.")
        return None

    def has_frozen(self, sources: Sources) -> bool:
        return self.work.exists() and self.sources.exists() and self.sources.read_text() == sources.as_json()

    def check_same(
        self, identity: Identity, experiment: Experiment, manifests: dict[str, Manifest] | None, weights: str | None
    ) -> None:
        if difference := _difference(identity.experiment.as_written(), experiment.as_written(), ""):
            raise InputError(f"{self.folder} holds a different run: {difference}. {ELSEWHERE}")
        if weights != identity.weights:
            spec = experiment.spec
            files = {"weights": spec.model.weights, "concepts": spec.concepts and spec.concepts.dictionary}
            other = " or ".join(f"other {kind} than {file}" for kind, file in files.items() if file)
            raise InputError(f"{self.folder} holds a run of {other or 'another model'}. {ELSEWHERE}")
        if manifests is not None and _fingerprints(manifests) != identity.data:
            raise InputError(f"{self.folder} holds a run on other data or other sites. {ELSEWHERE}")

    def claim(
        self, experiment: Experiment, manifests: dict[str, Manifest], run: str | None = None, weights: str | None = None
    ) -> Identity:
        run = run or uuid.uuid4().hex[:12]
        identity = Identity(id=run, experiment=experiment, data=_fingerprints(manifests), weights=weights)
        write_whole(self._identity, identity.model_dump_json(indent=1, by_alias=True, exclude_none=True))
        return identity

    def freeze(self, run: str, sources: Sources, manifests: dict[str, Manifest]) -> None:
        """Done for the sites here, as one scan serves all the simulated ones."""
        self.work.mkdir(mode=0o700, exist_ok=True)
        for site, manifest in manifests.items():
            freeze(manifest, self.site(site, {}).run_folder(run))
        write_whole(self.sources, sources.as_json())

    def site(self, name: str, datasets: dict[str, Path]) -> SiteSettings:
        state, records = self.work.absolute() / "sites" / token(name), records_folder(self.folder.absolute(), name)
        cache = cache_folder() / "segments"
        specs = {dataset: DatasetSpec(path=path) for dataset, path in datasets.items()}
        return SiteSettings(name=name, datasets=specs, state=state, cache=cache, records=records, policy=OWNERS)

    def tidy(self) -> None:
        shutil.rmtree(self.work, ignore_errors=True)

    def give_up(self) -> None:
        """Frees the folder of a run that never began, so that the corrected command can use it."""
        self.tidy()
        for folder in (self.logs, self.folder / SITES):
            shutil.rmtree(folder, ignore_errors=True)
        self.sources.unlink(missing_ok=True)
        self._identity.unlink()


def _fingerprints(manifests: dict[str, Manifest]) -> dict[str, str]:
    return {site: manifest.fingerprint() for site, manifest in manifests.items()}


def _difference(old: Any, new: Any, path: str) -> str | None:
    if isinstance(old, dict) and isinstance(new, dict):
        found = (_difference(old.get(key), new.get(key), f"{path}.{key}") for key in {**old, **new})
        return next(filter(None, found), None)
    was, now = ("absent" if side is None else "present" if isinstance(side, dict) else side for side in (old, new))
    return None if old == new else f"{path[1:]} was {was}, and is now {now}"
