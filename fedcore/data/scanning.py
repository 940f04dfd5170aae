"""Reads a dataset: lists it, reads every image once, and gives each example its class, patient and split."""

import sqlite3
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from fedcore.core.errors import DataError, FedcoreError, listing
from fedcore.data import copies, quality, splits, structures
from fedcore.data.class_names import class_key, class_name, renamed, spellings, spelt_as
from fedcore.data.corrections import apply_corrections
from fedcore.data.inventory import Inventory, as_bytes
from fedcore.data.manifest import Listing, Manifest, Origin, Progress
from fedcore.data.patient_names import infer_patients, resolve_patients
from fedcore.data.readers import masks
from fedcore.data.readers.decoding import Frames, UnreadableImageError
from fedcore.data.readers.downloads import LAYOUT, list_data
from fedcore.data.readers.images import Picture, read_image
from fedcore.data.readers.questions import question
from fedcore.data.readers.torch_datasets import item_at
from fedcore.data.recasting import recast
from fedcore.data.unlabelled import list_unlabelled
from fedcore.spec.dataset import DatasetSpec, ProblemName
from fedcore.spec.loading import load_dataset

DATASET_FILES = (".yaml", ".yml")
MIN_SLICES = 3


class Scan(NamedTuple):
    """The result of a scan, while its inventory is open."""

    inventory: Inventory
    origins: list[Origin]
    has_texts: bool
    empty_classes: list[str]
    warnings: list[str]
    notes: list[str]  # how the data was read
    reviewed: list[str]

    def manifest(self) -> Manifest:
        return Manifest(
            origins=self.origins,
            examples=list(self.inventory.examples()),
            skipped=list(self.inventory.skipped()),
            empty_classes=self.empty_classes,
            has_texts=self.has_texts,
            has_deep_images=bool(self.inventory.count("entries WHERE is_deep AND fault IS NULL")),
            task=self.inventory.task,
            concept_examples=list(self.inventory.concept_examples()),
            warnings=self.warnings,
            reviewed=self.reviewed,
        )


def _quietly(done: int, total: int) -> None:
    pass


def scan(
    source: Path | DatasetSpec,
    classes: Collection[str] | None = None,
    progress: Progress = _quietly,
    limit: int | None = None,
    by_hash_alone: bool = False,
    task: ProblemName | None = None,
) -> Manifest:
    """The manifest of a dataset that a run can use."""
    with open_scan(source, classes, progress, limit, by_hash_alone, task) as stock:
        return stock.manifest()


def scan_unlabelled(source: Path | DatasetSpec, progress: Progress = _quietly) -> Manifest:
    """The manifest of new data. It has one class, whatever labels the data has."""
    spec = spec_of(source).model_copy(update={"classes": {}, "corrections": ()})
    with open_scan(spec, progress=progress, has_labels=False) as stock:
        return stock.manifest()


@contextmanager
def open_scan(
    source: Path | DatasetSpec,
    classes: Collection[str] | None = None,
    progress: Progress = _quietly,
    limit: int | None = None,
    by_hash_alone: bool = False,
    task: ProblemName | None = None,
    has_labels: bool = True,
) -> Iterator[Scan]:
    """Scans a dataset into an inventory. Other classes, and files beyond a sample of `limit`, are left unread.

    `by_hash_alone` repeats the splits of a run of fedcore 0.1.0: it infers no patients, looks for no near-copies, does
    not stratify, and asks nothing about frames or slices.
    """
    spec = spec_of(source)
    if by_hash_alone:
        spec = spec.model_copy(update={"frames": spec.frames or "first", "slices": "separate"})
    with _inventory_of(spec, has_labels) as (inventory, found):
        recast(inventory, found, spec.path, task)
        # Before any example is left out, so that a sample or a few classes have the patients and splits of the whole.
        _drop_unlabelled_splits(inventory, found, spec)
        present = found.splits | splits.given_splits(inventory)
        if not (
            by_hash_alone or spec.patients or inventory.count("usable WHERE coalesce(patient, digest, row) NOT NULL")
        ):
            infer_patients(inventory)

        # Classes are resolved before reading, so that unwanted files stay unopened. A mask's are known only afterwards.
        has_masks, of_masks = inventory.task == "segmentation", dict[str, str]()
        names = {} if has_masks else _resolve_classes(inventory, found, spec, classes)
        if limit:
            inventory.keep_sample(limit)
        folders_of_masks = _read_images(inventory, found, spec.frames, progress)
        if has_masks:
            own = structures.with_white_as_one(inventory)
            names = _resolve_classes(inventory, found, spec, classes, aliases=own)
            of_masks = {value: names[name] for value, name in own.items()}
        all_classes = set(names.values())
        wanted = set(all_classes if classes is None else spelt_as(all_classes, classes)) - folders_of_masks
        _check_not_empty(inventory, spec.path, found.has_texts, classes)
        _check_slices(inventory, found, spec)

        if by_hash_alone:
            inventory.run("UPDATE entries SET likely_patient = NULL, series = NULL")
        else:
            copies.find_families(inventory)
        resolve_patients(inventory, found, spec, as_written=by_hash_alone)
        splits.assign_splits(inventory, present)
        if not by_hash_alone:
            splits.stratify(inventory, present)
        reviewed, of_review = apply_corrections(inventory, spec, all_classes, classes)
        _check_not_empty(inventory, spec.path, found.has_texts, classes)

        reading = spec.columns, spec.encoding, spec.sheet, spec.frames, tuple(sorted(of_masks.items()))
        origins = [Origin(str(root.absolute()), None, *reading) for root in found.roots]
        empty = [] if limit else sorted(wanted - inventory.classes().keys())
        warnings = [*found.warnings, *of_review, *quality.warnings(inventory)]
        yield Scan(inventory, origins, found.has_texts, empty, warnings, found.notes, reviewed)


def sites_in(source: Path | DatasetSpec) -> list[str]:
    """The values of a table's column of sites, if it has one. No image is opened."""
    with _inventory_of(spec_of(source)) as (inventory, _):
        return list(inventory.sites())


def spec_of(source: Path | DatasetSpec) -> DatasetSpec:
    """The dataset's description. A path to a dataset file is loaded."""
    spec = source if isinstance(source, DatasetSpec) else DatasetSpec(path=source)
    if not (spec.path.suffix.lower() in DATASET_FILES and spec.path.is_file()):
        return spec
    inner = load_dataset(spec.path)
    return inner.model_copy(update={"corrections": (*inner.corrections, *spec.corrections)})


@contextmanager
def _inventory_of(spec: DatasetSpec, has_labels: bool = True) -> Iterator[tuple[Inventory, Listing]]:
    try:
        found = list_data(spec) if has_labels else list_unlabelled(spec)
        with closing(Inventory(found)) as inventory:
            inventory.define("spelt", spellings(inventory.sites()).get)
            inventory.run("UPDATE entries SET site = spelt(site) WHERE site NOT NULL")
            yield inventory, found
    except sqlite3.OperationalError as error:
        raise FedcoreError(f"Cannot keep the list of files ({error}). Give TMPDIR a folder that has space.") from None


def _drop_unlabelled_splits(inventory: Inventory, found: Listing, spec: DatasetSpec) -> None:
    """Skips a held-out split whose only class is not in training, as in test/images or with -1 for every label."""
    trained = {
        class_key(label) for (label,) in inventory.ask("SELECT DISTINCT label FROM usable WHERE given = 'train'")
    }
    known = trained | {class_key(class_name(own)) for own in spec.classes}
    alone = "SELECT given, min(label) FROM usable WHERE given != 'train' GROUP BY 1 HAVING count(DISTINCT label) = 1"
    for split, label in list(inventory.ask(alone)):
        if len(trained) > 1 and class_key(label) not in known and inventory.task == "multiclass":
            fault = (
                f'it has no label: all of {split} is "{label}", which is no class in training; '
                'if it is one, list it under "classes" in a dataset file'
            )
            inventory.run("UPDATE entries SET fault = ? WHERE given = ? AND fault IS NULL", fault, split)
            found.classes.discard(label)
            found.splits.discard(split)


def _resolve_classes(
    inventory: Inventory,
    found: Listing,
    spec: DatasetSpec,
    only: Collection[str] | None,
    aliases: Mapping[str, str] | None = None,
) -> dict[str, str]:
    """Renames the classes and drops those that are not wanted. Returns the new name of each that the dataset has.

    `aliases` are other names by which the dataset file may call them.
    """
    used = dict.fromkeys(found.classes, 0) | inventory.classes()
    spec = spec.model_copy(update={"classes": {(aliases or {}).get(own, own): to for own, to in spec.classes.items()}})
    names = renamed(used, spec.classes)
    wanted = set(names.values() if only is None else spelt_as(names.values(), only))
    inventory.relabel({own: name for own, name in names.items() if name in wanted})
    mapped, keys = (
        {class_key(class_name(own)) for own in spec.classes},
        set(map(class_key, [*used, *found.label_cells])),
    )
    merged = [f'"{own}" as "{name}"' for own, name in names.items() if own != name and class_key(own) not in mapped]
    if merged:
        found.warnings.append(f"Names that differ only by case or spacing are one class: {listing(sorted(merged))}.")
    if idle := [own for own in spec.classes if own and class_key(class_name(own)) not in keys]:
        found.warnings.append(f'"classes" renames {listing(idle)}, which the data does not have. Check the spelling.')
    return names


def _read_images(inventory: Inventory, found: Listing, frames: Frames | None, progress: Progress) -> set[str]:
    """Reads the files. Returns the classes that turn out to be folders of masks."""
    total = inventory.count("entries WHERE digest IS NULL AND fault IS NULL")
    for done, (number, file, row, mask) in enumerate(inventory.unread()):
        progress(done, total)
        try:
            item = None if row is None else item_at(found.roots[0], row)
            picture = Picture.of(item.digest, item.image) if item else read_image(found.roots[0] / file, frames)
            if found.is_of_folders and masks.is_named_as_mask(file) and masks.looks_like_a_mask(picture.pixels):
                raise UnreadableImageError(masks.IS_A_MASK)
            if mask and inventory.task == "segmentation":
                structures.record_mask(inventory, number, item or found.roots[0] / mask, picture.content)
        except UnreadableImageError as error:
            inventory.record_fault(number, str(error))
        else:
            inventory.record_read(number, picture)
            copies.store_signature(inventory, number, picture.pixels)
    inventory.keep_one_modality()
    with_masks = inventory.ask("SELECT DISTINCT label FROM entries WHERE CAST(fault AS TEXT) = ?", masks.IS_A_MASK)
    return {label for (label,) in with_masks} - inventory.classes().keys()


def _check_not_empty(inventory: Inventory, path: Path, has_texts: bool, classes: Collection[str] | None) -> None:
    if not inventory.count("usable"):
        among = f" of the classes {listing(classes)} (see spec.classes)" if classes else ""
        first = next(inventory.skipped(), None)
        example = f" It skipped {first.file}: {first.reason}." if first else ""
        raise DataError(f"{path} holds no usable {'texts' if has_texts else 'images'}{among}.{example} {LAYOUT}")


def _check_slices(inventory: Inventory, found: Listing, spec: DatasetSpec) -> None:
    """Asks how to read DICOM series in class folders, unless the dataset file says so.

    The folder labels a whole series, though the finding may show in only a few of the slices.
    """
    sizes = "SELECT count(*), min(file) FROM usable WHERE series NOT NULL GROUP BY series HAVING count(*) >= ?"
    if found.is_of_folders and not spec.slices and (first := next(inventory.ask(sizes, MIN_SLICES), None)):
        text = (
            f"{spec.path} holds volumes: {first[1]} is one of {first[0]:,} slices of a DICOM series, and may be "
            'meant in two ways. With "stacked", each folder of slices is one volume. With "separate", each slice is an '
            "example of its folder's class."
        )
        neighbours = "SELECT count(DISTINCT series) FROM usable WHERE instr(file, ?) = 1"
        ((count,),) = inventory.ask(neighbours, as_bytes(f"{first[1].rpartition('/')[0]}/"))
        raise question(text, spec, slices="stacked" if count == 1 else "separate")
