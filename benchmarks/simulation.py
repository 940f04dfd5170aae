"""MNIST on 100 simulated sites, from the command to its end, against Flower's simulation engine.

In each of 20 rounds, ten sites train and ten validate. Flower gets its shards ready-made, and writes no report.
"""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import peer
from benchmarks.data import real_data
from benchmarks.rows import Row, cost
from benchmarks.runs import experiment_of, run
from fedcore.data.manifest import Manifest, Split
from fedcore.data.partition import Sharding
from fedcore.data.readers.arrays import load_arrays
from fedcore.data.readers.images import from_array
from fedcore.data.scanning import scan

FOLDER, SITES, SAMPLED = Path("build/simulation"), 100, 10
TRAIN = {"rounds": 20, "localEpochs": 1, "batchSize": 16, "learningRate": 2e-3, "mixedPrecision": False}


def measure() -> Iterator[Row]:
    participation, whole = {"fraction": SAMPLED / SITES, "validators": SAMPLED}, scan(data := real_data("mnist"))
    experiment = experiment_of(model={"name": "small_cnn", "imageSize": 28}, train=TRAIN, participation=participation)
    shutil.rmtree(FOLDER, ignore_errors=True)
    began = time.monotonic()
    summary = run(FOLDER, experiment, "--data", data, "--sites", SITES, threads=None)
    seconds = time.monotonic() - began

    _write("all", whole, "test")
    for number, shard in enumerate(Sharding().partition(whole, SITES, seed=0)):
        _write(str(number), shard, "train", "val")
    theirs = peer.flower(TRAIN | {"sites": SITES, "sampled": SAMPLED}, "python", peer.APPS / "simulated.py")
    accuracies = {"accuracy": summary["test"]["accuracy"], "peerAccuracy": theirs.found}
    yield cost("simulation", seconds, theirs.seconds, "s") | accuracies


def _write(name: str, shard: Manifest, *splits: Split) -> None:
    stored, arrays = load_arrays(Path(shard.origins[0].root)), {}
    for split in splits:
        examples = [example for example in shard.examples if example.split == split]
        arrays[f"{split}_images"] = np.array([from_array(stored[one.file][one.row]) for one in examples])
        arrays[f"{split}_labels"] = np.array([int(one.label) for one in examples])
    peer.FOLDER.mkdir(parents=True, exist_ok=True)
    np.savez(peer.FOLDER / f"{name}.npz", allow_pickle=False, **arrays)
