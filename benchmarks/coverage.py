"""How often the 95% intervals hold the true figure, when each patient has 1, 10 or 30 images.

A patient's images have scores or errors that are normal with a correlation of 0.7, so the true figures follow from the
normal distribution. The peer is the same interval with each image taken for a patient.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.stats import norm

from benchmarks.rows import Row, merit
from fedcore.problems.cases import Cases
from tests.evaluation.cases import graded_patients, labelled_patients, measured_patients, patients_of, summed_metrics

PREVALENCE, SEPARATION, TRIALS, PATIENTS = 0.4, 1.5, 1000, 100
VALUE_ERROR, GRADE_ERROR = 0.5, 0.8
AUROC = norm.cdf(SEPARATION / 2**0.5)


def of_two_classes() -> dict[str, float]:
    rate = norm.cdf(SEPARATION / 2)  # both sensitivity and specificity
    ppv, npv = (share * rate / (share * rate + (1 - share) * (1 - rate)) for share in (PREVALENCE, 1 - PREVALENCE))
    rates = {"accuracy": rate, "sensitivity": rate, "specificity": rate, "ppv": ppv, "npv": npv}
    macro_f1 = np.mean([2 * precision * rate / (precision + rate) for precision in (ppv, npv)])
    return rates | {"auroc": AUROC, "macro_f1": macro_f1}


def of_values() -> dict[str, float]:
    return {"mae": VALUE_ERROR * (2 / np.pi) ** 0.5, "rmse": VALUE_ERROR, "bias": 0, "r2": 1 - VALUE_ERROR**2}


def of_grades() -> dict[str, float]:
    grades, cuts = np.arange(4)[:, None], np.array([-np.inf, 0.5, 1.5, 2.5, np.inf])
    shares, distances = np.diff(norm.cdf(cuts, grades, GRADE_ERROR)) / 4, np.abs(grades - grades.T)
    by_chance = np.outer(shares.sum(axis=1), shares.sum(axis=0))
    return {
        "kappa": 1 - (shares * distances**2).sum() / (by_chance * distances**2).sum(),
        "mae": (shares * distances).sum(),
    }


TASKS: dict[str, tuple[Callable[..., Cases], dict[str, float]]] = {
    "multiclass": (partial(patients_of, prevalence=PREVALENCE, separation=SEPARATION), of_two_classes()),
    "multilabel": (partial(labelled_patients, separation=SEPARATION), {"auroc": AUROC}),
    "ordinal": (partial(graded_patients, error=GRADE_ERROR), of_grades()),
    "regression": (partial(measured_patients, error=VALUE_ERROR), of_values()),
}


def coverage(images: int, trials: int, by_patient: bool = True, task: str = "multiclass") -> dict[str, float]:
    (draw, truth), hits = TASKS[task], Counter[str]()
    for seed in range(trials):
        cases = draw(np.random.default_rng([images, seed]), PATIENTS, images)
        found = summed_metrics(cases if by_patient else replace(cases, patients=np.arange(len(cases.patients))))
        for name, value in truth.items():
            low, high = found.intervals.get(name) or getattr(found.classes[1], name)[1:]
            hits[name] += low <= value <= high
    return {name: hits[name] / trials for name in truth}


def measure() -> Iterator[Row]:
    for task in TASKS:
        for images in (1, 10, 30):
            ours, by_image = coverage(images, TRIALS, task=task), coverage(images, TRIALS // 5, False, task)
            for name, share in ours.items():
                row = f"coverage/{task}/{name}-{images}"
                yield merit(row, float(share), float(by_image[name]), "share of 95% intervals")
