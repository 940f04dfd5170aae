"""Whole runs of several labels, ordered classes and numbers, on pictures whose answer is known."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from sklearn import metrics as sklearn

from fedcore import api
from fedcore.analyses.provenance.unlearning import UnlearningResult
from fedcore.core.errors import InputError
from fedcore.models.classifier import Upload
from fedcore.pipeline.conduct import conduct
from fedcore.runs.folder import read_model, write_run_folder
from tests.commands import printed
from tests.harness import asynchronous, experiment_of, federation
from tests.privacy.hubs import deployed, masked, unmasked

SITES, PATIENTS = ("a", "b"), 60
TRAINING = {"model": {"name": "small_cnn"}, "train": {"rounds": 4, "localEpochs": 4}}
EXPLAINED = {"monitor": {"probeImages": 4, "deletionSteps": 4}, "provenance": {"sampleSize": 2}}


def spotted(random):
    """A red square at the top left, a blue one at the bottom right, both or neither."""
    pixels, (has_red, has_blue) = random.normal(100, 20, (32, 32, 3)), random.random(2) < 0.5
    pixels[2:12, 2:12, 0] += 140 * has_red
    pixels[20:30, 20:30, 2] += 140 * has_blue
    return pixels, {"red": int(has_red), "blue": int(has_blue)}


def bright(random):
    """The brighter, the heavier."""
    weight = random.uniform(2000, 4000)
    return random.normal(weight / 10 - 170, 20, (32, 32, 3)), {"weight": round(weight)}


def graded(random):
    grade = random.integers(3)
    return random.normal(60 + 60 * grade, 20, (32, 32, 3)), {"grade": ("none", "mild", "severe")[grade]}


def write_site(folder, draw, columns, seed):
    """Two pictures of each patient."""
    folder.mkdir(parents=True)
    random, rows = np.random.default_rng(seed), []
    for patient in range(PATIENTS):
        pixels, targets = draw(random)
        for take in range(2):
            noisy = pixels + random.normal(0, 10, pixels.shape)
            Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(folder / f"{patient}-{take}.png")
            rows.append({"file": f"{patient}-{take}.png", "patient": f"{seed}-{patient}", **targets})
    lines = [rows[0].keys(), *(row.values() for row in rows)]
    (folder / "labels.csv").write_text("\n".join(",".join(map(str, line)) for line in lines))
    (folder / "data.yaml").write_text(json.dumps({"path": "labels.csv", "columns": columns}))
    return folder / "data.yaml", rows


@asynchronous(seconds=600)
async def run_in(folder, server, draw, columns, upload=None, **spec):
    data = {site: write_site(folder / site, draw, columns, seed)[0] for seed, site in enumerate(SITES)}
    experiment = experiment_of(**TRAINING | spec).for_sites(len(SITES))
    async with federation(server, folder, data) as bed:
        results = await conduct(bed.coordinator(experiment.spec), experiment, upload)
    write_run_folder(results, folder / "run")
    return results


def as_batch(path):
    return (np.array(Image.open(path), np.float32) / 255).transpose(2, 0, 1)[None].repeat(2, axis=0)


def test_several_labels_are_learnt_explained_traced_and_exported(nats_server, tmp_path):
    columns = {"labels": ["red", "blue"]}
    run_in(tmp_path, nats_server, spotted, columns, **EXPLAINED, evaluation={"operatingPoint": {"specificity": 1}})
    run, (other, rows) = api.Run(tmp_path / "run"), write_site(tmp_path / "new", spotted, columns, 9)
    assert (run.summary["task"], run.summary["classes"]) == ("multilabel", ["blue", "red"])
    assert run.summary["test"]["auroc"] > 0.95

    files = [other.parent / row["file"] for row in rows]
    found, true = json.loads(printed("predict", run.folder, *files, "--json")), [[r["blue"], r["red"]] for r in rows]
    called = [[name in one["labels"] for name in ("blue", "red")] for one in found]
    test = json.loads(printed("evaluate", run.folder, "--data", other, "--json"))
    assert (test["accuracy"], "label" in found[0]) == (sklearn.accuracy_score(true, called), False)
    assert f"{test['auroc']:.3f}" in printed("evaluate", run.folder, "--data", other)

    both = files[true.index([1, 1])]
    for label, corner in [("red", 0), ("blue", 1)]:
        (explained,) = run.explain(both, label=label)
        quarters = explained.heatmap.map.reshape(2, 2, 2, 2).sum(axis=(1, 3))
        assert quarters[corner, corner] == quarters.max()
        assert explained.trace.label == label
        assert sum(one.added for one in explained.trace.sites) == pytest.approx(explained.trace.change, rel=0.02)
    printed("explain", run.folder, both, "--out", tmp_path / "case.html")
    assert "The bright parts speak for" in (tmp_path / "case.html").read_text()

    printed("export", run.folder, "--out", tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2", extra_files=(inside := {"fedcore.json": ""}))
    probabilities = program.module()(torch.tensor(as_batch(files[0]))).sigmoid()[0].tolist()
    assert probabilities == pytest.approx(list(found[0]["probabilities"].values()), abs=1e-4)
    assert json.loads(inside["fedcore.json"])["operatingPoint"]["thresholds"] == run.summary["decision"]["thresholds"]


@pytest.fixture(scope="module")
def weighing(nats_server, tmp_path_factory):
    folder, evaluation = tmp_path_factory.mktemp("weights"), {"predictionSets": {"coverage": 0.8}}
    run_in(folder, nats_server, bright, {"value": "weight"}, **EXPLAINED, evaluation=evaluation)
    return api.Run(folder / "run")


def test_a_number_is_learnt_and_given_in_its_own_units(weighing, tmp_path):
    other, rows = write_site(tmp_path / "new", bright, {"value": "weight"}, 9)
    files, true = [other.parent / row["file"] for row in rows], [row["weight"] for row in rows]
    found = json.loads(printed("predict", weighing.folder, *files, "--json"))
    error = sklearn.mean_absolute_error(true, [one["value"] for one in found])
    assert error < 150  # always saying 3,000 is off by 500
    assert json.loads(printed("evaluate", weighing.folder, "--data", other, "--json"))["mae"] == pytest.approx(
        error, 1e-4
    )
    assert f" {error:.4g} (" in printed("evaluate", weighing.folder, "--data", other)
    assert np.ptp(found[0]["interval"]) == pytest.approx(2 * weighing.summary["decision"]["halfWidth"])
    assert weighing.summary["train"]["selectBy"] == "mae"

    (explained,) = weighing.explain(files[0])
    assert (explained.value, explained.trace.label) == (pytest.approx(found[0]["value"], 1e-4), "weight")
    printed("explain", weighing.folder, files[0], "--out", tmp_path / "case.html")
    assert "speak for a higher" in (tmp_path / "case.html").read_text()
    printed("export", weighing.folder, "--out", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.run(["value"], {"pixels": as_batch(files[0])})[0][0, 0] == pytest.approx(found[0]["value"], 1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["fedcore.json"])["task"] == "regression"


def test_a_model_from_elsewhere_gives_its_number_as_it_is(weighing, nats_server, tmp_path):
    model = read_model(weighing.folder)
    weights, scale, last = dict(model.weights), model.card.value_scale, "head.3"
    weights[f"{last}.weight"] = weights[f"{last}.weight"] * np.float32(scale.spread)
    weights[f"{last}.bias"] = scale.in_units(weights[f"{last}.bias"])
    given = {"model": {"name": "small_cnn", "weights": "given"}, "train": None}
    run_in(tmp_path, nats_server, bright, {"value": "weight"}, Upload(weights=weights), **given)
    assert api.Run(tmp_path / "run").summary["test"]["mae"] == pytest.approx(weighing.summary["test"]["mae"], 1e-3)


def test_grades_are_cross_validated_and_each_site_is_left_out(nats_server, tmp_path):
    order, train = ["none", "mild", "severe"], {"rounds": 2, "localEpochs": 3}
    evaluation = {"folds": 3, "leaveOneSiteOut": True}
    run_in(
        tmp_path,
        nats_server,
        graded,
        {"label": "grade"},
        task="ordinal",
        classes=order,
        train=train,
        evaluation=evaluation,
    )
    summary = (run := api.Run(tmp_path / "run")).summary
    assert (summary["classes"], summary["train"]["selectBy"]) == (order, "kappa")
    folds = [fold["test"] for fold in summary["crossValidation"]["folds"]]
    assert [sum(fold[count] for fold in folds) for count in ("images", "patients")] == [4 * PATIENTS, 2 * PATIENTS]
    assert summary["crossValidation"]["mean"]["kappa"] == pytest.approx(np.mean([fold["kappa"] for fold in folds]))
    assert min(fold["kappa"] for fold in folds) > 0.7
    left_out = {one["site"]: one["test"]["images"] for one in summary["leaveOneSiteOut"]["sites"]}
    assert left_out == dict.fromkeys(SITES, 2 * PATIENTS)
    trainers = {step["step"]: step["sites"] for step in summary["steps"]}
    assert (trainers["without-1.train.1.fit"], trainers["without-2.train.1.val"]) == (["b"], ["a"])
    assert sum("3 folds" in one or "was not trained on" in one for one in run.findings) == 2


@pytest.mark.parametrize(
    ("draw", "columns"),
    [(spotted, {"labels": ["red", "blue"]}), (bright, {"value": "weight"})],
    ids=["labels", "value"],
)
def test_noise_is_accounted_by_patient(nats_server, tmp_path, draw, columns):
    private = {"train": {"rounds": 1, "localEpochs": 1}, "privacy": {"noiseMultiplier": 1}}
    results = run_in(tmp_path, nats_server, draw, columns, **private)
    summary = (run := api.Run(tmp_path / "run")).summary
    patients = summary["sites"]["a"]["train"] // 2
    (spent,) = summary["privacy"]["bySite"]["a"]["spent"]
    assert (spent["sampleRate"], spent["steps"]) == (8 / patients, round(patients / 8))
    assert any("hides any one training patient with ε" in finding for finding in run.findings)

    older = UnlearningResult(run="old", site="c", before=None, subtracted=None, hid_single_examples=True)
    write_run_folder(results.model_copy(update={"undone": older}), undone := tmp_path / "undone")
    page = " ".join((undone / "report.html").read_text().split())
    assert page.count("any one training patient") == page.count("training patient who has one example") == 2


@pytest.mark.parametrize(
    ("draw", "columns"),
    [(spotted, {"labels": ["red", "blue"]}), (bright, {"value": "weight"})],
    ids=["labels", "value"],
)
@asynchronous(seconds=600)
async def test_deployed_sites_cross_validate_and_send_no_single_update(nats_server, tmp_path, draw, columns):
    data = {site: write_site(tmp_path / site, draw, columns, seed)[0] for seed, site in enumerate("abc")}
    short = {"train": {"rounds": 1, "localEpochs": 1}, "participation": {"sites": 3}, "evaluation": {"folds": 2}}
    experiment = experiment_of(**TRAINING | EXPLAINED | short)
    async with federation(nats_server, tmp_path, data, started=[]) as bed:
        for site in data:
            await bed.start(site, policy=deployed())
        write_run_folder(await conduct(bed.coordinator(experiment.spec), experiment), tmp_path / "run")
    folds = api.Run(tmp_path / "run").summary["crossValidation"]["folds"]
    assert sum(fold["test"]["patients"] for fold in folds) == 3 * PATIENTS
    assert masked(bed) - unmasked(bed) >= {"Train", "Validate", "Examine"}


def test_a_setting_that_does_not_fit_the_task_stops_the_run_before_it_trains(nats_server, tmp_path):
    with pytest.raises(InputError, match="selectBy cannot be auroc for the task regression"):
        run_in(tmp_path, nats_server, bright, {"value": "weight"}, train={"selectBy": "auroc"})
