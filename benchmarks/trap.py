"""Bissoto's trap split of HAM10000, by lesion: artefacts go with melanoma in training, and against it in the test.

The table's artefact columns only score the candidates. Which ones to repair is picked from their galleries: the
benchmark stops and names the file to write their ids into.
"""

import csv
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from PIL import Image
from sklearn.metrics import roc_auc_score

from benchmarks.data import real_data
from benchmarks.rows import Row, merit
from benchmarks.runs import experiment_of, fedcore, kept, run
from fedcore.analyses.patches import centred, embedder
from fedcore.analyses.shortcuts.summary import candidates_in, cue_of
from fedcore.core.files import write_whole
from fedcore.data.manifest import SPLITS
from fedcore.data.regions import Region
from fedcore.local.cores import usable_cores
from fedcore.runs.layout import PRIVATE, REGIONS

FOLDER, ARTEFACTS, LIKELY = Path("build/trap"), ("hair", "dark_corner", "ruler"), 0.6
SPEC = {"model": {"name": "resnet18", "imageSize": 128}, "train": {"rounds": 10, "localEpochs": 1, "batchSize": 16}}
CLASSES = {"mel": "melanoma"} | dict.fromkeys(("akiec", "bkl", "df", "nv", "vasc"), "other")


def measure() -> Iterator[Row]:
    with ThreadPoolExecutor(usable_cores()) as pool:
        unbiased = pool.submit(run, FOLDER / "unbiased", experiment_of(**SPEC), "--data", _dataset("trap_bias0"))
        experiment, data = experiment_of(**SPEC, shortcuts={}), _dataset("trap_bias1")
        first = {
            name: pool.submit(run, FOLDER / name, experiment, "--data", data, *more)
            for name, more in {"federated": (), "pooled": ("--sites", 1)}.items()
        }
        scored = kept(FOLDER / "scored.json", partial(_scored, FOLDER / "federated", first["federated"].result()))
        for artefact, figures in scored.items():
            yield {"name": f"trap/{artefact}", "unit": "AUROC of the best candidate", **figures}
        before = {name: own.result()["test"]["auroc"] for name, own in first.items()}
        for name, after in zip(first, pool.map(_repaired, first), strict=True):
            row = merit(f"trap/{name}", after, before[name], "melanoma AUROC after the repair and before it")
            yield row | {"unbiased": unbiased.result()["test"]["auroc"]}


def _dataset(column: str) -> Path:
    columns = {"label": "dx", "patient": "lesion_id", "site": "dataset", "split": column, "mask": "mask"}
    dataset = {"path": str(real_data("ham10000") / "labels.csv"), "columns": columns, "classes": CLASSES}
    write_whole(path := FOLDER / f"{column}.yaml", yaml.safe_dump(dataset | {"where": {column: list(SPLITS)}}))
    return path


def _scored(folder: Path, summary: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """For each artefact, the candidate whose presence best agrees with its column, in all of the split's images."""
    cues = {one["id"]: cue_of(one, folder / PRIVATE / REGIONS) for one in candidates_in(summary)}
    regions = {name: cue for name, cue in cues.items() if isinstance(cue, Region)}
    vectors, centre = np.stack([one.vector for one in regions.values()]), next(iter(regions.values())).centre
    with (real_data("ham10000") / "labels.csv").open() as lines:
        rows = [row for row in csv.DictReader(lines) if row["trap_bias1"] in SPLITS]
    images = (np.asarray(Image.open(real_data("ham10000") / row["file"]).convert("RGB")) for row in rows)
    presence = np.stack([(centred(embedder().patches([one])[0], centre) @ vectors.T).max(axis=0) for one in images])

    is_test = np.array([row["trap_bias1"] == "test" for row in rows])

    def best(artefact: str) -> dict[str, Any]:
        has = np.array([float(row[f"p_{artefact}"]) > LIKELY for row in rows])
        at = int(np.argmax(areas := [roc_auc_score(has, own) for own in presence.T]))
        return {"ours": areas[at], "id": [*regions][at], "inTest": roc_auc_score(has[is_test], presence[is_test, at])}

    return {artefact: best(artefact) for artefact in ARTEFACTS}


def _repaired(name: str) -> float:
    if not (picked := FOLDER / f"{name}-picked.txt").exists():
        raise SystemExit(f"Find the artefacts in {FOLDER / name}/report.html, and write their ids into {picked}.")
    summary = fedcore(
        "repair", FOLDER / name, "--shortcut", *picked.read_text().split(), out=FOLDER / f"{name}-repaired"
    )
    return summary["test"]["auroc"]
