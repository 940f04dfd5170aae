"""The digests of a run folder's files, which are checked whenever a file is used.

summary.json lists those of the safe files. Those of the private files are in private/digests.json, because the digest
of a thumbnail would let anyone confirm that a given photograph was used.
"""

import hashlib
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from fedcore.analyses.concepts import dictionary
from fedcore.analyses.concepts.dictionary import Dictionary
from fedcore.core.errors import DamagedFileError, InputError
from fedcore.core.files import file_digest, json_digest, json_with_digest, read_checked_json, write_whole
from fedcore.core.values import Json
from fedcore.models.tensor_files import weights_digest
from fedcore.runs.layout import DIGESTS, PRIVATE, has_old_layout

FORMAT = 1
OF_ANOTHER_RUN = "it belongs to another run, or has been changed"


class Digests:
    """The expected digests of a run's files, by their paths in its folder. A folder of fedcore 0.1.0 lists none."""

    def __init__(self, folder: Path, summary: Json) -> None:
        self._folder, self._summary = folder, summary

    def check(self, path: Path) -> Path:
        """Returns `path` if it exists and is the file that the run wrote."""
        if not path.is_file():
            raise missing(self._folder, path)
        if not has_old_layout(self._summary) and not self.matches(path):
            raise DamagedFileError(path, OF_ANOTHER_RUN)
        return path

    def check_dictionary(self, found: Dictionary) -> None:
        if dictionary_digest(found) != self._summary["digests"].get(dictionary.FILE):
            raise DamagedFileError(self._folder / dictionary.FILE, OF_ANOTHER_RUN)

    def files(self) -> list[Path]:
        """The files that have a digest. In a copy without `private/`, those are only the shareable ones."""
        if has_old_layout(self._summary):
            return []
        private = self._private if (self._folder / PRIVATE / DIGESTS).exists() else {}
        names = (Path(name) for name in (*self._summary["digests"], *private))
        return [self._folder / name for name in names if not name.is_absolute() and ".." not in name.parts]

    def matches(self, path: Path) -> bool:
        return path.is_file() and file_digest(path) == self._expected(path)

    def would_match(self, path: Path, content: bytes) -> bool:
        return hashlib.sha256(content).hexdigest() == self._expected(path)

    def _expected(self, path: Path) -> str | None:
        name = path.relative_to(self._folder)
        return (self._private if name.parts[0] == PRIVATE else self._summary["digests"]).get(name.as_posix())

    @cached_property
    def _private(self) -> dict[str, str]:
        if not (path := self._folder / PRIVATE / DIGESTS).is_file():
            raise missing(self._folder, path)
        stored = read_checked_json(path)
        if stored.get("run") != run_digest(self._summary) or not isinstance(stored.get("files"), dict):
            raise DamagedFileError(path, OF_ANOTHER_RUN)
        return stored["files"]


def digests_of(folder: Path, files: Iterable[Path]) -> dict[str, str]:
    return {path.relative_to(folder).as_posix(): file_digest(path) for path in sorted(files)}


def write_private_digests(folder: Path, summary: Json, files: Iterable[Path]) -> None:
    stored = {"format": FORMAT, "run": run_digest(summary), "files": digests_of(folder, files)}
    write_whole(folder / PRIVATE / DIGESTS, json_with_digest(stored))


def run_digest(summary: Json) -> str:
    """A digest that identifies a run's results. It stays the same when a concept is renamed."""
    return json_digest(summary["model"] if has_old_layout(summary) else summary["digests"])


def dictionary_digest(found: Dictionary) -> str:
    """A dictionary's digest. It omits users' names, so that a crash while renaming a concept damages nothing."""
    arrays = {"centroids": found.centres.centroids, "classes": found.centres.classes, "cavs": found.cavs}
    return json_digest([weights_digest(arrays), found.ids, found.layer, found.names, found.scores])


def missing(folder: Path, path: Path) -> InputError:
    """The error for a missing file that a command needs."""
    if path.is_relative_to(private := folder / PRIVATE) and not private.exists():
        return InputError(
            f"{path} is not there: this copy of the run has no {PRIVATE}/ folder, which holds the patients' pictures "
            "and the sites' own updates. Use the whole run folder, or ask its owner to."
        )
    return InputError(f"{path} is not there. Copy it from the run that made it, if its owner will share it.")
