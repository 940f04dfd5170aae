"""How often `fedcore drift` flags 100 images: of another source, and unseen ones of a source that trained the model.

Each source of ham10000 and pacs trains a model alone, and then two of each train one together, on three splits each.
The images are drawn as a plain folder would give them, so the test does not know which show one lesion.
"""

import csv
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.data import real_data
from benchmarks.runs import experiment_of, kept, run
from fedcore.analyses.drift.descriptors import Describer
from fedcore.data.manifest import uniform
from fedcore.data.readers.images import read_image
from fedcore.report.section import as_csv
from fedcore.runs.drift import required_reference
from fedcore.runs.folder import read_model

FOLDER = Path("build/drift")
SETS = {"ham10000": ("dataset", "dx", "lesion_id"), "pacs": ("domain", "label", "file")}  # source, class and patient
FEDERATIONS = {
    "ham10000": [["rosendahl"], ["vidir_modern"], ["vidir_molemax"], ["rosendahl", "vidir_molemax"]],
    "pacs": [["art_painting"], ["cartoon"], ["photo"], ["sketch"], ["photo", "cartoon"]],
}
SPLITS, UNSEEN = 3, 0.5  # the number of splits, and the share of the patients that each keeps from training
MAX_IMAGES = 500  # of a source, to train on and to draw from
DRAWS, DRAWN, FEW = 200, 100, 20  # the number of draws, and the images in a usual draw and in a small one


def measure() -> Iterator[dict[str, Any]]:
    for name, federations in FEDERATIONS.items():
        trials = [(sources, split) for split in range(SPLITS) for sources in federations]
        found = {
            f"{'+'.join(sources)}-{split}": kept(
                FOLDER / f"{name}-{'+'.join(sources)}-{split}.json", partial(_trial, name, sources, split)
            )
            for sources, split in trials
        }
        for kind in ("same", "other", "church"):
            rates = {f"{trial} {source}": own for trial, kinds in found.items() for source, own in kinds[kind].items()}
            worst = (max if kind == "same" else min)(rates, key=lambda pair: rates[pair][kind == "church"])
            drifted, unfamiliar, of_few = np.mean(list(rates.values()), axis=0).tolist()
            about = {"unfamiliar": unfamiliar, "ofFew": of_few, "worst": [worst, *rates[worst]], "pairs": len(rates)}
            yield {"name": f"drift {name} {kind}", "ours": drifted, "unit": "share of draws flagged", **about}


def _trial(name: str, sources: list[str], split: int) -> dict[str, dict[str, list[float]]]:
    """By kind and source: the share of the draws that are flagged, of the single images, and of draws of `FEW`."""
    (source, label, patient), root = SETS[name], real_data(name)
    with (root / "labels.csv").open() as table:
        rows = sorted(csv.DictReader(table), key=lambda row: uniform(row[patient], f"order {split}"))
    is_unseen = {row["file"]: uniform(row[patient], f"unseen {split}") < UNSEEN for row in rows}
    by_source = {own: [row for row in rows if row[source] == own] for own in sorted({row[source] for row in rows})}
    folder = FOLDER / f"{name}-{'+'.join(sources)}-{split}"
    seen = ([row for row in by_source[own] if not is_unseen[row["file"]]] for own in sources)
    trained = [row for own in seen for row in own[:MAX_IMAGES]]
    FOLDER.mkdir(parents=True, exist_ok=True)
    lines = ([str(root / row["file"]), row[label], row[patient], row[source]] for row in trained)
    (data := folder.with_suffix(".csv")).write_bytes(as_csv([["file", "label", "patient", "site"], *lines]))
    experiment = experiment_of(seed=split, model={"name": "resnet18", "imageSize": 96}, train={"rounds": 3})
    run(folder, experiment, "--data", data, *(["--sites", 2] if len(sources) == 1 else []))

    model, reference, random = read_model(folder), required_reference(folder), np.random.default_rng(split)
    describe = Describer(model)

    def rates(files: list[Path]) -> list[float]:
        found = np.array([describe(model.card.imaging(read_image(file, None).pixels)) for file in files[:MAX_IMAGES]])
        many, few = (
            float(np.mean([reference.test(random.choice(found, size, replace=False)).drifted for _ in range(DRAWS)]))
            for size in (DRAWN, FEW)
        )
        return [many, float(reference.are_unfamiliar(found).mean()), few]

    return {
        "same": {
            own: rates([root / row["file"] for row in by_source[own] if is_unseen[row["file"]]]) for own in sources
        },
        "other": {
            own: rates([root / row["file"] for row in by_source[own]]) for own in by_source if own not in sources
        },
        "church": {"church": rates(sorted((real_data("imagenet-nette5") / "church").iterdir())[:DRAWN])},
    }
