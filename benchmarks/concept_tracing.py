"""Tracing concepts to sites in the README's example, against version 0.1.0.

Each version runs the Experiment that its own `init` writes for 1,500 photos, less what tracing does not depend on. So
they train other models and trace other concepts, and each time is divided by the number of concepts.
"""

import json
from collections.abc import Iterator
from pathlib import Path

import yaml

from benchmarks.data import real_data
from benchmarks.release import OURS, released, seconds_of
from benchmarks.rows import Row, cost
from benchmarks.whole_run import seconds_by_part

FOLDER, UNRELATED = Path("build/concept-tracing").absolute(), ("monitor", "shortcuts", "labelErrors")


def measure() -> Iterator[Row]:
    (peer, theirs), (ours, own) = _traced(released(), FOLDER / "release"), _traced(OURS, FOLDER / "ours")
    row = cost("concept-tracing", ours / own, peer / theirs, "s a concept")
    yield row | {"seconds": [ours, peer], "concepts": [own, theirs]}


def _traced(command: list[str], folder: Path) -> tuple[float, int]:
    """The seconds, and the number of concepts."""
    photos = real_data("imagenet-nette5")
    seconds_of(command, "init", photos, folder=folder / "init")
    experiment = yaml.safe_load((file := folder / "init/experiment.yaml").read_text())
    experiment["spec"] = {name: section for name, section in experiment["spec"].items() if name not in UNRELATED}
    experiment["spec"]["concepts"] |= {"named": 0, "testImagesPerClass": 0}
    file.write_text(yaml.safe_dump(experiment))
    seconds_of(command, "run", file, "--data", photos, "--sites", 3, "--out", "run", folder=folder / "real")
    concepts = json.loads((folder / "real/run/summary.json").read_text())["concepts"]
    seconds = seconds_by_part(folder / "real/run", {"tracing": r"provenance\.concepts"})["tracing"]
    return seconds, sum(bool(one.get("taughtBy")) for one in concepts)
