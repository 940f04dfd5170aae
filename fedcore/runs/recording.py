"""A recording of a federation that runs elsewhere: its latest model, and each site's contribution to it.

Its files lie where a run folder has them, so the commands that use a model accept it. It has no metrics.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from pydantic import ValidationError

from fedcore.core.errors import DamagedFileError, InputError, listing
from fedcore.core.files import DIGEST, file_digest, json_with_digest, make_folder, read_checked_json, write_whole
from fedcore.core.values import Value
from fedcore.models.classifier import Classifier, Weights
from fedcore.models.contributions import Contributions, Layout
from fedcore.runs.integrity import OF_ANOTHER_RUN, missing
from fedcore.runs.layout import EXPERIMENT, MODEL, PRIVATE, RECORDING, contributions_file, make_private_folder
from fedcore.spec.experiment import Experiment
from fedcore.spec.loading import experiment_yaml


class Recording(Value):
    """The content of recording.json."""

    format: Literal[1] = 1
    rounds: list[int]  # the rounds of which each site's own update is kept
    sites: list[str]
    digests: dict[str, str]  # of the files beside it, by their paths


class SiteModel(NamedTuple):
    """What a site returned in a round."""

    weights: Weights
    examples: float


class Recorder:
    """Writes a recording, round by round.

    A site's contribution is its update, times its share of the round's examples, as in FedAvg. Whatever else the server
    does to the weights belongs to no site, and a trace shows it as its remainder.
    """

    def __init__(self, folder: Path, experiment: Experiment, model: Classifier, layout: Layout) -> None:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} is not an empty folder. Give another for the recording.")
        self._folder, self._experiment, self._model, self._layout = folder, experiment, model, layout
        self._first: np.ndarray | None = None
        self._totals, self._kept = dict[str, np.ndarray](), list[int]()

    def add_round(self, number: int, before: Weights, sites: Mapping[str, SiteModel], after: Weights) -> None:
        layout, start, examples = self._layout, self._layout.vector(before), sum(one.examples for one in sites.values())
        self._first = start if self._first is None else self._first
        updates = {site: layout.vector(own.weights) - start for site, own in sorted(sites.items())}
        for site, update in updates.items():
            self._totals[site] = self._totals.get(site, 0) + np.float32(sites[site].examples / examples) * update

        make_folder(self._folder)
        private = make_private_folder(self._folder)
        self._save(self._first, self._totals, private / contributions_file(None))
        self._save(layout.vector(after), updates, private / contributions_file(number))
        self._model.with_weights(after).save(self._folder / MODEL)
        write_whole(self._folder / EXPERIMENT, experiment_yaml(self._experiment))
        assert self._experiment.spec.provenance
        rounds, keep = [*self._kept, number], self._experiment.spec.provenance.keep_rounds
        dropped, self._kept = rounds[: max(0, len(rounds) - keep)], rounds[max(0, len(rounds) - keep) :]
        files = [MODEL, EXPERIMENT, *(f"{PRIVATE}/{contributions_file(kept)}" for kept in (None, *self._kept))]
        digests = {file: file_digest(self._folder / file) for file in files}
        recording = Recording(rounds=self._kept, sites=sorted(self._totals), digests=digests)
        write_whole(self._folder / RECORDING, json_with_digest(recording.model_dump()))
        for old in dropped:
            (private / contributions_file(old)).unlink()

    def _save(self, weights: np.ndarray, by_site: Mapping[str, np.ndarray], path: Path) -> None:
        rows = np.stack(list(by_site.values()))
        Contributions(layout=self._layout, weights=weights, sites=list(by_site), by_site=rows).save(path)


def is_recording(folder: Path) -> bool:
    return (folder / RECORDING).is_file()


def read_recording(folder: Path) -> Recording:
    stored = read_checked_json(folder / RECORDING)
    try:
        return Recording.model_validate({key: value for key, value in stored.items() if key != DIGEST})
    except ValidationError:
        raise InputError(f"{folder / RECORDING} is from a newer fedcore. Upgrade fedcore.") from None


def recorded_file(folder: Path, file: str) -> Path:
    """The path of one of a recording's files, checked against its digest."""
    if not (path := folder / file).is_file():
        raise missing(folder, path)
    if file_digest(path) != read_recording(folder).digests.get(file):
        raise DamagedFileError(path, OF_ANOTHER_RUN)
    return path


def recorded_contributions(folder: Path, model: Classifier, number: int | None) -> Contributions:
    if number is not None and number not in (kept := read_recording(folder).rounds):
        had = f"only of round {listing(map(str, reversed(kept)))}" if kept else "of no round"
        raise InputError(f"The recording has the single updates {had}. Leave out --round to trace all rounds together.")
    return Contributions.load(recorded_file(folder, f"{PRIVATE}/{contributions_file(number)}"), model.weights)
