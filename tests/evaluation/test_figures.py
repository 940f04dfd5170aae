import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, logit, softmax
from scipy.stats import binomtest
from sklearn.metrics import brier_score_loss, confusion_matrix, f1_score, recall_score, roc_auc_score

from fedcore.analyses.evaluation.intervals import auroc
from tests.evaluation.cases import cases_of, summed_metrics


def predictions(seed, count, sureness=1.0):
    random = np.random.default_rng(seed)
    labels = np.concatenate([np.arange(3), random.integers(0, 3, count - 3)])
    return sureness * (random.normal(size=(count, 3)) + np.eye(3)[labels]), labels


def summed(logits, labels):
    return summed_metrics(cases_of(logits, labels))


@settings(max_examples=15)
@given(st.integers(0, 2**32), st.sampled_from([0.5, 1, 6]))
def test_summed_counts_and_histograms_give_scikit_learns_pooled_figures(seed, sureness):
    logits, labels = predictions(seed, 300, sureness)
    found, probabilities, predicted = summed(logits, labels), softmax(logits, axis=1), logits.argmax(axis=1)
    assert found.confusion == confusion_matrix(labels, predicted).tolist()
    assert found.brier == pytest.approx(brier_score_loss(labels, probabilities))
    for label, figures in enumerate(found.classes):
        assert figures.sensitivity.value == pytest.approx(recall_score(labels == label, predicted == label))
        assert figures.specificity.value == pytest.approx(recall_score(labels != label, predicted != label))
        assert figures.auroc.value == pytest.approx(roc_auc_score(labels == label, probabilities[:, label]), abs=1e-3)
    confidence, is_right = probabilities.max(axis=1), predicted == labels
    bins = [(low / 15 < confidence) & (confidence <= (low + 1) / 15) for low in range(15)]
    gaps = [rows.mean() * abs(is_right[rows].mean() - confidence[rows].mean()) for rows in bins if rows.any()]
    assert found.calibration_error == pytest.approx(sum(gaps))
    assert found.intervals["accuracy"] == pytest.approx(binomtest(is_right.sum(), 300).proportion_ci(method="wilson"))


def test_the_f1_interval_is_that_of_resampling_the_images():
    (logits, labels), random = predictions(0, 200), np.random.default_rng(1)
    draws = [
        f1_score(labels[rows], logits[rows].argmax(axis=1), average="macro")
        for rows in random.integers(0, 200, (400, 200))
    ]
    assert summed(logits, labels).intervals["macro_f1"] == pytest.approx(np.quantile(draws, [0.025, 0.975]), abs=0.012)


def test_the_auroc_interval_equals_delongs_over_all_pairs():
    random = np.random.default_rng(0)
    others, own = random.integers(0, 8, 40), random.integers(2, 10, 25)
    wins = (own[:, None] > others) + (own[:, None] == others) / 2
    error = np.sqrt(wins.mean(axis=1).var(ddof=1) / 25 + wins.mean(axis=0).var(ddof=1) / 40)
    reach = 1.959964 * error / (wins.mean() * (1 - wins.mean()))  # by the delta method, on the logit scale
    found = auroc(np.stack([np.bincount(others, minlength=10), np.bincount(own, minlength=10)], axis=1))
    assert found == pytest.approx(expit(logit(wins.mean()) + np.array([0, -reach, reach])))


def test_a_faultless_result_is_only_as_sure_as_its_images_make_it():
    labels = np.repeat([0, 1], [36, 4])
    found = summed(5 * np.eye(2)[labels], labels)
    assert found.intervals["weighted_f1"] == pytest.approx(found.intervals["accuracy"])
    assert found.classes[0].auroc == pytest.approx((1, *binomtest(4, 4).proportion_ci(method="wilson")))
    assert found.classes[1].sensitivity.low < found.intervals["macro_f1"][0] < found.intervals["accuracy"][0]


def test_the_intervals_of_a_good_model_on_few_images_hold_its_true_figures():
    def sample(seed, each):
        labels = np.repeat(np.arange(3), each)
        return summed(np.random.default_rng(seed).normal(size=(3 * each, 3)) + 3 * np.eye(3)[labels], labels)

    truth, samples = sample(0, 30_000), [sample(seed, 10) for seed in range(1, 101)]
    assert sum(one.accuracy == 1 for one in samples) > 20
    assert sum(one.intervals["macro_f1"][0] <= truth.macro_f1 <= one.intervals["macro_f1"][1] for one in samples) >= 90
    areas = [one.classes[0].auroc for one in samples]
    assert sum(area.low <= truth.classes[0].auroc.value <= area.high for area in areas) >= 90


def test_one_class_alone_and_certain_answers_leave_gaps_and_no_nan():
    found = summed(np.array([[1e4, -1e4]] * 3), np.zeros(3, int))
    assert [(one.sensitivity is None, one.specificity is None, one.auroc) for one in found.classes] == [
        (False, True, None),
        (True, False, None),
    ]
    assert (found.accuracy, found.calibration_error, found.brier) == (1, 0, 0)
