"""A site's record of a run's splits, by which a later `undo` tests on nothing that the model was trained on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from fedcore.bus.codec import pack, unpack
from fedcore.bus.subjects import token
from fedcore.core.files import read_checked, write_checked
from fedcore.core.values import Value
from fedcore.data.manifest import Manifest, Split

Place = tuple[Split, str | None]  # an example's split and its patient


class RecordedSplits(Value):
    format: Literal[1] = 1
    places: dict[str, Place]  # by the example's digest


def record_splits(manifest: Manifest, records: Path, run: str) -> None:
    """Writes the record, unless the site already has an undamaged one."""
    if read_checked(path := _path(records, run)) is None:
        places = {e.digest: (e.split, e.patient) for e in (*manifest.examples, *manifest.withheld)}
        write_checked(path, pack(RecordedSplits(places=places)))


def recorded_splits(records: Path, run: str | None) -> dict[str, Place]:
    """Each example's split and patient in a run. It is empty if the site took no part, or has lost its records."""
    content = read_checked(_path(records, run)) if run else None
    return unpack(RecordedSplits, content).places if content else {}


def with_splits(manifest: Manifest, places: Mapping[str, Place]) -> Manifest:
    """Puts each example back where it was. A new example of a known patient joins that patient's others."""
    of_units = {example.unit: places[example.digest] for example in manifest.examples if example.digest in places}
    examples = []
    for example in manifest.examples:
        split, patient = places.get(example.digest) or of_units.get(example.unit) or (example.split, example.patient)
        examples.append(example._replace(split=split, patient=patient))
    return manifest.model_copy(update={"examples": examples})


def _path(records: Path, run: str) -> Path:
    return records / f"splits.{token(run)}"
