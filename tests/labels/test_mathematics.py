import numpy as np
import pytest
from cleanlab.filter import find_label_issues
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.linear_model import Ridge as Oracle
from sklearn.metrics import f1_score

from fedcore.analyses.label_errors.confident_learning import ClassScores, doubts_in
from fedcore.analyses.label_errors.margins import MAX_STRANGENESS, Margins
from fedcore.analyses.label_errors.ridge import LeftOut, Moments
from fedcore.analyses.label_errors.suspects import compare_sites
from fedcore.analyses.provenance.influence import influences
from fedcore.protocol.sums import added


@pytest.mark.parametrize("seed", range(3))
def test_a_site_scores_each_patient_as_the_pooled_regression_without_them_would(seed):
    random = np.random.default_rng(seed)
    features, labels, patients = random.normal(1, 1, (60, 9)), random.integers(0, 3, 60), random.integers(0, 12, 25)
    parts = [Moments.of(features[rows], labels[rows], 3) for rows in (slice(25), slice(25, 60))]
    scores = LeftOut(added(parts[0], parts), features[:25], labels[:25], patients).scores(penalty=2)
    for patient in set(patients):
        rows = np.flatnonzero(patients == patient)
        refitted = Oracle(alpha=2).fit(np.delete(features, rows, 0), np.eye(3)[np.delete(labels, rows)])
        assert scores[rows] == pytest.approx(refitted.predict(features[rows]))


def noisy(random, error_rate, separation=3.0, count=3000):
    truth = random.integers(0, 4, count)
    labels = np.where(random.random(count) < error_rate, (truth + random.integers(1, 4, count)) % 4, truth)
    return separation * np.eye(4)[truth] + random.normal(size=(count, 4)), labels, truth


@pytest.mark.parametrize("error_rate", [0.05, 0.2, 0.4])
def test_the_list_is_as_good_as_cleanlabs_on_the_same_probabilities(error_rate):
    logits, labels, truth = noisy(np.random.default_rng(0), error_rate)
    doubts = doubts_in(logits, labels, ClassScores.of(logits, labels).thresholds)
    ours, theirs = np.isin(np.arange(len(labels)), doubts.rows), find_label_issues(labels, softmax(logits, 1), n_jobs=1)
    assert f1_score(labels != truth, ours) > max(0.75, f1_score(labels != truth, theirs) - 0.02)
    assert np.mean(doubts.suggested == truth[doubts.rows]) > 0.8
    assert (np.diff(doubts.margins) <= 0).all()


def test_right_labels_of_distinct_classes_leave_the_list_empty():
    logits, labels, _ = noisy(np.random.default_rng(0), 0, separation=8)
    assert not len(doubts_in(logits, labels, ClassScores.of(logits, labels).thresholds).rows)


def test_strangeness_is_one_by_chance_and_far_more_under_another_camera():
    random = np.random.default_rng(0)
    labels, features = np.tile([0, 1], 300), random.normal(size=(600, 100))
    features[:, 0] += 3 * labels

    def strangeness():
        return LeftOut(Moments.of(features, labels, 2), features[:200], labels[:200], np.arange(200)).strangeness(1)

    assert strangeness() == pytest.approx([1, 1], abs=0.4)
    features[:200, 1] += 2
    assert (strangeness() > MAX_STRANGENESS).all()


def site(random, sizes=(110, 110), separation=3.0, shift=0.0, gain=1.0, wrong=(0, 0), copies=1):
    """Margins of two classes, under a camera if they are shifted. The shares `wrong` get the other class's label."""
    truth = np.repeat([0, 1], sizes)
    margins = gain * (separation * (truth - 0.5) + random.normal(size=len(truth))) + shift
    labels = np.where(random.random(len(truth)) < np.take(wrong, truth), 1 - truth, truth)
    rows = np.repeat(np.arange(len(truth)), copies)
    return Margins.of(np.outer(margins, [-0.5, 0.5])[rows], labels[rows], rows, np.full(2, 9 if shift else 1))


def named(seed, **odd):
    random = np.random.default_rng(seed)
    return compare_sites({"a": site(random), "b": site(random), "odd": site(random, **odd)}).suspects


def in_short(suspects):
    return sorted((one.site, one.truth, one.label) for one in suspects)


@pytest.mark.parametrize("camera", [{}, {"shift": 3, "gain": 0.5}])
def test_a_site_that_mislabels_two_fifths_of_a_class_is_named_under_any_camera(camera):
    found = [named(seed, wrong=(0.4, 0), **camera) for seed in range(20)]
    assert sum(in_short(own) == [("odd", 0, 1)] for own in found) >= 18
    assert np.mean([one.share for own in found for one in own]) == pytest.approx(44 / 154, abs=0.06)


@pytest.mark.parametrize(
    "odd",
    [
        {},
        {"sizes": (15, 900)},
        {"sizes": (0, 300)},
        {"copies": 10},
        {"shift": 3, "gain": 0.3},
        {"shift": 1, "separation": 1.5},
    ],
    ids=str,
)
def test_a_camera_a_case_mix_or_repeated_patients_get_nobody_named(odd):
    assert sum(bool(named(seed, **odd)) for seed in range(200)) <= 15  # a true rate of 1 in 20 seldom exceeds that


def test_a_site_that_gives_all_of_a_class_anothers_label_or_swaps_two_is_named():
    assert in_short(named(0, wrong=(0.9, 0))) == [("odd", 0, 1)]
    assert in_short(named(0, wrong=(1, 1), shift=2)) == [("odd", 0, 1), ("odd", 1, 0)]


@pytest.mark.parametrize(("size", "separation"), [(110, 3), (12, 3), (110, 0.8)])
def test_a_test_is_said_to_have_power_only_where_it_would_find_the_errors(size, separation):
    claims, hits = [], []
    for random in map(np.random.default_rng, range(20)):
        sites = {name: site(random, (size, size), separation) for name in "abc"}
        claims.append(compare_sites(sites).power["c"].with_power / 2)
        hits.append(bool(compare_sites(sites | {"c": site(random, (size, size), separation, wrong=(0.4, 0))}).suspects))
    assert np.mean(claims) == pytest.approx(np.mean(hits), abs=0.25)


def test_the_variances_of_separation_and_spread_are_those_of_repeated_samples():
    pairs = [site(np.random.default_rng(seed), (40, 150)).pair(0, 1) for seed in range(1000)]
    for estimates in ([one.separation for one in pairs], [one.spread for one in pairs]):
        values, variances = np.transpose(estimates)
        assert variances.mean() == pytest.approx(values.var(), rel=0.15)


def test_influences_are_the_changes_that_refitting_without_each_example_makes():
    random = np.random.default_rng(0)
    features, query = random.normal(size=(80, 5)), random.normal(size=5)
    has_class = features[:, 0] + random.normal(size=80) > 0
    padded = np.column_stack([features, np.ones(80)])

    def fitted(rows):
        return LogisticRegression(C=0.5, fit_intercept=False, tol=1e-10).fit(padded[rows], has_class[rows])

    whole = fitted(np.arange(80))
    falls = [(whole.coef_ - fitted(np.delete(np.arange(80), row)).coef_)[0] @ [*query, 1] for row in range(80)]
    estimated = influences(query, features, whole.predict_proba(padded)[:, 1], has_class, penalty=2)
    assert estimated == pytest.approx(falls, abs=0.05 * np.abs(falls).max())
