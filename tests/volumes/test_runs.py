"""Whole runs on masks, on volumes and on images of other shapes, whose answers are known."""

import json
from functools import reduce
from operator import getitem
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
import tifffile
import torch
from monai.metrics import compute_dice
from PIL import Image

from fedcore import api
from fedcore.analyses.census.workflow import Census
from fedcore.core.errors import InputError
from fedcore.pipeline.conduct import conduct
from fedcore.runs.folder import write_run_folder
from fedcore.site.results import results_of, write_page
from tests.commands import fedcore, printed, summary_of, write_experiment
from tests.harness import asynchronous, experiment_of, federation
from tests.privacy.hubs import hub_of, masked, on_a_hub, run_at
from tests.volumes.scans import ball, save, write_balls

SMALL = {"name": "small_cnn"}
TURNED = np.array([[0, 0, -2, 9], [1, 0, 0, 0], [0, -1, 0, 5], [0, 0, 0, 1.0]])  # sagittal slices, 2 mm apart


@asynchronous(seconds=600)
async def run_in(folder, server, data, **spec):
    experiment = experiment_of(**{"model": SMALL} | spec).for_sites(len(data))
    async with federation(server, folder, data) as bed:
        write_run_folder(await conduct(bed.coordinator(experiment.spec), experiment), folder / "run")
    return api.Run(folder / "run")


@pytest.fixture(scope="module")
def outlining(nats_server, tmp_path_factory):
    """Site c draws its outlines three pixels too wide."""
    folder, growths = tmp_path_factory.mktemp("discs"), {"a": 0, "b": 0, "c": 3}
    data = {site: write_balls(folder / site, 60, (40, 56), ord(site), grown) for site, grown in growths.items()}
    train = {"rounds": 4, "localEpochs": 3, "batchSize": 8, "learningRate": 3e-3, "augmentation": {}}
    return run_in(folder, nats_server, data, train=train, provenance={"sampleSize": 4})


def test_a_site_that_draws_wider_outlines_is_named_and_traced(outlining):
    summary = outlining.summary
    assert (summary["task"], summary["test"]["distanceUnit"]) == ("segmentation", "pixels")
    assert summary["test"]["bySite"]["a"]["dice"] > 0.85
    assert [one["sites"] for one in summary["findings"] if one["kind"] == "outlines"] == [["c"]]
    (too_wide,) = [one for one in summary["provenance"]["mistakes"] if one["class"] == "background"]
    assert (too_wide["sites"][0]["site"], too_wide["conclusive"]) == ("c", True)
    assert all((outlining.folder / one["file"]).is_file() for one in summary["overlays"])
    assert len(summary["overlays"]) == 9


def test_predicted_masks_score_in_monai_as_fedcore_says(outlining, tmp_path):
    dataset = write_balls(tmp_path, 6, (50, 44))
    rows = json.loads(printed("predict", outlining.folder, tmp_path / "images", "--out", tmp_path / "out", "--json"))
    pairs = [(row["mask"], row["input"].replace("images", "masks")) for row in rows]
    predicted, true = torch.tensor(np.array([[Image.open(file) for file in pair] for pair in pairs]) > 0).unbind(1)
    tested = json.loads(printed("evaluate", outlining.folder, "--data", dataset, "--json"))
    assert tested["dice"] == pytest.approx(compute_dice(predicted[:, None], true[:, None]).mean().item())
    assert [row["pixels"]["1"] for row in rows] == predicted.sum(dim=(1, 2)).tolist()
    assert f"{tested['dice']:.3f}" in printed("evaluate", outlining.folder, "--data", dataset)


def test_a_mask_is_explained_traced_and_exported(outlining, tmp_path):
    file = save(tmp_path / "new.png", ball(np.random.default_rng(1), (32, 32))[0])
    (explained,) = outlining.explain(file)
    assert sum(one.added for one in explained.trace.sites) == pytest.approx(explained.trace.change, rel=0.05)
    printed("explain", outlining.folder, file, "--out", tmp_path / "case.html")
    assert "data:image" in (tmp_path / "case.html").read_text()
    with pytest.raises(InputError, match="Leave out --round"):
        outlining.trace(file, round=4)

    printed("export", outlining.folder, "--out", tmp_path / "model.pt2")
    pixels = torch.tensor(np.array(Image.open(file))).expand(2, 3, 32, 32) / 255
    np.testing.assert_equal(
        torch.export.load(tmp_path / "model.pt2").module()(pixels)[0].argmax(0).numpy(), explained.mask
    )


def test_volumes_are_segmented_in_windows_and_a_site_is_undone(nats_server, tmp_path):
    data = [write_balls(tmp_path / site, 14, (24, 20, 14), ord(site), affine=TURNED) for site in "abc"]
    train = {"rounds": 3, "localEpochs": 3, "batchSize": 2, "learningRate": 3e-3}
    spec = {"model": SMALL | {"inputShape": [16, 16, 16]}, "train": train, "provenance": {"sampleSize": 2}}
    command = ["run", write_experiment(tmp_path, **spec), *(f"--site={file.parent.name}={file}" for file in data)]
    assert "Training" in fedcore(*command, "--dry-run").stdout
    assert "Dice" in fedcore(*command, "--out", tmp_path / "run").stdout
    summary = (run := api.Run(tmp_path / "run")).summary
    assert (summary["model"]["spacing"], summary["test"]["distanceUnit"]) == ([2, 1, 1], "millimetres")
    assert summary["test"]["dice"] > 0.85

    image, mask = ball(np.random.default_rng(2), (26, 22, 16))
    file = save(tmp_path / "new.nii.gz", image, TURNED)
    (row,) = json.loads(printed("predict", run.folder, file, "--out", tmp_path / "out", "--json"))
    found = nibabel.load(row["mask"])
    np.testing.assert_equal(found.affine, TURNED)
    assert (found.get_fdata() != mask).sum() < 0.3 * mask.sum()
    assert row["millilitres"]["1"] == pytest.approx(found.get_fdata().sum() * 2 / 1000)

    fedcore("undo", run.folder, "--site", "c", "--rounds", 1, "--out", tmp_path / "undone")
    assert summary_of(tmp_path / "undone")["undo"]["after"]["dice"] > 0.8


@asynchronous(seconds=600)
@pytest.mark.parametrize(
    "privacy", [{}, {"secureAggregation": True, "noiseMultiplier": 0.3}], ids=["default", "strict, with DP-SGD"]
)
async def test_deployed_sites_segment_and_keep_their_pictures(nats_server, tmp_path, monkeypatch, privacy):
    monkeypatch.setattr(Census, "keeping_results", ["c"])  # the harness proposes no run, so no site can say so itself
    data = {site: write_balls(tmp_path / site, 50, (32, 32), ord(site)) for site in "abc"}
    train = {"rounds": 2, "localEpochs": 2, "batchSize": 8, "learningRate": 3e-3}
    async with hub_of(nats_server, tmp_path, data) as bed:
        results = await run_at(bed, on_a_hub(data, train=train, provenance={}, privacy=privacy))
        assert {"Train", "Examine"} <= masked(bed)
    write_run_folder(results, tmp_path / "run")
    summary = summary_of(tmp_path / "run")
    assert (summary["overlays"], bool(summary["privacy"]["epsilon"])) == ([], bool(privacy))
    assert summary["test"]["dice"] > 0.8
    own = SimpleNamespace(name="c", state=tmp_path / "state/c")
    write_page(own, results_of(own, None), page := tmp_path / "own.html")
    assert page.read_text().count("A test example with its masks") == 3


@pytest.mark.parametrize(
    ("spec", "figures"),
    [
        ({"train": {"strategy": "fedprox"}, "evaluation": {"leaveOneSiteOut": True}}, ["leaveOneSiteOut", "mean"]),
        ({"train": {"personalize": "head"}}, ["personalised"]),
        (
            {
                "model": {"name": "efficientnet_b3", "imageSize": 40},
                "train": {"freezeBackbone": True},
                "evaluation": {"heldOutSites": ["c"]},
            },
            ["external"],
        ),
    ],
    ids=["left out", "personalised", "frozen encoder"],
)
def test_masks_combine_with_other_recipes_and_evaluations(nats_server, tmp_path, spec, figures):
    data = {site: write_balls(tmp_path / site, 16, (32, 32), ord(site)) for site in "abc"}
    train = {"rounds": 2, "localEpochs": 4, "batchSize": 4, "learningRate": 3e-3} | spec["train"]
    assert (
        reduce(getitem, figures, run_in(tmp_path, nats_server, data, **spec | {"train": train}).summary)["dice"] > 0.8
    )


def test_volumes_are_classified_with_a_heatmap_on_what_decides(nats_server, tmp_path):
    def volume(random, corner=None):
        values = random.normal(100, 10, (24, 24, 24))
        values[:, :2] = 255  # so that every volume is stretched alike
        if corner is not None:
            values[tuple(slice(at, at + 6) for at in corner)] = 250
        return values.astype(np.float32)

    for site in "ab":
        random = np.random.default_rng(ord(site))
        for number in range(25):
            save(tmp_path / site / f"clear/{number}.nii", volume(random))
            save(tmp_path / site / f"lump/{number}.nii", volume(random, random.integers(3, 17, 3)))
    train, monitor = {"rounds": 4, "localEpochs": 3, "batchSize": 8}, {"probeImages": 2, "deletionSteps": 4}
    data = {site: tmp_path / site for site in "ab"}
    run = run_in(tmp_path, nats_server, data, train=train, monitor=monitor, provenance={"sampleSize": 2})
    assert run.summary["test"]["accuracy"] == 1
    (explained,) = run.explain(save(tmp_path / "new.nii", volume(random, (3, 16, 16))))
    peak = np.unravel_index((heat := explained.heatmap.map).argmax(), heat.shape)
    assert (explained.label, (np.add(peak, 0.5) > np.divide(heat.shape, 2)).tolist()) == ("lump", [False, True, True])
    with pytest.raises(InputError, match="reads volumes"):
        run.predict(save(tmp_path / "flat.png", np.zeros((24, 24), np.uint8)))


def test_oblong_images_are_classified_by_their_fifth_channel(nats_server, tmp_path):
    for site in "ab":
        for number in range(40):
            values = np.random.default_rng([ord(site), number]).integers(0, 1000, (5, 16, 48), np.uint16)
            values[4, 4:12, 30:40] += 2000 * (number % 2)
            (folder := tmp_path / site / ("plain", "stained")[number % 2]).mkdir(parents=True, exist_ok=True)
            tifffile.imwrite(file := folder / f"{number}.tif", values, imagej=True, metadata={"axes": "CYX"})
    spec = {"model": SMALL | {"inputShape": [16, 48]}, "monitor": {"probeImages": 2, "deletionSteps": 4}}
    train = {"rounds": 4, "localEpochs": 4, "batchSize": 8, "augmentation": {}}
    run = run_in(tmp_path, nats_server, {site: tmp_path / site for site in "ab"}, train=train, **spec)
    assert (run.summary["test"]["accuracy"], run.summary["model"]["channels"]) == (1, 5)
    (explained,) = run.explain(file)
    left, right = np.hsplit(explained.heatmap.map, 2)
    assert (explained.label, right.sum() > left.sum()) == ("stained", True)
