import numpy as np
import pytest
from scipy import stats

from fedcore.analyses.concepts.tcav import cav
from fedcore.analyses.concepts.tcav.cav import contrasts, corrected
from fedcore.analyses.concepts.tcav.workflow import mean_interval


def test_p_is_near_that_of_scipys_exact_permutation_test():
    values, is_concept = np.random.default_rng(3).normal(size=14) + np.repeat([1, 0], 7), np.arange(14) < 7
    p, z = cav.tested(contrasts(values, is_concept, np.arange(14), np.random.default_rng(0)))
    exact = stats.permutation_test((values[:7], values[7:]), lambda a, b: a.mean() - b.mean(), n_resamples=np.inf)
    assert p == pytest.approx(exact.pvalue, abs=3 * np.sqrt(exact.pvalue / 999))
    assert np.sign(z) == np.sign(exact.statistic)


def test_neither_alike_segments_of_one_image_nor_a_difference_between_sites_passes_for_a_concept():
    random, images, passed = np.random.default_rng(0), np.repeat(np.arange(12), 5), 0
    for _ in range(200):
        by_site = [
            contrasts(random.normal(offset, size=12)[images], images < with_it, images, random)
            for offset, with_it in [(5, 10), (-5, 2)]
        ]
        passed += cav.tested(sum(by_site))[0] <= 0.05
    assert 0 < passed <= stats.binom.ppf(0.99, 200, 0.05)


def test_a_concept_that_is_in_every_image_cannot_be_tested():
    is_concept, images = np.array([True, False, True, False]), np.array([0, 0, 1, 1])
    assert cav.tested(contrasts(np.arange(4.0), is_concept, images, np.random.default_rng(0))) is None


def test_the_correction_counts_only_the_concepts_that_were_tested():
    assert corrected([0.01, None, 0.04, 0.5]) == pytest.approx([0.01 * 3 / 1, None, 0.04 * 3 / 2, 0.5])
    assert (corrected([None]), corrected([0.2])) == ([None], [0.2])


def test_a_means_interval_from_sums_equals_scipys():
    values = np.random.default_rng(0).normal(size=9)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert mean_interval(values.sum(), (values**2).sum(), 9) == pytest.approx(tuple(expected))
