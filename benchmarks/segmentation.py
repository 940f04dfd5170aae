"""Our SAM2 generator against Meta's stock one, on real photos.

The stock generator takes minutes a photo, so it is run on only a few. That is enough to time it, as it prompts the same
1,024 points whatever a photo shows. Ours takes a share of the photos after each of those, so that a change in the
machine's speed meets both. The other photos' stock masks come from `exact`, once it has given the same masks as the
stock generator on those few. They are kept in build/stock-masks.
"""

import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from benchmarks.data import real_data
from benchmarks.masks import best_overlaps
from benchmarks.rows import Row, cost
from benchmarks.stamps import Stamp
from fedcore.core.files import replacing
from fedcore.core.process import keep_freed_memory
from fedcore.data.readers.images import read_image
from fedcore.models.devices import Precision, best_device, quickest_precision
from fedcore.models.download import model_folder
from fedcore.models.foundation.catalogue import AT_ONCE, QUALITIES
from fedcore.models.foundation.sam2.generator import Sam2Segmenter
from fedcore.models.foundation.sam2.meta import MetaSegmenter

PHOTOS = slice(24, 44)  # by digest. The first 24 and the last 16 were seen in choosing the settings.
TIMED, RETINAS = 3, 12
MATCH = 0.7  # the IoU at which a stock mask counts as found
EXACT: tuple[str, Precision] = ("exact", "float32")
KEPT = Path("build/stock-masks")

T = TypeVar("T")


def measure() -> Iterator[Row]:
    keep_freed_memory()  # as a worker does. The peer has it too.
    folder, device, photos = model_folder("facebook/sam2.1-hiera-tiny"), best_device(), _photos()
    quickest, digests = quickest_precision(device), list(photos)
    settings: list[tuple[str, Precision]] = [("fast", quickest), ("fine", quickest), EXACT]
    if device.type == "cpu" and quickest == "bfloat16":
        settings.insert(1, ("fast", "int8"))  # what a CPU without bfloat16 would use
    stock, stock_seconds = MetaSegmenter(folder, device), 0.0
    ours = {key: Sam2Segmenter(folder, QUALITIES[key[0]], device, key[1], AT_ONCE[device.type]) for key in settings}
    found, seconds = {key: dict[str, np.ndarray]() for key in settings}, dict.fromkeys(settings, 0.0)
    stamps = {key: _stamps_found(ours[key]) for key in settings if key[0] == "fast"}  # which also chooses kernels
    for turn in range(TIMED):
        masks, took = _timed(partial(stock, photos[digests[turn]]))
        print(f"The stock generator took {took:.1f} s.", file=sys.stderr)
        _keep(digests[turn], masks)
        stock_seconds += took
        for key, segment in ours.items():
            share = [digests[turn]] if key[0] == "exact" and device.type == "cpu" else digests[turn::TIMED]
            own, took = _timed(partial(segment, [photos[digest] for digest in share]))
            found[key] |= zip(share, own, strict=True)
            seconds[key] += took

    exact = _agreement({digest: found[EXACT][digest] for digest in digests[:TIMED]})
    assert exact["recall"] == exact["precision"] == 1, "exact cannot stand in for the stock generator"
    for digest in (digest for digest in digests if not _path(digest).exists()):
        _keep(digest, ours[EXACT]([photos[digest]])[0])
    for key in settings:
        name = f"segmentation/{key[0]}/{device.type}/{key[1]}"
        row = cost(name, seconds[key] / len(found[key]), stock_seconds / TIMED, "s/image") | _agreement(found[key])
        yield row | ({"stampsFound": [stamps[key], RETINAS]} if key in stamps else {})


def _photos() -> dict[str, np.ndarray]:
    """In the order of their digests: a sample that nobody chose."""
    by_digest = dict(read_image(path)[:2] for path in real_data("imagenet-nette5").glob("*/*.jpg"))
    return {digest: by_digest[digest] for digest in sorted(by_digest)[PHOTOS]}


def _agreement(found: dict[str, np.ndarray]) -> Row:
    pairs = [(np.load(_path(digest))["masks"], masks) for digest, masks in found.items()]
    recalled = np.concatenate([best_overlaps(theirs, own) for theirs, own in pairs])
    confirmed = np.concatenate([best_overlaps(own, theirs) for theirs, own in pairs])
    is_small = np.concatenate([theirs.mean(axis=(1, 2)) < 0.01 for theirs, _ in pairs])
    return {
        "photos": len(found),
        "recall": float(np.mean(recalled >= MATCH)),
        "recallOfSmall": [int(np.sum(recalled[is_small] >= MATCH)), int(is_small.sum())],
        "precision": float(np.mean(confirmed >= MATCH)),
        "lowestIou": float(recalled.min()),
        "masks": len(confirmed),
        "stockMasks": len(recalled),
    }


def _stamps_found(segment: Sam2Segmenter) -> int:
    """Each lies somewhere on a retina, and covers 0.5 to 2% of the image."""
    random, found = np.random.default_rng(0), 0
    files = sorted(real_data("fundus").glob("*/*"))
    for index in random.choice(len(files), RETINAS, replace=False):
        photo = Image.fromarray(read_image(files[index]).pixels)
        stamp = Stamp.drawn(random)._replace(
            radius=random.uniform(0.05, 0.08), centre=(random.uniform(0.3, 0.7), random.uniform(0.3, 0.7))
        )
        place = np.asarray(stamp.on(Image.new("RGB", photo.size))).max(axis=2) > 0
        [masks] = segment([np.asarray(stamp.on(photo))])
        found += best_overlaps(place[None], masks).item() >= MATCH
    return found


def _path(digest: str) -> Path:
    return KEPT / f"{digest}.npz"


def _keep(digest: str, masks: np.ndarray) -> None:
    with replacing(_path(digest)) as draft, draft.open("wb") as stream:
        np.savez_compressed(stream, masks=masks)


def _timed(work: Callable[[], T]) -> tuple[T, float]:
    began = time.perf_counter()
    return work(), time.perf_counter() - began
