"""The run folder while a run is under way: its identity, and the broker's and the sites' working files."""

import shutil
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from fedcore.analyses.label_errors.review import Review
from fedcore.bus.subjects import token
from fedcore.core.errors import DamagedFileError, InputError
from fedcore.core.files import DIGEST, cache_folder, json_with_digest, make_folder, read_checked_json, sync, write_whole
from fedcore.core.values import Value
from fedcore.data.dataset import MANIFEST, freeze
from fedcore.data.manifest import Manifest
from fedcore.local.sources import Sources
from fedcore.runs import layout, migrations
from fedcore.runs.integrity import digests_of
from fedcore.site.config import SiteSettings
from fedcore.site.policy import SIMULATION_POLICY
from fedcore.spec.dataset import DatasetSpec
from fedcore.spec.experiment import Experiment

ELSEWHERE = "Give another --out, or delete that folder."


class Identity(Value):
    """run.json, by which a command recognises its own run. `private/` has a copy with the data's fingerprints."""

    format: Literal[1, 2] = 2  # 1 is fedcore 0.1.0's, which has one copy
    id: str
    experiment: Experiment
    data: dict[str, str] | None = None  # each site's fingerprint
    weights: str | None = None  # the digest of what was uploaded


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder, self.private = folder, folder / layout.PRIVATE
        self.work, self.logs = self.private / layout.WORK, self.private / layout.LOGS
        self.sources, self._frozen = self.private / layout.SOURCES, self.work / "frozen.json"
        self._identities = [self.private / layout.IDENTITY, folder / layout.IDENTITY]

    @property
    def is_finished(self) -> bool:
        return (self.folder / layout.SUMMARY).exists()

    @property
    def run_id(self) -> str | None:
        return next((found.id for found in map(_read_identity, self._identities) if found), None)

    def identity(self) -> Identity | None:
        """Returns the identity of the folder's run, or None if a new run may go here."""
        if (self.folder / layout.WORK).exists() and not self.is_finished:  # where fedcore 0.1.0 worked
            raise migrations.unfinished(self.folder)
        if found := next(filter(None, map(_read_identity, self._identities)), None):
            return found
        for path in filter(Path.exists, reversed(self._identities)):
            raise InputError(f"{path} is damaged, or from a newer fedcore. {ELSEWHERE}")
        others = {*self.folder.glob("[!.]*"), *self.private.glob("[!.]*")} - {self.private}
        if self.folder.is_file() or self.private.is_file() or self.work.exists() or others:
            raise InputError(f"{self.folder} exists and is not a run folder. Give a new or empty folder as --out.")
        return None

    def has_frozen(self, sources: Sources) -> bool:
        """Whether the sites' manifests are frozen, intact and of these sources. If not, the data is read again."""
        with suppress(OSError, DamagedFileError):
            is_whole = read_checked_json(self._frozen).get("files") == self._frozen_digests()
            return is_whole and self.sources.read_bytes() == sources.as_json().encode()
        return False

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
        if manifests is not None and identity.data not in (None, _fingerprints(manifests)):
            raise InputError(f"{self.folder} holds a run on other data or other sites. {ELSEWHERE}")

    def claim(
        self, experiment: Experiment, manifests: dict[str, Manifest], run: str | None = None, weights: str | None = None
    ) -> Identity:
        run = run or uuid.uuid4().hex[:12]
        identity = Identity(id=run, experiment=experiment, data=_fingerprints(manifests), weights=weights)
        self.record(identity)
        return identity

    def record(self, identity: Identity) -> None:
        """Writes each copy of run.json that is missing or damaged."""
        identity = identity.model_copy(update={"format": 2})
        for path, own in zip(self._identities, [identity, identity.model_copy(update={"data": None})], strict=True):
            if _read_identity(path) != own and (path.parent == self.folder or own.data is not None):
                layout.make_private_folder(self.folder)
                write_whole(path, json_with_digest(own.model_dump(mode="json", by_alias=True, exclude_none=True)))

    def freeze(self, run: str, sources: Sources, manifests: dict[str, Manifest]) -> None:
        """Writes each site's manifest on its behalf, as one scan serves all the simulated sites."""
        make_folder(self.work, 0o700)
        for site, manifest in manifests.items():
            freeze(manifest, self.site(site, {}).run_folder(run))
        for site, kept in sources.kept_states.items():
            if kept.is_dir():
                make_folder(records := self.site(site, {}).records_folder, 0o700)
                shutil.copytree(kept, records / kept.name, dirs_exist_ok=True)
        write_whole(self.sources, sources.as_json())
        write_whole(self._frozen, json_with_digest({"format": 1, "files": self._frozen_digests()}))

    def site(self, name: str, datasets: dict[str, Path]) -> SiteSettings:
        return SiteSettings(
            name=name,
            datasets={dataset: DatasetSpec(path=path) for dataset, path in datasets.items()},
            state=self.work.absolute() / "sites" / token(name),
            cache=_segment_cache(),
            records=layout.records_folder(self.private.absolute(), name),
            policy=SIMULATION_POLICY,
            seal_secret="",  # as its login is new at each start
        )

    def write_reviews(self, run: str, sites: Iterable[str]) -> None:
        """Writes each site's list of doubtful labels as a table and a page, if the run made one."""
        for site in sites:
            if review := Review.load(layout.records_folder(self.private, site), run):
                folder, stem = self.private / layout.REVIEW, layout.review_stem(site)
                review.write_table(table := folder / f"{stem}.csv")
                review.write_page(folder / f"{stem}.html", site, table.name)

    def sync_records(self) -> None:
        """Puts the logs and the sites' records on the disk, once their programs have ended."""
        for top in filter(Path.exists, (self.logs, self.private / layout.SITES)):
            for path in (*top.rglob("*"), top, self.private):
                sync(path)

    def tidy(self) -> None:
        """Removes the working files. They are renamed first, so that a crash never leaves half of them in use."""
        shutil.rmtree(removed := self.work.with_name(f"{layout.WORK}.removed"), ignore_errors=True)
        if self.work.exists():
            self.work.rename(removed)
            sync(self.private)
            shutil.rmtree(removed, ignore_errors=True)

    def drop_store(self) -> None:
        """Removes the broker's store, and the results so far that came from it."""
        (self.folder / layout.SUMMARY_SO_FAR).unlink(missing_ok=True)
        shutil.rmtree(self.work / "broker", ignore_errors=True)

    def give_up(self) -> None:
        """Frees the folder of a run that never began, so that the corrected command can use it."""
        self.tidy()
        shutil.rmtree(self.private, ignore_errors=True)
        (self.folder / layout.IDENTITY).unlink()

    def _frozen_digests(self) -> dict[str, str]:
        return digests_of(self.work, self.work.glob(f"sites/*/*/{MANIFEST}"))


def _read_identity(path: Path) -> Identity | None:
    with suppress(OSError, DamagedFileError, ValidationError):
        return Identity.model_validate({key: value for key, value in read_checked_json(path).items() if key != DIGEST})
    return None


def _segment_cache() -> Path:
    """The cache of segments. It holds outlines and embeddings of patients' images, so only its owner may open it."""
    make_folder(cache := cache_folder() / "segments", 0o700)
    with suppress(PermissionError):  # another user's, who chose to share it
        cache.chmod(0o700)
    return cache


def _fingerprints(manifests: dict[str, Manifest]) -> dict[str, str]:
    return {site: manifest.fingerprint() for site, manifest in manifests.items()}


def _difference(old: Any, new: Any, path: str) -> str | None:
    """The first field in which two Experiments differ, in words, or None if they are the same."""
    if isinstance(old, dict) and isinstance(new, dict):
        found = (_difference(old.get(key), new.get(key), f"{path}.{key}") for key in {**old, **new})
        return next(filter(None, found), None)
    was, now = ("absent" if side is None else "present" if isinstance(side, dict) else side for side in (old, new))
    return None if old == new else f"{path[1:]} was {was}, and is now {now}"
