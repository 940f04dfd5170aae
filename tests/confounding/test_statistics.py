"""The sums of the check for site confounding, against scikit-learn and SciPy, and how often its tests err."""

import numpy as np
import pytest
from scipy import ndimage, stats
from sklearn.metrics import roc_auc_score

from fedcore.analyses.confounding.statistics import ALPHA, Contrast, Looks, SiteOnly, WithinSite, site_only_auroc
from fedcore.data import appearance
from fedcore.protocol.sums import added


def total(replies):
    return added(replies[0], replies)


def test_the_auroc_within_sites_weighs_each_sites_own_by_its_pairs():
    random = np.random.default_rng(0)
    sites = [
        (random.integers(0, 9, (n, 1)), random.random((n, 1)) < share) for n, share in [(40, 0.2), (90, 0.7), (9, 0)]
    ]
    found = total([WithinSite.of(scores + 2 * truth, truth, np.arange(len(truth))) for scores, truth in sites])
    areas = [roc_auc_score(truth[:, 0], (scores + 2 * truth)[:, 0]) for scores, truth in sites[:2]]
    pairs = [truth.sum() * (~truth).sum() for _, truth in sites[:2]]
    assert found.auroc(0).value == pytest.approx(np.average(areas, weights=pairs))


@pytest.mark.parametrize("images", [1, 10])
def test_its_interval_covers_the_true_figure_however_the_sites_shift_their_scores(images):
    random, covered, patients = np.random.default_rng(images), [], np.arange(60).repeat(images)
    for _ in range(400):
        replies = []
        for share, shift in [(0.2, -3), (0.5, 0), (0.8, 3)]:
            truth = (random.random(60) < share)[patients]
            noise = 0.7**0.5 * random.normal(size=60)[patients] + 0.3**0.5 * random.normal(size=len(patients))
            replies.append(WithinSite.of((truth + shift + noise)[:, None], truth[:, None], patients))
        _, low, high = total(replies).auroc(0)
        covered.append(low <= stats.norm.cdf(1 / 2**0.5) <= high)
    assert 0.92 <= np.mean(covered) <= 0.98


def test_the_site_only_auroc_is_that_of_each_sites_share_as_a_score():
    shares, tested = np.array([0.1, 0.6, 0.1, 0.9]), np.array([[30, 4], [10, 12], [7, 0], [1, 9]])
    scores, truth = shares.repeat(2).repeat(tested.ravel()), np.tile([0, 1], 4).repeat(tested.ravel())
    assert site_only_auroc(shares, tested) == pytest.approx(roc_auc_score(truth, scores))


def is_given_away(random, shares, size):
    trained = random.binomial(size, shares) / size
    tests = [(random.random(size) < share)[:, None] for share in shares]
    replies = [
        SiteOnly.of(own[None], trained.mean()[None], truth, np.arange(size), False)
        for own, truth in zip(trained, tests, strict=True)
    ]
    return total(replies).gives_away(0)


@pytest.mark.parametrize(("sites", "size"), [(3, 15), (40, 4)])
def test_sites_with_one_case_mix_give_nothing_away_and_unlike_ones_do(sites, size):
    random = np.random.default_rng(sites)
    assert np.mean([is_given_away(random, np.full(sites, 0.3), size) for _ in range(300)]) <= 2 * ALPHA
    assert np.mean([is_given_away(random, np.resize([0.05, 0.9], sites), size) for _ in range(50)]) >= 0.9


@pytest.mark.parametrize("size", [20, 200])
def test_the_site_only_interval_covers_the_true_balanced_accuracy(size):
    """Three in five of the ill are at the first site, and two in five of the healthy."""
    random, covered = np.random.default_rng(size), []
    for _ in range(400):
        replies = [
            SiteOnly.of(np.array([share]), np.array([0.5]), random.random((size, 1)) < share, np.arange(size), False)
            for share in (0.6, 0.4)
        ]
        found = total(replies).balanced_accuracy(0)
        covered.append(found.low <= 0.6 <= found.high)
    assert 0.92 <= np.mean(covered) <= 0.98


def contrast_of(sites):
    means = total([Looks.of(strata) for strata in sites]).means
    return total([Contrast.of(strata, means) for strata in sites])


def test_a_difference_in_looks_is_significant_where_scipys_contingency_test_says_so():
    random, verdicts = np.random.default_rng(0), []
    for shift in np.linspace(0, 1.2, 60):
        sites = [random.normal(shift * (site == 0), 1, (50, 1)) for site in range(3)]
        table = [np.bincount(1 * (rows[:, 0] > np.mean(sites)), minlength=2) for rows in sites]
        p = stats.chi2.sf(stats.chi2_contingency(table).statistic * 149 / 150, 2)
        verdicts.append(bool(contrast_of([[rows] for rows in sites]).differences()))
        assert verdicts[-1] == (p < ALPHA)
    assert set(verdicts) == {False, True}


def test_label_skew_alone_makes_no_sites_look_different_even_with_outliers():
    random, alarms = np.random.default_rng(0), []
    for _ in range(200):
        sizes = np.array([random.multinomial(100, random.dirichlet([0.3] * 6)) for _ in range(3)]).T
        sites = [[5 * label + random.lognormal(0, label + 0.2, (n, 7)) for label, n in enumerate(own)] for own in sizes]
        alarms.append(bool(contrast_of(sites).differences()))
    assert np.mean(alarms) <= 0.05


def test_each_statistic_of_appearance_answers_to_its_own_edit():
    image = np.random.default_rng(0).integers(60, 160, (50, 50, 1)).repeat(3, axis=2).astype(np.uint8)
    red, _, blue = 51 * np.eye(3)
    framed = np.pad(image[4:-4, 4:-4], [(4, 4), (4, 4), (0, 0)])

    def change(edited, name):
        return (appearance.of_image(edited.astype(np.uint8)) - appearance.of_image(image))[
            appearance.OF_IMAGES.index(name)
        ]

    assert change(image + 51, "brightness") == pytest.approx(0.2, abs=1e-5)
    assert change(image + red, "redness") == pytest.approx(0.2, abs=1e-5)
    assert change(image + blue, "blueness") == pytest.approx(0.2, abs=1e-5)
    assert change(image + blue, "saturation") == pytest.approx(0.2, abs=1e-5)
    assert change(2 * (image - 60), "contrast") == pytest.approx(image.std() / 255, abs=1e-5)
    assert change(ndimage.uniform_filter(image, (3, 3, 1)), "sharpness") < -0.2
    assert change(framed, "border") == pytest.approx(-(1 - 0.84**2) * image.mean() / 255, abs=0.005)
    assert np.isfinite(appearance.of_image(image[:1, :1])).all()
    np.testing.assert_allclose(appearance.of_text("Ab 12!?."), [np.log(9), 1 / 8, 2 / 8, 3 / 8])
