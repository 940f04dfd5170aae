"""The manual's own scripts, under `fedcore run` and on a hub."""

import hashlib
import re
import shlex

import pytest
import yaml

from fedcore.core.errors import FedcoreError
from fedcore.core.own_code import allow
from fedcore.local.code_files import with_code_pinned
from fedcore.pipeline.conduct import conduct
from fedcore.runs.folder import write_run_folder
from tests.commands import fedcore, kill_in_a_round, started, summary_of, write_experiment
from tests.harness import asynchronous, experiment_of, federation
from tests.manual import blocks
from tests.pictures import write_classes
from tests.volumes.scans import write_balls

TUTORIAL, GUIDE = "docs/tutorials/federate-your-script.md", "docs/how-to/bring-your-own-code.md"
TRAINER, PARTS = blocks(GUIDE, "python")
RAISING = TRAINER.replace("losses = []", "losses = {}['Jane Doe']")
MODEL = {"name": "small_cnn"}


def patched(script, diffs):
    for diff in diffs:
        old, new = (re.sub(rf"(?m)^\{sign}.*\n|^.", "", diff) for sign in "+-")
        assert old in script
        script = script.replace(old, new)
    return script


def test_the_tutorials_script_is_federated_with_few_changes_and_survives_a_kill(nats_server, real_data, tmp_path):
    """It has 15 of the scans and three rounds, to be quick."""
    (script,), diffs, (experiment,) = (blocks(TUTORIAL, language) for language in ("python", "diff", "yaml"))
    assert len(re.findall(r"(?m)^\+", "".join(diffs))) == 7
    (tmp_path / "train.py").write_text(patched(script, diffs))
    (tmp_path / "experiment.yaml").write_text(experiment.replace("rounds: 10", "rounds: 3"))
    for kind in ("images", "masks"):
        (tmp_path / kind).mkdir()
        for file in sorted((real_data / "volumes" / kind).iterdir())[:15]:
            (tmp_path / kind / file.name).symlink_to(file)
    run, predict = (shlex.split(line)[1:] for line in blocks(TUTORIAL, "sh"))

    fedcore(*run[:-1], whole := tmp_path / "whole", cwd=tmp_path)
    kill_in_a_round(started(*run, cwd=tmp_path), killed := tmp_path / run[-1], replies=4)
    assert "Resuming" in fedcore(*run, cwd=tmp_path).stderr
    assert summary_of(killed)["model"]["sha256"] == summary_of(whole)["model"]["sha256"]
    first, *_, last = summary_of(killed)["train"]["rounds"]
    assert last["val"]["loss"] < first["val"]["loss"]

    assert "--code" in fedcore(*predict[:-2], cwd=tmp_path, status=2).stderr
    fedcore(*predict, cwd=tmp_path)
    assert [file.name for file in (tmp_path / "predicted").iterdir()] == ["hippocampus_001.mask.nii.gz"]


def test_a_trainer_is_needed_unchanged_to_resume_and_to_undo(nats_server, tmp_path):
    (file := tmp_path / "train.py").write_text(TRAINER)
    sites = [f"--site={name}={write_classes(tmp_path / name, {'cat': 20, 'dog': 20}, seed=ord(name))}" for name in "ab"]
    train = {"rounds": 6, "trainer": "train.py:RmsProp"}
    command = ["run", write_experiment(tmp_path, model=MODEL, train=train, provenance={}), *sites, "--out"]
    kill_in_a_round(started(*command, run := tmp_path / "run"), run, replies=3)
    file.write_text(f"{TRAINER}# edited\n")
    assert "spec.train.trainer was" in fedcore(*command, run, status=2).stderr
    file.write_text(TRAINER)
    fedcore(*command, run)
    assert summary_of(run)["test"]["accuracy"] == 1

    undo = ["undo", run, "--site", "a", "--rounds", 1, "--out", tmp_path / "undone"]
    assert "which does not exist" in fedcore(*undo, cwd=run, status=2).stderr
    fedcore(*undo, cwd=tmp_path)
    file.write_text(f"{TRAINER}# edited\n")
    assert "train.py has changed" in fedcore(*undo, cwd=tmp_path, status=2).stderr


@asynchronous
async def test_monais_transforms_loss_and_metric_serve_a_segmenter(nats_server, tmp_path):
    (tmp_path / "parts.py").write_text(PARTS)
    spec = yaml.safe_load(blocks(GUIDE, "yaml")[1])
    spec["train"] |= {"rounds": 3, "localEpochs": 3, "batchSize": 8, "learningRate": 3e-3}
    experiment = with_code_pinned(experiment_of(model=MODEL, **spec), tmp_path).for_sites(2)
    data = {site: write_balls(tmp_path / site, 40, (32, 32), ord(site)) for site in "ab"}
    async with federation(nats_server, tmp_path, data) as bed:
        write_run_folder(await conduct(bed.coordinator(experiment.spec), experiment), tmp_path / "run")
    test, tables = (summary_of(tmp_path / "run")[field] for field in ("test", "analyses"))
    ((name, iou, low, high, examples),) = tables["evaluation.metrics"]["rows"]
    assert (name, examples, test["dice"] > 0.85, low < iou < high) == ("parts.py:iou", test["images"], True, True)
    assert iou == pytest.approx(test["dice"] / (2 - test["dice"]), abs=0.01)


@pytest.mark.parametrize(
    ("source", "words"),
    [(RAISING, r"failed in train.py, line 13\. It failed with KeyError\. "), (TRAINER, "It may not run train.py with")],
    ids=["it raises", "another file"],
)
@asynchronous
async def test_a_hub_learns_why_a_trainer_fails_and_not_what_its_error_quotes(nats_server, tmp_path, source, words):
    (file := tmp_path / "train.py").write_text(source)
    allow([file])
    train = {"trainer": f"train.py:RmsProp@{hashlib.sha256(RAISING.encode()).hexdigest()}"}
    experiment = experiment_of(model=MODEL, train=train).for_sites(1)
    data = {"a": write_classes(tmp_path / "a", {"cat": 10, "dog": 10})}
    async with federation(nats_server, tmp_path, data, started=[]) as bed:
        await bed.start("a", thumbnails=False)
        with pytest.raises(FedcoreError, match=words) as caught:
            await conduct(bed.coordinator(experiment.spec), experiment)
    assert "Jane" not in str(caught.value)
