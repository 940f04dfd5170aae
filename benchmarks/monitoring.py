"""What the monitor adds to a round of the published protocol, from the coordinator's own log.

The four sites are alike, so one of them stands for all. EfficientNet starts from scratch, which costs the same.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.data import real_data
from benchmarks.rig import commits_in
from benchmarks.rows import Row, cost
from benchmarks.runs import linked, published, run
from fedcore.data.partition import Sharding
from fedcore.data.scanning import scan


def measure() -> Iterator[Row]:
    shard = Sharding().partition(scan(real_data("fundus")), 4, seed=0)[0]
    with tempfile.TemporaryDirectory() as scratch:
        images, folder = linked(shard, Path(scratch, "images")), Path(scratch, "run")
        run(folder, published({"pretrained": False}, {"rounds": 1}), "--site", f"one={images}", threads=None)
        monitored, unmonitored = seconds_in_rounds(folder)
    yield cost("monitoring", monitored, unmonitored, "s")


def seconds_in_rounds(folder: Path) -> tuple[float, float]:
    """From each round's start to the end of its monitoring, and to the end of its validation."""
    at = dict(commits_in(folder))
    rounds = [step.removesuffix(".probe") for step in at if step.startswith("train.") and step.endswith(".probe")]
    monitored, unmonitored = (
        sum(at[f"{key}.{end}"] - at[f"{key}.fit.terms"] for key in rounds) for end in ("probe", "val")
    )
    return monitored, unmonitored
