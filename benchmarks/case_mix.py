"""HAM10000's seven classes at its four real sources, against centralised training, in five folds by lesion.

Both have the recipe that `fedcore init` writes, and so the same epochs. Centralised, logit adjustment balances the
classes as it does at the sites.
"""

import csv
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import fmean, stdev

import yaml

from benchmarks.data import real_data
from benchmarks.rows import Row, merit
from benchmarks.runs import experiment_of, run
from fedcore.core.files import write_whole
from fedcore.data.manifest import uniform
from fedcore.local.cores import usable_cores

FOLDER, FOLDS, VALIDATING = Path("build/case-mix"), 5, 0.125
MODEL = {"name": "resnet18", "imageSize": 128}
TRAIN = {"rounds": 10, "localEpochs": 1, "batchSize": 16, "logitAdjustment": True}


def measure() -> Iterator[Row]:
    tables = [_dataset(fold) for fold in range(FOLDS)]
    with ThreadPoolExecutor(usable_cores()) as pool:
        scores = list(pool.map(lambda pair: _balanced_accuracy(*pair), product(tables, (False, True))))
    ours, peer = scores[::2], scores[1::2]
    gaps = [own - other for own, other in zip(ours, peer, strict=True)]
    row = merit("case-mix", fmean(ours), fmean(peer), "test balanced accuracy")
    yield row | {"differences": gaps, "standardError": stdev(gaps) / FOLDS**0.5}


def _balanced_accuracy(data: Path, is_pooled: bool) -> float:
    folder = data.with_name(f"{data.stem}-{'pooled' if is_pooled else 'federated'}")
    summary = run(folder, experiment_of(model=MODEL, train=TRAIN), "--data", data, *["--sites", 1] * is_pooled)
    return summary["test"]["balancedAccuracy"]


def _dataset(fold: int) -> Path:
    def split_of(lesion: str) -> str:
        if int(FOLDS * uniform(lesion, "benchmark fold")) == fold:
            return "test"
        return "val" if uniform(lesion, "benchmark validation") < VALIDATING else "train"

    with (real_data("ham10000") / "labels.csv").open() as lines:
        rows = [[row[name] for name in ("file", "dx", "lesion_id", "dataset")] for row in csv.DictReader(lines)]
    written = ["file,label,patient,site,split", *(",".join([*row, split_of(row[2])]) for row in rows)]
    write_whole(FOLDER / f"fold-{fold}.csv", "\n".join(written))
    dataset = {"path": f"fold-{fold}.csv", "images": str(real_data("ham10000"))}
    write_whole(path := FOLDER / f"fold-{fold}.yaml", yaml.safe_dump(dataset))
    return path
