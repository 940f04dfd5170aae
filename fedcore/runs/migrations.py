"""Run folders of fedcore 0.1.0. They list no digests of files, so each file is checked against the summary instead."""

import math
from pathlib import Path

import numpy as np
from pydantic.alias_generators import to_snake

from fedcore.analyses.concepts.dictionary import Dictionary
from fedcore.analyses.training.history import History, RoundRecord, Settings
from fedcore.analyses.training.resumption import Resumable, Stored
from fedcore.bus.journal import Participation
from fedcore.core.errors import DamagedFileError, InputError
from fedcore.core.files import sync
from fedcore.core.values import Json
from fedcore.models.classifier import Classifier
from fedcore.models.contributions import Contributions
from fedcore.models.tensor_files import weights_digest
from fedcore.problems.tallies import ValidationMetrics
from fedcore.runs import layout
from fedcore.runs.integrity import OF_ANOTHER_RUN
from fedcore.spec.experiment import Spec

# The fields that commands read. `[shape]` is a list, `{"*": shape}` a mapping, and `(shape,)` may be null.
NUMBER = int | float
SCORES = {"accuracy": NUMBER, "macroF1": NUMBER}
INTERVALS = {"intervals": {"*": [NUMBER]}}
FIGURES = {**SCORES, **INTERVALS, "images": int, "confusion": [[int]], "bySite": ({"*": SCORES | INTERVALS},)}
TESTED = (
    FIGURES
    | {"intervals": {"accuracy": [NUMBER]}, "byClass": {"*": INTERVALS | {"images": int, "sensitivity": (NUMBER,)}}},
)
SPREAD = {"mean": NUMBER, "std": NUMBER}
CONCEPT = {"id": str, "class": str, "name": (str,), "namedAt": dict, "source": str, "support": (dict,), "images": int}
CONCEPT_FIGURES = {"effect": (NUMBER,), "area": (NUMBER,), "tcav": {"score": (NUMBER,)}, "gallery": [{"file": str}]}
CONCEPT_DOUBTS = {"flags": [str], "effectInterval": ([NUMBER],)}
CHANGE = {"status": str, "before": (str,), "after": (str,)}
COMPLETENESS = {"accuracy": NUMBER, "modelAccuracy": NUMBER, "images": int}
NOISE = {"delta": NUMBER, "level": str, "outsideBudget": [{"kind": str}], "bySite": {"*": {"spent": list}}}
SHAPE = {
    "name": str,
    "state": str,
    "classes": [str],
    "sites": dict,
    "labels": (dict,),
    "model": {"sha256": str, "imageSize": (int,)},
    "train": ({"bestRound": int, "rounds": [{"val": (SCORES,)}]},),
    "test": TESTED,
    "personalised": TESTED,
    "external": TESTED,
    "baselines": [{"kind": str, "site": (str,), "test": (SCORES,)}],
    "monitor": ({"rounds": [{"round": int, "images": int, "deletionAuc": SPREAD, "faithfulness": SPREAD}]},),
    "concepts": [CONCEPT | CONCEPT_FIGURES | CONCEPT_DOUBTS],
    "dictionary": ({"version": int, "changes": ([CHANGE],), "completeness": (COMPLETENESS,)},),
    "provenance": ({"rounds": [int], "keptAt": ({"run": str, "sites": [str]},)},),
    "suspects": [{"site": str, "class": str, "takenFor": str}],
    "shortcuts": [{"site": str, "concept": str}],
    "undo": ({"site": str, "before": (SCORES,), "subtracted": (SCORES,), "after": (SCORES,)},),
    "privacy": {"secureAggregation": bool, "epsilon": (NUMBER,)},
    "analyses": {"*": {"findings": [str]}},
    "reproduction": {"models": {layout.MODEL: str}},
    "steps": [{"step": str, "sites": list, "missing": list, "rejected": list, "reasons": dict}],
    "warnings": [str],
}
MOVED = (layout.GALLERIES, layout.HEATMAPS, layout.PROVENANCE, layout.PERSONAL, layout.SITES, layout.LOGS)


def check_summary(summary: Json, path: Path) -> None:
    field = _first_misfit(summary, SHAPE, "")
    if not field and summary["privacy"]["epsilon"] is not None:
        field = _first_misfit(summary["privacy"], NOISE, ".privacy")
    if field:
        raise DamagedFileError(path, f"its field {field[1:]} is missing or of the wrong type")


def check_model(model: Classifier, summary: Json, path: Path) -> None:
    is_same = weights_digest(model.weights) == summary["reproduction"]["models"][layout.MODEL]
    if not is_same or model.card.classes != summary["classes"]:
        raise DamagedFileError(path, OF_ANOTHER_RUN)


def check_dictionary(found: Dictionary, summary: Json, path: Path) -> None:
    scores = {one["id"]: one["tcav"]["score"] for one in summary["concepts"] if one["source"] == "found"}
    if {concept: found.scores.get(concept) for concept in found.ids} != scores:
        raise DamagedFileError(path, OF_ANOTHER_RUN)


def check_whole_run(found: Contributions, model: Classifier, summary: Json, spec: Spec, path: Path) -> None:
    """Checks the summed updates: the sites must be the run's, and under plain averaging add up to the model."""
    change = found.layout.vector(model.weights) - found.weights
    rest = np.linalg.norm(change - found.by_site.sum(axis=0))
    is_additive = spec.train and spec.train.strategy in ("fedavg", "fedprox") and not spec.privacy.noise_multiplier
    adds_up = not (found.sites and is_additive) or rest <= 1e-3 * np.linalg.norm(change) + 1e-4
    if not (math.isfinite(rest) and adds_up and (summary["undo"] or set(found.sites) <= set(summary["sites"]))):
        raise DamagedFileError(path, OF_ANOTHER_RUN)


def check_round(found: Contributions, number: int, summary: Json, path: Path) -> None:
    """Checks a round's updates. The best round must match model.safetensors, and the last final.safetensors."""
    models = {len(summary["train"]["rounds"]): layout.FINAL, summary["train"]["bestRound"]: layout.MODEL}
    fits = set(found.sites) <= set(summary["sites"])
    if number in models and (file := path.parent.parent / models[number]).exists():
        weights = Classifier.load(file).weights
        if models[number] == layout.FINAL and weights_digest(weights) != summary["model"]["sha256"]:
            raise DamagedFileError(file, OF_ANOTHER_RUN)
        fits = fits and np.array_equal(found.weights, found.layout.vector(weights))
    if not fits:
        raise DamagedFileError(path, OF_ANOTHER_RUN)


def unfinished(folder: Path) -> InputError:
    """The error for a stopped `fedcore run`, whose journal only the version that began it can replay."""
    return InputError(
        f"The run in {folder} was begun by fedcore 0.1.0, and has not finished. Nothing in it has been changed. Give "
        "the same command to fedcore 0.1.0 (fedcore-xai==0.1.0) to finish it, and this version then opens it. "
        "Or start afresh, with another --out."
    )


def move_private_files(folder: Path) -> None:
    """Moves an old folder's private files under `private/`. Call it before writing new results there."""
    private = layout.make_private_folder(folder)
    for name in (*MOVED, layout.SOURCES):
        if (folder / name).exists() and not (private / name).exists():
            (folder / name).rename(private / name)
    sync(private)
    sync(folder)


def _first_misfit(value: object, shape: object, place: str) -> str | None:
    """The path of the first field that does not have its shape, or None if all do."""
    if isinstance(shape, tuple):
        return None if value is None else _first_misfit(value, shape[0], place)
    if isinstance(shape, list) and isinstance(value, list):
        parts = [(item, shape[0], f"{place}[{index}]") for index, item in enumerate(value)]
    elif isinstance(shape, dict) and isinstance(value, dict):
        fields = dict.fromkeys(value, shape["*"]) if "*" in shape else shape
        parts = [(value.get(key, ...), inner, f"{place}.{key}") for key, inner in fields.items()]
    else:
        return None if not isinstance(shape, list | dict) and isinstance(value, shape) else place  # type: ignore[arg-type]
    return next(filter(None, (_first_misfit(*part) for part in parts)), None)


def training_state(folder: Path, summary: Json, spec: Spec, is_traced: bool) -> Stored:
    """The training state for `run --from`, rebuilt from the summary, since fedcore 0.1.0 stored none.

    A server's optimiser starts afresh. The contributions end at the best round, so a traced run goes on from there.
    """
    train = summary["train"]
    if (spec.train and spec.train.personalize != "none") or (is_traced and (summary["provenance"] or {}).get("keptAt")):
        raise InputError(
            f"The sites kept no state of the run in {folder}, and this one would need it. Start a new run."
        )
    records = [
        RoundRecord(
            attendance=Participation(
                counted=one["sites"],
                missing=dict.fromkeys(one["missing"], ""),
                rejected=dict.fromkeys(one["rejected"], ""),
            ),
            settings=Settings(learning_rate=one["learningRate"], local_epochs=one["localEpochs"], loss=one["loss"]),
            train_loss=one["trainLoss"],
            val=one["val"]
            and ValidationMetrics(**{to_snake(key).replace("_1", "1"): value for key, value in one["val"].items()}),
            validators=0,
        )
        for one in train["rounds"][: train["bestRound"] if is_traced else None]
    ]
    return Stored(history=History(rounds=records), state=Resumable())
