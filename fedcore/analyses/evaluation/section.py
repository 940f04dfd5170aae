"""The test figures' part of summary.json."""

from statistics import fmean
from typing import Any

from pydantic.alias_generators import to_camel

from fedcore.analyses.evaluation.intervals import Estimate, Metrics
from fedcore.analyses.evaluation.workflow import Evaluation, EvaluationResult

BY_CLASS = ("sensitivity", "specificity", "auroc")
FEW_CLASSES = 30  # which always get whole confusion matrices
MAX_CELLS = 250_000  # in one matrix, or in all the sites' together. Beyond that, only what has examples is written.


def of_evaluation(evaluation: Evaluation, classes: list[str]) -> dict[str, Any]:
    return {name: examination and _with_sites(examination, classes) for name, examination in evaluation}


def of_pooled(figures: Metrics | None, classes: list[str]) -> dict[str, Any] | None:
    return _of_figures(figures, classes) if figures else None


def confusion_cells(figures: dict[str, Any]) -> list[list[int]]:
    """The true class, the predicted class and the count of each cell that is not empty, from either written form."""
    if figures["confusion"] is None:
        return figures["confusionCells"]
    return [[true, column, n] for true, row in enumerate(figures["confusion"]) for column, n in enumerate(row) if n]


def _with_sites(examination: EvaluationResult, classes: list[str]) -> dict[str, Any]:
    sites = examination.by_site or {}
    by_site = {site: _of_figures(figures, classes, len(sites)) for site, figures in sites.items()}
    return {**_of_figures(examination, classes), "bySite": by_site or None}


def _of_figures(figures: Metrics, classes: list[str], matrices: int = 1) -> dict[str, Any]:
    """`matrices` is how many such sets of figures are written side by side."""
    is_whole = len(classes) <= FEW_CLASSES or matrices * len(classes) ** 2 <= MAX_CELLS
    cells = {} if is_whole else {"confusionCells": [list(cell) for cell in figures.cells]}
    estimates = {name: [getattr(of_class, name) for of_class in figures.classes] for name in BY_CLASS}
    return {
        **figures.as_written(),
        **{name: _macro(estimates[name]) for name in BY_CLASS},
        "images": figures.images,
        "intervals": {to_camel(name): list(interval) for name, interval in figures.intervals.items()},
        "byClass": {
            label: {
                "images": of_class.images,
                **{name: estimates[name][index] and estimates[name][index].value for name in BY_CLASS},
                "intervals": {name: list(found[1:]) for name in BY_CLASS if (found := estimates[name][index])},
            }
            for index, (label, of_class) in enumerate(zip(classes, figures.classes, strict=True))
            if is_whole or matrices == 1 or of_class.images
        },
        "confusion": figures.confusion if is_whole else None,
        **cells,
        "calibration": {
            "ece": figures.calibration_error,
            "brier": figures.brier,
            "bins": [dict(zip(("images", "accuracy", "confidence"), row, strict=True)) for row in figures.reliability],
        },
    }


def _macro(estimates: list[Estimate | None]) -> float | None:
    return fmean(estimate.value for estimate in estimates if estimate) if any(estimates) else None
