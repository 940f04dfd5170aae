"""The test metrics in summary.json and in the report."""

from collections.abc import Iterator
from statistics import fmean

from pydantic.alias_generators import to_camel

from fedcore.analyses.evaluation.intervals import Estimate, Metrics
from fedcore.analyses.evaluation.workflow import Evaluation, EvaluationResult
from fedcore.core.values import Json
from fedcore.report.charts import BLUE, GREY, Svg, as_svg, panel
from fedcore.report.section import Finding, ReportSection, Rows, rows_from

BY_CLASS = ("sensitivity", "specificity", "auroc")
METRICS = ["images", "accuracy", "macroF1", "weightedF1", "sensitivity", "specificity", "auroc"]  # as CSV columns
NOTABLE = 0.05  # a gap in accuracy. It must also lie outside the 95% intervals.
FEW_CLASSES = 30  # which always get whole confusion matrices
MAX_CELLS = 250_000  # in one matrix, or in all the sites' together. Beyond that, only what has examples is written.


def of_evaluation(evaluation: Evaluation, classes: list[str]) -> Json:
    return {name: result and _with_sites(result, classes) for name, result in evaluation}


def of_pooled(metrics: Metrics | None, classes: list[str]) -> Json | None:
    return _of_metrics(metrics, classes) if metrics else None


def confusion_cells(metrics: Json) -> list[list[int]]:
    """The true class, the predicted class and the count of each cell that is not empty, from either written form."""
    if metrics["confusion"] is None:
        return metrics["confusionCells"]
    return [[true, column, n] for true, row in enumerate(metrics["confusion"]) for column, n in enumerate(row) if n]


def _with_sites(result: EvaluationResult, classes: list[str]) -> Json:
    sites = result.by_site or {}
    by_site = {site: _of_metrics(metrics, classes, len(sites)) for site, metrics in sites.items()}
    return {**_of_metrics(result, classes), "bySite": by_site or None}


def _of_metrics(metrics: Metrics, classes: list[str], matrices: int = 1) -> Json:
    """`matrices` is how many such sets of metrics are written side by side."""
    is_whole = len(classes) <= FEW_CLASSES or matrices * len(classes) ** 2 <= MAX_CELLS
    cells = {} if is_whole else {"confusionCells": [list(cell) for cell in metrics.cells]}
    estimates = {name: [getattr(of_class, name) for of_class in metrics.classes] for name in BY_CLASS}
    return {
        **metrics.as_written(),
        **{name: _macro(estimates[name]) for name in BY_CLASS},
        "images": metrics.images,
        "intervals": {to_camel(name): list(interval) for name, interval in metrics.intervals.items()},
        "byClass": {
            label: {
                "images": of_class.images,
                **{name: estimates[name][index] and estimates[name][index].value for name in BY_CLASS},
                "intervals": {name: list(found[1:]) for name in BY_CLASS if (found := estimates[name][index])},
            }
            for index, (label, of_class) in enumerate(zip(classes, metrics.classes, strict=True))
            if is_whole or matrices == 1 or of_class.images
        },
        "confusion": metrics.confusion if is_whole else None,
        **cells,
        "calibration": {
            "ece": metrics.calibration_error,
            "brier": metrics.brier,
            "bins": [dict(zip(("images", "accuracy", "confidence"), row, strict=True)) for row in metrics.reliability],
        },
    }


def _macro(estimates: list[Estimate | None]) -> float | None:
    return fmean(estimate.value for estimate in estimates if estimate) if any(estimates) else None


def _accuracy(run: Json) -> Iterator[Finding]:
    examples = "images" if run["model"]["imageSize"] else "texts"
    if test := run["test"]:
        low, high = test["intervals"]["accuracy"]
        right = f"The model gets {test['accuracy']:.1%} of {test['images']:,} test {examples} right"
        if low <= (commonest := max(own["images"] for own in test["byClass"].values()) / test["images"]):
            guess = f"That is not clearly better than always naming the most common class, which gets {commonest:.1%}."
            yield Finding(f"{right}. {guess}", "test", True)
        else:
            yield Finding(f"{right} (95% interval: {low:.1%} to {high:.1%}).", "test")


def _gaps(run: Json) -> Iterator[Finding]:
    if not (test := run["test"]):
        return

    def falls_short(metrics: Json, name: str) -> bool:
        is_clear = name in metrics["intervals"] and metrics["intervals"][name][1] < test["intervals"]["accuracy"][0]
        return is_clear and metrics[name] <= test["accuracy"] - NOTABLE

    if external := run["external"]:
        verb, is_concern = ("falls to", True) if falls_short(external, "accuracy") else ("is", False)
        sentence = f"At the sites that took no part in training, accuracy {verb} {external['accuracy']:.1%}."
        yield Finding(sentence, "external", is_concern)
    if weak := {name: own["sensitivity"] for name, own in test["byClass"].items() if falls_short(own, "sensitivity")}:
        worst = run["classes"].index(name := min(weak, key=weak.__getitem__))
        taken_for = {column: count for true, column, count in confusion_cells(test) if true == worst != column}
        other = run["classes"][max(taken_for, key=taken_for.__getitem__)]
        sentence = f"The model finds only {weak[name]:.0%} of class {name}, and most often takes the rest for {other}."
        yield Finding(sentence, "by-class", True)
    if weak := {site: own["accuracy"] for site, own in (test["bySite"] or {}).items() if falls_short(own, "accuracy")}:
        site = min(weak, key=weak.__getitem__)
        yield Finding(f"The model does worst at {site}, where it gets {weak[site]:.1%} right.", "test", True)


def _tables(run: Json) -> Iterator[tuple[str, Rows]]:
    parts = {part: run[part] for part in ("test", "personalised", "external") if run[part]}
    by_site = (
        own | {"part": part, "site": site}
        for part, pooled in parts.items()
        for site, own in [(None, pooled), *(pooled["bySite"] or {}).items()]
    )
    yield "performance", rows_from(["part", "site", *METRICS], by_site)
    by_class = (
        own | {"part": part, "class": name} for part, pooled in parts.items() for name, own in pooled["byClass"].items()
    )
    yield "classes", rows_from(["part", "class", "images", *BY_CLASS], by_class)
    yield "confusion", _confusion(run["test"], run["classes"]) if run["test"] else []


def _confusion(test: Json, classes: list[str]) -> Rows:
    if test["confusion"] is None:
        cells = ([classes[true], classes[predicted], count] for true, predicted, count in test["confusionCells"])
        return [["class", "predicted", "count"], *cells]
    return [["class", *classes], *([name, *row] for name, row in zip(classes, test["confusion"], strict=True))]


def _reliability_diagram(bins: list[Json]) -> Svg:
    axes, most = panel("", None, (3.6, 3.4)), max(row["images"] for row in bins)
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.8)
    sizes = [6 + 200 * row["images"] / most for row in bins]
    axes.scatter([row["confidence"] for row in bins], [row["accuracy"] for row in bins], sizes, BLUE, clip_on=False)
    axes.set(xlabel="confidence", ylabel="share that is right", xlim=(0, 1.03), ylim=(0, 1.03))
    return as_svg(axes, "The share of right answers against the model's confidence")


HEADLINE = ReportSection(
    "analyses/evaluation/headline.html.jinja", position=10, links=lambda run: {"performance": "Performance"}
)
SECTION = ReportSection(
    "analyses/evaluation/section.html.jinja",
    position=30,
    findings_position=20,
    findings=lambda run: (*_accuracy(run), *_gaps(run)),
    tables=_tables,
    charts=lambda run: {"reliability": run["test"] and _reliability_diagram(run["test"]["calibration"]["bins"])},
)
