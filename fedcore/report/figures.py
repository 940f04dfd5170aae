"""The test figures' part of summary.json."""

from statistics import fmean
from typing import Any

from pydantic.alias_generators import to_camel

from fedcore.training.figures import Estimate, Figures
from fedcore.training.testing import Evaluation, Examination

BY_CLASS = ("sensitivity", "specificity", "auroc")


def of_evaluation(evaluation: Evaluation, classes: list[str]) -> dict[str, Any]:
    return {name: examination and _with_sites(examination, classes) for name, examination in evaluation}


def of_pooled(figures: Figures | None, classes: list[str]) -> dict[str, Any] | None:
    return _of_figures(figures, classes) if figures else None


def _with_sites(examination: Examination, classes: list[str]) -> dict[str, Any]:
    by_site = {site: _of_figures(figures, classes) for site, figures in (examination.by_site or {}).items()}
    return {**_of_figures(examination, classes), "bySite": by_site or None}


def _of_figures(figures: Figures, classes: list[str]) -> dict[str, Any]:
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
        },
        "confusion": figures.confusion,
        "calibration": {
            "ece": figures.calibration_error,
            "brier": figures.brier,
            "bins": [dict(zip(("images", "accuracy", "confidence"), row, strict=True)) for row in figures.reliability],
        },
    }


def _macro(estimates: list[Estimate | None]) -> float | None:
    return fmean(estimate.value for estimate in estimates if estimate) if any(estimates) else None
