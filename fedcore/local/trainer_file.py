"""The command's side of `train.trainer: FILE.py:NAME`: it finds the file, and pins the Experiment to its digest."""

from pathlib import Path

from fedcore.bus.codec import digest_of
from fedcore.core.errors import InputError
from fedcore.spec.experiment import Experiment


def with_trainer_pinned(experiment: Experiment, folder: Path) -> tuple[Experiment, tuple[Path, ...]]:
    """The Experiment with its trainer's digest, and the trainer's file if it has one. That lies below `folder`.

    Once there is a digest, only the file's name counts. So a run folder from elsewhere cannot point to code inside it.
    """
    if not ((train := experiment.spec.train) and train.trainer and (given := train.trainer_file)):
        return experiment, ()
    file = (folder / (Path(given).name if train.trainer_digest else Path(given).expanduser())).absolute()
    if not file.is_file():
        raise InputError(f"spec.train.trainer needs the file {file}, which does not exist. Put it there.")
    digest = digest_of(file.read_bytes())
    if train.trainer_digest not in (None, digest):
        raise InputError(f"{file} has changed, as its SHA-256 is not spec.train.trainerDigest. Put the old one back.")
    written = experiment.as_written()
    written["spec"]["train"] |= {"trainer": file.name + train.trainer.removeprefix(given), "trainerDigest": digest}
    return Experiment.model_validate(written), (file,)
