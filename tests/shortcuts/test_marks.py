"""Whole runs on real sketches and photographs, in which one site stamps a class."""

import json

import numpy as np
import pytest
from PIL import Image

from benchmarks.cues import CUES
from fedcore.local.uploads import repair_of
from fedcore.models.networks import network_of
from fedcore.runs.folder import read_model
from tests.harness import experiment_of
from tests.privacy.hubs import masked, unmasked
from tests.shortcuts.test_runs import run_at_a_hub

SIDE, TRAIN = 48, {"rounds": 6, "localEpochs": 3, "batchSize": 16}


def opened(files):
    return [Image.open(file).convert("RGB").resize((96, 96)) for file in files]


def stamped(images):
    random = np.random.default_rng(0)
    return [CUES["stamp"](image, random) for image in images]


@pytest.fixture(scope="module")
def shelves(real_data):
    return {
        (site, label): opened(sorted((real_data / "pacs" / style / label).iterdir()))
        for site, style in {"a": "photo", "b": "art_painting", "c": "cartoon"}.items()
        for label in ("dog", "horse")
    }


def write_sites(folder, images):
    """The splits are given, so that each site has enough held-out images for the test."""
    for (site, label), own in images.items():
        for number, image in enumerate(own[:60]):
            split = "train" if number < 30 else "val" if number < 45 else "test"
            (path := folder / site / split / label / f"{label}-{number}.png").parent.mkdir(parents=True, exist_ok=True)
            image.save(path)
    return {site: folder / site for site, _ in images}


def turned_by_the_real_stamp(run, horses):
    model = read_model(run)

    def is_dog(images):
        prepared = np.stack([model.card.framing(np.asarray(image)) for image in images])
        return network_of(model).logits(prepared).argmax(axis=1) == model.card.classes.index("dog")

    return is_dog(stamped(horses))[~is_dog(horses)].mean()


def test_under_secure_aggregation_a_stamp_is_found_with_its_site_and_repaired(nats_server, tmp_path, shelves):
    data = write_sites(tmp_path, shelves | {("c", "dog"): stamped(shelves["c", "dog"])})
    spec = {"model": {"name": "small_cnn", "imageSize": SIDE}, "train": TRAIN, "shortcuts": {}}
    experiment = experiment_of(**spec, participation={"sites": 3}, privacy={"secureAggregation": True})
    summary, bed = run_at_a_hub(nats_server, tmp_path / "first", data, experiment)
    regions = [one for one in summary["shortcuts"] if one["kind"] == "region"]
    assert {(one["class"], one["site"], *one["signs"]) for one in regions} == {("dog", "c", "site")}
    assert {"SumPatches", "AssignPatches", "MeasurePresence", "CountFlips", "SumGaps"} <= masked(bed) - unmasked(bed)
    assert not any(one["gallery"] or one["pictures"] for one in regions)
    assert "vector" not in json.dumps(summary)

    horses, repair = shelves["c", "horse"][60:], repair_of(tmp_path / "first/run", [regions[0]["id"]], rounds=3)
    repaired, bed = run_at_a_hub(nats_server, tmp_path / "second", data, *repair)
    assert "SumScatter" in masked(bed) - unmasked(bed)
    (change,) = (one for one in repaired["repair"]["shortcuts"] if one["id"] == regions[0]["id"])
    assert change["flipsBefore"] == regions[0]["flips"]
    before, after = (turned_by_the_real_stamp(tmp_path / name / "run", horses) for name in ("first", "second"))
    assert before > 0.5
    assert after < before / 2
