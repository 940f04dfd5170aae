"""Two runs at once on the same cores, against one after the other. Each takes all the cores, as it does by default."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from benchmarks.rows import Row, cost
from benchmarks.runs import experiment_of, run
from fedcore.demo.scenes import write_scenes

EXPERIMENT = experiment_of(model={"name": "resnet18", "imageSize": 96}, train={"rounds": 3}, monitor={})


def measure() -> Iterator[Row]:
    with TemporaryDirectory() as place:
        sites = [f"--site={site}={data}" for site, data in write_scenes(Path(place, "scenes")).items()]

        def seconds(name: str, at_once: int) -> float:
            began = time.monotonic()
            with ThreadPoolExecutor(at_once) as pool:
                list(
                    pool.map(lambda copy: run(Path(place, f"{name}-{copy}"), EXPERIMENT, *sites, threads=None), (1, 2))
                )
            return time.monotonic() - began

        peer, ours = seconds("in-turn", 1), seconds("at-once", 2)
        yield cost("sharing", ours, peer, "s")
        with patch.dict(os.environ, GOMP_SPINCOUNT="300000"):  # what it costs a run that has the cores to itself
            spinning = seconds("spinning", 1)
        yield cost("sharing alone", peer, spinning, "s")
