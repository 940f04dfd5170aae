"""What differential privacy costs: accuracy, agreement with the concepts found without it, and localisation, beside ε.

Five sites with skewed shares of Imagenette train a head on a frozen ResNet-18, and cluster superpixels. The last three
settings are TraceFL's. A second run without noise shows how far two runs agree at best.
"""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import yaml

from benchmarks.data import real_data
from benchmarks.localisation import judge, right_answers
from benchmarks.rows import merit
from benchmarks.runs import experiment_of, kept, resnet_at, run
from fedcore.analyses.concepts.changes import changes
from fedcore.analyses.concepts.dictionary import Dictionary
from fedcore.data.dataset import Dataset, freeze
from fedcore.data.scanning import scan
from fedcore.runs.folder import read_model
from fedcore.runs.tracers import tracer_of

FOLDER, TRACED = Path("build/noise"), 100
UNMEASURED = {"testImagesPerClass": 0, "named": 0, "cav": "averaged", "curated": 5}  # these steps are kept short
SPEC = {
    "model": resnet_at(96),
    "train": {"rounds": 10, "localEpochs": 1, "batchSize": 32, "learningRate": 2e-3, "freezeBackbone": True},
    "concepts": {"segmenter": "slic", "embedSize": 56, "perClass": 4, "imagesPerClass": 1000} | UNMEASURED,
    "provenance": {"sampleSize": 1, "leastEffect": 1000},
}
SETTINGS: dict[str, dict[str, Any]] = {
    "none": {},
    "none-again": {},
    **{f"record-{noise}": {"noiseMultiplier": noise} for noise in (0.5, 1, 2, 4)},
    **{
        f"site-{noise}": {"level": "site", "noiseMultiplier": noise, "clip": clip}
        for noise, clip in [(0.003, 15), (0.006, 10), (0.012, 15)]
    },
}


def measure() -> Iterator[dict[str, Any]]:
    digits = yaml.safe_load(Path("examples/private-digits.yaml").read_text())
    summary = run(FOLDER / "digits", digits, "--data", real_data("mnist"), "--sites", 4, threads=None)
    row = merit("noise/digits", summary["test"]["accuracy"], 0.9, "accuracy")
    yield row | {"epsilon": summary["privacy"]["epsilon"]}
    figures = {name: kept(FOLDER / f"{name}.json", partial(_figures, name)) for name in SETTINGS}
    for name, own in figures.items():
        yield merit(f"noise/{name}", own["accuracy"], figures["none"]["accuracy"], "accuracy") | own


def _figures(name: str) -> dict[str, Any]:
    folder, data = FOLDER / name.replace(".", "_"), real_data("imagenet-nette5")
    experiment = experiment_of(**SPEC, privacy=SETTINGS[name], seed=int(name == "none-again"))
    summary = run(folder, experiment, "--data", data, "--sites", 5, "--split", "dirichlet:0.3", threads=None)
    matched = changes(Dictionary.load(FOLDER / "none"), Dictionary.load(folder))
    freeze(scan(data), FOLDER / "test")
    inputs = right_answers(read_model(folder), Dataset(FOLDER / "test"), TRACED, np.random.default_rng(0))
    traces, held = list(tracer_of(folder, None, False)[1](inputs)), summary["labels"]
    judged = partial(judge, held={site: Counter(counts) for site, counts in held.items()})
    return {
        "epsilon": summary["privacy"]["epsilon"],
        "accuracy": summary["test"]["accuracy"],
        "concepts": len(summary["concepts"]),
        "agreement": fmean(change.cosine or 0 for change in matched if change.before),  # a lost concept counts as 0
        "localisation": judged([(trace.label, trace.sites[0].site) for trace in traces]),
        "guess": judged([(trace.label, site) for trace in traces for site in held]),
    }
