import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.metrics import accuracy_score, log_loss
from sklearn.utils.class_weight import compute_sample_weight

from fedcore.models.predicting import problem_of
from fedcore.problems.multiclass import Multiclass
from fedcore.problems.scores import Scores
from fedcore.protocol.sums import added
from tests.evaluation.cases import cases_of
from tests.sites import model_of

LOGITS, LABELS = np.random.default_rng(0).normal(size=(6, 4)), np.array([0, 0, 0, 1, 3, 3])
PROBABILITIES = softmax(LOGITS, axis=1)
OF_LABEL = PROBABILITIES[range(6), LABELS]


def test_a_model_is_multiclass_by_default():
    assert isinstance(problem_of(model_of().card), Multiclass)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, -np.log(OF_LABEL)),
        ({"focal_gamma": 2}, -((1 - OF_LABEL) ** 2) * np.log(OF_LABEL)),
        ({"label_smoothing": 0.1}, -0.9 * np.log(OF_LABEL) - 0.1 * np.log(PROBABILITIES).mean(axis=1)),
    ],
)
def test_each_examples_loss_follows_its_formula(options, expected):
    assert Multiclass().loss(torch.tensor(LOGITS), torch.tensor(LABELS), **options).numpy() == pytest.approx(expected)


def test_the_focal_loss_has_a_finite_gradient_for_a_certain_prediction():
    logits = torch.tensor([[100.0, -100.0]], requires_grad=True)
    Multiclass().loss(logits, torch.tensor([0]), focal_gamma=0.5).sum().backward()
    assert logits.grad.isfinite().all()


def test_balancing_weights_are_proportional_to_scikit_learns_when_a_class_is_absent():
    assert Multiclass().balancing_weights(LABELS)[LABELS] == pytest.approx(
        3 * compute_sample_weight("balanced", LABELS)
    )


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_arrays_and_tensors_give_the_same_predictions_and_scores(convert):
    problem, logits = Multiclass(), convert([[1.0, 2.0, 6.0], [3.0, 3.0, 0.0]])
    probabilities, labels = problem.predict(logits)
    assert probabilities == pytest.approx(softmax([[1, 2, 6], [3, 3, 0]], axis=1))
    assert labels.tolist() == [2, 0]
    assert problem.explained(logits, 1).tolist() == [2, 3]
    assert problem.explained(logits, convert([0, 2]), centred=True).tolist() == [1 - 3, 0 - 2]


@pytest.mark.parametrize("name", ["validation", "test"])
def test_a_metric_summed_over_sites_is_that_of_the_pooled_examples(name):
    metric = Multiclass().metrics[name]
    by_site = [metric.of(cases_of(LOGITS[rows], LABELS[rows])) for rows in (slice(2), slice(2, 6))]
    result = metric.result(added(Multiclass().zero(name, "abcd"), by_site))
    assert result.accuracy == pytest.approx(accuracy_score(LABELS, LOGITS.argmax(axis=1)))
    assert result.loss == pytest.approx(log_loss(LABELS, PROBABILITIES, labels=range(4)))


def test_a_calibration_bin_with_too_few_examples_gives_no_exact_confidence():
    confidences = np.array([0.61234, 0.95111, 0.96222, 0.97333])
    scores = Scores.of(cases_of(np.log(np.stack([confidences, 1 - confidences], axis=1)), np.zeros(4, int)))
    bins = scores.with_small_bins_rounded(3).calibration
    np.testing.assert_allclose(bins[bins[:, 0] > 0], [[1, 1, 0.61], [3, 3, confidences[1:].sum()]])
    np.testing.assert_array_equal(scores.with_small_bins_rounded(1).calibration, scores.calibration)
