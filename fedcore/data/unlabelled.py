"""New data that has no labels, or whose labels do not matter. It is read as a dataset of one class."""

from fedcore.data.manifest import Entry, Listing
from fedcore.data.readers.downloads import list_data, stacked
from fedcore.data.readers.folders import NOTES, files_below
from fedcore.spec.dataset import DatasetSpec

NEW = "new"  # the name of that class


def list_unlabelled(spec: DatasetSpec) -> Listing:
    """Lists what `list_data` would, and also the files that are in no class folder."""
    found = list_data(spec, has_labels=False)
    if found.is_of_folders:
        root = found.roots[0]
        files = (path for path in files_below(root) if not path.name.lower().endswith(NOTES))
        found.entries = (Entry(str(path.relative_to(root))) for path in files)
        if spec.slices == "stacked":
            found.entries = stacked(root, found.entries)
    entries = (one._replace(label=NEW, given="train", mask=None, value=None) for one in found.entries if one.given)
    return Listing(found.roots, entries, found.has_texts, found.is_of_folders, warnings=found.warnings)
