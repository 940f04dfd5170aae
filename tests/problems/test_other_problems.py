"""The losses, targets and figures of several labels, ordered classes and numbers, against torch and scikit-learn."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import metrics as sklearn
from sklearn.utils.class_weight import compute_sample_weight
from torch.nn import functional
from torchvision.ops import sigmoid_focal_loss

from fedcore.data.manifest import Example
from fedcore.problems.decision import Decision
from fedcore.problems.multilabel import Multilabel
from fedcore.problems.ordinal import GradeCases, Ordinal
from fedcore.problems.regression import Regression, ValueCases
from fedcore.problems.value_scale import ValueScale
from tests.evaluation.cases import graded_patients, labelled_patients, measured_patients, summed, summed_metrics

RANDOM = np.random.default_rng(0)
LOGITS, MARKS = torch.tensor(3 * RANDOM.normal(size=(9, 4))), torch.tensor(1.0 * (RANDOM.random((9, 4)) < 0.4))


def test_the_loss_of_several_labels_is_binary_cross_entropy_with_its_smoothing_and_focal_factor():
    def plain(targets):
        return functional.binary_cross_entropy_with_logits(LOGITS, targets, reduction="none")

    torch.testing.assert_close(Multilabel().loss(LOGITS, MARKS), plain(MARKS))
    torch.testing.assert_close(Multilabel().loss(LOGITS, MARKS, label_smoothing=0.2), plain(0.8 * MARKS + 0.1))
    torch.testing.assert_close(Multilabel().loss(LOGITS, MARKS, 2), sigmoid_focal_loss(LOGITS, MARKS, alpha=-1))


def test_each_labels_cases_weigh_as_much_as_the_rest():
    table, marks = Multilabel().balancing_weights(MARKS.numpy()), MARKS.long().numpy()
    for label in range(4):
        assert table[marks[:, label], label] == pytest.approx(2 * compute_sample_weight("balanced", marks[:, label]))


def test_targets_have_a_place_for_every_label_in_the_runs_order():
    examples = [Example("", None, label, "", "train") for label in ("", "b", "a|c")]
    assert Multilabel().targets(examples, ["c", "b", "a"]).tolist() == [[0, 0, 0], [0, 1, 0], [1, 0, 1]]


def test_the_label_to_explain_is_one_that_the_thresholds_call():
    logits = np.array([[-0.5, -2.0], [-0.5, -3.0]])  # 0.38 and 0.12, then 0.38 and 0.05
    assert Multilabel(Decision(thresholds=[0.5, 0.1])).predict(logits).labels.tolist() == [1, 0]


def test_the_ordinal_loss_is_the_log_loss_of_each_cut_and_grows_with_the_distance():
    grades, above = torch.arange(9) % 4, 1 - softmax(LOGITS.numpy(), axis=1).cumsum(axis=1)[:, :-1]
    expected = -np.log(np.where(grades.numpy()[:, None] > np.arange(3), above, 1 - above)).mean(axis=1)
    assert Ordinal().loss(LOGITS, grades).numpy() == pytest.approx(expected)
    assert (Ordinal().loss(5 * torch.eye(4), torch.zeros(4, dtype=int)).diff() > 0).all()


def test_the_loss_of_a_number_is_hubers_in_standard_units():
    examples = [Example("", None, "age", "", "train", value=value) for value in (30.0, 55.0, 999.0)]
    targets = Regression(scale=ValueScale(centre=50, spread=10)).targets(examples, ["age"])
    assert targets == pytest.approx([-2, 0.5, 94.9])
    outputs, targets = torch.zeros(3, 1), torch.tensor(targets)
    torch.testing.assert_close(
        Regression().loss(outputs, targets), functional.huber_loss(outputs[:, 0], targets, reduction="none")
    )


@given(st.integers(0, 2**32), st.integers(1, 4))
def test_summed_errors_give_scikit_learns_figures(seed, images):
    cases = measured_patients(np.random.default_rng(seed), 20, images)
    true, predicted = 1e6 + 300 * cases.labels, 1e6 + 300 * cases.logits[:, 0]
    scale = ValueScale(centre=1e6, spread=300)
    assert summed_metrics(ValueCases(cases.logits, cases.labels, cases.patients, scale=scale)).errors == pytest.approx(
        {
            "mae": sklearn.mean_absolute_error(true, predicted),
            "rmse": sklearn.root_mean_squared_error(true, predicted),
            "r2": sklearn.r2_score(true, predicted),
            "bias": np.mean(predicted - true),
            "deviation": true.std(),
        }
    )


@given(st.integers(0, 2**32))
def test_validation_and_the_test_give_scikit_learns_kappa(seed):
    cases = graded_patients(np.random.default_rng(seed), 20, 2)
    kappa = sklearn.cohen_kappa_score(cases.labels, cases.predicted, labels=range(4), weights="quadratic")
    expected = {"kappa": kappa, "mae": sklearn.mean_absolute_error(cases.labels, cases.predicted)}
    validated = Ordinal().metrics["validation"].result(summed(GradeCases.tally, cases))
    assert validated.model_dump(include=set(expected)) == pytest.approx(expected)
    assert summed_metrics(cases).errors == pytest.approx(expected)


def test_what_is_undefined_is_none():
    alike = summed_metrics(ValueCases(np.array([[0.1], [0.4], [0.2]]), np.full(3, 0.3), np.arange(3)))
    assert (alike.errors["r2"], alike.errors["mae"]) == (None, pytest.approx(0.4 / 3))
    healthy = summed_metrics(labelled_patients(np.random.default_rng(0), 9, 1, prevalences=(0, 0)))
    assert (healthy.macro_f1, healthy.classes[0].sensitivity, "auroc" in healthy.intervals) == (None, None, False)
