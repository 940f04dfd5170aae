"""SAM2's concepts against superpixels', on the same photos, by coherence and completeness.

DINOv2 made the clusters, so it is no fair judge of them. Coherence is therefore also judged by the explained model: how
well a CAV tells a concept's held-out segments from its negatives.
"""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from benchmarks.photos import PER_CLASS, explained


def measure() -> Iterator[dict[str, Any]]:
    ours, peer = (_figures(segmenter) for segmenter in ("sam2", "slic"))
    for unit in ours:
        ratio = ours[unit] / peer[unit] if peer[unit] else None
        yield {"name": f"superpixels/{unit}", "ours": ours[unit], "peer": peer[unit], "unit": unit, "ratio": ratio}


def _figures(segmenter: str) -> dict[str, float]:
    summary = explained(segmenter, segmenter=segmenter, testImagesPerClass=PER_CLASS["test"], named=2)
    concepts, complete = summary["concepts"], summary["dictionary"]["completeness"]
    return {
        "silhouette": fmean(own["silhouettes"][0]["mean"] for own in summary["dictionary"]["classes"].values()),
        "cavAccuracy": fmean(c["tcav"]["cavAccuracy"] for c in concepts if c["tcav"]["cavAccuracy"] is not None),
        "significant": fmean(bool(concept["tcav"]["significant"]) for concept in concepts),
        "accuracy": complete["accuracy"],
        "completeness": complete["score"],
    }
