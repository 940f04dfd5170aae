"""What users do with finished runs on one machine: a sweep, a comparison, the dossier, MLflow and the torch module."""

import json
import re
import shutil

import numpy as np
import pytest
import torch

from fedcore import api
from tests.commands import fedcore, printed, summary_of, write_experiment
from tests.pictures import write_classes

HOSTILE = "<script>../x"


@pytest.fixture(scope="module")
def swept(nats_server, tmp_path_factory):
    """The first run learns nothing, and the second everything."""
    folder = tmp_path_factory.mktemp("sweep")
    sites = [
        f"--site={name}={write_classes(folder / str(seed), {'cat': 60, 'dog': 60}, seed=seed)}"
        for seed, name in enumerate(["oslo", HOSTILE])
    ]
    train = {"rounds": 2, "localEpochs": 3, "learningRate": [1e-9, 0.003], "freezeBatchNorm": True}
    experiment = write_experiment(folder, model={"name": "small_cnn"}, train=train, monitor={"probeImages": 2})
    done = fedcore(
        "run", experiment, *sites, "--out", folder / "runs", "--mlflow", f"sqlite:///{folder}/mlflow.db", cwd=folder
    )
    return folder, [folder / "runs/test-1", folder / "runs/test-2"], done.stdout


def test_a_sweep_ends_with_its_runs_validation_figures(swept):
    _, runs, said = swept
    for run, rate in zip(runs, ("1e-09", "0.003"), strict=True):
        train = summary_of(run)["train"]
        accuracy = train["rounds"][train["bestRound"] - 1]["val"]["accuracy"]
        assert re.search(f"(?m)^{run} +{rate} +{train['bestRound']} +accuracy {accuracy:.1%}", said)


def test_compare_pairs_the_models_on_their_shared_test_data(swept):
    _, runs, _ = swept
    found = json.loads(fedcore("compare", *runs, "--json").stdout)
    assert found["settings"] == {"train.learningRate": [1e-9, 0.003]}
    accuracy = found["paired"]["figures"]["accuracy"]
    assert [accuracy["first"], accuracy["second"]] == pytest.approx(
        [summary_of(run)["test"]["accuracy"] for run in runs]
    )
    assert (accuracy["better"], found["paired"]["patients"]) == ("second", summary_of(runs[0])["test"]["patients"])
    assert f"{runs[1]} has the better accuracy." in printed("compare", *runs)
    assert api.compare(runs[1], runs[1])["paired"]["differ"] is False


def test_without_their_data_runs_still_stand_side_by_side(swept, tmp_path):
    folder, runs, _ = swept
    copy = shutil.copytree(runs[0], tmp_path / "copy", ignore=shutil.ignore_patterns("private"))
    assert "There is no paired test. The data of" in printed("compare", copy, runs[1])
    assert api.compare(copy, runs[1], data=folder / "0")["paired"]["patients"] == 120
    other = write_classes(tmp_path / "other", {"fox": 3, "owl": 3})
    assert "too few examples of their classes" in api.compare(*runs, data=other)["whyNotPaired"]


def test_the_dossier_fills_in_what_the_run_knows_and_leaves_the_rest_open(swept):
    run, test = swept[1][1], summary_of(swept[1][1])["test"]
    page = (run / printed("report", run, "--dossier").strip()).read_text()
    card, tripod, claim = (
        dict(re.findall(r"<h3>(.*?) <span[^>]*>(.*?)<", part)) for part in page.split("<section")[1:]
    )
    assert (len(tripod), len(claim)) == (52, 44)
    assert (tripod["17 Ethical approval"], tripod["23a Performance"], tripod["5a Sources of data"]) == (
        "Open",
        "Filled in",
        "In part",
    )
    assert claim["33 Testing on external data"] == card[" Performance by group of patients"] == "Open"
    assert f"On {test['images']} test images: accuracy {test['accuracy']:.1%}" in page
    assert "claims no compliance" in page
    assert HOSTILE not in page
    assert "&lt;script&gt;../x" in page


def test_mlflow_has_each_run_once_with_its_figures_and_no_picture(swept, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    folder, runs, _ = swept
    fedcore("report", runs[1], "--mlflow", address := f"sqlite:///{folder}/mlflow.db", cwd=folder)
    client = MlflowClient(address)
    logged = {
        one.info.run_name: one for one in client.search_runs([client.get_experiment_by_name("data").experiment_id])
    }
    assert len(client.search_runs([logged["test-2"].info.experiment_id])) == len(logged) == 2
    losses = [(one.step, one.value) for one in client.get_metric_history(logged["test-2"].info.run_id, "val/loss")]
    assert sorted(losses) == [(one["round"], one["val"]["loss"]) for one in summary_of(runs[1])["train"]["rounds"]]
    assert logged["test-2"].data.params["train.learningRate"] == "0.003"
    sent = [file for file in (folder / "mlruns").rglob("*") if file.is_file()]
    assert {file.name for file in sent} == {"summary.json", "experiment.yaml", "report.html"}
    assert not any(b"data:image/jpeg" in file.read_bytes() for file in sent)


def test_a_store_that_cannot_be_used_is_named_without_its_password(swept):
    said = fedcore("report", swept[1][0], "--mlflow", "nosuch://ada:secret@127.0.0.1", status=1).stderr
    assert ("MLflow did not take the run" in said, "secret" in said) == (True, False)


def test_the_torch_module_answers_as_predict_does_and_can_be_trained(swept):
    run, files = api.Run(swept[1][1]), sorted((swept[0] / "0").glob("*/0-1.png"))
    module = run.module()
    probabilities = module(run.preprocess(files)).softmax(dim=1)
    expected = [list(one.probabilities.values()) for one in run.predict(files)]
    np.testing.assert_allclose(probabilities.detach(), expected, atol=1e-5)
    probabilities[0, 0].backward()
    assert isinstance(module, torch.nn.Module)
    assert all(parameter.grad is not None for parameter in module.parameters())
