"""The test metrics in the report: its tables and charts."""

from collections.abc import Iterator

from fedcore.analyses.evaluation.findings import findings
from fedcore.analyses.evaluation.groups import figures_of
from fedcore.analyses.evaluation.summary import BY_CLASS, PARTS
from fedcore.core.values import Json
from fedcore.problems.segmentation import FIGURES as OF_MASKS
from fedcore.report.charts import BLUE, COLOURS, DASHES, GREY, Svg, as_svg, legend, panel
from fedcore.report.figures import task_of
from fedcore.report.section import ReportSection, Rows, rows_from

METRICS = ["images", "accuracy", "macroF1", "weightedF1", "sensitivity", "specificity", "auroc"]  # as CSV columns
ERRORS = {"ordinal": ["kappa", "mae"], "regression": ["mae", "rmse", "bias", "r2"], "segmentation": list(OF_MASKS)}
MORE_METRICS = ["ppv", "npv", "averagePrecision"]
CURVES = {
    "roc": ("ROC curve", "1 − specificity", "sensitivity"),
    "precisionRecall": ("Precision-recall curve", "sensitivity (recall)", "PPV (precision)"),
}


def metric_columns(run: Json) -> list[str]:
    task = task_of(run)
    return [*(["images"] if task in ("regression", "segmentation") else METRICS), *ERRORS.get(task, ())]


def _tables(run: Json) -> Iterator[tuple[str, Rows]]:
    parts = {part: run[part] for part in PARTS if run[part]}
    known = {name for pooled in parts.values() for name in pooled}  # an older run has fewer
    more, patients = ([name for name in names if name in known] for names in (MORE_METRICS, ["patients"]))
    by_site = (
        own | {"part": part, "site": site}
        for part, pooled in parts.items()
        for site, own in [(None, pooled), *(pooled["bySite"] or {}).items()]
    )
    yield "performance", rows_from(["part", "site", *metric_columns(run), *more, *patients], by_site)
    by_class = (
        own | {"part": part, "class": name}
        for part, pooled in parts.items()
        for name, own in pooled.get("byClass", {}).items()
    )
    first = [name for name in BY_CLASS if name in METRICS]
    yield "classes", rows_from(["part", "class", "images", *first, *more], by_class)
    by_structure = (
        own | {"part": part, "structure": name}
        for part, pooled in parts.items()
        for name, own in pooled.get("byStructure", {}).items()
    )
    yield "structures", rows_from(["part", "structure", "images", *OF_MASKS], by_structure)
    yield (
        "confusion",
        _confusion(run["test"], run["classes"]) if run["test"] and task_of(run) in ("multiclass", "ordinal") else [],
    )
    by_group = (
        own | {"part": part, "column": column, "group": group}
        for part, pooled in parts.items()
        for column, groups in (pooled.get("byGroup") or {}).items()
        for group, own in groups.items()
    )
    yield "groups", rows_from(["part", "column", "group", "images", "patients", *figures_of(task_of(run))], by_group)


def _confusion(test: Json, classes: list[str]) -> Rows:
    if test["confusion"] is None:
        cells = ([classes[true], classes[predicted], count] for true, predicted, count in test["confusionCells"])
        return [["class", "predicted", "count"], *cells]
    return [["class", *classes], *([name, *row] for name, row in zip(classes, test["confusion"], strict=True))]


def _reliability_diagram(bins: list[Json], task: str) -> Svg:
    axes, most = panel("", None, (3.6, 3.4)), max(row["images"] for row in bins)
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.8)
    sizes = [6 + 200 * row["images"] / most for row in bins]
    axes.scatter([row["confidence"] for row in bins], [row["accuracy"] for row in bins], sizes, BLUE, clip_on=False)
    x_name, y_name = (
        ("probability", "share with the label") if task == "multilabel" else ("confidence", "share that is right")
    )
    axes.set(xlabel=x_name, ylabel=y_name, xlim=(0, 1.03), ylim=(0, 1.03))
    return as_svg(axes, f"The {y_name} against the model's {x_name}")


def _true_against_predicted(grid: Json, name: str) -> Svg:
    """A dot for each cell of the grid that has examples. Those of the open outer cells lie just beyond the edges."""
    axes, edges, most = panel("", None, (4.2, 4.0)), grid["edges"], max(map(max, grid["counts"]))
    places = [edges[0] + (edges[1] - edges[0]) * (cell - 0.5) for cell in range(len(edges) + 1)]
    cells = [
        (places[row], places[column], 6 + 300 * count / most)
        for row, counts in enumerate(grid["counts"])
        for column, count in enumerate(counts)
        if count
    ]
    ends = [pick(place for cell in cells for place in cell[:2]) for pick in (min, max)]
    axes.plot(ends, ends, color=GREY, linewidth=0.8)
    true, predicted, sizes = zip(*cells, strict=True)
    axes.scatter(true, predicted, sizes, BLUE, clip_on=False)
    axes.set_xlabel(f"true {name[:40]}", parse_math=False)
    axes.set_ylabel(f"predicted {name[:40]}", parse_math=False)
    return as_svg(axes, "The predicted values against the true ones")


def _curves(test: Json) -> Iterator[Svg]:
    """The positive class's curves, or else each class's against the rest. A dot marks the model's own decisions."""
    curves = {name: own for name, own in test.get("curves", {}).items() if test["positive"] in (None, name)}
    for kind, (title, x_name, y_name) in CURVES.items() if 0 < len(curves) <= len(COLOURS) else ():
        axes, is_roc = panel(title, None, (4.2, 3.8)), kind == "roc"
        for index, own in enumerate(curves.values()):
            points = own[kind] if is_roc else [[0, own[kind][0][1]], *own[kind]]
            style = {"color": COLOURS[index], "linestyle": DASHES[index % len(DASHES)], "clip_on": False}
            axes.plot(*zip(*points, strict=True), drawstyle="default" if is_roc else "steps-pre", **style)  # type: ignore[arg-type]
        for colour, own in zip(COLOURS, (test["byClass"][name] for name in curves), strict=False):
            x, y = (1 - own["specificity"], own["sensitivity"]) if is_roc else (own["sensitivity"], own["ppv"])
            axes.plot([x], [y], "o", color=colour, clip_on=False)
        if is_roc:
            axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.8)
        axes.set(xlabel=x_name, ylabel=y_name, xlim=(0, 1), ylim=(0, 1))
        legend(axes, list(curves))
        yield as_svg(axes)


def _charts(run: Json) -> Json:
    if not (test := run["test"]) or task_of(run) == "segmentation":
        return {}
    if task_of(run) == "regression":
        return {"values": _true_against_predicted(test["grid"], run["classes"][0])}
    return {
        "reliability": _reliability_diagram(test["calibration"]["bins"], task_of(run)),
        "curves": list(_curves(test)),
    }


def _has_groups(run: Json) -> bool:
    return any((run[part] or {}).get("byGroup") for part in PARTS)


HEADLINE = ReportSection(
    "analyses/evaluation/headline.html.jinja", position=10, links=lambda run: {"performance": "Performance"}
)
SECTION = ReportSection(
    "analyses/evaluation/section.html.jinja",
    position=30,
    findings_position=20,
    findings=findings,
    tables=_tables,
    charts=_charts,
)
GROUPS = ReportSection(
    "analyses/evaluation/groups.html.jinja",
    position=31,
    links=lambda run: {"groups": "Groups"} if _has_groups(run) else {},
)
