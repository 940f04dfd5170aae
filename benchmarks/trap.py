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
from fedcore.cli.main import REPAIR_ROUNDS
from fedcore.cli.run import launch
from fedcore.core.files import write_whole
from fedcore.data.manifest import SPLITS
from fedcore.data.regions import Region
from fedcore.local.cores import usable_cores
from fedcore.local.sources import Sources
from fedcore.local.uploads import repair_of
from fedcore.runs.folder import read_summary
from fedcore.runs.layout import PRIVATE, REGIONS
from fedcore.spec.experiment import Experiment

FOLDER, ARTEFACTS, LIKELY = Path("build/trap"), ("hair", "dark_corner", "ruler"), 0.6
SPEC = {"model": {"name": "resnet18", "imageSize": 128}, "train": {"rounds": 10, "localEpochs": 1, "batchSize": 16}}
FIRST = FOLDER / "federated"
CLASSES = {"mel": "melanoma"} | dict.fromkeys(("akiec", "bkl", "df", "nv", "vasc"), "other")


def measure() -> Iterator[Row]:
    with ThreadPoolExecutor(usable_cores()) as pool:
        unbiased = pool.submit(run, FOLDER / "unbiased", experiment_of(**SPEC), "--data", _dataset("trap_bias0"))
        first = run(FIRST, experiment_of(**SPEC, shortcuts={}), "--data", data := _dataset("trap_bias1"))
    for artefact, figures in kept(FOLDER / "scored.json", partial(_scored, FIRST, first)).items():
        yield {"name": f"trap/{artefact}", "unit": "AUROC of the best candidate", **figures}
    if not (picked := FOLDER / "picked.txt").exists():
        raise SystemExit(f"Find the artefacts in {FIRST}/report.html, and write their ids into {picked}.")
    ids = picked.read_text().split()
    after = fedcore("repair", FIRST, "--shortcut", *ids, out=FOLDER / "federated-repaired")["test"]["auroc"]
    row = merit("trap/repair", after, first["test"]["auroc"], "melanoma AUROC after the repair and before it")
    yield row | {"unbiased": unbiased.result()["test"]["auroc"]}
    yield merit("trap/pooled", after, _repaired_when_pooled(ids, data), "melanoma AUROC after the same repair")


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


def _repaired_when_pooled(ids: list[str], data: Path) -> float:
    """The same model and regions, with all the images at one site."""
    experiment, upload = repair_of(FIRST, ids, REPAIR_ROUNDS)
    written = experiment.as_written()
    written["spec"]["participation"]["sites"] = 1
    experiment, folder = Experiment.model_validate(written), FOLDER / "pooled-repaired"
    launch(experiment, Sources.given(experiment.spec, data, 1, None, [], None), folder, upload)
    return read_summary(folder)["test"]["auroc"]
