"""All the explanations of the Experiment that `fedcore init` writes for HAM10000, against 20 epochs of its training.

That Experiment fine-tunes a whole ResNet-18 at 128 px for one epoch a round. So the same run gives both times, from its
journal: a step takes from the commit before it to its own. `--dry-run` is compared with the run too.
"""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import yaml

from benchmarks.data import real_data
from benchmarks.dry_run import forecast_and_run
from benchmarks.release import OURS, seconds_of
from benchmarks.rig import commits_in
from benchmarks.rows import Row, cost
from fedcore.core.files import write_whole
from fedcore.spec.loading import load_experiment

FOLDER, EPOCHS = Path("build/whole-run").absolute(), 20
COLUMNS = {"file": "file", "label": "dx", "patient": "lesion_id", "site": "dataset"}
STEPS = {
    "monitor": r"monitor|heatmaps|train\.\d+\.probe",
    "concepts": "concepts",
    "shortcuts": "shortcuts",
    "provenance": "provenance",
    "label errors": "labels",
    "training": r"train\.\d+\.fit",
}


def measure() -> Iterator[Row]:
    dataset = {"path": str(real_data("ham10000") / "labels.csv"), "columns": COLUMNS}
    write_whole(data := FOLDER / "ham10000.yaml", yaml.safe_dump(dataset))
    seconds_of(OURS, "init", data, folder=FOLDER / "init")
    spec = load_experiment(experiment := FOLDER / "init/experiment.yaml").spec
    assert spec.train
    assert (spec.model.name, spec.model.image_size, spec.train.local_epochs) == ("resnet18", 128, 1)

    yield forecast_and_run("whole-run/dry-run", FOLDER, experiment, "--data", data)
    parts = seconds_by_part(FOLDER / "real/run", STEPS)
    training = parts.pop("training") / spec.train.rounds * EPOCHS
    yield cost("whole-run", sum(parts.values()), training, "s") | {"parts": parts}


def seconds_by_part(run: Path, steps: dict[str, str]) -> dict[str, float]:
    """The time of the steps whose keys begin with each pattern."""
    seconds = Counter[str]()
    for (_, began), (key, ended) in pairwise(commits_in(run)):
        seconds.update({part: ended - began for part, pattern in steps.items() if re.match(pattern, key)})
    return dict(seconds)
