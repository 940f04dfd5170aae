"""Which images a site segments, and the fixed groups in which whole images enter sums.

Under a `leastGroup`, a class's images are cut into batches that depend on the data alone, and a sample is a number of
whole batches. No group reaches across two batches, so runs with different `imagesPerClass` share their groups.
"""

from itertools import chain, count

import numpy as np

from fedcore.concepts.recipe import Recipe
from fedcore.data.manifest import Example, Split
from fedcore.data.patients import blocks
from fedcore.federation.site import Site

FIRST_BATCH_ENDS, BATCH = (8, 30), 100  # in images. Later batches end at multiples of the last.


def sampled_batches(site: Site, recipe: Recipe, *splits: Split) -> list[list[Example]]:
    """Each class's first batches, until they hold `imagesPerClass` images."""
    asked, batches = recipe.spec.images_per_class, []
    for name in recipe.classes:
        examples = site.data.examples(*splits, classes=[name])
        if site.least_patients == 1:
            batches.append(examples[:asked])
        else:
            spans = blocks(examples, site.least_patients, chain(FIRST_BATCH_ENDS, count(BATCH, BATCH)))
            batches += [examples[span.start : span.stop] for span in spans if span.start < asked]
    return batches


def image_groups(site: Site, batches: list[list[Example]]) -> np.ndarray:
    """For each image of the `batches` in turn, the position of the first image of its group."""
    if site.least_patients == 1:
        return np.arange(sum(map(len, batches)))
    sizes = np.array([len(span) for batch in batches for span in blocks(batch, site.least_patients)], np.int64)
    return np.repeat(sizes.cumsum() - sizes, sizes)
