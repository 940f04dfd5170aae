"""The paired tests of `fedcore compare`."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from fedcore.analyses.evaluation.paired import paired_for_comparison
from fedcore.problems.value_scale import ValueScale
from fedcore.protocol.sums import added
from fedcore.runs.comparison import of_paired
from tests.evaluation.cases import (
    cases_of,
    graded_patients,
    labelled_patients,
    measured_patients,
    noise_of,
    patients_of,
)
from tests.sites import model_of


def with_own_errors(cases, random, images, size=0.7):
    """Another model, whose errors are partly its own. They are alike within a patient."""
    _, noise = noise_of(random, len(cases.labels) // images, images, cases.logits.shape[1])
    return replace(cases, logits=cases.logits + size * noise)


def card_for(cases):
    task = {"LabelCases": "multilabel", "GradeCases": "ordinal", "ValueCases": "regression"}.get(type(cases).__name__)
    return CARD.model_copy(update={"task": task or "multiclass"})


CARD = model_of().card


@pytest.mark.parametrize("draw", [patients_of, labelled_patients, graded_patients, measured_patients])
@pytest.mark.parametrize(("patients", "images"), [(30, 1), (300, 1), (60, 10)])
def test_two_equally_good_models_differ_at_most_one_time_in_twenty(draw, patients, images):
    random, repeats, differing = np.random.default_rng(0), 300, 0
    for _ in range(repeats):
        shared = draw(random, patients, images)
        first, second = (with_own_errors(shared, random, images) for _ in range(2))
        found = paired_for_comparison(first, second, 1 if draw is patients_of else None)
        differing += of_paired(found, card_for(shared))["differ"]
    assert differing <= stats.binom.ppf(0.99, repeats, 0.05)


def test_classes_of_one_or_two_patients_do_not_make_equal_models_differ():
    random, labels = np.random.default_rng(0), np.repeat(np.arange(6), [60, 30, 1, 1, 2, 2])

    def model():
        return cases_of(random.normal(size=(len(labels), 6)) + np.eye(6)[labels], labels)

    tests = (paired_for_comparison(model(), model(), None).tests()["auroc"] for _ in range(500))
    assert np.mean([test.p < 0.05 for test in tests]) <= 0.05


@pytest.mark.parametrize(("draw", "key"), [(patients_of, "auroc"), (measured_patients, "mae")])
def test_the_better_model_is_named(draw, key):
    good = draw(random := np.random.default_rng(0), 500, 1)
    poor, card = with_own_errors(good, random, 1, size=1), card_for(good)
    assert of_paired(paired_for_comparison(good, poor, 1), card)["figures"][key]["better"] == "first"
    assert of_paired(paired_for_comparison(poor, good, 1), card)["figures"][key]["better"] == "second"
    assert {own["p"] for own in of_paired(paired_for_comparison(good, good, 1), card)["figures"].values()} == {1}


def test_the_variance_of_auroc_is_delongs_with_the_rarer_kind_uncentred():
    first = patients_of(random := np.random.default_rng(1), 400, 1)
    second = with_own_errors(first, random, 1, size=0.3)
    first = replace(first, logits=first.logits.round(1))  # with ties
    is_positive, scores = first.labels == 1, [one.probabilities[:, 1] for one in (first, second)]
    wins = [(np.sign(one[is_positive, None] - one[~is_positive]) + 1) / 2 for one in scores]
    gaps = wins[1] - wins[0]
    variance = gaps.mean(axis=1).var(ddof=1) / len(gaps) + gaps.mean(axis=0).var(ddof=1) / gaps.shape[1]
    variance += gaps.mean() ** 2 * (1 / min(gaps.shape) - 1 / 400)
    test = paired_for_comparison(first, second, 1).tests()["auroc"]
    assert (test.first, test.second) == pytest.approx([roc_auc_score(is_positive, one) for one in scores])
    half_width = stats.t.ppf(0.975, 399) * np.sqrt(variance + 1 / 400**2)  # with one more patient who changed
    assert test.change.interval == pytest.approx((gaps.mean() - half_width, gaps.mean() + half_width), abs=1e-4)


def test_the_sites_sums_give_the_pooled_test_of_accuracy():
    first = patients_of(random := np.random.default_rng(0), 100, 2)
    second = with_own_errors(first, random, 2)

    def of(rows):
        return paired_for_comparison(
            *(cases_of(one.logits[rows], one.labels[rows], one.patients[rows]) for one in (first, second)), 1
        )

    summed = added(of(slice(0)), [of(slice(60)), of(slice(60, None))])
    assert summed.tests()["accuracy"].p == pytest.approx(of(slice(None)).tests()["accuracy"].p)


def test_errors_on_two_scales_are_compared_in_the_numbers_own_units():
    first = replace(measured_patients(np.random.default_rng(0), 50, 1), scale=ValueScale(centre=0, spread=10))
    same = replace(first, logits=first.logits * 2, labels=first.labels * 2, scale=ValueScale(centre=0, spread=5))
    card = card_for(first).model_copy(update={"value_scale": first.scale})
    mae = of_paired(paired_for_comparison(first, same, None), card)["figures"]["mae"]
    assert (mae["first"], mae["second"]) == pytest.approx([10 * np.abs(first.errors).mean()] * 2)


def test_a_class_with_too_few_patients_for_the_policy_is_in_no_figure_of_its_own():
    cases = cases_of(np.random.default_rng(0).normal(size=(12, 2)), np.array([0] * 10 + [1] * 2))
    assert list(paired_for_comparison(cases, cases, 1, least=3).tests()) == ["accuracy"]
