"""How often the 95% intervals hold the true figure, when each patient has 1, 10 or 30 images.

A patient has one of two labels, and their images' scores are normal with a correlation of 0.7, so the true figures
follow from the normal distribution. The peer is the same interval with each image taken for a patient.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from scipy.stats import norm

from benchmarks.rows import Row, merit
from tests.evaluation.cases import cases_of, patients_of, summed_metrics

PREVALENCE, SEPARATION, TRIALS, PATIENTS = 0.4, 1.5, 1000, 100


def true_figures() -> dict[str, float]:
    rate = norm.cdf(SEPARATION / 2)  # both sensitivity and specificity
    ppv, npv = (share * rate / (share * rate + (1 - share) * (1 - rate)) for share in (PREVALENCE, 1 - PREVALENCE))
    rates = {"accuracy": rate, "sensitivity": rate, "specificity": rate, "ppv": ppv, "npv": npv}
    macro_f1 = np.mean([2 * precision * rate / (precision + rate) for precision in (ppv, npv)])
    return rates | {"auroc": norm.cdf(SEPARATION / 2**0.5), "macro_f1": macro_f1}


def coverage(images: int, trials: int, by_patient: bool = True) -> dict[str, float]:
    truth, hits = true_figures(), Counter[str]()
    for seed in range(trials):
        cases = patients_of(np.random.default_rng([images, seed]), PATIENTS, images, 0.7, PREVALENCE, SEPARATION)
        found = summed_metrics(cases if by_patient else cases_of(cases.logits, cases.labels))
        for name, value in truth.items():
            low, high = found.intervals.get(name) or getattr(found.classes[1], name)[1:]
            hits[name] += low <= value <= high
    return {name: hits[name] / trials for name in truth}


def measure() -> Iterator[Row]:
    for images in (1, 10, 30):
        ours, by_image = coverage(images, TRIALS), coverage(images, TRIALS // 5, by_patient=False)
        for name, share in ours.items():
            yield merit(f"coverage/{name}-{images}", float(share), float(by_image[name]), "share of 95% intervals")
