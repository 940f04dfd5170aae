"""A site's peak memory in a round of segmentation, with a few volumes and with many."""

import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import yaml

from benchmarks.data import real_data
from benchmarks.idle import peak_of
from benchmarks.rows import MIB, Row, cost
from benchmarks.runs import experiment_of
from fedcore.core.files import write_whole

FOLDER, FEW, MANY, ENLARGED = Path("build/volume-memory"), 20, 100, 3
MODEL = {"name": "small_cnn", "preprocessing": {"spacing": [1, 1, 1]}, "inputShape": [32, 32, 32]}


def measure() -> Iterator[Row]:
    yield cost("volume-memory", _peak(MANY), _peak(FEW), f"MiB at the worker with {MANY} volumes, and with {FEW}")


def _peak(count: int) -> float:
    """The worker's peak memory in MiB. Only one volume validates and one tests, so the time goes into training."""
    import nibabel

    rows = ["file,mask,split"]
    for number, image in enumerate(sorted((real_data("volumes") / "images").iterdir())[:count]):
        for kind in ("images", "masks"):
            values = np.asarray(nibabel.load(image.parent.with_name(kind) / image.name).dataobj)  # type: ignore[attr-defined]
            large = nibabel.Nifti1Image(np.kron(values, np.ones((ENLARGED,) * 3, values.dtype)), np.eye(4))
            write_whole(FOLDER / f"{kind}-{number}.nii", large.to_bytes())
        rows.append(f"images-{number}.nii,masks-{number}.nii,{['test', 'val', 'train'][min(number, 2)]}")
    write_whole(table := FOLDER / f"{count}.csv", "\n".join(rows))
    write_whole(file := FOLDER / "run.yaml", yaml.safe_dump(experiment_of(model=MODEL, train={"rounds": 1})))
    shutil.rmtree(out := FOLDER / f"run-{count}", ignore_errors=True)
    running = psutil.Popen([sys.executable, "-m", "fedcore", "run", file, "--site", f"a={table}", "--out", out])
    peak = 0
    while running.poll() is None:
        with suppress(psutil.Error, OSError, StopIteration):
            worker = next(child for child in running.children(recursive=True) if "worker" in " ".join(child.cmdline()))
            peak = max(peak, peak_of(worker.pid))
        time.sleep(0.2)
    if running.returncode:
        sys.exit("The run failed.")
    return peak / MIB
