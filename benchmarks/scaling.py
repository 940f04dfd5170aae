"""Ten times the sites in a round, and ten times the images at a site, against ten times the cost of a tenth."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import yaml

from benchmarks.data import first_of
from benchmarks.idle import idle_rounds
from benchmarks.rows import MIB, Row, cost
from benchmarks.runs import experiment_of

FOLDER, SMALL = Path("build/scaling"), {"name": "small_cnn", "imageSize": 28}


def measure() -> Iterator[Row]:
    few, many = (idle_rounds(sites, workers=2, model=SMALL).seconds for sites in (20, 200))
    yield cost("scaling/sites", many, 10 * few, "s a round, against ten times that of a tenth")

    training = {"model": {"name": "small_cnn", "imageSize": 96}, "train": {"rounds": 1, "localEpochs": 1}}
    (_, few), (_, many) = (_cost("mnist", count, training) for count in (2_000, 20_000))
    yield cost("scaling/site-memory", many / MIB, few / MIB, "MiB, against that of a tenth")

    concepts = {"segmenter": "slic", "embedSize": 28, "perClass": 2, "testImagesPerClass": 0, "named": 0}
    spec = {"model": SMALL | {"imageSize": 32}, "train": {"rounds": 1, "localEpochs": 1}}
    (few, _), (many, _) = (
        _cost("cifar10", 1000, spec | {"concepts": concepts | {"imagesPerClass": n}}) for n in (4, 40)
    )
    yield cost("scaling/concepts", many, 10 * few, "s a run, against ten times that of a tenth")


def _cost(data: str, count: int, spec: dict[str, Any]) -> tuple[float, int]:
    """A run's seconds with an empty cache, and the peak of its worker's memory without the files that it maps."""
    shutil.rmtree(FOLDER, ignore_errors=True)
    site, began, peak = first_of(data, count, FOLDER / "data"), time.monotonic(), 0
    (file := FOLDER / "experiment.yaml").write_text(yaml.safe_dump(experiment_of(**spec)))
    command = [sys.executable, "-m", "fedcore", "run", file, f"--site=a={site}", "--out", FOLDER / "run"]
    with tempfile.TemporaryDirectory() as cache:
        run = psutil.Popen(command, env=os.environ | {"FEDCORE_CACHE": cache}, stdout=subprocess.DEVNULL)
        while run.poll() is None:
            with suppress(psutil.Error):
                workers = (one.memory_info() for one in run.children() if "worker-1.json" in " ".join(one.cmdline()))
                peak = max([peak, *(memory.rss - memory.shared for memory in workers)])
            time.sleep(0.1)
    if run.returncode:
        sys.exit(f"A run failed: see {FOLDER / 'run/private/logs'}.")
    return time.monotonic() - began, peak
