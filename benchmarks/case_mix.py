"""HAM10000's seven classes at its four real sources, against centralised training, in five folds by lesion.

Both have the recipe that `fedcore init` writes, and so the same epochs. Logit adjustment balances the classes in
both. In centralised training it does not know the sites, so there a model still gains by recognising one.
"""

import csv
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import yaml
from PIL import Image
from scipy.special import softmax
from sklearn.metrics import balanced_accuracy_score

from benchmarks.data import real_data
from benchmarks.rows import Row, merit
from benchmarks.runs import experiment_of, run
from benchmarks.within_sites import auroc_within_sites
from fedcore.analyses.training.logit_adjustment import log_shares
from fedcore.core.files import write_whole
from fedcore.data.manifest import uniform
from fedcore.local.cores import usable_cores
from fedcore.models.networks import network_of
from fedcore.runs.folder import read_model

FOLDER, FOLDS, VALIDATING = Path("build/case-mix"), 5, 0.125
MODEL = {"name": "resnet18", "imageSize": 128}
TRAIN = {"rounds": 10, "localEpochs": 1, "batchSize": 16, "logitAdjustment": True}
UNITS = {
    "balanced": "test balanced accuracy",
    "told-the-site": "the same, with each image's site's class shares added to the logits",
    "within-sites": "test AUROC within a site",
}


def measure() -> Iterator[Row]:
    tables = [_dataset(fold) for fold in range(FOLDS)]
    with ThreadPoolExecutor(usable_cores()) as pool:
        scores = list(pool.map(lambda pair: _scores(*pair), product(tables, (False, True))))
    for name, unit in UNITS.items():
        ours, peer = ([fold[name] for fold in scores[first::2]] for first in (0, 1))
        gaps = [own - other for own, other in zip(ours, peer, strict=True)]
        row = merit(f"case-mix/{name}", fmean(ours), fmean(peer), unit)
        yield row | {"differences": gaps, "standardError": stdev(gaps) / FOLDS**0.5}


def _scores(data: Path, is_pooled: bool) -> dict[str, float]:
    folder = data.with_name(f"{data.stem}-{'pooled' if is_pooled else 'federated'}")
    summary = run(folder, experiment_of(model=MODEL, train=TRAIN), "--data", data, *["--sites", 1] * is_pooled)
    with data.with_suffix(".csv").open() as lines:
        files, names, _, sites, splits = np.array(list(csv.reader(lines))[1:]).T
    model, is_test, is_training = read_model(folder), splits == "test", splits == "train"
    labels = np.array([model.card.classes.index(name) for name in names])
    images = (np.asarray(Image.open(real_data("ham10000") / file).convert("RGB")) for file in files[is_test])
    logits = network_of(model).logits(np.stack(list(map(model.card.framing, images))))

    def shares(is_counted: np.ndarray) -> np.ndarray:
        return log_shares(labels[is_counted], len(model.card.classes))

    with_site = logits + [shares(is_training & (sites == site)) - shares(is_training) for site in sites[is_test]]
    return {
        "balanced": summary["test"]["balancedAccuracy"],
        "told-the-site": balanced_accuracy_score(labels[is_test], with_site.argmax(axis=1)),
        "within-sites": auroc_within_sites(softmax(logits, axis=1), labels[is_test], sites[is_test]),
    }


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
