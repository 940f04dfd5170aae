"""report.html: one file that works offline and runs no script."""

import base64
import re
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedcore.report.charts import training_curves
from fedcore.report.highlights import by_effect, images_with, largest_effects, small_but_decisive
from fedcore.report.participation import Record, by_site
from fedcore.report.summary import Json


def render(summary: Json, folder: Path) -> str:
    environment = Environment(
        loader=PackageLoader("fedcore", "report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["figure"] = lambda number, style: "–" if number is None else format(number, style)
    concepts = [
        {
            **concept,
            "anchor": f"concept-{number}",
            "images": images_with(concept),
            "pictures": _pictures(concept, folder),
        }
        for number, concept in enumerate(summary["concepts"])
    ]
    steps = summary.get("steps", [])
    tested_at = next((step["sites"] for step in steps if step["step"] == "test"), summary["sites"])
    return environment.get_template("report.html.jinja").render(
        run=summary,
        curves=summary["train"] and _data_url("image/svg+xml", training_curves(summary["train"])),
        records={site: Record() for site in summary["sites"]} | by_site(steps),
        tested=sum(counts["test"] for site, counts in summary["sites"].items() if site in tested_at),
        largest=largest_effects(concepts),
        small=small_but_decisive(concepts),
        classes={name: [c for c in by_effect(concepts) if c["class"] == name] for name in summary["classes"]},
        largest_effect=max((abs(concept["effect"] or 0) for concept in concepts), default=0) or 1,
    )


def _pictures(concept: Json, folder: Path) -> list[Json]:
    """A folder may come from someone else, so its summary cannot pull any other file into the page."""
    return [
        {"site": picture["site"], "url": _data_url("image/jpeg", path.read_bytes())}
        for picture in concept["gallery"]
        if re.fullmatch(r"galleries/\d+-\d+\.jpg", picture["file"])
        and (path := folder / picture["file"]).is_file()
        and path.resolve().is_relative_to(folder.resolve())
    ]


def _data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
