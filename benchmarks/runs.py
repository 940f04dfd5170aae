"""Whole runs through the `fedcore` command, kept under build/, so that a benchmark that was stopped goes on."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from fedcore.core.files import write_whole
from fedcore.data.manifest import Manifest
from fedcore.local.cores import usable_cores
from fedcore.models.inputs import Input
from fedcore.runs.folder import read_model


def published(model: dict[str, Any] | None = None, train: dict[str, Any] | None = None, **spec: Any) -> dict[str, Any]:
    """examples/eye-disease.yaml, with changes. A section that is None is left out."""
    experiment = yaml.safe_load(Path("examples/eye-disease.yaml").read_text())
    given = experiment["spec"]
    changed = given | {"model": given["model"] | (model or {}), "train": given["train"] | (train or {}), **spec}
    return experiment | {"spec": {name: section for name, section in changed.items() if section is not None}}


def experiment_of(**spec: Any) -> dict[str, Any]:
    return {"metadata": {"name": "benchmark"}, "spec": {"dataset": "data", **spec}}


def resnet_at(size: int) -> dict[str, Any]:
    return {"name": "resnet18", "imageSize": size, "preprocessing": {"resize": round(size * 256 / 224)}}


def run(folder: Path, experiment: dict[str, Any], *arguments: object, threads: int | None = 1) -> dict[str, Any]:
    """Runs an experiment, and returns its summary."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    (file := folder.with_suffix(".yaml")).write_text(yaml.safe_dump(experiment))
    return fedcore("run", file, *arguments, out=folder, threads=threads)


def fedcore(*arguments: object, out: Path, threads: int | None = 1) -> dict[str, Any]:
    command = [sys.executable, "-m", "fedcore", *arguments, "--out", out]
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    with out.with_suffix(".log").open("a") as log:
        if subprocess.run(list(map(str, command)), env=environment, stdout=log, stderr=log).returncode:
            sys.exit(f"A run failed: see {log.name}.")
    return json.loads((out / "summary.json").read_text())


def kept(file: Path, work: Callable[[], Any]) -> Any:
    """The result of `work`, which is cached in a file so that a stopped benchmark can resume."""
    if not file.exists():
        write_whole(file, json.dumps(work()))
    return json.loads(file.read_text())


def for_each_seed(work: Callable[[int], Any], seeds: range, folder: Path) -> list[Any]:
    with ThreadPoolExecutor(usable_cores()) as pool:
        return list(pool.map(lambda seed: kept(folder / f"{seed}-{work.__name__}.json", partial(work, seed)), seeds))


def answers(folder: Path, images: Iterable[np.ndarray]) -> np.ndarray:
    """The class that a finished run's model gives each image."""
    from fedcore.runs.inference import predictions

    found = predictions(read_model(folder), (Input("", "", image) for image in images))
    return np.array([prediction.label for prediction in found])


def linked(shard: Manifest, folder: Path) -> Path:
    """One simulated site's share of a folder of images, as a folder of its own with the same splits."""
    for example in shard.examples:
        link = folder / example.split / example.file.removeprefix(f"{example.split}/")
        link.parent.mkdir(parents=True, exist_ok=True)
        if not link.is_symlink():
            link.symlink_to(Path(shard.origins[0].root, example.file))
    return folder
