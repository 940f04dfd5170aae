"""Whole runs on pictures with a faint lesion, at clinics whose cameras and case mixes are known."""

import numpy as np
import pytest
from PIL import Image

from fedcore.analyses.training.update import averaged
from fedcore.data.dataset import freeze
from fedcore.data.scanning import scan
from fedcore.local.uploads import repair_of
from fedcore.models.classifier import Upload
from fedcore.pipeline.conduct import conduct
from fedcore.runs.folder import write_run_folder
from tests.commands import fedcore, summary_of, write_experiment
from tests.harness import asynchronous, experiment_of, federation
from tests.privacy.hubs import deployed, masked, unmasked
from tests.sites import model_of, site_at, train_task

AUDIT = {"model": {"name": "small_cnn", "weights": "pooled.safetensors"}, "shortcuts": {"regions": False}}
PINK, PLAIN = (40, -10, 0), (0, 0, 0)
CONFOUNDED = {"a": (0.3, PLAIN), "b": (0.3, PLAIN), "c": (0.95, PINK)}  # each clinic's share of ill patients, and tint


def write_clinics(folder, clinics, patients=200):
    for number, (site, (share, tint)) in enumerate(clinics.items()):
        random = np.random.default_rng(number)
        for patient in range(patients):
            pixels = random.normal(120, 20, (32, 32, 3)) + random.normal(0, 5, 3) + tint
            is_ill = patient < share * patients
            if is_ill and random.random() < 0.5:
                top, left = random.integers(24, size=2)
                pixels[top : top + 8, left : left + 8] -= 60
            path = folder / site / ("ill" if is_ill else "well") / f"{patient}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
    return {site: folder / site for site in clinics}


@pytest.fixture(scope="module")
def pooled(tmp_path_factory):
    """A model that was trained elsewhere, on the confounded clinics' images together."""
    folder = tmp_path_factory.mktemp("pooled")
    for path in write_clinics(folder, CONFOUNDED).values():
        for file in list(path.glob("*/*.png")):
            new = folder / "all" / file.parent.name / f"{path.name}{file.name}"
            new.parent.mkdir(parents=True, exist_ok=True)
            file.rename(new)
    freeze(scan(folder / "all"), folder)
    model = model_of(classes=("ill", "well"))
    update = train_task(model, localEpochs=3, batchSize=16, mixedPrecision=False).run(site_at(folder))
    return model.with_weights(averaged(model.weights, update))


def test_a_cameras_colour_is_found_shown_and_repaired(tmp_path, pooled):
    pooled.save(tmp_path / "pooled.safetensors")
    sites = [word for site, at in write_clinics(tmp_path, CONFOUNDED).items() for word in ("--site", f"{site}={at}")]
    printed = fedcore("run", write_experiment(tmp_path, **AUDIT), *sites, "--out", first := tmp_path / "first").stdout
    summary = summary_of(first)
    (found,) = (one for one in summary["shortcuts"] if one["site"] == "c")
    assert (found["kind"], found["class"], found["concept"]) == ("appearance", "ill", None)
    assert found["edited"] > 0.8
    assert np.array(found["look"]["shift"]) * 255 == pytest.approx(PINK, abs=3)
    assert [one["kind"] for one in summary["findings"][:2]] == ["site-confounding", "shortcut"]
    assert "The model takes the look of c's images, which are redder in colour" in printed
    before, after = found["pictures"][:2]
    assert before["probability"] < 0.5 < after["probability"]
    assert after["file"].startswith("private/")
    assert after["file"] in (first / "report.html").read_text()
    colours = [np.asarray(Image.open(first / one["file"])).mean(axis=(0, 1)) for one in (before, after)]
    assert colours[1] - colours[0] == pytest.approx(PINK, abs=4)

    refused = fedcore("repair", first, "--shortcut", found["id"], "s9", "--out", tmp_path / "none", status=2)
    assert 'found no shortcut "s9"' in refused.stderr
    fedcore("repair", first, "--shortcut", found["id"], "--out", second := tmp_path / "second")
    (change,) = (repaired := summary_of(second))["repair"]["shortcuts"]
    assert (change["id"], change["flipsBefore"], change["outcome"]) == (found["id"], found["flips"], "repaired")
    assert change["flipsAfter"] <= change["editedAfter"] < 0.1
    assert repaired["repair"]["before"]["test"]["confusion"] == summary["test"]["confusion"]
    assert repaired["confounding"]["withinSite"]["auroc"] > summary["confounding"]["withinSite"]["auroc"] - 0.05
    assert repaired["shortcuts"] == []


def upload_of(model):
    return Upload(weights=model.weights, card=model.card)


@asynchronous(seconds=600)
async def run_at_a_hub(server, folder, data, experiment, upload=None):
    async with federation(server, folder, data, started=[]) as bed:
        for site in data:
            await bed.start(site, policy=deployed())
        write_run_folder(await conduct(bed.coordinator(experiment.spec), experiment, upload), folder / "run")
    return summary_of(folder / "run"), bed


def test_it_works_under_secure_aggregation_and_a_repair_that_fails_says_so(nats_server, tmp_path, pooled):
    data = write_clinics(tmp_path, CONFOUNDED)
    experiment = experiment_of(**AUDIT, participation={"sites": 3}, privacy={"secureAggregation": True})
    summary, bed = run_at_a_hub(nats_server, tmp_path / "first", data, experiment, upload_of(pooled))
    (found,) = (one for one in summary["shortcuts"] if one["site"] == "c")
    assert found["pictures"] == []
    assert "CountFlips" in masked(bed) - unmasked(bed)

    experiment, upload = repair_of(tmp_path / "first/run", [found["id"]], rounds=1)
    idle = experiment.spec.train.model_copy(update={"learning_rate": 1e-9, "local_epochs": 1})
    experiment = experiment.model_copy(update={"spec": experiment.spec.model_copy(update={"train": idle})})
    repaired, _ = run_at_a_hub(nats_server, tmp_path / "second", data, experiment, upload)
    (failure,) = (one for one in repaired["findings"] if one["kind"] == "repair" and one["toCheck"])
    assert failure["text"].startswith("The repair has failed: the look of c's images")


@pytest.mark.parametrize(
    "clinics",
    [
        {"a": (0.5, PLAIN), "b": (0.5, PLAIN), "c": (0.5, PINK)},
        {"a": (0.3, PLAIN), "b": (0.3, PLAIN), "c": (0.95, PLAIN)},
    ],
    ids=["a camera alone", "a case mix alone"],
)
def test_clean_sites_have_no_shortcut(nats_server, tmp_path, pooled, clinics):
    experiment = experiment_of(**AUDIT, participation={"sites": 3})
    summary, _ = run_at_a_hub(
        nats_server, tmp_path, write_clinics(tmp_path / "data", clinics), experiment, upload_of(pooled)
    )
    assert summary["shortcuts"] == summary["reliedOn"] == []
    assert summary["shortcutSearch"]["others"] == []
    assert [one["kind"] for one in summary["findings"] if one["kind"].startswith("shortcut")] == ["shortcut-untested"]


def test_a_look_that_cannot_be_told_from_its_class_is_only_relied_on(nats_server, tmp_path, pooled):
    data = write_clinics(tmp_path / "data", {"a": (0, PLAIN), "c": (1, PINK)})
    summary, _ = run_at_a_hub(
        nats_server, tmp_path, data, experiment_of(**AUDIT, participation={"sites": 2}), upload_of(pooled)
    )
    assert ("c", "ill") in {(one["site"], one["class"]) for one in summary["reliedOn"]}
    assert not any(one["toCheck"] for one in summary["findings"] if one["kind"] == "relied-on")
