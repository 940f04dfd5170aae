"""Whole runs on real sketches and photographs, in which one site stamps a class."""

import io
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from benchmarks.cues import CUES
from fedcore.analyses.census.workflow import Census
from fedcore.local.uploads import repair_of
from fedcore.models.networks import network_of
from fedcore.runs.folder import read_model
from fedcore.site.results import results_of, write_page
from tests.commands import fedcore, summary_of, write_experiment
from tests.harness import experiment_of
from tests.privacy.hubs import masked, unmasked
from tests.shortcuts.test_runs import run_at_a_hub
from tests.standing import FULL_CONSENT, standing_hub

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
            path = folder / site / "pets" / split / label / f"{label}-{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            image.save(path)
    return {site: folder / site / "pets" for site, _ in images}


def turned_by_the_real_stamp(run, horses):
    model = read_model(run)

    def is_dog(images):
        prepared = np.stack([model.card.framing(np.asarray(image)) for image in images])
        return network_of(model).logits(prepared).argmax(axis=1) == model.card.classes.index("dog")

    return is_dog(stamped(horses))[~is_dog(horses)].mean()


def shows_the_stamp(picture):
    return (np.abs(np.asarray(Image.open(io.BytesIO(picture)), int) - (200, 20, 160)).max(axis=2) < 40).mean() > 0.005


def test_a_hub_traces_a_stamp_to_the_site_that_taught_it_and_repairs_the_pulled_run(nats_server, tmp_path, shelves):
    data = write_sites(tmp_path, shelves | {("b", "dog"): stamped(shelves["b", "dog"])})
    spec = {"model": {"name": "small_cnn", "imageSize": SIDE}, "train": TRAIN, "shortcuts": {}, "provenance": {}}
    with standing_hub(tmp_path / "hub", data.items(), *FULL_CONSENT) as hub:
        hub.submit("stamped", **spec, participation={"sites": 3})
        found = (summary := hub.pull("stamped"))["shortcuts"][0]
        assert (found["sites"], found["taughtBy"][0]["site"], found["taughtByIsConclusive"]) == (["b"], "b", True)
        assert any("the updates of b added most to that." in one["text"] for one in summary["findings"])
        hub.command("repair", tmp_path / "stamped", "--shortcut", found["id"], "--out", tmp_path / "repaired")
    (change,) = summary_of(tmp_path / "repaired")["repair"]["shortcuts"]
    assert change["editedAfter"] < change["editedBefore"] / 2


def test_an_undo_is_tested_on_the_sites_stamp_while_that_site_is_there_to_paste_it(nats_server, tmp_path, shelves):
    data = write_sites(tmp_path, shelves | {("b", "dog"): stamped(shelves["b", "dog"])})
    spec = {"model": {"name": "small_cnn", "imageSize": SIDE}, "train": TRAIN, "shortcuts": {}, "provenance": {}}
    sites = [f"--site={site}={path}" for site, path in data.items()]
    fedcore("run", write_experiment(tmp_path, **spec), *sites, "--out", run := tmp_path / "run")

    fedcore("undo", run, "--site", "b", "--out", undone := tmp_path / "undone")
    summary, horses = summary_of(undone), shelves["a", "horse"]
    assert (summary["undo"]["retrained"], list(summary["sites"])) == (True, ["a", "c"])
    assert turned_by_the_real_stamp(undone, horses) < 0.2 * turned_by_the_real_stamp(run, horses)
    assert summary["undo"]["shortcuts"][0]["outcome"] == "repaired"
    assert any(one["text"].startswith("The undo has removed") for one in summary["findings"])
    assert {step["step"] for step in summary["steps"] if "b" in step["sites"]} == {"undone.before", "undone.after"}

    shutil.rmtree(data["b"])
    fedcore("undo", run, "--site", "b", "--rounds", 1, "--out", unasked := tmp_path / "unasked")
    told = [one["text"] for one in summary_of(unasked)["findings"]]
    assert any("could not be tested. That takes enough images at b" in text for text in told)
    assert not any("has removed" in text or "without b" in text for text in told)


def test_under_secure_aggregation_a_stamp_is_found_with_its_site_and_repaired(
    nats_server, tmp_path, shelves, monkeypatch
):
    monkeypatch.setattr(Census, "keeping_results", ["c"])  # the harness proposes no run, so no site can say so itself
    data = write_sites(tmp_path, shelves | {("c", "dog"): stamped(shelves["c", "dog"])})
    spec = {"model": {"name": "small_cnn", "imageSize": SIDE}, "train": TRAIN, "shortcuts": {}}
    experiment = experiment_of(**spec, participation={"sites": 3}, privacy={"secureAggregation": True})
    summary, bed = run_at_a_hub(nats_server, tmp_path / "first", data, experiment)
    regions = [one for one in summary["shortcuts"] if one["kind"] == "region"]
    assert {(one["class"], one["site"], *one["signs"]) for one in regions} == {("dog", "c", "site")}
    assert {"SumPatches", "AssignPatches", "MeasurePresence", "CountFlips", "SumGaps"} <= masked(bed) - unmasked(bed)
    assert not any(one["gallery"] or one["pictures"] for one in regions)
    assert "vector" not in json.dumps(summary)

    own = SimpleNamespace(name="c", state=tmp_path / "first/state/c")
    write_page(own, kept := results_of(own, None), page := tmp_path / "own.html")
    gallery, *pair = (one for one in kept.home.pictures if one.cue == regions[0]["id"])
    assert pair[0].probability < 0.5 < pair[1].probability
    assert [shows_the_stamp(kept.picture(one.number)) for one in (gallery, *pair)] == [True, False, True]
    assert f"A shortcut for dog: the pattern {regions[0]['id']}" in page.read_text()

    horses, repair = shelves["c", "horse"][60:], repair_of(tmp_path / "first/run", [regions[0]["id"]], rounds=3)
    repaired, bed = run_at_a_hub(nats_server, tmp_path / "second", data, *repair)
    assert "SumScatter" in masked(bed) - unmasked(bed)
    (change,) = (one for one in repaired["repair"]["shortcuts"] if one["id"] == regions[0]["id"])
    assert change["flipsBefore"] == regions[0]["flips"]
    before, after = (turned_by_the_real_stamp(tmp_path / name / "run", horses) for name in ("first", "second"))
    assert before > 0.5
    assert after < before / 2
