"""How far a TCAV score can be trusted: intervals over refitted CAVs, and two tests of significance.

A CAV is fitted again on random halves of its examples and negatives. A half's estimate varies about the whole's as much
as the whole's would between samples (the delete-half jackknife). The intervals add the choice of test images, and say
where a repeat of the analysis would fall, so they count the images' variance for both.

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
    """`positive` counts the images on the side of the whole CAV, and then of each half's. It works on arcsines."""
    if not images:
        return None
    angles = np.arcsin(np.sqrt(positive / images))
    low, high = np.sin(np.clip(_for_a_repeat(angles, 1 / (4 * images)), 0, math.pi / 2)) ** 2
    return low, high


def sensitivity_interval(cosines: np.ndarray, square: float, images: int) -> Interval | None:
    """`cosines` are the sums for the whole CAV and then for each half's, and `square` is the whole's sum of squares."""
    if images < 2:
        return None
    return _for_a_repeat(cosines / images, max(0, square - cosines[0] ** 2 / images) / (images - 1) / images)


def _for_a_repeat(estimates: np.ndarray, variance_by_images: float) -> Interval:
    from scipy.stats import t

    whole, *halves = estimates
    by_examples = np.mean((np.array(halves) - whole) ** 2)
    half_width = math.sqrt(t.ppf(0.975, len(halves)) ** 2 * by_examples + 2 * 1.96**2 * variance_by_images)
    return whole - half_width, whole + half_width


def against_random_directions(contrast: np.ndarray, gradient: np.ndarray) -> Test | None:
    """The two-sided p-value and the z-score of their dot product, among gradients whose channels have random signs."""
    terms = contrast * gradient
    if not terms.any():
        return None
    z = float(terms.sum() / np.linalg.norm(terms))
    return math.erfc(abs(z) / math.sqrt(2)), z


def by_both(shuffled: list[Test | None], directed: list[Test | None], discovered: int) -> list[Significance]:
    """Each concept's weaker result of the two tests. Tests that point different ways show nothing.

    The first `discovered` concepts were found, and the rest are the user's own. Those are few and were chosen in
    advance, so their second test, which has little power, is not corrected.
    """
    first_p, second_p = ([test[0] if test else None for test in tests] for tests in (shuffled, directed))
    q_values = zip(corrected(first_p), corrected(second_p[:discovered]) + second_p[discovered:], strict=True)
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


def tested(summed: np.ndarray) -> Test | None:
    """The two-sided p-value, and the z-score against the shuffles. None if no site could shuffle."""
    if not (std := float(np.sqrt(np.mean(summed[1:] ** 2)))):
        return None
    return float(np.mean(np.abs(summed) >= abs(summed[0]) - 1e-9 * std)), float(summed[0] / std)


def corrected(p_values: list[float | None]) -> list[float | None]:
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
