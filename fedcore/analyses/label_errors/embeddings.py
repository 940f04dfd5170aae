"""DINOv2's embedding of each of a site's images. No label has shaped it, so it cannot have learnt a wrong one."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from fedcore.analyses.patches import AT_ONCE, embedder
from fedcore.data.cache import Cache
from fedcore.data.dataset import Dataset
from fedcore.data.manifest import Example, Progress
from fedcore.spec.shortcuts import PATCH_MODEL


def embeddings(
    data: Dataset, examples: Sequence[Example], size: int, kept: Cache, progress: Progress
) -> Iterator[np.ndarray]:
    """Yields a unit vector for each example. The cache keeps it for later runs."""
    for start in range(0, len(examples), AT_ONCE):
        progress(start, len(examples))
        yield from _of_batch(data, examples[start : start + AT_ONCE], size, kept)


def _of_batch(data: Dataset, batch: Sequence[Example], size: int, kept: Cache) -> Iterator[np.ndarray]:
    @cache
    def computed() -> dict[Example, np.ndarray]:
        return dict(zip(batch, embedder(size)(list(map(data.image, batch))), strict=True))

    def of(example: Example) -> np.ndarray:
        return kept.array("embedding", [PATCH_MODEL, size, data.pixel_key(example)], lambda: computed()[example])

    return map(of, batch)
