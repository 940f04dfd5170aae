"""The monitor's part of summary.json, and its pictures' files."""

from collections.abc import Iterator
from typing import Any

from fedcore.analyses.attribution.faithfulness import Reading, correlation_with, worst_divergence
from fedcore.analyses.attribution.tasks import Strip
from fedcore.analyses.attribution.workflow import Monitored
from fedcore.analyses.training.history import History
from fedcore.runs.layout import HEATMAPS, PRIVATE


def of_monitor(monitored: Monitored, history: History | None) -> dict[str, Any]:
    scores = {
        number: record.val.macro_f1 for number, record in enumerate(history.rounds if history else [], 1) if record.val
    }
    return {
        "layer": monitored.layer,
        "rounds": [_round(reading) for reading in monitored.readings],
        "correlationWithF1": correlation_with(monitored.readings, scores),
        "probes": [
            {
                "site": site,
                "class": strip.label,
                "file": _file(number, 0),
                "heatmaps": [
                    {"round": shown, "label": label, "file": _file(number, place)}
                    for place, (shown, label, _) in enumerate(strip.heatmaps, 1)
                ],
            }
            for number, (site, strip) in enumerate(_strips(monitored))
        ],
    }


def spreads(reading: Reading | None) -> dict[str, Any]:
    return {
        "deletionAuc": reading and reading.area._asdict(),
        "faithfulness": reading and reading.faithfulness._asdict(),
    }


def warnings(monitored: Monitored) -> list[str]:
    if not monitored.readings:
        return ["The monitor had nothing to look at: no image fell into the validation split."]
    return [found.message] if (found := worst_divergence(monitored.readings)) else []


def heatmap_files(monitored: Monitored) -> Iterator[tuple[str, bytes]]:
    for number, (_, strip) in enumerate(_strips(monitored)):
        for place, jpeg in enumerate([strip.image, *(jpeg for _, _, jpeg in strip.heatmaps)]):
            yield _file(number, place), jpeg


def _round(reading: Reading) -> dict[str, Any]:
    by_site = {
        site: {"deletionAuc": own.area, "faithfulness": own.faithfulness, "drift": own.drift}
        for site, own in (reading.sites or {}).items()
    }
    return {"round": reading.round, "images": reading.images, **spreads(reading), "bySite": by_site or None}


def _strips(monitored: Monitored) -> list[tuple[str, Strip]]:
    return [(site, strip) for site, strips in monitored.strips.items() for strip in strips]


def _file(strip: int, place: int) -> str:
    return f"{PRIVATE}/{HEATMAPS}/{strip}-{place}.jpg"
