"""Two classes, AUROC, average precision and the curves, against scikit-learn on the pooled predictions."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics as sklearn

from fedcore.analyses.evaluation.summary import of_pooled
from fedcore.problems.decision import default_positive
from fedcore.problems.ranking import TOLERANCE, histogram
from fedcore.problems.scores import Scores
from tests.evaluation.cases import cases_of, summed_metrics

SHAPES = {
    "usual": lambda margins: 2 * margins,
    "confident": lambda margins: 40 * margins,
    "certain": lambda margins: 2000 * margins,
    "hardly trained": lambda margins: 0.3 + 1e-5 * margins,
    "tied": np.round,
    "constant": lambda margins: 0 * margins + 0.7,
}


def drawn(count, shape, seed=0):
    random = np.random.default_rng([seed, count])
    labels = np.concatenate([[0, 1], random.random(count - 2) < 0.3]).astype(int)
    return np.stack([np.zeros(count), SHAPES[shape](random.normal(size=count) + labels - 0.5)], axis=1), labels


@pytest.mark.parametrize("count", [2, 7, 40, 2000])
@pytest.mark.parametrize("shape", SHAPES)
def test_auroc_and_average_precision_are_scikit_learns(shape, count):
    for seed in range(3):
        logits, labels = drawn(count, shape, seed)
        for label, found in enumerate(summed_metrics(cases_of(logits, labels)).classes):
            truth, scores = labels == label, softmax(logits, axis=1)[:, label]
            assert found.auroc.value == pytest.approx(sklearn.roc_auc_score(truth, scores), abs=1e-3)
            assert found.average_precision == pytest.approx(sklearn.average_precision_score(truth, scores), abs=1e-3)


def test_every_point_of_the_curves_is_one_of_scikit_learns():
    logits, labels = drawn(300, "usual")
    curves, scores = of_pooled(summed_metrics(cases_of(logits, labels)), ["a", "b"])["curves"]["b"], logits[:, 1]
    false, true, _ = sklearn.roc_curve(labels, scores, drop_intermediate=False)
    precision, recall, _ = sklearn.precision_recall_curve(labels, scores)
    for name, expected in [("roc", np.c_[false, true]), ("precisionRecall", np.c_[recall, precision])]:
        assert len(curves[name]) > 50
        assert np.abs(np.array(curves[name])[:, None] - expected).max(axis=2).min(axis=1).max() < 1e-12
    assert (curves["roc"][0], curves["roc"][-1]) == ([0, 0], [1, 1])


def test_sensitivity_is_the_positive_classs_and_specificity_the_others():
    labels, predicted = np.repeat([0, 1], [8, 4]), np.repeat([0, 1, 0], [7, 1, 4])
    found = of_pooled(summed_metrics(cases_of(np.eye(2)[predicted], labels), positive=0), ["ill", "well"])
    assert [found[name] for name in ("positive", "sensitivity", "specificity")] == ["ill", 7 / 8, 0]
    assert [found[name] for name in ("ppv", "npv", "balancedAccuracy")] == [7 / 11, 0, 7 / 16]


def test_without_negatives_there_is_no_specificity_and_the_reason_is_given():
    found = of_pooled(summed_metrics(cases_of([[0, 1]] * 5, np.ones(5, int)), positive=1), ["well", "ill"])
    undefined = {name for name, value in found.items() if value is None} - {"predictionSets"}
    assert undefined == found["whyNull"].keys() == {"specificity", "npv", "auroc", "averagePrecision"}
    assert (found["sensitivity"], found["whyNull"]["specificity"]) == (1, "Every example is ill.")


@pytest.mark.parametrize(
    "names", ["malignant benign", "abnormal normal", "1 0", "covid non-covid", "glaucoma Normal", "dog cat", "yes no"]
)
def test_the_default_positive_class_is_the_disease_or_else_the_second(names):
    classes = sorted(names.split(), key=str.lower)
    assert classes[default_positive(classes)] == names.split()[0]


def test_a_bin_with_one_example_is_never_narrowed_and_a_recount_that_differs_is_refused():
    cases = cases_of(*drawn(60, "usual"))
    ranking = Scores.of(cases).ranking()
    assert ranking.largest_error(2) > TOLERANCE
    counts = histogram(bins := ranking.to_split(2, 0), cases.scores, cases.is_positive)
    assert ranking.counts[ranking.bins.lows.searchsorted(bins.lows, "right") - 1].sum(axis=1).min() >= 2
    assert ranking.refined(bins, counts).counts.sum() == 2 * 60
    assert ranking.refined(bins, counts + 1) is None
