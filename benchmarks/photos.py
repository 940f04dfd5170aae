"""What the benchmarks of concepts share: some of Imagenette, explained with a pretrained ResNet-18 as it is."""

from pathlib import Path
from typing import Any

from benchmarks.data import real_data
from benchmarks.runs import experiment_of, linked, run
from fedcore.data.scanning import scan

FOLDER = Path("build/concepts")
PER_CLASS = {"train": 24, "val": 20, "test": 10}
# Every training photo is segmented, however the photos are dealt. So all runs have the same segments.
CONCEPTS = {"perClass": 8, "imagesPerClass": 1000, "testImagesPerClass": 0, "named": 0}


def photos() -> Path:
    """The first photos of each class and split, by digest."""
    whole, examples = scan(real_data("imagenet-nette5")), []
    for label in sorted({example.label for example in whole.examples}):
        for split, count in PER_CLASS.items():
            own = [example for example in whole.examples if (example.label, example.split) == (label, split)]
            examples += own[:count]
    return linked(whole.model_copy(update={"examples": examples}), FOLDER / "photos")


def explained(name: str, *arguments: object, **concepts: Any) -> dict[str, Any]:
    """The summary of a run in FOLDER / `name`. By default `photos()` are dealt evenly to three sites."""
    experiment = experiment_of(model={"name": "resnet18"}, concepts=CONCEPTS | concepts)
    return run(FOLDER / name, experiment, *(arguments or ("--data", photos(), "--sites", 3)), threads=None)
