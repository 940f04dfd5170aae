"""Label noise: one of ten sites flips one digit's label. Is it found, and is nobody named when all labels are right?

The seed partitions the digits and draws the pair. The site with most of the first digit flips it, as one with few is
outvoted and causes no mistakes. Its mistakes are those on test digits that the run with right labels does not make.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.data import by_site, real_data
from benchmarks.runs import answers, experiment_of, for_each_seed, run
from fedcore.api import trace
from fedcore.data.manifest import SPLITS, Example
from fedcore.data.partition import Sharding
from fedcore.data.readers.arrays import load_arrays
from fedcore.data.readers.images import from_array
from fedcore.data.scanning import scan

SEEDS, SITES, SKEW = range(10), 10, Sharding(dirichlet=0.3)
MODEL = {"name": "small_cnn", "imageSize": 28}
TRAIN = {"rounds": 5, "localEpochs": 1, "batchSize": 32, "learningRate": 2e-3, "mixedPrecision": False}
FOLDER = Path("build/flips")


def measure() -> Iterator[dict[str, Any]]:
    trials = for_each_seed(trial, SEEDS, FOLDER)
    mistakes, found, found_in_round = (sum(one[key] for one in trials) for key in ("mistakes", "found", "foundInRound"))
    yield {
        "name": "flips",
        "ours": found / max(1, mistakes),
        "peer": found_in_round / max(1, mistakes),
        "unit": "share of the mistakes for which the site is first",
        "ratio": found / found_in_round if found_in_round else None,
        "mistakes": mistakes,
        "namedAlone": sum(one["suspects"] == [one["site"]] for one in trials),
        "cleanRunsWithASuspect": sum(bool(one["cleanSuspects"]) for one in trials),
        "trials": trials,
    }


def trial(seed: int) -> dict[str, Any]:
    folder, digits = FOLDER / str(seed), scan(real_data("mnist"))
    arrays = load_arrays(Path(digits.origins[0].root))
    shards = {site: shard.examples for site, shard in by_site(SKEW.partition(digits, SITES, seed)).items()}
    truth, label = np.random.default_rng(seed).choice(sorted({e.label for e in digits.examples}), 2, replace=False)
    culprit = max(shards, key=lambda site: sum(example.label == truth for example in shards[site]))
    flipped = shards | {culprit: [e._replace(label=label) if e.label == truth else e for e in shards[culprit]]}

    experiment, summaries = experiment_of(seed=seed, model=MODEL, train=TRAIN, provenance={}), {}
    for name, sites in {"clean": shards, "flipped": flipped}.items():
        files = {site: _saved(shard, arrays, folder / f"{name}-{site}.npz") for site, shard in sites.items() if shard}
        summaries[name] = run(folder / name, experiment, *(f"--site={site}={file}" for site, file in files.items()))

    images = np.array(
        [from_array(arrays[e.file][e.row]) for e in digits.examples if (e.split, e.label) == ("test", truth)]
    )
    mistakes = images[(answers(folder / "flipped", images) == label) & (answers(folder / "clean", images) != label)]
    whole, in_round = (
        trace(folder / "flipped", list(mistakes), round=number)
        for number in (None, summaries["flipped"]["train"]["bestRound"])
    )
    return {
        "site": culprit,
        "flip": [truth, label],
        "mistakes": len(mistakes),
        "found": sum(one.sites[0].site == culprit for one in whole),
        "foundByAdded": sum(max(one.sites, key=lambda site: site.added or 0).site == culprit for one in whole),
        "foundInRound": sum(one.sites[0].site == culprit for one in in_round),
        "suspects": sorted({suspect["site"] for suspect in summaries["flipped"]["suspects"]}),
        "cleanSuspects": summaries["clean"]["suspects"],
    }


def _saved(shard: list[Example], arrays: dict[str, np.ndarray], file: Path) -> Path:
    own: dict[str, Any] = {}
    for split in SPLITS:
        if examples := [example for example in shard if example.split == split]:
            own[f"{split}_images"] = [arrays[example.file][example.row] for example in examples]
            own[f"{split}_labels"] = [example.label for example in examples]
    file.parent.mkdir(parents=True, exist_ok=True)
    np.savez(file, **own)
    return file
