"""Builds what a run uploads to its hub. Files are read on the user's machine, so no path is ever sent.

An upload holds the files that an Experiment names or, for `undo` and `repair`, an earlier run's model.
"""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from fedcore.analyses.concepts.dictionary import dictionary_file
from fedcore.analyses.shortcuts.summary import candidates_in, cue_of
from fedcore.analyses.training.resumption import kept_state
from fedcore.bus.codec import pack
from fedcore.bus.messages import EarlierSplits
from fedcore.core.errors import InputError, suggestion
from fedcore.core.values import Json
from fedcore.data.recorded_splits import recorded_splits
from fedcore.local.sources import Sources
from fedcore.local.workspace import Workspace
from fedcore.models.checkpoint_files import upload_for
from fedcore.models.classifier import Cue, Repairing, Undoing, Upload
from fedcore.models.tensor_files import weights_digest
from fedcore.runs.drift import required_reference
from fedcore.runs.folder import read_dictionary, read_experiment, read_model, read_summary
from fedcore.runs.integrity import Digests
from fedcore.runs.layout import MODEL, PRIVATE, REGIONS, SOURCES, has_old_layout, private_part, records_folder
from fedcore.runs.tracers import TO_KEEP_UPDATES, read_contributions
from fedcore.spec.experiment import UNWARMED_RATE, Experiment
from fedcore.spec.train import TrainSpec

UNDO_ROUNDS = 3


def files_of(experiment: Experiment, folder: Path, say: Callable[[str], object]) -> Upload | None:
    """Reads the weights and the dictionary that an Experiment names. `folder` holds the Experiment's file."""
    upload, spec = upload_for(experiment, folder, say), experiment.spec
    if spec.drift and upload:
        weights = folder / Path(spec.model.weights or "").expanduser()
        if weights.name != MODEL:
            raise InputError(f"For spec.drift, spec.model.weights must be the {MODEL} in a run's folder.")
        return upload.model_copy(update={"reference": pack(required_reference(weights.parent))})
    if (dictionary := dictionary_of(experiment, folder)) is None:
        return upload
    return (upload or Upload(weights={})).model_copy(update={"dictionary": dictionary})


def dictionary_of(experiment: Experiment, folder: Path) -> bytes | None:
    named = experiment.spec.concepts and experiment.spec.concepts.dictionary
    return checked_dictionary_file(folder / Path(named).expanduser()) if named else None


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


def sources_going_on(folder: Path, given: Sources | None) -> Sources:
    """The data of a run that goes on from the one in `folder`. Each example stays in the split that it had there."""
    if (earlier := sources_of(folder)) is None:
        advice = 'Go on at its sites, with "fedcore submit EXPERIMENT.yaml --from RUN"'
        raise InputError(f"The run in {folder} was not made here, or has lost its private folder. {advice}.")
    places = {digest: place for own in earlier.earlier_splits.values() for digest, place in own.items()}
    sources, run = given or earlier, Workspace(folder).run_id
    kept = {site: kept_state(records_folder(folder / PRIVATE, site), run) for site in sources.offered if run}
    splits = dict.fromkeys(sources.offered, places)
    return replace(sources, by_hash_alone=earlier.by_hash_alone, earlier_splits=splits, kept_states=kept)


def undo_of(folder: Path, site: str, rounds: int | None) -> tuple[Experiment, Upload]:
    """Builds the run that unlearns a site: it starts from the earlier run's model, and the site does not train."""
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

    retrains = rounds is None and _should_retrain(earlier, summary, site)
    key: list[object] = [weights_digest(model.weights), site, None if retrains else rounds or UNDO_ROUNDS]
    written, dictionary = _follow_up(folder, earlier, rounds or UNDO_ROUNDS, "undo", key)
    if retrains:
        written["spec"]["train"] = earlier.as_written()["spec"]["train"]
    else:
        written["spec"]["train"]["logitAdjustment"] = summary["train"].get("adjustedLogits", False)
    participation = written["spec"]["participation"]
    participation["exclude"] = [*participation.get("exclude", []), site]
    participation["sites"] = min(participation["sites"], len(sites) - 1)
    if "quorum" in participation:
        participation["quorum"] = min(participation["quorum"], len(sites) - 1)
    taught = [one["id"] for one in candidates_in(summary) if one["verdict"] == "found" and site in one["sites"]]
    undoing = Undoing(
        site=site,
        contributions=contributions,
        retrains=retrains,
        cues={name: _cue_named(name, summary, folder) for name in taught} or None,
        **carried_over(folder, earlier, summary),
    )
    upload = Upload(weights=model.weights, card=model.card, undoing=undoing, dictionary=dictionary)
    return Experiment.model_validate(written), upload


def _should_retrain(earlier: Experiment, summary: Json, site: str) -> bool:
    """Whether to unlearn a site by training again without it, and not by subtracting its updates.

    It does so if only the head trains, which is quick, or if the site taught a shortcut, which can survive subtraction
    as other sites have built on it. It never does so with noise, which would spend the privacy budget again, nor after
    a repair or a subtraction, whose Experiment no longer has the first training recipe.
    """
    went_on = summary.get("repair") or (summary["undo"] and not summary["undo"].get("retrained"))
    if went_on or earlier.spec.privacy.noise_multiplier:
        return False
    cues = [*summary["shortcuts"], *summary.get("reliedOn", ())]
    has_taught_one = any(site in (one.get("sites") or [one["site"]]) for one in cues)
    return has_taught_one or bool(earlier.spec.train and earlier.spec.train.freeze_backbone)


def repair_of(folder: Path, ids: list[str], rounds: int) -> tuple[Experiment, Upload]:
    """Builds the run that removes a model's reliance on some shortcuts. All sites take part."""
    earlier, model, summary = read_experiment(folder), read_model(folder), read_summary(folder)
    cues = {name: _cue_named(name, summary, folder) for name in sorted(set(ids))}
    written, dictionary = _follow_up(folder, earlier, rounds, "repair", [weights_digest(model.weights), *cues, rounds])
    train, privacy = written["spec"]["train"], earlier.spec.privacy
    train["learningRate"] = rate = _repair_rate(earlier.spec.train)
    if rounds > 1:  # the last round is kept whatever it scores, so it takes small steps
        train["overrides"] = [{"fromRound": rounds, "learningRate": rate / 3}]
    train["freezeBatchNorm"] = train.get("personalize") != "batchnorm"
    if model.card.has_one_class and not (privacy.noise_multiplier and privacy.level == "record"):
        train |= {"logitAdjustment": True, "classWeights": False}
    if earlier.spec.train is None:  # the upload has the model, and which of its outputs are the classes
        written["spec"]["model"].pop("outputs", None)
    repairing = Repairing(shortcuts=cues, **carried_over(folder, earlier, summary))
    upload = Upload(weights=model.weights, card=model.card, repairing=repairing, dictionary=dictionary)
    return Experiment.model_validate(written), upload


def _repair_rate(earlier: TrainSpec | None) -> float:
    """A repair's learning rate. It is lower than the earlier run's if the repair newly freezes BatchNorm."""
    if earlier is None:
        return UNWARMED_RATE
    return earlier.learning_rate / (1 if earlier.freeze_batch_norm or not earlier.trains_backbone else 3)


def _cue_named(name: str, summary: Json, folder: Path) -> Cue:
    found = {one["id"]: one for one in candidates_in(summary)}
    if name in found:
        regions = private_part(folder, summary) / REGIONS
        return cue_of(
            found[name], Digests(folder, summary).check(regions) if found[name]["kind"] == "region" else regions
        )
    if any(one.get("id") == name for one in summary["shortcuts"]):
        raise InputError(
            f'{name} is a concept that has not been tested. Run again with "shortcuts: {{}}", to repair it.'
        )
    advice = suggestion(name, found) if found else 'Look for some, with "shortcuts: {}".'
    raise InputError(f'The run in {folder} found no shortcut "{name}". {advice}')


def _follow_up(
    folder: Path, earlier: Experiment, rounds: int, word: str, key: list[object]
) -> tuple[Json, bytes | None]:
    """The earlier Experiment for a few more rounds, named after `key`, and any dictionary that it needs."""
    written, mark = earlier.as_written(), hashlib.sha256(repr(key).encode()).hexdigest()[:6]
    written["metadata"]["name"] = f"{earlier.metadata.name[: 54 - len(word)].rstrip('.-')}-{word}-{mark}"
    spec, dictionary = written["spec"], None
    spec["train"] = {name: value for name, value in spec.get("train", {}).items() if name != "overrides"}
    spec["train"]["rounds"] = rounds
    spec.pop("goesOnFrom", None)
    for name in earlier.spec.evaluation.retrainings:
        del spec["evaluation"][name]
    if concepts := spec.get("concepts"):
        concepts.pop("followEvery", None)
        dictionary = checked_dictionary_file(folder) if "dictionary" in concepts else None  # so that the ids stay
    return written, dictionary


def carried_over(folder: Path, earlier: Experiment, summary: Json) -> Json:
    """The earlier run's name, the privacy that it has spent, and its splits."""
    spent = {name: own["spent"] for name, own in summary["privacy"].get("bySite", {}).items()}
    splits = EarlierSplits(run=Workspace(folder).run_id, by_hash_alone=has_old_layout(summary))
    return {"run": earlier.metadata.name, "spent": spent or None, "splits": splits}
