"""`fedcore demo` from start to end, against that of version 0.1.0, which neither searches for shortcuts nor repairs."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.release import OURS, released, seconds_of
from benchmarks.rows import Row, cost

FOLDER = Path("build/demo")


def measure() -> Iterator[Row]:
    peer = seconds_of(released(), "demo", folder=FOLDER / "release")
    yield cost("demo", seconds_of(OURS, "demo", folder=FOLDER / "ours"), peer, "s")
