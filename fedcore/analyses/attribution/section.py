"""Saliency maps and their faithfulness, and the comparison with baselines, in summary.json and in the report."""

import math
from collections.abc import Iterator

from fedcore.analyses.attribution.faithfulness import RoundFaithfulness, correlation_with, worst_divergence
from fedcore.analyses.attribution.tasks import Strip
from fedcore.analyses.attribution.workflow import MonitorResult
from fedcore.analyses.evaluation.section import metric_columns
from fedcore.analyses.training.history import History
from fedcore.analyses.training.section import best_round
from fedcore.core.values import Json
from fedcore.report.charts import BLUE, COLOURS, GREY, Svg, as_svg, legend, line, mark_round, panel
from fedcore.report.figures import leading_figures
from fedcore.report.section import HEATMAPS, PRIVATE, Finding, PictureSource, ReportSection, Rows, rows_from
from fedcore.spec.experiment import MonitorSpec

CURVES = {"faithfulness": "Faithfulness (higher is better)", "deletionAuc": "Deletion AUC (lower is better)"}
CURVES_BY_SITE = {"faithfulness": "Faithfulness at each site", "drift": "Drift of each site's heatmaps"}


def of_monitor(monitored: MonitorResult, history: History | None, spec: MonitorSpec | None) -> Json:
    rounds = history.rounds if history else []
    scores = {
        number: record.val.macro_f1
        for number, record in enumerate(rounds, 1)
        if record.val and record.val.macro_f1 is not None
    }
    return {
        **({"method": spec.method} if spec and spec.method else {}),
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


def spreads(reading: RoundFaithfulness | None) -> Json:
    return {
        "deletionAuc": reading and reading.area._asdict(),
        "faithfulness": reading and reading.faithfulness._asdict(),
    }


def warnings(monitored: MonitorResult) -> list[str]:
    if not monitored.readings:
        return ["The monitor had nothing to look at: no image fell into the validation split."]
    return [found.message] if (found := worst_divergence(monitored.readings)) else []


def heatmap_files(monitored: MonitorResult) -> Iterator[tuple[str, bytes]]:
    for number, (_, strip) in enumerate(_strips(monitored)):
        for place, jpeg in enumerate([strip.image, *(jpeg for _, _, jpeg in strip.heatmaps)]):
            yield _file(number, place), jpeg


def _round(reading: RoundFaithfulness) -> Json:
    by_site = {
        site: {"deletionAuc": own.area, "faithfulness": own.faithfulness, "drift": own.drift}
        for site, own in (reading.sites or {}).items()
    }
    return {"round": reading.round, "images": reading.images, **spreads(reading), "bySite": by_site or None}


def _strips(monitored: MonitorResult) -> list[tuple[str, Strip]]:
    return [(site, strip) for site, strips in monitored.strips.items() for strip in strips]


def _file(strip: int, place: int) -> str:
    return f"{PRIVATE}/{HEATMAPS}/{strip}-{place}.jpg"


def best_reading(run: Json) -> Json | None:
    """The deletion AUC and faithfulness of the model that the run kept."""
    return next((reading for reading in _readings(run) if reading["round"] == best_round(run)), None)


def _readings(run: Json) -> list[Json]:
    return (run["monitor"] or {}).get("rounds", [])


def _findings(run: Json) -> Iterator[Finding]:
    if not (reading := best_reading(run)):
        return
    if reading["faithfulness"]["mean"] > 2 * reading["faithfulness"]["std"] / math.sqrt(reading["images"]):
        sentence = "The heatmaps show where the model looks: hiding their hot parts sways it more than hiding others."
    else:
        sentence = "Do not lean on the heatmaps: hiding their hot parts is not clearly worse than hiding any others."
    yield Finding(sentence, "monitor")


def _tables(run: Json) -> Iterator[tuple[str, Rows]]:
    means = (one | {key: one[key]["mean"] for key in ("deletionAuc", "faithfulness")} for one in _readings(run))
    yield "monitor", rows_from(["round", "images", "deletionAuc", "faithfulness"], means)


def _curves(rounds: list[Json], best: int) -> Iterator[Svg]:
    for key, title in CURVES.items():
        line(axes := panel(title), ((reading["round"], reading[key]["mean"]) for reading in rounds))
        low, high = ([reading[key]["mean"] + side * reading[key]["std"] for reading in rounds] for side in (-1, 1))
        axes.fill_between([reading["round"] for reading in rounds], low, high, color=BLUE, alpha=0.15, linewidth=0)
        if key == "faithfulness":
            axes.axhline(0, color=GREY, linewidth=0.8)
        else:
            axes.set_ylim(0, 1)
        mark_round(axes, best)
        yield as_svg(axes)
    sites = sorted({site for reading in rounds for site in reading["bySite"] or ()})[:100]
    for key, title in CURVES_BY_SITE.items() if sites else ():
        axes, is_legible = panel(title), len(sites) <= len(COLOURS)
        for index, site in enumerate(sites):
            points = ((one["round"], one["bySite"][site][key]) for one in rounds if site in one["bySite"])
            line(axes, points, index if is_legible else None)
        if is_legible:
            legend(axes, sites)
        axes.axhline(0, color=GREY, linewidth=0.8)
        mark_round(axes, best)
        yield as_svg(axes)


def _variables(run: Json, pictures: PictureSource) -> Json:
    probes = pictures.with_urls((run["monitor"] or {}).get("probes", []))
    return {
        "reading": best_reading(run),
        "probes": [probe | {"heatmaps": pictures.with_urls(probe["heatmaps"])} for probe in probes],
    }


def _baseline_findings(run: Json) -> Iterator[Finding]:
    main, scores = leading_figures(run)[0], dict[str, list[float]]()
    for one in run["baselines"]:
        if (score := (one["test"] or {}).get(main.key)) is not None:
            scores.setdefault(one["kind"], []).append(score)

    def gets(score: float) -> str:
        return (
            f"gets {score:.1%} right" if main.key == "accuracy" else f"gets a test {main.name} of {score:{main.style}}"
        )

    if alone := scores.get("alone"):
        yield Finding(f"A site that trains alone {gets(sum(alone) / len(alone))} on average.", "baselines")
    for score in scores.get("centralised", []):
        yield Finding(f"Training on all the data in one place {gets(score)}.", "baselines")


def _baseline_tables(run: Json) -> Iterator[tuple[str, Rows]]:
    flat = (one | (one["test"] or {}) for one in run["baselines"])
    yield "baselines", rows_from(["kind", "site", "bestRound", *metric_columns(run)], flat)


SECTION = ReportSection(
    "analyses/attribution/section.html.jinja",
    position=70,
    findings_position=70,
    findings=_findings,
    tables=_tables,
    charts=lambda run: {"monitor": len(_readings(run)) > 1 and list(_curves(_readings(run), best_round(run)))},
    variables=_variables,
    links=lambda run: {"monitor": "Where it looks"} if _readings(run) else {},
)
BASELINES = ReportSection(
    "analyses/attribution/baselines.html.jinja",
    position=40,
    findings_position=50,
    findings=_baseline_findings,
    tables=_baseline_tables,
)
