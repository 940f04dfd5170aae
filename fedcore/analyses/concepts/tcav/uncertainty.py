"""How far a TCAV score can be trusted: intervals over refitted CAVs, and two tests of significance.

A CAV is fitted again on random halves of its examples and negatives. The halves' estimates vary about the full fit's
as much as that would vary between samples (the delete-half jackknife). The choice of test images adds more variance.
The intervals say where a repeat of the analysis would fall, so they count that twice: for this run and for the repeat.

A concept is significant only if it passes both tests. The first shuffles its examples with its negatives along the
class's mean gradient. But a cluster differs from its negatives along nearly any direction, so the second keeps the
cluster and randomises the gradient. The usual t-test over redrawn negatives does neither, and passes random concepts.
"""

import math
from typing import NamedTuple

import numpy as np

Interval = tuple[float, float]  # 95%
Test = tuple[float, float]  # a p-value and a z-score
HALVES, SHUFFLES = 8, 999
FALSE_DISCOVERY_RATE = 0.05


class Significance(NamedTuple):
    p: float | None
    z: float | None
    q: float | None


def score_interval(positive: np.ndarray, images: int) -> Interval | None:
    """The interval of a TCAV score, computed on the arcsine scale, where a share's variance is nearly constant.

    `positive` counts the images with a positive derivative along the full CAV, and then along each half's.
    """
    if not images:
        return None
    angles = np.arcsin(np.sqrt(positive / images))
    low, high = np.sin(np.clip(_prediction_interval(angles, 1 / (4 * images)), 0, math.pi / 2)) ** 2
    return low, high


def sensitivity_interval(cosines: np.ndarray, square: float, images: int) -> Interval | None:
    """The interval of a sensitivity, which is the mean cosine between the gradients and the CAV.

    `cosines` are the sums for the full CAV and then for each half's. `square` is the full CAV's sum of squares.
    """
    if images < 2:
        return None
    return _prediction_interval(cosines / images, max(0, square - cosines[0] ** 2 / images) / (images - 1) / images)


def _prediction_interval(estimates: np.ndarray, variance_by_images: float) -> Interval:
    from scipy.stats import t

    whole, *halves = estimates
    by_examples = np.mean((np.array(halves) - whole) ** 2)
    half_width = math.sqrt(t.ppf(0.975, len(halves)) ** 2 * by_examples + 2 * 1.96**2 * variance_by_images)
    return whole - half_width, whole + half_width


def against_random_directions(contrast: np.ndarray, gradient: np.ndarray) -> Test | None:
    """The second test: the dot product of `contrast` and `gradient`, against gradients with random signs by channel.

    `contrast` is the positives' mean activation less the negatives'. The p-value is two-sided.
    """
    terms = contrast * gradient
    if not terms.any():
        return None
    z = float(terms.sum() / np.linalg.norm(terms))
    return math.erfc(abs(z) / math.sqrt(2)), z


def combine_tests(shuffled: list[Test | None], directed: list[Test | None], discovered: int) -> list[Significance]:
    """Each concept's weaker result of the two tests. If their signs differ, the p-value is 1.

    The first `discovered` concepts were found, and the rest are the user's own. Those are few and were chosen in
    advance, so their second test, which has little power, is not corrected.
    """
    first_p, second_p = ([test[0] if test else None for test in tests] for tests in (shuffled, directed))
    q_values = zip(
        benjamini_hochberg(first_p), benjamini_hochberg(second_p[:discovered]) + second_p[discovered:], strict=True
    )
    found = []
    for first, second, both_q in zip(shuffled, directed, q_values, strict=True):
        if not (first and second):
            found.append(Significance(None, None, None))
        elif first[1] * second[1] > 0:
            found.append(Significance(*max(first, second), max(q or 0 for q in both_q)))
        else:
            found.append(Significance(1, 0, 1))
    return found


def contrasts(
    values: np.ndarray, is_concept: np.ndarray, images: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """One site's part of the permutation test's statistic: the observed value, and then one for each shuffle.

    An image's segments are correlated, so whole images are shuffled, and one that has the concept is never a negative.
    Where a site has groups of segments they take the place of `images`, as the shuffled sums could be solved for each
    unit.
    """
    is_used = is_concept | ~np.isin(images, images[is_concept])
    _, first, units, sizes = np.unique(images[is_used], return_index=True, return_inverse=True, return_counts=True)
    if len(np.unique(roles := is_concept[is_used][first])) < 2:
        return np.zeros(1 + SHUFFLES)
    means = np.bincount(units, values[is_used]) / sizes
    return np.vstack([roles, random.permuted(np.tile(roles, (SHUFFLES, 1)), axis=1)]) @ (means - means.mean())


def permutation_test(summed: np.ndarray) -> Test | None:
    """The first test, from the sites' summed `contrasts`. It is two-sided, and None if no site could shuffle."""
    if not (std := float(np.sqrt(np.mean(summed[1:] ** 2)))):
        return None
    return float(np.mean(np.abs(summed) >= abs(summed[0]) - 1e-9 * std)), float(summed[0] / std)


def benjamini_hochberg(p_values: list[float | None]) -> list[float | None]:
    """The q-values of Benjamini and Hochberg (1995), among the concepts that were tested."""
    from scipy.stats import false_discovery_control

    adjusted = iter(false_discovery_control([p for p in p_values if p is not None]).reshape(-1).tolist())
    return [None if p is None else next(adjusted) for p in p_values]


def mean_interval(summed: float, squares: float, count: int) -> Interval | None:
    """Student's 95% confidence interval for a mean, from the sum, the sum of squares and the count."""
    from scipy.stats import t

    if count < 2:
        return None
    half_width = t.ppf(0.975, count - 1) * math.sqrt(max(0, squares - summed**2 / count) / (count - 1) / count)
    return summed / count - half_width, summed / count + half_width
