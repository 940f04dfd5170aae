"""What a run's evaluation gives its users: the model's decisions, `fedcore evaluate`, and a site's own report."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import recall_score, roc_auc_score
from typer.testing import CliRunner

from fedcore import api
from fedcore.analyses.evaluation.tasks import Validate
from fedcore.analyses.site_results import KeepResults, Scores, results_folder
from fedcore.analyses.training.history import History, RoundRecord, next_settings
from fedcore.bus.journal import Participation
from fedcore.cli.main import app
from fedcore.core.errors import InputError
from fedcore.data.dataset import freeze
from fedcore.data.scanning import scan
from fedcore.data.small_groups import without_groups_below
from fedcore.models.classifier import Classifier, Upload
from fedcore.models.tensor_files import weights_digest
from fedcore.pipeline.conduct import conduct
from fedcore.problems.decision import Decision
from fedcore.problems.tallies import ConfusionStats, ValidationMetrics
from fedcore.runs.folder import read_model, read_site_copy, write_run_folder
from fedcore.site.results import SiteResults, write_page
from fedcore.spec.train import TrainSpec
from tests.harness import asynchronous, experiment_of, federation
from tests.pictures import write_classes
from tests.sites import model_of, site_at, write_splits

BOTH = {"cat": 10, "dog": 10}
RULE = {"positive": "cat", "operatingPoint": {"sensitivity": 0.7}, "recalibrate": True, "predictionSets": {}}


async def run_in(folder, server, upload=None, **spec):
    experiment = experiment_of(**{"model": {"name": "small_cnn"}} | spec).for_sites(1)
    data = write_splits(folder / "data", train=BOTH, val=BOTH, test=BOTH)
    async with federation(server, folder, {"a": data}) as bed:
        write_run_folder(await conduct(bed.coordinator(experiment.spec), experiment, upload), folder / "run")
    return api.Run(folder / "run")


@pytest.fixture(scope="module")
def run(nats_server, tmp_path_factory):
    folder, train = tmp_path_factory.mktemp("decided"), {"rounds": 2, "localEpochs": 4, "selectBy": "auroc"}
    asynchronous(run_in)(folder, nats_server, train=train, evaluation=RULE)
    return api.Run(folder / "run")


def invoked(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_predictions_explanations_and_the_export_follow_the_operating_point(run, tmp_path):
    cats, decision = run.folder.parent / "data/val/cat", run.summary["decision"]
    found = run.predict(cats)
    assert [one.label for one in found].count("cat") == 7
    assert all(one.probabilities["cat"] > 0.5 for one in found)  # so the argmax would have found all ten
    for one, row in zip(found, json.loads(invoked("predict", run.folder, cats, "--json").stdout), strict=True):
        members = {name for name, chance in one.probabilities.items() if chance >= decision["setThreshold"]}
        assert (row["label"], set(row["predictionSet"]), set(one.prediction_set)) == (one.label, members, members)
    missed = min(found, key=lambda one: one.probabilities["cat"])
    (explained,) = run.explain(missed.input)
    assert (explained.label, explained.heatmap.label) == ("dog", "dog")

    invoked("export", run.folder, "--out", tmp_path / "model.pt2")
    pixels = torch.tensor(np.array(Image.open(missed.input))).permute(2, 0, 1).expand(2, -1, -1, -1) / 255
    exported = torch.export.load(tmp_path / "model.pt2").module()(pixels).softmax(dim=1)[0].tolist()
    assert exported == pytest.approx(list(missed.probabilities.values()), abs=1e-4)
    point = json.loads((tmp_path / "model.pt2.json").read_text())["operatingPoint"]
    assert (point["positive"], point["threshold"]) == ("cat", decision["threshold"])


def test_evaluate_gives_the_figures_of_predict_on_every_example_and_names_unknown_classes(run, tmp_path):
    data = write_classes(tmp_path / "other", {"cat": 9, "dog": 5, "fox": 2}, seed=7)
    result, found = invoked("evaluate", run.folder, "--data", data, "--json"), run.predict([data / "cat", data / "dog"])
    test, is_cat = json.loads(result.stdout), np.arange(14) < 9
    assert (test.keys(), test["images"], test["positive"]) == (run.summary["test"].keys(), 14, "cat")
    assert test["sensitivity"] == recall_score(is_cat, [one.label == "cat" for one in found])
    assert test["auroc"] == pytest.approx(roc_auc_score(is_cat, [one.probabilities["cat"] for one in found]))
    assert "Left out: 2 examples of fox" in result.stderr
    assert f"{test['sensitivity']:.1%} (" in invoked("evaluate", run.folder, "--data", data).stdout
    with pytest.raises(InputError, match="classes are fox, owl, and the model knows none"):
        invoked("evaluate", run.folder, "--data", write_classes(tmp_path / "wild", {"fox": 2, "owl": 2}))


def test_a_sites_own_report_has_its_own_figures_with_its_small_classes_and_the_warnings(run, tmp_path):
    data = write_splits(tmp_path / "data", train=BOTH, test={"cat": 2, "dog": 5})
    freeze(without_groups_below(scan(data), 3), tmp_path)
    site = replace(site_at(tmp_path), records=tmp_path, run="r")
    asked = {"experiment": experiment_of().as_json(), "model": read_model(run.folder), "scores": Scores(concepts=[])}
    KeepResults(**asked, concepts=None, start=None, keepers=None, warnings=["No update from <b> counted."]).run(site)
    home = read_site_copy(folder := results_folder(tmp_path, "r"))
    right = sum(one.label == name for name in BOTH for one in run.predict(data / "test" / name))
    assert (home.own["images"], home.own["accuracy"]) == (7, right / 7)
    write_page(SimpleNamespace(name="oslo"), SiteResults(folder, home), page := tmp_path / "page.html")
    assert f"{right / 7:.1%}" in page.read_text()
    assert "No update from &lt;b&gt; counted." in page.read_text()


@asynchronous(seconds=600)
async def test_coin_toss_labels_with_ten_takes_of_each_patient_score_chance(nats_server, tmp_path):
    random = np.random.default_rng(0)
    for patient in range(100):
        (folder := tmp_path / "data" / random.choice(["heads", "tails"]) / f"patient_{patient}").mkdir(parents=True)
        face = random.uniform(0, 255, (4, 4, 3)).repeat(8, axis=0).repeat(8, axis=1)
        for take in range(10):
            Image.fromarray(random.normal(face, 30).clip(0, 255).astype(np.uint8)).save(folder / f"{take}.png")
    train = {"rounds": 1, "localEpochs": 5, "batchSize": 32}
    experiment = experiment_of(model={"name": "small_cnn"}, train=train).for_sites(1)
    async with federation(nats_server, tmp_path, {"a": tmp_path / "data"}) as bed:
        write_run_folder(await conduct(bed.coordinator(experiment.spec), experiment), tmp_path / "run")
    found = api.Run(tmp_path / "run")
    by_heart = np.mean([one.label in one.input for one in found.predict(tmp_path / "data")])
    low, high = (test := found.summary["test"])["intervals"]["accuracy"]
    assert (by_heart > 0.75, low < 0.5 < high, test["images"]) == (True, True, 10 * test["patients"])
    assert "not clearly better than always naming the most common class" in found.findings[0]


@pytest.mark.parametrize(("rights", "best"), [([9, 7, 8], 0), ([7, 6, 8], 2)])
@asynchronous
async def test_given_weights_are_kept_unless_a_round_beats_them(run, nats_server, tmp_path, monkeypatch, rights, best):
    script, start = iter(rights), read_model(run.folder)

    def validate(self, site) -> ConfusionStats:
        return ConfusionStats(confusion=np.array([[right := next(script), 10 - right], [0, 10]]), loss=1)

    monkeypatch.setattr(Validate, "run", validate)
    spec = {"model": {"name": "small_cnn", "weights": "given"}, "train": {"rounds": 2}, "provenance": {}}
    spec["monitor"] = {"probeImages": 1, "deletionSteps": 2}
    again = await run_in(tmp_path, nats_server, Upload(weights=start.weights, card=start.card), **spec)
    kept, train = read_model(again.folder), again.summary["train"]
    assert (train["bestRound"], train["startVal"]["accuracy"]) == (best, (rights[0] + 10) / 20)
    assert (weights_digest(kept.weights) == weights_digest(start.weights)) == (best == 0)
    assert any("beat the starting model" in finding for finding in again.findings) == (best == 0)
    assert kept.card.decision == Decision(positive=0)


@pytest.mark.parametrize(("metric", "best"), [(None, 1), ("accuracy", 2), ("auroc", 3), ("loss", 4)])
def test_select_by_chooses_the_round(metric, best):
    common = {"attendance": Participation(counted=[], missing={}, rejected={}), "validators": 0, "train_loss": 0}
    rows = 0.5 + 0.4 * np.eye(4)
    vals = [ValidationMetrics(macro_f1=f1, accuracy=a, auroc=u, loss=1 - g, weighted_f1=0) for f1, a, u, g in rows]
    rounds = [RoundRecord(**common, settings=next_settings(TrainSpec(), []), val=val) for val in vals]
    assert History(rounds=rounds, select_by=metric).best_round == best


def test_a_model_without_a_rule_is_stored_as_it_always_was(tmp_path):
    model_of().save(tmp_path / "model.safetensors")
    assert b"decision" not in (tmp_path / "model.safetensors").read_bytes()
    assert Classifier.load(tmp_path / "model.safetensors").card.positive == 1
