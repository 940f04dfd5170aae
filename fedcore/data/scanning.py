"""Finds out what a path holds, reads every image once, and gives each example its class, patient and split."""

import hashlib
import re
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from fedcore.core.errors import DataError, FedcoreError, listing
from fedcore.data import quality
from fedcore.data.class_names import class_key, class_name, renamed, spelt_as
from fedcore.data.inventory import Inventory
from fedcore.data.manifest import Listing, Manifest, Origin, Progress, split_named
from fedcore.data.readers import tables
from fedcore.data.readers.arrays import list_arrays, row_digest
from fedcore.data.readers.folders import folders_in, list_folders, visible
from fedcore.data.readers.images import UnreadableImageError, read_image
from fedcore.data.readers.label_tables import list_tables, names_images
from fedcore.spec.dataset import NO_PATIENTS, Columns, DatasetSpec
from fedcore.spec.loading import load_dataset

LAYOUT = "Give a folder of class folders (cat/1.jpg, dog/2.jpg), a CSV or TSV table of labels, or an .npz file."
DATASET_FILES = (".yaml", ".yml")


class Stock(NamedTuple):
    inventory: Inventory
    origins: list[Origin]
    has_texts: bool
    empty_classes: list[str]
    warnings: list[str]


def _quietly(done: int, total: int) -> None:
    pass


def scan(
    source: Path | DatasetSpec,
    classes: Collection[str] | None = None,
    progress: Progress = _quietly,
    limit: int | None = None,
) -> Manifest:
    with stock_of(source, classes, progress, limit) as (inventory, origins, has_texts, empty, warnings):
        return Manifest(
            origins=origins,
            examples=list(inventory.examples()),
            skipped=list(inventory.skipped()),
            empty_classes=empty,
            has_texts=has_texts,
            concept_examples=list(inventory.concept_examples()),
            warnings=warnings,
        )


@contextmanager
def stock_of(
    source: Path | DatasetSpec,
    classes: Collection[str] | None = None,
    progress: Progress = _quietly,
    limit: int | None = None,
) -> Iterator[Stock]:
    """Scans a dataset into an inventory. Other classes, and files beyond a sample of `limit`, are left unread."""
    found = _listed(spec := spec_of(source))
    try:
        with closing(Inventory(found)) as inventory:
            wanted = _resolve_classes(inventory, found, spec, classes)
            if limit:
                inventory.keep_sample(limit)
            _read_images(inventory, found.roots[0], progress)
            _check_not_empty(inventory, spec.path, found.has_texts, classes)
            found.warnings += _resolve_patients(inventory, spec)
            inventory.split()
            origins = [Origin(str(root.absolute()), None, spec.columns, spec.encoding) for root in found.roots]
            empty = [] if limit else sorted(wanted - inventory.classes().keys())
            yield Stock(inventory, origins, found.has_texts, empty, [*found.warnings, *quality.warnings(inventory)])
    except sqlite3.OperationalError as error:
        raise FedcoreError(f"Cannot keep the list of files ({error}). Give TMPDIR a folder that has space.") from None


def spec_of(source: Path | DatasetSpec) -> DatasetSpec:
    spec = source if isinstance(source, DatasetSpec) else DatasetSpec(path=source)
    return load_dataset(spec.path) if spec.path.suffix.lower() in DATASET_FILES and spec.path.is_file() else spec


def _listed(spec: DatasetSpec) -> Listing:
    if not (path := spec.path).exists():
        raise DataError(f"{path} does not exist. {LAYOUT}")
    files = _data_files_in(path, spec) if path.is_dir() else [path]
    if files and files[0].suffix.lower() in (*tables.SUFFIXES, ".txt", ".xlsx", ".xls", ".ods"):
        return list_tables(files, spec)
    if files and files[0].suffix.lower() != ".npz":
        raise DataError(f"{path} is neither a folder nor an .npz file nor a table. {LAYOUT}")
    if spec.columns != Columns() or spec.images or spec.encoding:
        raise DataError(f'{path} is not a table, so "columns", "images" and "encoding" do not apply. Remove them.')
    return list_arrays(files[0]) if files else list_folders(path)


def _data_files_in(folder: Path, spec: DatasetSpec) -> list[Path]:
    """The array or the tables that a folder without class folders holds."""
    if len(inner := folders_in(folder)) > 1:
        return []
    files = sorted(Path(entry) for entry in visible(folder) if entry.name.lower().endswith((".npz", *tables.SUFFIXES)))
    if arrays := [file for file in files if file.suffix.lower() == ".npz"]:
        files = [] if inner else arrays
    elif inner:  # which is either the images' folder, or a site's only class
        files = [file for file in files if names_images(file, spec)]
    if len(files) > 1 and (arrays or not all(split_named(file.stem) for file in files)):
        raise DataError(f"{folder} holds {listing(file.name for file in files)}. Give the path of the one to read.")
    return files


def _resolve_classes(inventory: Inventory, found: Listing, spec: DatasetSpec, only: Collection[str] | None) -> set[str]:
    used = dict.fromkeys(found.classes, 0) | inventory.classes()
    names = renamed(used, spec.classes)
    wanted = set(names.values() if only is None else spelt_as(names.values(), only))
    inventory.relabel(names, wanted)
    mapped, keys = {class_key(class_name(own)) for own in spec.classes}, set(map(class_key, used))
    merged = [f'"{own}" as "{name}"' for own, name in names.items() if own != name and class_key(own) not in mapped]
    if merged:
        found.warnings.append(f"Names that differ only by case or spacing are one class: {listing(sorted(merged))}.")
    if idle := [own for own in spec.classes if class_key(class_name(own)) not in keys]:
        found.warnings.append(f'"classes" renames {listing(idle)}, which the data does not have. Check the spelling.')
    return wanted


def _read_images(inventory: Inventory, root: Path, progress: Progress) -> None:
    total = inventory.count("entries WHERE digest IS NULL AND fault IS NULL")
    for done, (number, file) in enumerate(inventory.unread()):
        progress(done, total)
        try:
            digest, pixels, patient = read_image(root / file)
        except UnreadableImageError as error:
            inventory.note_fault(number, str(error))
        else:
            inventory.note_read(number, digest, row_digest(pixels), min(pixels.shape[:2]), patient)


def _check_not_empty(inventory: Inventory, path: Path, has_texts: bool, classes: Collection[str] | None) -> None:
    if not inventory.count("usable"):
        among = f" of the classes {listing(classes)} (see spec.classes)" if classes else ""
        first = next(inventory.skipped(), None)
        example = f" It skipped {first.file}: {first.reason}." if first else ""
        raise DataError(f"{path} holds no usable {'texts' if has_texts else 'images'}{among}.{example} {LAYOUT}")


def _resolve_patients(inventory: Inventory, spec: DatasetSpec) -> list[str]:
    pattern = re.compile(spec.patients) if spec.patients and spec.patients != NO_PATIENTS else None

    def patient_of(file: str, known: str | None) -> str | None:
        if pattern:
            known = match[1 if pattern.groups else 0] if (match := pattern.search(file)) else None
        name = class_name(known or "").casefold()
        return hashlib.sha256(f"patient:{name}".encode()).hexdigest() if name and spec.patients != NO_PATIENTS else None

    inventory.name_patients(patient_of)
    ((patients, named, total, file),) = inventory.ask(
        "SELECT count(DISTINCT patient), count(patient), count(*), min(file) FROM usable"
    )
    if pattern and (not patients or patients == 1 < named):
        raise DataError(
            f"{spec.path}: the pattern {pattern.pattern} finds {'the same' if patients else 'no'} patient "
            f'in paths such as {file}. Correct "patients" in the dataset file.'
        )
    if patients == 1 < named:
        inventory.forget_patients()
        return ["The examples all name the same patient, as anonymised files often do. That name was ignored."]
    if patients and named < total:
        return [f"{total - named:,} of {total:,} examples name no patient. Each is taken for a patient of its own."]
    return []
