"""Tests data on this machine for drift, for `fedcore drift` and for Python."""

from pathlib import Path

from fedcore.analyses.drift.reference import Drift
from fedcore.data.scanning import scan_unlabelled, spec_of
from fedcore.local.progress import ProgressLine
from fedcore.runs.drift import drift_in, required_reference


def drift_at(folder: Path, data: Path, line: ProgressLine) -> Drift:
    reference = required_reference(folder)  # before the data is read
    spec_of(data).allow_its_code()
    manifest = scan_unlabelled(data, line.progress_of("Reading the data"))
    if skipped := manifest.skipped:
        line.say(f"Skipped {len(skipped):,} of the files or rows, such as {skipped[0].file}: {skipped[0].reason}.")
    return drift_in(folder, reference, manifest, line.progress_of("Describing it"))
