"""Several labels and a number on ODIR-5K, split by patient: four sites against centralised training.

One recipe fine-tunes the whole network, with averaged BatchNorm. The other trains only a head, at the default learning
rate. Both runs of a pair have the same splits, as those are made before the patients are dealt to the sites.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from benchmarks.data import real_data
from benchmarks.rows import Row, cost, merit
from benchmarks.runs import experiment_of, run
from fedcore.core.files import write_whole
from fedcore.local.cores import usable_cores

SITES, FOLDER = 4, Path("build/odir")
MODEL = {"name": "resnet18", "imageSize": 128}
TRAIN: dict[str, Any] = {"rounds": 10, "localEpochs": 1, "batchSize": 16}
RECIPES = {"head": TRAIN | {"freezeBackbone": True}, "full": TRAIN | {"learningRate": 3e-4}}
LABELS, AGE = {"labels": [f"eye_{name}" for name in "NDGCAHMO"]}, {"value": "age"}


def measure() -> Iterator[Row]:
    for recipe, train in RECIPES.items():
        ours, peer = _compared(f"{recipe}-labels", LABELS, train | {"selectBy": "auroc"})
        row = merit(f"odir/{recipe}-labels", ours["auroc"], peer["auroc"], "test macro-AUROC")
        yield row | _intervals(ours, peer, "auroc")
        ours, peer = _compared(f"{recipe}-age", AGE, train)
        row = cost(f"odir/{recipe}-age", ours["mae"], peer["mae"], "test mean absolute error in years")
        yield row | _intervals(ours, peer, "mae")


def _compared(name: str, target: dict[str, Any], train: dict[str, Any]) -> list[dict[str, Any]]:
    """The test figures of the federation, and of one site that has all the data."""
    columns = {"patient": "patient", "groups": ["sex", "age"], **target}
    dataset = {"path": str(real_data("odir") / "labels.csv"), "columns": columns}
    write_whole(data := FOLDER / f"{name}-data.yaml", yaml.safe_dump(dataset))
    with ThreadPoolExecutor(usable_cores()) as pool:
        return list(pool.map(partial(_tested, name, experiment_of(model=MODEL, train=train), data), (SITES, 1)))


def _tested(name: str, experiment: dict[str, Any], data: Path, sites: int) -> dict[str, Any]:
    return run(FOLDER / f"{name}-{sites}", experiment, "--data", data, "--sites", sites)["test"]


def _intervals(ours: dict[str, Any], peer: dict[str, Any], figure: str) -> Row:
    assert ours["images"] == peer["images"], "both runs must be tested on the same images"
    return {"interval": ours["intervals"][figure], "peerInterval": peer["intervals"][figure]}
