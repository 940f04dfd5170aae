"""What a site brings to the search for regions: groups of its patches, each from enough patients.

Common patterns, such as hair, come from k-means. A small mark on one class is too rare for that, so marks are mined as
discriminative patches (Singh, Gupta and Efros 2012): those that recur in a class's images and not in the others.
"""

from collections.abc import Iterator

import numpy as np

from fedcore.analyses.concepts.kmeans import nearest
from fedcore.analyses.concepts.tcav.cav import unit
from fedcore.analyses.patches import Patches

Group = tuple[np.ndarray, int]  # a unit vector, and the number of patients behind it
GROUPED_IMAGES, PATCHES_PER_IMAGE, GROUPS, LLOYD_STEPS = 300, 40, 128, 8
MINED_IMAGES, EXEMPLARS, REFINEMENTS = 48, 768, 2
MARKS_PER_CLASS, SAME_MARK = 2, 0.5  # the second is a cosine
MIN_CONTRAST, MARK_CONTRAST = 0.3, 0.5  # in PACS, a real part that other sites lack reaches 0.4, and a planted mark 0.6
EXACT, FARTHER, LACKS = 0.9, 4, 0.2  # a presence, a ratio of two distances from a pattern, and a contrast
MIN_IMAGES = 8  # of a class, and of the others, for a contrast


def contrast(inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
    """By how much a class has each pattern more than the other classes do. Both are (images, patterns) of presence.

    Each side counts by its upper half, so that a mark on half of a class is as plain as one on all of it.
    """
    return _upper_half(inside).mean(axis=0) - _upper_half(outside).mean(axis=0)


def is_mark(inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
    """Whether each pattern marks a class. One that recurs almost exactly, as no natural part does, needs less contrast.

    DINOv2 sees any two marks as a little alike, so a mark on another class lowers the contrast. It is then enough that
    the other classes lie several times as far from the pattern.
    """
    presence = _upper_half(inside).mean(axis=0)
    if_exact = np.maximum(LACKS, (FARTHER - 1) * (1 - presence))
    return contrast(inside, outside) >= np.where(presence >= EXACT, if_exact, MARK_CONTRAST)


def comparable(patches: Patches) -> Iterator[tuple[int, np.ndarray]]:
    """The classes that have enough patients for a contrast here, each with whether the examples have it."""
    least = max(MIN_IMAGES, 2 * patches.site.least_patients)
    for label, is_member in enumerate(patches.cases.against_rest()[0].T):
        if min(is_member.sum(), (~is_member).sum()) >= least:
            yield label, is_member


def common_groups(patches: Patches, centre: np.ndarray, random: np.random.Generator) -> list[Group]:
    if not (images := min(GROUPED_IMAGES, len(patches.examples))):
        return []
    tokens = patches.centred(slice(images), centre)
    owners = np.arange(images).repeat(PATCHES_PER_IMAGE)
    points = tokens[owners, random.integers(tokens.shape[1], size=len(owners))]
    means = random.choice(points, min(GROUPS, len(points)), replace=False)
    for _ in range(LLOYD_STEPS):
        members = (groups := nearest(points, means)) == np.unique(groups)[:, None]
        means = members.astype(np.float32) @ points / members.sum(axis=1, keepdims=True, dtype=np.float32)
    found = [(unit(mean), len(np.unique(owners[own]))) for mean, own in zip(means, members, strict=True)]
    return [group for group in found if group[1] >= patches.site.least_patients]


def marks(patches: Patches, is_member: np.ndarray, centre: np.ndarray, random: np.random.Generator) -> list[Group]:
    """The patterns that best tell one class from the others at this site."""
    images = max(MINED_IMAGES, 2 * patches.site.least_patients)
    inside, outside = (patches.centred(np.flatnonzero(side)[:images], centre) for side in (is_member, ~is_member))

    def presences(vectors: np.ndarray) -> list[np.ndarray]:
        return [np.stack([(image @ vectors.T).max(axis=0) for image in side]) for side in (inside, outside)]

    exemplars, chosen = random.choice(np.concatenate(inside), EXEMPLARS, replace=False), list[np.ndarray]()
    for exemplar in exemplars[np.argsort(-contrast(*presences(exemplars)), kind="stable")]:
        if len(chosen) < MARKS_PER_CLASS and all(exemplar @ other < SAME_MARK for other in chosen):
            chosen.append(exemplar)
    sides = presences(refined := np.stack([_refined(exemplar, inside) for exemplar in chosen]))
    return [(vector, len(inside) // 2) for vector in refined[(contrast(*sides) >= MIN_CONTRAST) | is_mark(*sides)]]


def _refined(vector: np.ndarray, images: np.ndarray) -> np.ndarray:
    """The mean of the best patches of the half of the images that are most like it. No one patch is left in that."""
    for _ in range(REFINEMENTS):
        cosines = images @ vector
        rows = np.argsort(-cosines.max(axis=1), kind="stable")[: len(images) // 2]
        vector = unit(images[rows, cosines[rows].argmax(axis=1)].sum(axis=0))
    return vector


def _upper_half(presence: np.ndarray) -> np.ndarray:
    return np.sort(presence, axis=0)[len(presence) // 2 :]
