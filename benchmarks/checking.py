"""`fedcore data check` on 100,000 files against 10,000, and how soon the command answers."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

from benchmarks.data import real_data
from benchmarks.idle import peak_of
from benchmarks.rows import MIB, Row, cost
from fedcore.data.readers.arrays import load_arrays

FOLDER, SIZES, TURNS = Path("build/checking"), (10_000, 100_000), 11
COMMAND = [str(Path(sys.executable).with_name("fedcore"))]
MAX_SECONDS = 0.5


def measure() -> Iterator[Row]:
    folders = list(map(_written, SIZES))
    for kind, inner in [("folders", ""), ("table", "labels.csv")]:
        (few_seconds, few_bytes), (seconds, peak) = (_cost("data", "check", at / inner, "--json") for at in folders)
        yield cost(f"checking/{kind}-time", seconds, 10 * few_seconds, "s, against ten times that of a tenth")
        yield cost(f"checking/{kind}-memory", peak / MIB, few_bytes / MIB, "MiB, against that of a tenth")
    yield cost("checking/help", median(_cost("--help")[0] for _ in range(TURNS)), MAX_SECONDS, "s, against the goal")
    yield cost("checking/status", _status(), MAX_SECONDS, "s, against the goal")


def _written(count: int) -> Path:
    """Writes `count` different MNIST digits as files, and a table of them.

    They are padded to 32 px, so that near-copies are looked for. Once the digits run out, they are used again, shifted.
    """
    if not (table := (folder := FOLDER / str(count)) / "labels.csv").exists():
        digits, rows = load_arrays(real_data("mnist") / "mnist.npz"), ["file,label"]
        for number in range(count):
            shift, row = divmod(number, len(digits["train_labels"]))
            label = digits["train_labels"][row]
            (path := folder / str(label) / f"{number}.png").parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.roll(np.pad(digits["train_images"][row], 2), shift, axis=1)).save(path)
            rows.append(f"{path.relative_to(folder)},{label}")
        table.write_text("\n".join(rows))
    return folder


def _status() -> float:
    with tempfile.TemporaryDirectory() as hub:
        running = subprocess.Popen([*COMMAND, "hub", "run", hub], stderr=subprocess.PIPE, text=True)
        try:
            next(line for line in running.stderr or () if "is up" in line)
            time.sleep(5)  # for its coordinators to start
            return median(_cost("status", "--hub", hub)[0] for _ in range(TURNS))
        finally:
            running.terminate()
            running.communicate()


def _cost(*arguments: object) -> tuple[float, int]:
    """A command's seconds and peak memory. The peak is polled, as a child's own ru_maxrss starts from its parent's."""
    began = time.perf_counter()
    with subprocess.Popen(
        [*COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as child:
        peak = 0
        while child.poll() is None:
            peak = max(peak, peak_of(child.pid))
            time.sleep(0.005)
    if child.returncode:
        sys.exit(f"fedcore {arguments[0]} failed.")
    return time.perf_counter() - began, peak
