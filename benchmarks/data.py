"""The real datasets that the benchmarks read, and parts of them."""

import os
import shutil
import sys
from itertools import islice
from pathlib import Path

import numpy as np

from fedcore.data.manifest import Manifest


def real_data(name: str) -> Path:
    folder = Path(os.environ.get("FEDCORE_TEST_DATA", "../shared/data"), name).resolve()
    if not folder.is_dir():
        sys.exit(f"{folder} is not here. docs/how-to/develop-and-test.md says what FEDCORE_TEST_DATA must hold.")
    return folder


def by_site(shards: list[Manifest]) -> dict[str, Manifest]:
    """The sites' manifests, named as `fedcore run --sites` names them."""
    return {f"site-{number}": shard for number, shard in enumerate(shards, 1)}


def first_of(name: str, count: int, folder: Path) -> Path:
    """The first rows of a shuffled table, or of an .npz file's training arrays, as a dataset in `folder`."""
    source = real_data(name)
    folder.mkdir(parents=True, exist_ok=True)
    if (table := source / f"{name}.csv").exists():
        with table.open() as lines:
            (folder / table.name).write_text("".join(islice(lines, 1 + count)))
        return folder
    with np.load(source / f"{name}.npz") as whole:
        arrays = {key: array[:count] if key.startswith("train_") else array for key, array in whole.items()}
    np.savez(folder / f"{name}.npz", **arrays)
    shutil.copyfile(source / "classes.txt", folder / "classes.txt")
    return folder
