"""HAM10000 at its four real sources, benign against malignant: a plain model's shortcuts, and their repair.

The recipe is the one that `fedcore init` wrote in version 0.1.0, which makes no allowance for the sites' case mixes.
"""

from collections.abc import Iterator
from pathlib import Path

import yaml

from benchmarks.data import real_data
from benchmarks.rows import Row, merit
from benchmarks.runs import experiment_of, fedcore, run
from fedcore.core.files import write_whole

FOLDER = Path("build/shortcuts")
MODEL = {"name": "resnet18", "imageSize": 128}
TRAIN = {"rounds": 10, "localEpochs": 1, "batchSize": 16, "learningRate": 3e-4, "logitAdjustment": False}
CLASSES = dict.fromkeys(("akiec", "bcc", "mel"), "malignant") | dict.fromkeys(("bkl", "df", "nv", "vasc"), "benign")


def measure() -> Iterator[Row]:
    dataset = {
        "path": str(real_data("ham10000") / "labels.csv"),
        "classes": CLASSES,
        "columns": {"groups": ["sex", "age"]},
    }
    write_whole(data := FOLDER / "data.yaml", yaml.safe_dump(dataset))
    first = run(FOLDER / "first", experiment_of(model=MODEL, train=TRAIN, shortcuts={}), "--data", data)
    cameras = [one for one in first["shortcuts"] if one["kind"] == "appearance" and not one["ofClass"]]
    if not (chosen := [word for one in cameras for word in ("--shortcut", one["id"])]):
        raise SystemExit(f"No shortcut was found: see {FOLDER / 'first'}.")
    repaired = fedcore("repair", FOLDER / "first", *chosen, out=FOLDER / "repaired")
    for one in repaired["repair"]["shortcuts"]:
        row = merit(
            f"shortcuts/{one['site']}", 1 - one["flipsAfter"], 1 - one["flipsBefore"], "share that does not flip"
        )
        yield row | one
    after, before = (summary["confounding"]["withinSite"]["auroc"] for summary in (repaired, first))
    yield merit("shortcuts/within-site", after, before, "test AUROC within a site, after the repair and before it")
