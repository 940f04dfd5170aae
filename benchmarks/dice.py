"""Federated against centralised segmentation, with the Experiment that `fedcore init` writes for each dataset."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from benchmarks.data import real_data
from benchmarks.rows import Row, merit
from benchmarks.runs import run
from fedcore.cli.init import starter
from fedcore.core.files import write_whole
from fedcore.data.scanning import open_scan

FOLDER = Path("build/dice")
MASKS = {"file": "file", "mask": "mask"}
LESION_ROUNDS = 5  # half of what `init` writes, as each takes minutes on one core


def measure() -> Iterator[Row]:
    yield hippocampus()
    yield lesions()


def hippocampus() -> Row:
    return _compared("hippocampus", "volumes", MASKS, {}, "--sites", 3)


def lesions() -> Row:
    columns = MASKS | {"patient": "lesion_id", "site": "dataset"}
    return _compared("lesions", "ham10000", columns, {"rounds": LESION_ROUNDS})


def _compared(name: str, data: str, columns: dict[str, str], train: dict[str, Any], *sites: object) -> Row:
    dataset = {"path": str(real_data(data) / "labels.csv"), "columns": columns}
    write_whole(file := FOLDER / f"{name}-data.yaml", yaml.safe_dump(dataset))
    with open_scan(file) as scanned:
        experiment = yaml.safe_load(starter([file], [scanned])[1])
    experiment["spec"]["train"] |= train
    experiment["spec"]["evaluation"] = {"baselines": ["centralised"]}
    federated, centralised = run(FOLDER / name, experiment, "--data", file, *sites)["baselines"]
    return merit(f"dice/{name}", federated["test"]["dice"], centralised["test"]["dice"], "test Dice")
