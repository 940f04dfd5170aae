"""A run's results as summary.json. docs/run-folder.md describes each field."""

from typing import Any

from fedcore.bus.journal import Attendance
from fedcore.concepts.findings import Concept
from fedcore.data.manifest import SPLITS
from fedcore.pipeline import Results
from fedcore.report import participation
from fedcore.training.metrics import Metrics
from fedcore.training.workflow import RoundRecord

FORMAT = 1
Json = dict[str, Any]


def summarise(results: Results) -> Json:
    card, history, findings = results.model.card, results.history, results.findings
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
        "model": {
            "sha256": results.last_digest,
            "name": card.architecture,
            "imageSize": card.framing.size,
            "outputs": dict(zip(card.classes, card.outputs, strict=True)),
            "conceptLayer": findings.dictionary.layer if findings else None,
        },
        "train": history
        and {
            "rounds": [_round(number, record) for number, record in enumerate(history.rounds, 1)],
            "bestRound": results.best_round,
            "test": _metrics(results.test),
        },
        "test": _metrics(results.test),
        "monitor": None,
        "concepts": [_concept(n, concept) for n, concept in enumerate(findings.concepts if findings else [])],
        "shortcuts": [],
        "privacy": {"secureAggregation": False, "epsilon": None, "delta": None},
        "steps": steps,
        "warnings": results.census.warnings() + participation.warnings(steps) + (findings.warnings if findings else []),
    }


def picture_file(concept: int, rank: int) -> str:
    """By number, as a class's name is its owner's text and need not make a safe path."""
    return f"galleries/{concept}-{rank}.jpg"


def _round(number: int, record: RoundRecord) -> Json:
    return {
        "round": number,
        **_attendance(record.attendance),
        "trainLoss": record.train_loss,
        "val": _metrics(record.val),
    }


def _attendance(attendance: Attendance) -> Json:
    return {
        "sites": attendance.counted,
        "missing": list(attendance.missing),
        "rejected": list(attendance.rejected),
        "reasons": attendance.missing | attendance.rejected,
        **({"staleness": attendance.staleness} if attendance.staleness else {}),
    }


def _metrics(metrics: Metrics | None) -> Json | None:
    if metrics is None:
        return None
    return {
        "accuracy": metrics.accuracy,
        "macroF1": metrics.macro_f1,
        "weightedF1": metrics.weighted_f1,
        "loss": metrics.loss,
    }


def _concept(number: int, concept: Concept) -> Json:
    return {
        "id": concept.id,
        "class": concept.label,
        "name": None,
        "support": concept.support,
        "effect": concept.effect,
        "area": concept.area,
        "tcav": {
            "score": concept.score,
            "sensitivity": concept.sensitivity,
            "p": None,
            "significant": None,
            "bySite": concept.score_by_site,
        },
        "taughtBy": [],
        "gallery": [
            {"site": site, "file": picture_file(number, rank)} for rank, (site, _) in enumerate(concept.gallery)
        ],
    }
