"""The names of a run folder's files. Any that shows or could reveal a patient's data is under `private/`."""

import re
from pathlib import Path
from urllib.parse import quote

from fedcore.bus.subjects import token
from fedcore.core.files import make_folder
from fedcore.core.values import Json
from fedcore.report import section

SUMMARY, SUMMARY_SO_FAR, REPORT = "summary.json", "summary-so-far.json", "report.html"
EXPERIMENT, IDENTITY, RECORDING = "experiment.yaml", "run.json", "recording.json"
MODEL, FINAL = "model.safetensors", "final.safetensors"
DOSSIER, DRIFT_CHECKS = "dossier.html", "drift.json"
TABLES, EVENTS = "tables", "tensorboard/events.out.tfevents.fedcore"

PRIVATE = section.PRIVATE
# Below it:
GALLERIES, HEATMAPS, EDITS, OVERLAYS = section.GALLERIES, section.HEATMAPS, section.EDITS, section.OVERLAYS
PROVENANCE, PERSONAL, REGIONS = "provenance", "personal.safetensors", "regions.safetensors"
SITES, REVIEW, LOGS, SOURCES, WORK = "sites", "review", "logs", "sources.json", ".work"
DIGESTS, FINGERPRINTS, TRAINING_STATE = "digests.json", "fingerprints.json", "training-state.bin"
PICTURES_STYLE, REPORT_WITH_PICTURES = "pictures.css", "report-with-pictures.html"


def has_old_layout(summary: Json) -> bool:
    """Whether fedcore 0.1.0 wrote the folder. It kept the private files beside the others, and listed no digests."""
    return "digests" not in summary


def private_part(folder: Path, summary: Json) -> Path:
    """Where this run's private files are to be found."""
    return folder if has_old_layout(summary) else folder / PRIVATE


def make_private_folder(folder: Path) -> Path:
    """Makes `private/` with mode 0700. An existing one gets that mode back, since copying a run may have lost it."""
    make_folder(private := folder / PRIVATE, 0o700)
    if private.stat().st_mode & 0o077:
        private.chmod(0o700)
    return private


def is_in_safe_part(path: Path, folder: Path) -> bool:
    """Whether `path` would be passed on with a copy of the run folder that leaves out `private/`."""
    path, folder = path.resolve(), folder.resolve()
    is_run = (folder / IDENTITY).exists() or (folder / RECORDING).exists()
    return is_run and path.is_relative_to(folder) and not path.is_relative_to(folder / PRIVATE)


def contributions_file(number: int | None) -> str:
    """The file of one round's updates, or of the whole run's, below the private part."""
    return f"{PROVENANCE}/{'whole-run' if number is None else f'round-{number}'}.safetensors"


def records_folder(private: Path, site: str) -> Path:
    """The folder of a site's audit log and summed updates, in a run on one machine."""
    return private / SITES / token(site)


def review_stem(site: str) -> str:
    """The name of a site's files in `review/`, without the suffix."""
    return re.sub(r"^\.|[^\w .-]", lambda found: quote(found[0], safe="").replace(".", "%2E"), site)
