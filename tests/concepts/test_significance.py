import numpy as np
import pytest
from scipy import stats

from fedcore.analyses.concepts.tcav import uncertainty
from fedcore.analyses.concepts.tcav.cav import fit_cav, unit
from fedcore.analyses.concepts.tcav.uncertainty import (
    HALVES,
    against_random_directions,
    benjamini_hochberg,
    combine_tests,
    contrasts,
    mean_interval,
    score_interval,
)


def test_p_is_near_that_of_scipys_exact_permutation_test():
    values, is_concept = np.random.default_rng(3).normal(size=14) + np.repeat([1, 0], 7), np.arange(14) < 7
    p, z = uncertainty.permutation_test(contrasts(values, is_concept, np.arange(14), np.random.default_rng(0)))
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
        passed += uncertainty.permutation_test(sum(by_site))[0] <= 0.05
    assert 0 < passed <= stats.binom.ppf(0.99, 200, 0.05)


def test_a_concept_that_is_in_every_image_cannot_be_tested():
    is_concept, images = np.array([True, False, True, False]), np.array([0, 0, 1, 1])
    assert uncertainty.permutation_test(contrasts(np.arange(4.0), is_concept, images, np.random.default_rng(0))) is None


def test_the_correction_counts_only_the_concepts_that_were_tested():
    assert benjamini_hochberg([0.01, None, 0.04, 0.5]) == pytest.approx([0.01 * 3 / 1, None, 0.04 * 3 / 2, 0.5])
    assert (benjamini_hochberg([None]), benjamini_hochberg([0.2])) == ([None], [0.2])


def test_a_means_interval_from_sums_equals_scipys():
    values = np.random.default_rng(0).normal(size=9)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert mean_interval(values.sum(), (values**2).sum(), 9) == pytest.approx(tuple(expected))


def test_a_distinct_cluster_is_significant_along_its_own_direction_and_not_along_random_ones():
    random, is_concept = np.random.default_rng(0), np.arange(80) < 40
    activations = random.normal(size=(80, 256)) + np.outer(is_concept, direction := random.normal(size=256))
    contrast = activations[:40].mean(axis=0) - activations[40:].mean(axis=0)

    def p_values(gradient):
        shuffled = uncertainty.permutation_test(contrasts(activations @ gradient, is_concept, np.arange(80), random))
        return shuffled[0], combine_tests([shuffled], [against_random_directions(contrast, gradient)], 1)[0].p

    by_shuffling, by_the_two = (np.array([p_values(random.normal(size=256)) for _ in range(200)]) <= 0.05).sum(axis=0)
    assert 0 < by_the_two <= stats.binom.ppf(0.99, 200, 0.05) < by_shuffling / 3
    assert p_values(direction + 2 * random.normal(size=256))[1] < 0.01


def test_a_scores_interval_covers_repeats_with_other_negatives_and_images():
    random = np.random.default_rng(0)
    positives, typical = random.normal(size=(40, 64)) + 0.3, random.normal(0.03, 0.2, size=64)

    def counts(halves):
        negatives, gradients = random.normal(size=(40, 64)), unit(random.normal(typical, 0.3, size=(200, 64)))
        samples = [np.ones((2, 40), bool), *(random.random((halves, 2, 40)) < 0.5)]
        return np.array([(gradients @ fit_cav(positives[own], negatives[others]) > 0).sum() for own, others in samples])

    repeats = np.array([counts(0)[0] / 200 for _ in range(40)])
    intervals = np.array([score_interval(counts(HALVES), 200) for _ in range(10)])
    assert np.mean((intervals[:, :1] <= repeats) & (repeats <= intervals[:, 1:])) >= 0.9
    assert 1.96 * np.sqrt(0.25 / 200) < repeats.std() * 1.96 < np.diff(intervals).mean() / 2 < repeats.std() * 6


def test_only_the_discovered_concepts_second_test_is_corrected_and_tests_that_disagree_show_nothing():
    shuffled, directed = [(0.001, 3.0)] * 3 + [None], [(0.03, 2.2), (0.9, -0.1), (0.03, 2.2), (0.5, 1.0)]
    assert combine_tests(shuffled, directed, 2) == [(0.03, 2.2, 0.06), (1, 0, 1), (0.03, 2.2, 0.03), (None, None, None)]
