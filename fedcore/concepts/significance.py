"""A permutation test of a concept against its negatives, along the class's mean gradient, in one small sum.

The usual t-test over redrawn negatives keeps the concept's own sample fixed, and so passes many random concepts.
"""

import numpy as np

SHUFFLES = 999
FALSE_DISCOVERIES = 0.05


def contrasts(
    values: np.ndarray, is_concept: np.ndarray, images: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """One site's part of the statistic: as it is, and then after each shuffle.

    The segments of an image are alike, so whole images are shuffled. One that has the concept is no negative.
    Groups of segments take the place of `images` where a site has them, as the shuffles' sums can be solved for each.
    """
    counts = is_concept | ~np.isin(images, images[is_concept])
    _, first, places, sizes = np.unique(images[counts], return_index=True, return_inverse=True, return_counts=True)
    if len(np.unique(roles := is_concept[counts][first])) < 2:
        return np.zeros(1 + SHUFFLES)
    means = np.bincount(places, values[counts]) / sizes
    return np.vstack([roles, random.permuted(np.tile(roles, (SHUFFLES, 1)), axis=1)]) @ (means - means.mean())


def tested(summed: np.ndarray) -> tuple[float, float] | None:
    """The two-sided p, and the contrast in standard deviations of the shuffles'. None if no site could shuffle."""
    if not (spread := float(np.sqrt(np.mean(summed[1:] ** 2)))):
        return None
    return float(np.mean(np.abs(summed) >= abs(summed[0]) - 1e-9 * spread)), float(summed[0] / spread)


def corrected(ps: list[float | None]) -> list[float | None]:
    """By Benjamini and Hochberg (1995), among those that were tested."""
    from scipy.stats import false_discovery_control

    adjusted = iter(false_discovery_control([p for p in ps if p is not None]).reshape(-1).tolist())
    return [None if p is None else next(adjusted) for p in ps]
