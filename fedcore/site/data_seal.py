"""The data seal, which pins a site to the same data for a whole run, even if it loses its disk meanwhile.

A run's first task freezes the list of files. The site tells the hub that list's seal, an HMAC, and every later task
names it. A site that has lost the list reads its files again, and goes on only if they have the same seal. The key is
derived from the site's password, which outlasts its state. The hub stores only that password's hash, so nothing that it
stores lets it confirm a guess at the data from a seal.
"""

import hmac
from pathlib import Path

import structlog

from fedcore.bus.messages import Assignment
from fedcore.core.errors import InputError
from fedcore.core.files import read_checked, write_checked
from fedcore.data.dataset import DamagedManifestError, Dataset, freeze
from fedcore.data.manifest import Manifest, Progress, grouped
from fedcore.data.recorded_splits import record_splits, recorded_splits, with_splits
from fedcore.data.scanning import scan, scan_unlabelled
from fedcore.data.small_groups import without_groups_below
from fedcore.protocol.disclosures import RefusalError
from fedcore.site.config import SiteSettings
from fedcore.spec.dataset import DatasetSpec

KEY_FILE = "seal.key"
CHANGED = (
    "Its data is not what it had when the run began: it has lost its state and its files have changed since, or "
    "another machine has its login. Put back the data and the credentials that it began with and resume, or start a "
    "new run."
)

log = structlog.get_logger()


class RunData:
    """Opens a site's data for a run, as that data was when the run began."""

    def __init__(self, settings: SiteSettings, secret: str) -> None:
        self._settings, self._policy, self._records = settings, settings.policy, settings.records_folder
        self._key_file, self._secret = settings.state / KEY_FILE, secret

    def open(self, assignment: Assignment, folder: Path, progress: Progress) -> tuple[Dataset, str]:
        """The run's data, frozen in `folder`, and its seal. Its splits are recorded for a later `undo`."""
        data, seal = self._frozen(assignment, folder, progress)
        record_splits(data.manifest, self._records, assignment.run)
        return data, seal

    def for_check(self, assignment: Assignment, folder: Path, progress: Progress) -> Dataset:
        """The data as it is now, for a check for drift. It has no seal, as it is expected to change."""
        found = scan_unlabelled(self._dataset(assignment.dataset), progress)
        freeze(found.model_copy(update={"dataset": assignment.dataset}), folder / "check")
        return Dataset(folder / "check")

    def _dataset(self, name: str) -> DatasetSpec:
        if name not in self._settings.datasets:
            raise InputError(f'It has no dataset called "{name}". Check spec.dataset.')
        return self._settings.dataset(name)

    def _frozen(self, assignment: Assignment, folder: Path, progress: Progress) -> tuple[Dataset, str]:
        """Opens the run's frozen manifest, or scans and freezes one. Raises if the data no longer has its seal."""
        try:
            data = Dataset(folder)
            if assignment.data_seal in (None, seal := self._seal(assignment.run, data.manifest)):
                return data, seal
        except DamagedManifestError:
            log.warning("has a damaged list of files, and reads its data again")
        except FileNotFoundError:
            pass
        manifest = self._scanned(assignment, progress)
        if assignment.data_seal not in (None, seal := self._seal(assignment.run, manifest)):
            raise InputError(CHANGED)
        freeze(manifest, folder)
        return Dataset(folder), seal

    def _scanned(self, assignment: Assignment, progress: Progress) -> Manifest:
        """Lists the dataset's files, without the classes that have too few patients in a split."""
        name, min_patients = assignment.dataset, self._policy.least_group
        earlier = assignment.earlier_splits
        by_hash_alone = bool(earlier and earlier.by_hash_alone)
        found = scan(self._dataset(name), assignment.classes, progress, None, by_hash_alone, assignment.problem)
        if earlier:
            found = with_splits(found, recorded_splits(self._records, earlier.run))
        for warning in found.warnings:
            log.warning("data", dataset=name, warning=warning)
        for line in grouped(found.skipped):
            log.warning("skipped", dataset=name, files=line)
        if not (manifest := without_groups_below(found, min_patients)).examples:
            raise RefusalError(
                f"Its policy allows no figure on fewer than {min_patients} patients, and no class has them."
            )
        return manifest.model_copy(update={"dataset": name})

    def _seal(self, run: str, manifest: Manifest) -> str:
        """The HMAC of a run's manifest. Its key is stored, so that new credentials alone do not change a seal."""
        if (key := read_checked(self._key_file)) is None:
            write_checked(self._key_file, key := hmac.digest(self._secret.encode(), b"fedcore data seal", "sha256"))
        patients = [example.patient for example in (*manifest.examples, *manifest.concept_examples)]
        withheld = [(manifest.pixel_key(one), one.label, one.split, one.patient) for one in manifest.withheld]
        groups = [(example.groups, example.value) for example in (*manifest.examples, *manifest.withheld)]
        return hmac.digest(
            key, repr([run, manifest.fingerprint(), patients, withheld, groups]).encode(), "sha256"
        ).hex()
