"""How often `fedcore compare` calls two equally good models different, on real predictions for ham10000.

Two seeds of one recipe are not exactly equal. So in each draw, a coin decides for each lesion which of the two is
the first model. That makes them equal, and keeps all else about their errors. The rate without the coin is given too.
"""

import csv
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.data import real_data
from benchmarks.runs import experiment_of, run
from fedcore.analyses.evaluation.paired import paired_for_comparison
from fedcore.analyses.evaluation.tasks import cases_of
from fedcore.data.dataset import Dataset, freeze
from fedcore.data.manifest import SPLITS, uniform
from fedcore.data.scanning import scan
from fedcore.models.classifier import ModelConfig
from fedcore.problems.cases import Cases
from fedcore.report.section import as_csv
from fedcore.runs.comparison import of_paired
from fedcore.runs.folder import read_model

FOLDER, TRAINED, DRAWS = Path("build/paired"), 0.25, 2000
MALIGNANT = ("akiec", "bcc", "mel")


def measure() -> Iterator[dict[str, Any]]:
    for classes in (2, 7):
        first, second, card = _predictions(classes)
        for patients in (50, 200, 800):
            random = np.random.default_rng(patients)
            rates = {
                name: float(np.mean([_differ(first, second, card, patients, swaps, random) for _ in range(DRAWS)]))
                for name, swaps in (("ours", True), ("twoSeeds", False))
            }
            yield {"name": f"paired {classes} classes {patients} lesions", "unit": "share called different", **rates}


def _predictions(classes: int) -> tuple[Cases, Cases, ModelConfig]:
    """Two models' answers on the lesions that neither has seen."""
    root, folder = real_data("ham10000"), FOLDER / str(classes)
    folder.mkdir(parents=True, exist_ok=True)
    with (root / "labels.csv").open() as table:
        rows = list(csv.DictReader(table))
    for name, is_trained in (("trained", True), ("unseen", False)):
        own = (row for row in rows if (uniform(row["lesion_id"], "trained") < TRAINED) == is_trained)
        lines = (
            [
                str(root / row["file"]),
                row["dx"] if classes > 2 else ("benign", "malignant")[row["dx"] in MALIGNANT],
                row["lesion_id"],
            ]
            for row in own
        )
        (folder / f"{name}.csv").write_bytes(as_csv([["file", "label", "patient"], *lines]))
    freeze(scan(folder / "unseen.csv"), folder)
    found, data = [], Dataset(folder)
    for seed in (0, 1):
        experiment = experiment_of(seed=seed, model={"name": "resnet18", "imageSize": 64}, train={"rounds": 3})
        run(folder / f"seed-{seed}", experiment, "--data", folder / "trained.csv", "--sites", 2)
        model = read_model(folder / f"seed-{seed}")
        found.append(cases_of(model, data, data.examples(*SPLITS, classes=model.card.classes), lambda *_: None))
    return found[0], found[1], model.card


def _differ(
    first: Cases, second: Cases, card: ModelConfig, patients: int, swaps: bool, random: np.random.Generator
) -> bool:
    everyone = first.patients.max() + 1
    rows = np.isin(first.patients, random.choice(everyone, patients, replace=False))
    is_swapped = ((random.random(everyone) < 0.5) & swaps)[first.patients, None]
    drawn = (
        replace(
            own,
            logits=np.where(is_swapped, other.logits, own.logits)[rows],
            labels=own.labels[rows],
            patients=own.patients[rows],
        )
        for own, other in ((first, second), (second, first))
    )
    return of_paired(paired_for_comparison(next(drawn), next(drawn), card.positive), card)["differ"]
