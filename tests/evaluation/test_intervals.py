"""Intervals by patient. benchmarks/coverage.py measures the same with more trials."""

from statistics import fmean

import numpy as np
import pytest
from sklearn.metrics import f1_score, roc_auc_score

from benchmarks.coverage import coverage
from fedcore.analyses.evaluation.metrics import metrics_of_cases
from tests.evaluation.cases import cases_of, patients_of, summed_metrics


@pytest.mark.parametrize("images", [1, 10, 30])
def test_95_percent_intervals_hold_the_true_figures(images):
    shares = coverage(images, trials=120)
    assert 0.92 <= fmean(shares.values()) <= 0.98
    assert min(shares.values()) >= 0.89  # three standard errors below 95%


@pytest.mark.parametrize("task", ["multilabel", "ordinal", "regression"])
def test_so_do_those_of_the_other_tasks(task):
    assert all(0.89 <= share <= 0.99 for share in coverage(10, trials=120, task=task).values())


def test_copies_of_each_patients_image_add_no_certainty():
    once = patients_of(np.random.default_rng(0), 400, 1)
    copies = cases_of(*(np.repeat(part, 10, axis=0) for part in (once.logits, once.labels, once.patients)))
    one, ten = summed_metrics(once), summed_metrics(copies)
    assert (ten.images, ten.patients) == (4000, 400)
    for name in ("accuracy", "macro_f1", "weighted_f1"):
        assert ten.intervals[name] == pytest.approx(one.intervals[name], abs=0.004)
    for name in ("sensitivity", "specificity", "ppv", "npv", "auroc"):
        assert getattr(ten.classes[1], name) == pytest.approx(getattr(one.classes[1], name), abs=0.003)


@pytest.mark.parametrize("measure", [summed_metrics, metrics_of_cases])
def test_with_mixed_labels_and_uneven_patients_the_intervals_are_those_of_resampling_patients(measure):
    random = np.random.default_rng(0)
    who = np.repeat(np.arange(200), random.integers(1, 9, 200))
    labels = np.where(random.random(len(who)) < 0.8, random.integers(0, 3, 200)[who], random.integers(0, 3, len(who)))
    logits = 1.5 * np.eye(3)[labels] + random.normal(size=(200, 3))[who] + 0.5 * random.normal(size=(len(who), 3))
    found, rows_of = measure(cases := cases_of(logits, labels, who)), [np.flatnonzero(who == n) for n in range(200)]
    draws = [np.concatenate([rows_of[n] for n in drawn]) for drawn in random.integers(0, 200, (250, 200))]
    f1 = [f1_score(labels[rows], cases.predicted[rows], average="macro") for rows in draws]
    areas = [roc_auc_score(labels[rows] == 0, cases.probabilities[rows, 0]) for rows in draws]
    assert np.ptp(found.intervals["macro_f1"]) == pytest.approx(2 * 1.96 * np.std(f1), rel=0.15)
    assert np.ptp(found.classes[0].auroc[1:]) == pytest.approx(2 * 1.96 * np.std(areas), rel=0.15)
