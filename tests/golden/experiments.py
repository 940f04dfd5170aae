"""The golden runs: small seeded Experiments for training, the monitor, concepts, provenance and secure sums."""

import pytest

from tests.pictures import write_classes
from tests.transformers_at_hand import saved

SITES = ["oslo", "riga", "tartu", "vaasa", "ystad"]
TRAIN = {"rounds": 3, "localEpochs": 1}
MONITOR = {"probeImages": 3, "deletionSteps": 2}
CONCEPTS = {"segmenter": "slic", "imagesPerClass": 3, "perClass": 2, "embedSize": 28, "named": 0, "restarts": 1}
SECURE = {"secureAggregation": True}
LOCAL_OPTIONS = {"optimizer": "sgd", "loss": "focal", "classWeights": True, "labelSmoothing": 0.1, "augmentation": {}}

# FedBuff depends on timing, and noise on a secret seed, so no run with either repeats.
EXPERIMENTS = {
    "fedavg": {"train": TRAIN, "monitor": MONITOR, "evaluation": {"baselines": ["centralised"]}},
    "secure": {"train": TRAIN, "monitor": MONITOR, "provenance": {}, "privacy": SECURE},
    "concepts": {"train": TRAIN, "concepts": CONCEPTS | {"followEvery": 2}, "provenance": {"sampleSize": 2}},
    "provenance": {"train": TRAIN | {"strategy": "fedadam"}, "provenance": {"keepRounds": 2}},
    "fedavgm": {"train": TRAIN | LOCAL_OPTIONS | {"strategy": "fedavgm", "compression": "int8"}, "provenance": {}},
    "fedprox": {"train": TRAIN | {"strategy": "fedprox", "personalize": "batchnorm"}},
    "trimmed-mean": {"train": TRAIN | {"strategy": "trimmed-mean"}, "provenance": {}},
    "krum": {"train": TRAIN | {"strategy": "krum"}, "provenance": {}},
    "text": {"model": {"name": "hf:ours/bert"}, "train": TRAIN, "provenance": {}},
}


def spec_of(name):
    return {"model": {"name": "small_cnn", "imageSize": 32}} | EXPERIMENTS[name]


def site_options(name):
    sites = SITES if name == "krum" else SITES[:3]
    return [f"--site={site}=../../data/{site}{'.csv' if name == 'text' else ''}" for site in sites]


def write_inputs(folder):
    for seed, site in enumerate(SITES):
        write_classes(folder / "data" / site, {"cat": 20 + 4 * seed, "dog": 24, "fox": 20}, seed=seed)
        rows = [
            f"the {label} {verb} {'naps ' * (n % 5)}{site} {n},{label}\n"
            for n in range(20)
            for label, verb in [("cat", "purrs"), ("dog", "barks")]
        ]
        (folder / "data" / f"{site}.csv").write_text("".join(["text,label\n", *rows]))
    with pytest.MonkeyPatch.context() as patch:
        saved("bert", folder / "models", patch)
