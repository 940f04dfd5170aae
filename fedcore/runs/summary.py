"""A run's results as summary.json. docs/reference/run-folder.md describes each field."""

from typing import NamedTuple

from fedcore.analyses.attribution import section as readings
from fedcore.analyses.census import section as participation
from fedcore.analyses.census.section import without_details
from fedcore.analyses.concepts import section as concepts
from fedcore.analyses.evaluation import section as figures
from fedcore.analyses.provenance import section as provenance
from fedcore.analyses.training.history import RoundRecord
from fedcore.bus.journal import Participation
from fedcore.core.values import Json
from fedcore.data.manifest import SPLITS
from fedcore.models.tensor_files import weights_digest
from fedcore.pipeline import privacy_section
from fedcore.pipeline.results import Results

FORMAT = 1


class Local(NamedTuple):
    """What only `fedcore run` knows of its run."""

    command: str
    limit: int | None


def summarise(results: Results, local: Local | None = None, standing: Json | None = None) -> Json:
    """`standing` has the `state` of an unfinished run, and how far it has come as `soFar`."""
    refused = {site: without_details(why) for site, why in results.census.refused.items()}
    card, training, findings = results.model.card, results.training, results.findings
    evaluation = figures.of_evaluation(results.evaluation, card.classes)
    spec, traced = results.experiment.spec, results.provenance
    taught = traced.taught if traced else {}
    steps = [{"step": key, **_attendance(attendance)} for key, attendance in results.steps.items()]
    return {
        "format": FORMAT,
        "name": results.experiment.metadata.name,
        "description": (results.experiment.metadata.annotations or {}).get("description"),
        "state": "Succeeded",
        "classes": card.classes,
        "sites": {
            site: {**{split: holdings.count(split) for split in SPLITS}, "skipped": holdings.skipped}
            for site, holdings in results.census.sites.items()
        },
        "labels": None
        if spec.privacy.secure_aggregation
        else {
            site: {name: holdings.images.get("train", {}).get(name, 0) for name in card.classes}
            for site, holdings in results.census.sites.items()
        },
        "heldOut": results.census.held_out,
        "model": {
            "sha256": weights_digest(training.final if training else results.model.weights),
            "name": card.architecture,
            "imageSize": None if card.reads_texts else card.framing.size,
            "outputs": dict(zip(card.classes, card.outputs, strict=True)),
            "conceptLayer": findings.dictionary.layer if findings else None,
        },
        "train": training
        and {
            "rounds": [_round(number, record) for number, record in enumerate(training.history.rounds, 1)],
            "bestRound": training.best_round,
            "stoppedEarly": bool(spec.train and len(training.history.rounds) < spec.train.rounds),
            "test": evaluation["test"],
        },
        **evaluation,
        "baselines": [
            {
                "kind": contender.kind,
                "site": contender.site,
                "bestRound": contender.best_round,
                "test": figures.of_pooled(contender.evaluation.test, card.classes),
                "external": figures.of_pooled(contender.evaluation.external, card.classes),
                **readings.spreads(contender.reading),
            }
            for contender in results.contenders
        ],
        "monitor": results.monitored and readings.of_monitor(results.monitored, training.history if training else None),
        "concepts": concepts.of_concepts(findings, taught) if findings else [],
        "dictionary": findings and concepts.of_dictionary(findings),
        "provenance": traced and provenance.of_provenance(traced, card.classes),
        "suspects": provenance.suspects(traced, card.classes) if traced else [],
        "shortcuts": [shortcut.model_dump() for shortcut in traced.shortcuts] if traced else [],
        "undo": results.undone and provenance.of_undo(results.undone, results.evaluation.test, card.classes),
        "privacy": privacy_section.of_privacy(results),
        "analyses": {name: table.model_dump() for name, table in results.analyses.items()},
        "reproduction": _reproduction(results) | {"command": local and local.command},
        "steps": steps,
        "warnings": [
            *(
                [f"This is a trial, on at most {local.limit:,} examples of each dataset."]
                if local and local.limit
                else []
            ),
            *results.census.model_copy(update={"refused": refused}).warnings(),
            *participation.warnings(steps),
            *(readings.warnings(results.monitored) if results.monitored else []),
            *(findings.warnings if findings else []),
            *(traced.not_traced if traced else []),
        ],
        **(_standing(standing) if standing else {}),
    }


def fingerprints_of(results: Results) -> dict[str, str]:
    """Each site's digest of its data. Whoever knows all but one label could find it from this, so it is private."""
    introduced = {site: held.introduction for site, held in results.census.sites.items() if held.introduction}
    return {site: own.fingerprint for site, own in introduced.items() if own.fingerprint}


def _reproduction(results: Results) -> Json:
    introduced = {site: held.introduction for site, held in results.census.sites.items() if held.introduction}
    models = {"starting weights": results.start, "model.safetensors": weights_digest(results.model.weights)}
    models |= results.findings.dictionary.recipe.digests if results.findings else {}
    return {
        "versions": results.versions,
        "models": {name: digest for name, digest in models.items() if digest},
        "data": {},  # see fingerprints_of
        "sites": {site: own.version for site, own in introduced.items()},
    }


def _standing(standing: Json) -> Json:
    message = standing["soFar"]["message"]
    return standing | {"soFar": standing["soFar"] | {"message": message and without_details(message)}}


def _round(number: int, record: RoundRecord) -> Json:
    return {
        "round": number,
        **_attendance(record.attendance),
        "learningRate": record.settings.learning_rate,
        "localEpochs": record.settings.local_epochs,
        "loss": record.settings.loss,
        "trainLoss": record.train_loss,
        "val": record.val and record.val.as_written(),
    }


def _attendance(attendance: Participation) -> Json:
    setbacks = attendance.setbacks or {}
    if_any = {
        "staleness": attendance.staleness,
        "lost": {site: own.lost for site, own in setbacks.items() if own.lost},
        "repeats": {site: own.repeats for site, own in setbacks.items() if own.repeats},
    }
    return {
        "sites": attendance.counted,
        "missing": list(attendance.missing),
        "rejected": list(attendance.rejected),
        "reasons": {site: without_details(why) for site, why in (attendance.missing | attendance.rejected).items()},
        **{name: by_site for name, by_site in if_any.items() if by_site},
    }
