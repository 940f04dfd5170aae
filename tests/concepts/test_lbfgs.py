import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from fedcore.analyses.concepts.completeness import softmax_loss
from fedcore.analyses.concepts.lbfgs import MAX_PASSES, LbfgsState, Losses
from fedcore.analyses.concepts.tcav.cav import logistic_losses


def minimised(start, intercepts, losses_at):
    while not start.is_done.all():
        assert start.passes < MAX_PASSES
        losses, gradients, examples = map(np.array, zip(*losses_at(start), strict=True))
        start = start.after(Losses(losses=losses, gradients=gradients, examples=examples), intercepts)
    return start.weights


def problem(seed, scale):
    random, signs = np.random.default_rng(seed), np.repeat([1, -1], [20, 45])
    points = scale * (random.normal(size=(65, 30)) * np.geomspace(0.05, 1, 30) + 0.1 * signs[:, None])
    return points - points.mean(axis=0), signs, np.where(signs > 0, 65 / 40, 65 / 90)


@pytest.mark.parametrize("absent_in", [(), (2, 3, 7, 12)])
def test_fits_of_very_different_scales_each_equal_scikit_learns_though_a_site_misses_rounds(absent_in):
    problems = [problem(seed, scale) for seed, scale in enumerate([0.01, 1, 30])]

    def losses_at(state):
        rows = slice(None, None, 2 if state.passes in absent_in else 1)
        for parts, cav in zip(problems, state.trial, strict=True):
            centred, signs, weights = (part[rows] for part in parts)
            [loss], [gradient] = logistic_losses(centred, signs, weights[None], cav[None])
            yield loss, gradient, len(signs)

    for (points, signs, _), found in zip(problems, minimised(LbfgsState.from_zero(3, 31), 1, losses_at), strict=True):
        expected = LogisticRegression(class_weight="balanced", tol=1e-10, max_iter=10_000).fit(points, signs).coef_[0]
        assert np.linalg.norm(found[:-1] - expected) < 0.005 * np.linalg.norm(expected)


def test_a_model_with_no_examples_stays_at_zero():
    assert not minimised(LbfgsState.from_zero(1, 3), 1, lambda state: [(0.0, np.zeros(3), 0)]).any()


def test_the_classifier_on_presence_equals_scikit_learns():
    random, labels = np.random.default_rng(0), np.repeat([0, 1, 2], [50, 30, 10])
    present = np.c_[random.random((90, 6)) < 0.2 + 0.5 * (np.arange(6) % 3 == labels[:, None]), np.ones(90)]

    def losses_at(state):
        loss, gradient = softmax_loss(present, labels, state.trial.reshape(7, 3))
        return [(loss, gradient.ravel(), 90)]

    expected = LogisticRegression(tol=1e-10).fit(present[:, :-1], labels)
    found = minimised(LbfgsState.from_zero(1, 21), 3, losses_at).reshape(7, 3)
    np.testing.assert_allclose(found, np.c_[expected.coef_, expected.intercept_].T, atol=0.01)
