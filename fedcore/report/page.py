"""report.html: one file that works offline and runs no script."""

import base64
import re
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from fedcore.report.charts import BLUE, ORANGE, monitor_curves, reliability_diagram, training_curves
from fedcore.report.concept_charts import clustering_curves, concept_map, tcav_by_round
from fedcore.report.concepts import with_every_field
from fedcore.report.highlights import by_effect, images_with, largest_effects, small_but_decisive
from fedcore.report.participation import Record, by_site
from fedcore.report.summary import Json

SVG = "image/svg+xml"
MOST_COLUMNS = 12


def templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("fedcore", "report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["figure"] = lambda number, style: "–" if number is None else format(number, style)
    environment.filters["bold"] = Markup("<b>{}</b>").format
    environment.filters["diverging"] = lambda share: "" if share is None else _shade(2 * share - 1)
    environment.filters["shade"] = _shade
    return environment


def render(summary: Json, folder: Path) -> str:
    summary = with_every_field(summary)
    concepts = [
        {
            **concept,
            "anchor": f"concept-{number}",
            "images": images_with(concept),
            "pictures": with_urls(concept["gallery"], folder),
        }
        for number, concept in enumerate(summary["concepts"])
    ]
    train, test, monitor = summary["train"], summary["test"], summary["monitor"] or {"rounds": [], "probes": []}
    best_round, readings = train["bestRound"] if train else 0, monitor["rounds"]
    classes = {name: [c for c in by_effect(concepts) if c["class"] == name] for name in summary["classes"]}
    clustered = summary["dictionary"]["classes"] if summary["dictionary"] else {}
    return (
        templates()
        .get_template("report.html.jinja")
        .render(
            run=summary,
            curves=train and _data_url(SVG, training_curves(train)),
            reliability=test and _data_url(SVG, reliability_diagram(test["calibration"]["bins"])),
            monitor_curves=len(readings) > 1 and _data_url(SVG, monitor_curves(readings, best_round)),
            reading=next((reading for reading in readings if reading["round"] == best_round), None),
            probes=[
                {**probe, "heatmaps": with_urls(probe["heatmaps"], folder)}
                for probe in with_urls(monitor["probes"], folder)
            ],
            records={site: Record() for site in summary["sites"]} | by_site(summary["steps"]),
            shortcuts=[
                {**shortcut, "concept": next(c for c in concepts if c["id"] == shortcut["concept"])}
                for shortcut in summary["shortcuts"]
            ],
            largest=largest_effects(concepts),
            small=small_but_decisive(concepts),
            classes=classes,
            anchors={concept["id"]: concept["anchor"] for concept in concepts},
            shown_sites=list(summary["sites"])[:MOST_COLUMNS],
            concept_map=clustered and _data_url(SVG, concept_map(clustered, concepts)),
            clustering=clustered and _data_url(SVG, clustering_curves(clustered, concepts)),
            followed=any(concept["tcavByRound"] for concept in concepts) and _data_url(SVG, tcav_by_round(classes)),
            largest_effect=max((abs(concept["effect"] or 0) for concept in concepts), default=0) or 1,
        )
    )


def with_urls(pictures: list[Json], folder: Path) -> list[Json]:
    """A folder may come from someone else, so its summary cannot pull any other file into the page."""
    return [
        {**picture, "url": _data_url("image/jpeg", path.read_bytes())}
        for picture in pictures
        if re.fullmatch(r"(galleries|heatmaps)/\d+-\d+\.jpg", picture["file"])
        and (path := folder / picture["file"]).is_file()
        and path.resolve().is_relative_to(folder.resolve())
    ]


def _shade(value: float) -> str:
    """Blue towards 1 and orange towards −1, and never too dark for the text on it."""
    return f"background: {ORANGE if value < 0 else BLUE}{round(120 * min(1, abs(value))):02x}"


def _data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
