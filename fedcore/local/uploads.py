"""Builds what a run uploads to its hub. Files are read on the user's machine, so no path is ever sent.

An upload holds the files that an Experiment names or, for `fedcore undo`, an earlier run's model and contributions.
"""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from fedcore.analyses.concepts.dictionary import dictionary_file
from fedcore.bus.messages import EarlierSplits
from fedcore.core.errors import InputError, suggestion
from fedcore.data.recorded_splits import recorded_splits
from fedcore.local.sources import Sources
from fedcore.local.workspace import Workspace
from fedcore.models.checkpoint_files import upload_for
from fedcore.models.classifier import Undoing, Upload
from fedcore.models.tensor_files import weights_digest
from fedcore.runs.folder import read_dictionary, read_experiment, read_model, read_summary
from fedcore.runs.inference import TO_KEEP_UPDATES, read_contributions
from fedcore.runs.integrity import Digests
from fedcore.runs.layout import SOURCES, has_old_layout, private_part, records_folder
from fedcore.spec.experiment import Experiment


def files_of(experiment: Experiment, folder: Path, say: Callable[[str], object]) -> Upload | None:
    """Reads the weights and the dictionary that an Experiment names. `folder` holds the Experiment's file."""
    upload, concepts = upload_for(experiment, folder, say), experiment.spec.concepts
    if concepts is None or concepts.dictionary is None:
        return upload
    earlier = checked_dictionary_file(folder / Path(concepts.dictionary).expanduser())
    return (upload or Upload(weights={})).model_copy(update={"dictionary": earlier})


def checked_dictionary_file(path: Path) -> bytes:
    """Reads a dictionary's file. In a run folder, it must be that run's."""
    read_dictionary(path)
    return dictionary_file(path)


def sources_of(folder: Path) -> Sources | None:
    """Returns where the run's data lay and how it was split, if the run was made on this machine."""
    summary = read_summary(folder)
    if not (path := (private := private_part(folder, summary)) / SOURCES).exists():
        return None
    sources, run = Sources.load(Digests(folder, summary).check(path)), Workspace(folder).run_id
    return replace(
        sources, earlier_splits={site: recorded_splits(records_folder(private, site), run) for site in sources.offered}
    )


def repair_of(folder: Path, site: str, rounds: int) -> tuple[Experiment, Upload]:
    """Builds the run that unlearns a site: it starts from the earlier run's model, and the site takes no part."""
    earlier, model, summary = read_experiment(folder), read_model(folder), read_summary(folder)
    contributions, privacy, sites = read_contributions(folder, model), earlier.spec.privacy, summary["sites"]
    if (is_hidden := not contributions.sites) or (privacy.noise_multiplier and privacy.level == "site"):
        why = f"secure aggregation hid them. {TO_KEEP_UPDATES}" if is_hidden else "that would void the run's ε."
        raise InputError(f"A site's updates cannot be subtracted, as {why} Run again, with participation.exclude.")
    if site not in sites:
        raise InputError(f'The run in {folder} has no site "{site}". {suggestion(site, sites)}')
    if site not in contributions.sites:
        raise InputError(f"No update of {site} is in the model of {folder}, so there is nothing to undo.")
    if len(contributions.sites) == 1:
        raise InputError(f"{site} alone trained the model of {folder}. Train a new one at other sites.")

    written = earlier.as_written()
    spec, participation = written["spec"], written["spec"]["participation"]
    spec["train"] = {key: value for key, value in spec["train"].items() if key != "overrides"} | {"rounds": rounds}
    for name in earlier.spec.evaluation.retrainings:
        del spec["evaluation"][name]
    participation["exclude"] = [*participation.get("exclude", []), site]
    participation["sites"] = min(participation["sites"], len(sites) - 1)
    if "quorum" in participation:
        participation["quorum"] = min(participation["quorum"], len(sites) - 1)
    mark = hashlib.sha256(repr([weights_digest(model.weights), site, rounds]).encode()).hexdigest()[:6]
    written["metadata"]["name"] = f"{earlier.metadata.name[:50].rstrip('.-')}-undo-{mark}"
    spent = {name: own["spent"] for name, own in summary["privacy"].get("bySite", {}).items()}
    splits = EarlierSplits(run=Workspace(folder).run_id, by_hash_alone=has_old_layout(summary))
    undoing = Undoing(
        run=earlier.metadata.name, site=site, contributions=contributions, spent=spent or None, splits=splits
    )
    dictionary = None
    if concepts := spec.get("concepts"):
        concepts.pop("followEvery", None)
        dictionary = checked_dictionary_file(folder) if "dictionary" in concepts else None  # so that the ids stay
    upload = Upload(weights=model.weights, card=model.card, undoing=undoing, dictionary=dictionary)
    return Experiment.model_validate(written), upload
