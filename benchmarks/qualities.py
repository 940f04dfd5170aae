"""The concepts from `quality: fast` against those from `exact`, matched as `fedcore concepts diff` does.

k-means on few segments ends elsewhere from another start. So `exact` with another seed shows how far two runs differ
when their segments are the same.
"""

from collections.abc import Iterator
from statistics import fmean

from benchmarks.photos import CONCEPTS, FOLDER, photos
from benchmarks.rows import Row, merit
from benchmarks.runs import experiment_of, run
from fedcore.analyses.concepts.changes import changes
from fedcore.analyses.concepts.dictionary import Dictionary

CLASSES, IMAGES, PER_CLASS = ["english_springer", "garbage_truck"], 12, 5


def measure() -> Iterator[Row]:
    exact, again, fast = _explained("exact", 0), _explained("exact", 1), _explained("fast", 0)
    ours, peer = _likeness(exact, fast), _likeness(exact, again)
    yield merit("qualities", ours["cosine"], peer["cosine"], "mean cosine of matched centroids") | {
        "fast": ours,
        "anotherSeed": peer,
    }


def _explained(quality: str, seed: int) -> Dictionary:
    concepts = CONCEPTS | {"quality": quality, "imagesPerClass": IMAGES, "perClass": PER_CLASS}
    experiment = experiment_of(classes=CLASSES, seed=seed, model={"name": "resnet18"}, concepts=concepts)
    run(folder := FOLDER / f"{quality}-{seed}", experiment, "--data", photos(), "--sites", 1, threads=None)
    return Dictionary.load(folder)


def _likeness(one: Dictionary, other: Dictionary) -> Row:
    matched = [change for change in changes(one, other) if change.cosine is not None]
    gaps = [
        abs(before - after) for before, after in (m.scores for m in matched) if not (before is None or after is None)
    ]
    return {
        "matched": [len(matched), len(one.ids)],
        "same": sum(change.status == "same" for change in matched),
        "cosine": fmean(change.cosine or 0 for change in matched),
        "cavCosine": fmean(change.cav_cosine for change in matched if change.cav_cosine is not None),
        "tcavGap": {"mean": fmean(gaps), "most": max(gaps)},
    }
