"""Reads the files that an Experiment names, on the user's machine: no path ever travels."""

from collections.abc import Callable
from pathlib import Path

from fedcore.concepts.dictionary import dictionary_file
from fedcore.models.classifier import Upload
from fedcore.models.uploading import upload_for
from fedcore.report.folder import read_dictionary
from fedcore.spec.experiment import Experiment


def files_of(experiment: Experiment, folder: Path, say: Callable[[str], object]) -> Upload | None:
    """`folder` holds the Experiment's file."""
    upload, concepts = upload_for(experiment, folder, say), experiment.spec.concepts
    if concepts is None or concepts.dictionary is None:
        return upload
    earlier = checked_dictionary_file(folder / Path(concepts.dictionary).expanduser())
    return (upload or Upload(weights={})).model_copy(update={"dictionary": earlier})


def checked_dictionary_file(path: Path) -> bytes:
    """The content of a dictionary's file. In a run folder, it must be that run's."""
    read_dictionary(path)
    return dictionary_file(path)
