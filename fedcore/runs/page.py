"""report.html: a page that works offline and runs no script."""

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from fedcore.analyses.census.section import Record, by_site
from fedcore.analyses.concepts import charts as concept_charts
from fedcore.analyses.concepts.section import by_effect, images_with, largest_effects, small_but_decisive
from fedcore.core.text import data_url
from fedcore.core.values import Json
from fedcore.report.charts import BLUE, ORANGE
from fedcore.runs import charts
from fedcore.runs.findings import concept_anchors, findings_of
from fedcore.runs.pictures import Pictures, thin_out

MAX_COLUMNS = 12
MAX_BYTES = 14_500_000  # so that it can be mailed


def templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("fedcore.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["figure"] = lambda number, style: "–" if number is None else format(number, style)
    environment.filters["bold"] = Markup("<b>{}</b>").format
    environment.filters["diverging"] = lambda share: "" if share is None else _shade(2 * share - 1)
    environment.filters["shade"] = _shade
    return environment


def render(run: Json, pictures: Pictures, tables: dict[str, bytes], experiment: str | None) -> str:
    """`run` is a summary."""
    run = {"soFar": None} | run
    anchors, readings = concept_anchors(run), (run["monitor"] or {}).get("rounds", [])
    concepts = [
        one | {"anchor": anchors[one["id"]], "images": images_with(one), "pictures": pictures.with_urls(one["gallery"])}
        for one in run["concepts"]
    ]
    by_id, best_round = {one["id"]: one for one in concepts}, run["train"]["bestRound"] if run["train"] else 0
    classes = {name: [one for one in by_effect(concepts) if one["class"] == name] for name in run["classes"]}
    probes = pictures.with_urls((run["monitor"] or {}).get("probes", []))
    parts = {
        "run": run,
        "experiment": experiment,
        "picture_files": pictures,
        "findings": findings_of(run),
        "charts": _charts(run, classes, best_round),
        "downloads": {name: data_url("text/csv", content) for name, content in tables.items()},
        "reading": next((reading for reading in readings if reading["round"] == best_round), None),
        "probes": [probe | {"heatmaps": pictures.with_urls(probe["heatmaps"])} for probe in probes],
        "records": {site: Record() for site in run["sites"]} | by_site(run["steps"]),
        "shortcuts": [shortcut | {"concept": by_id[shortcut["concept"]]} for shortcut in run["shortcuts"]],
        "largest": largest_effects(concepts),
        "small": small_but_decisive(concepts),
        "classes": classes,
        "anchors": anchors,
        "by_id": by_id,
        "shown_sites": [] if run["labels"] is None else list(run["sites"])[:MAX_COLUMNS],
        "largest_effect": max((abs(concept["effect"] or 0) for concept in concepts), default=0) or 1,
    }
    template = templates().get_template("report.html.jinja")
    page = template.render(parts, is_thinned=False)
    if not pictures.embed or (excess := len(page.encode()) - MAX_BYTES) <= 0:
        return page
    thin_out([concept["pictures"] for concept in by_effect(concepts)], excess + 1000)
    return template.render(parts, is_thinned=True)


def _charts(run: Json, classes: dict[str, list[Json]], best_round: int) -> Json:
    train, test, readings = run["train"], run["test"], (run["monitor"] or {}).get("rounds", [])
    clustered, is_followed = (run["dictionary"] or {}).get("classes"), any(c["tcavByRound"] for c in run["concepts"])
    return {
        "training": train and list(charts.training_curves(train)),
        "timeline": train and [charts.timeline(train["rounds"])],
        "reliability": test and charts.reliability_diagram(test["calibration"]["bins"]),
        "monitor": len(readings) > 1 and list(charts.monitor_curves(readings, best_round)),
        "maps": clustered and list(concept_charts.concept_maps(clustered, run["concepts"])),
        "clustering": clustered and list(concept_charts.clustering_curves(clustered, run["concepts"])),
        "followed": is_followed and list(concept_charts.tcav_by_round(classes)),
    }


def _shade(value: float) -> str:
    """Blue towards 1 and orange towards −1, and never too dark for the text on it."""
    return f"background: {ORANGE if value < 0 else BLUE}{round(120 * min(1, abs(value))):02x}"
