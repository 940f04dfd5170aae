"""The test metrics as summary.json has them. A figure that is undefined or withheld is null, with a reason."""

from collections.abc import Iterator, Mapping
from statistics import fmean

from pydantic.alias_generators import to_camel

from fedcore.analyses.evaluation.group_gaps import gaps
from fedcore.analyses.evaluation.groups import OF_VALUES, ByGroup, GroupCounts, figures_of
from fedcore.analyses.evaluation.intervals import Estimate, on_log_scale, proportion, symmetric, variance_by_patient
from fedcore.analyses.evaluation.masks import estimate_of
from fedcore.analyses.evaluation.metrics import ClassMetrics, Metrics
from fedcore.analyses.evaluation.workflow import Evaluation, EvaluationResult
from fedcore.core.errors import listing
from fedcore.core.values import Json
from fedcore.models.classifier import ModelConfig
from fedcore.problems.patients import Moments
from fedcore.spec.evaluation import EvaluationSpec

PARTS = {"test": "test", "personalised": "personalised", "external": "held-out"}
BY_CLASS = ("sensitivity", "specificity", "ppv", "npv", "auroc", "averagePrecision")
FEW_CLASSES = 30  # up to this many, the confusion matrix is always written in full
MAX_CELLS = 250_000  # in one matrix, or in all the sites' together. Beyond that, only what has examples is written.
UNDEFINED = {
    "sensitivity": "No example is {}.",
    "specificity": "Every example is {}.",
    "ppv": "The model called no example {}.",
    "npv": "The model called every example {}.",
}
NOT_STORED = dict.fromkeys(("ppv", "npv", "averagePrecision"), "The version that made the run did not compute it.")
SMALL_GROUP = (
    "The group has no examples here, or too few patients for a site's policy, or is withheld so that a smaller group "
    "cannot be worked out from the rest."
)
ALL_ALIKE = "The examples all have the same true value."
NO_STRUCTURE = "No example has the structure."
OF_MASKS = dict.fromkeys(("hd95", "assd"), "A distance needs an example in which both masks have the structure.") | {
    "falseAlarms": "A false alarm needs an example that lacks the structure."
}
SMALL_CLASS = "Figures by class are withheld where they would give away too few patients for a site's policy."


def of_evaluation(evaluation: Evaluation, classes: list[str]) -> Json:
    parts = {name: (result := getattr(evaluation, name)) and of_result(result, classes) for name in PARTS}
    return parts | {"groups": evaluation.groups and _of_counts(evaluation.groups)}


def of_pooled(metrics: Metrics | None, classes: list[str]) -> Json | None:
    return _of_metrics(metrics, classes) if metrics else None


def of_result(result: EvaluationResult, classes: list[str]) -> Json:
    sites, pooled = result.by_site or {}, _of_metrics(result, classes)
    if result.hidden_sites:
        why = "with the pooled figures, they would give away a class with few patients."
        pooled["whyNull"]["bySite"] = f"The figures of {listing(result.hidden_sites)} are withheld: {why}"
    positive = None if result.positive is None else classes[result.positive]
    return pooled | {
        "bySite": {site: _of_metrics(metrics, classes, len(sites)) for site, metrics in sites.items()} or None,
        "byGroup": _of_groups(result.by_group, result.task, positive) if result.by_group else None,
    }


def of_decision(card: ModelConfig, spec: EvaluationSpec, evaluation: Evaluation) -> Json | None:
    """The model's decision rule, if any of it was fitted, in this run or in the one that the model came from."""
    rule, fitted, point, scale = card.rule, evaluation.fitted, spec.operating_point, card.value_scale
    if rule.temperature == 1 and rule.threshold is None and rule.set_threshold is None and not rule.thresholds:
        return None
    return {
        "temperature": rule.temperature,
        "positive": None if card.positive is None else card.classes[card.positive],
        "threshold": rule.threshold,
        "thresholds": rule.thresholds and dict(zip(card.classes, rule.thresholds, strict=True)),
        "target": point.model_dump(exclude_none=True)
        if point and (rule.thresholds or rule.threshold is not None)
        else None,
        "coverage": rule.coverage,
        "setThreshold": None if scale else rule.set_threshold,
        "halfWidth": scale.spread * half if scale and (half := rule.half_width()) is not None else None,
        "validation": fitted and {"images": fitted.images, "patients": fitted.patients},
    }


def warnings(evaluation: Evaluation) -> Iterator[str]:
    yield from evaluation.fitted.warnings if evaluation.fitted else ()
    for part, name in PARTS.items():
        if result := getattr(evaluation, part):
            if result.left_out:
                no_means = ", so no mean over classes is given" * bool(result.classes)
                yield f"The {name} figures lack some examples{no_means}. {result.left_out}"
            yield from (doubt if part == "test" else f"In the {name} figures: {doubt}" for doubt in result.doubts)


def confusion_cells(metrics: Json) -> list[list[int]]:
    """The true class, the predicted class and the count of each cell that is not empty, from either written form."""
    if metrics["confusion"] is None:
        return metrics["confusionCells"]
    return [[true, column, n] for true, row in enumerate(metrics["confusion"]) for column, n in enumerate(row) if n]


def _of_metrics(metrics: Metrics, classes: list[str], matrices: int = 1) -> Json:
    """The metrics as JSON. `matrices` is how many such sets are written, which limits their confusion matrices."""
    if metrics.structures:
        written = _of_masks(metrics, classes)
    else:
        written = _of_classes(metrics, classes, matrices) if metrics.classes else _of_values(metrics)
    intervals = {to_camel(name): list(interval) for name, interval in metrics.intervals.items()}
    return written | {
        "task": metrics.task,
        **metrics.errors,
        "loss": metrics.loss,
        "images": metrics.images,
        "patients": metrics.patients,
        "intervals": intervals | written["intervals"],
        "whyNull": {name: ALL_ALIKE for name, value in metrics.errors.items() if value is None} | written["whyNull"],
    }


def _of_values(metrics: Metrics) -> Json:
    return {
        "intervals": {},
        "whyNull": {},
        "grid": metrics.grid and metrics.grid._asdict(),
        "predictionSets": (sets := metrics.sets) and _written({"coverage": sets.coverage}) | {"width": sets.mean_size},
    }


def _of_masks(metrics: Metrics, classes: list[str]) -> Json:
    def why_null(figures: Mapping[str, object]) -> Json:
        return {"whyNull": {name: OF_MASKS.get(name, NO_STRUCTURE) for name, found in figures.items() if found is None}}

    by_structure = {
        name: {"images": own.images, **_written(own.figures), **why_null(own.figures)}
        for name, own in zip(classes, metrics.structures, strict=True)
    }
    rest: Json = {"intervals": {}, "predictionSets": None, "distanceUnit": metrics.distance_unit}
    return {"byStructure": by_structure, **why_null(metrics.errors), **rest}


def _of_classes(metrics: Metrics, classes: list[str], matrices: int) -> Json:
    has_matrix = metrics.task != "multilabel"
    is_whole = len(classes) <= FEW_CLASSES or matrices * len(classes) ** 2 <= MAX_CELLS
    cells = {"confusionCells": [list(cell) for cell in metrics.cells]} if has_matrix and not is_whole else {}
    by_class = {name: _of_class(own, name) for name, own in zip(classes, metrics.classes, strict=True)}
    for own in by_class.values() if metrics.patients is None else ():
        own["whyNull"] = own.get("whyNull", {}) | NOT_STORED
    positive = None if metrics.positive is None else classes[metrics.positive]
    overall = _means(by_class, metrics.left_out) if positive is None else by_class[positive]
    why_null = dict.fromkeys(("macroF1", "balancedAccuracy"), metrics.left_out) if metrics.left_out else {}
    if metrics.weighted_f1 is None:
        why_null |= dict.fromkeys(("macroF1", "weightedF1"), "No example has any label.")
    return {
        **{to_camel(name): getattr(metrics, name) for name in ("accuracy", "macro_f1", "weighted_f1")},
        **({"balancedAccuracy": _means(by_class, metrics.left_out)["sensitivity"]} if has_matrix else {}),
        "positive": positive,
        **{name: overall[name] for name in BY_CLASS},
        "intervals": overall["intervals"],
        "whyNull": why_null | overall.get("whyNull", {}) | (NOT_STORED if metrics.patients is None else {}),
        "byClass": {name: own for name, own in by_class.items() if is_whole or matrices == 1 or own["images"]},
        "confusion": metrics.confusion if has_matrix and is_whole else None,
        **cells,
        "curves": {name: _curves(own.curve) for name, own in zip(classes, metrics.classes, strict=True) if own.curve},
        "calibration": {
            "ece": metrics.calibration_error,
            "brier": metrics.brier,
            "bins": [dict(zip(("images", "accuracy", "confidence"), row, strict=True)) for row in metrics.reliability],
        },
        "predictionSets": (sets := metrics.sets)
        and _written({"coverage": sets.coverage})
        | {"meanSize": sets.mean_size, "empty": sets.empty, "single": sets.single},
    }


def _of_class(own: ClassMetrics, name: str) -> Json:
    figures = _written({figure: getattr(own, figure) for figure in (*UNDEFINED, "auroc")})
    why_null = {figure: why.format(name) for figure, why in UNDEFINED.items() if figures[figure] is None}
    if not own.auroc:
        why_null |= dict.fromkeys(
            ("auroc", "averagePrecision"), why_null.get("sensitivity") or why_null.get("specificity", "")
        )
    written = {"images": own.images, **figures, "averagePrecision": own.average_precision}
    return written | ({"whyNull": why_null} if why_null else {})


def _means(by_class: dict[str, Json], left_out: str | None) -> Json:
    """Macro averages, each over the classes that have the figure."""
    values = {name: [own[name] for own in by_class.values() if own[name] is not None] for name in BY_CLASS}
    means = {name: fmean(found) if found and not left_out else None for name, found in values.items()}
    why_null = {name: left_out or "The examples are all of one class." for name, mean in means.items() if mean is None}
    return means | {"intervals": {}, "whyNull": why_null}


def _written(estimates: dict[str, Estimate | None]) -> Json:
    values = {name: estimate.value if estimate else None for name, estimate in estimates.items()}
    return values | {
        "intervals": {
            name: list(estimate[1:]) for name, estimate in estimates.items() if estimate and estimate.has_width
        }
    }


def _curves(points: list[tuple[int, int]]) -> Json:
    negatives, positives = points[-1]
    return {
        "roc": [[0.0, 0.0], *([false / negatives, true / positives] for false, true in points)],
        "precisionRecall": [[true / positives, true / (true + false)] for false, true in points],
    }


def _of_counts(counts: GroupCounts) -> Json:
    return {
        column: {
            "edges": edges,
            "images": counts.pooled[column],
            "bySite": counts.by_site and {site: own[column] for site, own in counts.by_site.items()},
        }
        for column, edges in ((grouping.column, grouping.edges) for grouping in counts.groupings)
    }


def _of_groups(by_group: ByGroup, task: str, positive: str | None) -> Json:
    names = figures_of(task) if positive or task in ("multilabel", "regression", "segmentation") else ("accuracy",)
    written = {
        column: {group: _of_group(dict(zip(names, own, strict=False)), positive) for group, own in groups.items()}
        for column, groups in by_group.items()
    }
    for gap in gaps(by_group, task):
        written[gap.column][gap.group]["worse"][gap.figure] = {"others": gap.others, "p": gap.p}
    return written


def _of_group(figures: dict[str, Moments], positive: str | None) -> Json:
    whole, *rates = figures.values()
    estimates = {name: _estimate(name, moments) for name, moments in figures.items()}
    withheld = None if any(moments.trials for moments in rates) else SMALL_CLASS if whole.trials else SMALL_GROUP
    undefined = (name for name, found in estimates.items() if not found)
    why_null = {name: withheld or UNDEFINED[name].format(positive or "positive") for name in undefined}
    counts = {"images": whole.trials or None, "patients": whole.patients or None}
    return counts | _written(estimates) | {"whyNull": why_null, "worse": {}}


def _estimate(name: str, moments: Moments) -> Estimate | None:
    if name == "dice":
        return estimate_of(name, moments)
    if name not in OF_VALUES or not moments.trials:
        return proportion(moments)
    interval = symmetric if name == "bias" else on_log_scale
    return interval(moments.hits / moments.trials, variance_by_patient(moments), moments.patients)
