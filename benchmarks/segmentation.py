"""Our SAM2 generator against Meta's stock one, on real photos.

The stock masks take minutes a photo, so they are kept in build/stock-masks. Its speed is not kept: every run times it
afresh on a few photos, which is enough, as it prompts the same 1,024 points whatever a photo shows.
"""

import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import mean
from typing import Any, TypeVar

import numpy as np

from benchmarks.data import real_data
from benchmarks.masks import best_overlaps
from fedcore.concepts.extraction import AT_ONCE
from fedcore.data.images import read_image
from fedcore.files import replacing
from fedcore.models.compute import Precision, best_device, quickest_precision
from fedcore.models.sam2.generator import Sam2Segmenter
from fedcore.models.sam2.meta import MetaSegmenter
from fedcore.models.sam2.settings import QUALITIES
from fedcore.models.weights import model_folder

PHOTOS = slice(12, 24)  # by digest. The first 12 and the last 5 were used to choose the settings of `fast`.
TIMED = 3
MATCH = 0.7  # the IoU at which a stock mask counts as found
KEPT = Path("build/stock-masks")

T = TypeVar("T")


def measure() -> Iterator[dict[str, Any]]:
    folder, device, photos = model_folder("facebook/sam2.1-hiera-tiny"), best_device(), _photos()
    stock_masks, stock_seconds = _stock(MetaSegmenter(folder, device), photos)
    quickest = quickest_precision(device)
    settings: list[tuple[str, Precision]] = [("fast", quickest), ("fine", quickest), ("exact", "float32")]
    if device.type == "cpu" and quickest == "bfloat16":
        settings.insert(1, ("fast", "int8"))  # what a CPU without bfloat16 would use
    for quality, precision in settings:
        ours = Sam2Segmenter(folder, QUALITIES[quality], device, precision, AT_ONCE[device.type])
        ours([next(iter(photos.values()))])  # the first call also chooses kernels
        masks, seconds = _timed(ours, list(photos.values()))
        overlaps = [best_overlaps(theirs, found) for theirs, found in zip(stock_masks, masks, strict=True)]
        confirmed = [best_overlaps(found, theirs) for theirs, found in zip(stock_masks, masks, strict=True)]
        pooled = np.concatenate(overlaps)
        yield {
            "name": f"segmentation/{quality}/{device.type}/{precision}",
            "ours": seconds / len(photos),
            "peer": stock_seconds,
            "unit": "s/image",
            "ratio": stock_seconds * len(photos) / seconds,
            "recall": float(np.mean(pooled >= MATCH)),
            "precision": float(np.mean(np.concatenate(confirmed) >= MATCH)),
            "recallByPhoto": mean(float(np.mean(each >= MATCH)) for each in overlaps if len(each)),
            "lowestIou": float(pooled.min()),
            "masks": sum(map(len, masks)),
            "stockMasks": len(pooled),
        }


def _photos() -> dict[str, np.ndarray]:
    """In the order of their digests: a sample that nobody chose."""
    by_digest = dict(read_image(path)[:2] for path in real_data("imagenet-nette5").glob("*/*.jpg"))
    return {digest: by_digest[digest] for digest in sorted(by_digest)[PHOTOS]}


def _stock(generator: MetaSegmenter, photos: dict[str, np.ndarray]) -> tuple[list[np.ndarray], float]:
    masks, times = [], []
    for number, (digest, photo) in enumerate(photos.items()):
        if not (path := KEPT / f"{digest}.npz").exists() or number < TIMED:
            found, seconds = _timed(generator, photo)
            times.append(seconds)
            print(f"The stock generator took {seconds:.1f} s for photo {number + 1}.", file=sys.stderr)
            with replacing(path) as draft, draft.open("wb") as stream:
                np.savez_compressed(stream, masks=found)
        masks.append(np.load(path)["masks"])
    return masks, mean(times)


def _timed(segmenter: Callable[[T], T], photos: T) -> tuple[T, float]:
    began = time.perf_counter()
    return segmenter(photos), time.perf_counter() - began
