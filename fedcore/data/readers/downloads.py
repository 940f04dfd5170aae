"""Finds out what a path holds. A download's folder often has tables beside folders that merely hold its images."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from pathlib import Path, PurePosixPath

from fedcore.core.errors import DataError, listing
from fedcore.data.class_names import class_key, class_name
from fedcore.data.manifest import Entry, Listing, split_in
from fedcore.data.readers import tables
from fedcore.data.readers.arrays import list_arrays
from fedcore.data.readers.columns import ColumnChooser, UnlabelledError
from fedcore.data.readers.folders import folders_in, list_folders, visible
from fedcore.data.readers.headers import named, names_an_image
from fedcore.data.readers.label_tables import images_folder, list_tables, opened
from fedcore.data.readers.paths import Locator
from fedcore.data.readers.questions import AmbiguousDataError, question
from fedcore.data.readers.tables import BrokenTableError
from fedcore.data.readers.torch_datasets import is_torch_dataset, list_items
from fedcore.data.readers.volumes import with_series_as_folders
from fedcore.spec.dataset import DatasetSpec

LAYOUT = "Give a folder of class folders (cat/1.jpg, dog/2.jpg), a table of labels, or an .npz file."
OR_FOLDERS = "If the folders are the classes, give their folder as the path, and write layout: folders."


def list_data(spec: DatasetSpec, has_labels: bool = True) -> Listing:
    """Lists the entries of a torch Dataset, tables, an .npz file or class folders, whichever the path holds."""
    if is_torch_dataset(spec.path):
        return list_items(spec.path)
    if not (path := spec.path).exists():
        raise DataError(f"{path} does not exist. {LAYOUT}")
    files, unlabelled = _data_files_in(path, spec) if path.is_dir() else ([path], [])
    if files and files[0].suffix.lower() in (*tables.SUFFIXES, ".txt", ".xls", ".ods"):
        found = list_tables(files, spec, has_labels)
        found.notes += [f"{file.name} has no labels, so its rows are left out." for file in unlabelled]
        return found
    if files and files[0].suffix.lower() != ".npz":
        raise DataError(f"{path} is neither a folder nor an .npz file nor a table. {LAYOUT}")
    if given := spec.for_tables:
        raise DataError(f'{path} is not a table, so "{given[0]}" does not apply. Remove it.')
    if files:
        return list_arrays(files[0])
    found = list_folders(path)
    if spec.slices == "stacked":
        found.entries = stacked(found.roots[0], found.entries)
    return found


def stacked(root: Path, entries: Iterable[Entry]) -> Iterator[Entry]:
    """The entries, with each folder's DICOM slices replaced by one entry for the folder."""
    for _, alike in groupby(entries, lambda entry: (entry.label, entry.given, entry.fault)):
        first = next(alike)
        files = (root / entry.file for entry in chain([first], alike))
        yield from (first._replace(file=str(path.relative_to(root))) for path in with_series_as_folders(files))


def _data_files_in(folder: Path, spec: DatasetSpec) -> tuple[list[Path], list[Path]]:
    """The array or the tables to read, and the held-out tables that have no labels. Class folders give neither."""
    if spec.layout == "folders":
        return [], []
    inner = folders_in(folder)
    names = (entry.name for entry in visible(folder) if entry.name.lower().endswith((".npz", *tables.SUFFIXES)))
    files = [folder / name for name in sorted(names) if not name.startswith("~$")]  # Excel's lock on an open workbook
    if not files:
        is_wrapped = len(inner) == 1 and folders_in(inner[0])  # as unpacking eyes.zip often gives eyes/eyes/
        return _data_files_in(inner[0], spec) if is_wrapped else ([], [])
    if not inner and any(file.suffix.lower() == ".npz" for file in files):
        return _one_of([file for file in files if file.suffix.lower() == ".npz"], folder), []
    files = [file for file in files if file.suffix.lower() != ".npz"]
    if len(files) > 1:
        files = [file for file in files if "submission" not in file.stem.lower()]
    if inner:
        files = [file for file in files if _labels_the_folders(file, spec, inner)]
    labelled = [file for file in files if len(files) == 1 or _has_labels(file, spec)] or files
    if all(split_in(file.stem) for file in labelled):
        return labelled, [file for file in files if file not in labelled and split_in(file.stem)]
    return _one_of(labelled, folder), []


def _one_of(files: list[Path], folder: Path) -> list[Path]:
    if len(files) > 1:
        raise DataError(f"{folder} holds {listing(file.name for file in files)}. Give the path of the one to read.")
    return files


def _chooser(path: Path, spec: DatasetSpec) -> ColumnChooser:
    return ColumnChooser(opened(path, spec), spec, Locator(images_folder(path, spec)))


def _has_labels(path: Path, spec: DatasetSpec) -> bool:
    try:
        layout = _chooser(path, spec).layout()
    except AmbiguousDataError:
        return split_in(path.stem) in (None, "train")
    except BrokenTableError:
        raise
    except DataError:
        return False
    return any(column and column.filled for column in (layout.label, layout.value, layout.mask, *layout.labels))


def _labels_the_folders(path: Path, spec: DatasetSpec, folders: list[Path]) -> bool:
    """Whether a table beside folders says more about their images than the folders' names do."""
    try:
        table = tables.open_table(path, spec.encoding, spec.sheet)
    except DataError as error:  # nothing shows that it is not the labels
        raise DataError(f"{error}\n{OR_FOLDERS}") from None
    try:
        chooser = _chooser(path, spec)
        if not chooser.lists_images():
            return bool(spec.for_tables)
    except AmbiguousDataError:
        raise
    except BrokenTableError:
        if any(named("file", row.cells) or any(map(names_an_image, row.cells)) for row in table.first_rows()):
            raise
        return bool(spec.for_tables)
    except DataError:
        return bool(spec.for_tables)
    if len(folders) == 1 or spec.for_tables:
        return True
    try:
        layout = chooser.layout()
    except UnlabelledError:
        return bool(split_in(path.stem))
    except AmbiguousDataError as error:
        raise AmbiguousDataError(f"{error}\n{OR_FOLDERS}") from None
    if layout.has_only_masks:
        return True
    rows = (entry for entry in list_tables([path], spec).entries if entry.given and not entry.fault)
    pairs = {(class_key(row.label), class_key(class_name(PurePosixPath(row.file).parts[0]))) for row in rows}
    labels, holders = ({pair[side] for pair in pairs} for side in (0, 1))
    if len(pairs) == len(labels) == len(holders) > 1:  # each folder holds one class
        return layout.patient is not None or layout.split is not None or layout.site is not None
    if labels <= holders:
        asked = question(f"{path} and the folders beside it give some images different classes.", spec, path)
        raise AmbiguousDataError(f"{asked}\n{OR_FOLDERS}")
    return True
