"""A trainer in a plain file: the manual's own, under `fedcore run` and on a hub."""

import hashlib
import re
from dataclasses import replace

import pytest

from fedcore.core.errors import FedcoreError, InputError
from fedcore.pipeline.conduct import conduct
from tests.commands import fedcore, log_of, started, summary_of, wait_until, write_experiment
from tests.harness import asynchronous, experiment_of, federation
from tests.needs import REPOSITORY
from tests.pictures import write_classes
from tests.sites import model_of, site_with, train_task

MANUALS = re.search(r"```python\n(.*?)```", (REPOSITORY / "docs/how-to/write-a-local-trainer.md").read_text(), re.S)[1]
RAISING = MANUALS.replace("losses = []", "losses = {}['Jane Doe']")
MODEL = {"name": "small_cnn"}


def pinned(source, name="RmsProp"):
    return {"trainer": f"train.py:{name}", "trainerDigest": hashlib.sha256(source.encode()).hexdigest()}


def test_it_trains_survives_a_kill_and_is_needed_unchanged_for_an_undo(nats_server, tmp_path):
    (file := tmp_path / "train.py").write_text(MANUALS)
    sites = [f"--site={name}={write_classes(tmp_path / name, {'cat': 20, 'dog': 20}, seed=ord(name))}" for name in "ab"]
    train = {"rounds": 6, "trainer": "train.py:RmsProp"}
    command = ["run", write_experiment(tmp_path, model=MODEL, train=train, provenance={}), *sites, "--out"]
    fedcore(*command, whole := tmp_path / "whole")
    assert summary_of(whole)["test"]["accuracy"] == 1

    running = started(*command, killed := tmp_path / "killed")
    wait_until(lambda: sum(line["task"] == "Train" for line in log_of(killed, "worker", "replied")) >= 3)
    for process in [running, *running.children(recursive=True)]:
        process.kill()
    running.communicate()
    file.write_text(f"{MANUALS}# edited\n")
    assert "spec.train.trainerDigest was" in fedcore(*command, killed, status=2).stderr
    undo = ["undo", whole, "--site", "a", "--rounds", 1, "--out", tmp_path / "undone"]
    assert "train.py has changed" in fedcore(*undo, cwd=tmp_path, status=2).stderr
    assert "which does not exist" in fedcore(*undo, cwd=whole, status=2).stderr

    file.write_text(MANUALS)
    assert "Resuming" in fedcore(*command, killed).stderr
    assert summary_of(killed)["model"]["sha256"] == summary_of(whole)["model"]["sha256"]
    fedcore(*undo, cwd=tmp_path)


@pytest.mark.parametrize(
    ("source", "name", "words"),
    [
        (MANUALS, "Rmsprob", 'has no LocalTrainer "Rmsprob". Did you mean "RmsProp"'),
        (MANUALS, "DataLoader", 'has no LocalTrainer "DataLoader"'),
        (MANUALS.replace("TrainStats(loss=fmean(losses))", "None"), "RmsProp", "fit returned NoneType"),
        ("import sys\nsys.exit(3)", "RmsProp", "failed in train.py, line 2. SystemExit"),
        ("def fit(:", "RmsProp", r"SyntaxError: .*\(train.py, line 1\)"),
    ],
    ids=["misspelt", "no trainer", "no result", "exits", "syntax"],
)
def test_a_faulty_file_gets_a_clear_error(tmp_path, source, name, words):
    (file := tmp_path / "train.py").write_text(source)
    site = replace(site_with(tmp_path, train={"cat": 2, "dog": 2}), code=(file,))
    with pytest.raises(FedcoreError, match=words):
        train_task(model_of(), **pinned(source, name)).run(site)


def test_a_site_runs_no_file_that_its_owner_has_not_listed_with_that_content(tmp_path):
    source = f"open({str(tmp_path / 'ran')!r}, 'w').close()"
    (unlisted := tmp_path / "train.py").write_text(source)
    (listed := tmp_path / "ours.py").write_text(f"{source}\n")
    site = replace(site_with(tmp_path, train={"cat": 2, "dog": 2}), code=(listed, tmp_path / "gone.py"))
    with pytest.raises(InputError, match='must list that very file under "code"'):
        train_task(model_of(), **pinned(source) | {"trainer": f"{unlisted}:RmsProp"}).run(site)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("source", "words"),
    [(RAISING, r"failed in train.py, line 13\. It failed with KeyError\. "), (MANUALS, "It has no train.py with")],
    ids=["it raises", "another file"],
)
@asynchronous
async def test_a_hub_learns_why_a_trainer_fails_and_not_what_its_error_quotes(nats_server, tmp_path, source, words):
    (file := tmp_path / "train.py").write_text(source)
    experiment = experiment_of(model=MODEL, train=pinned(RAISING)).for_sites(1)
    data = {"a": write_classes(tmp_path / "a", {"cat": 10, "dog": 10})}
    async with federation(nats_server, tmp_path, data, started=[]) as bed:
        await bed.start("a", thumbnails=False, code=(file,))
        with pytest.raises(FedcoreError, match=words) as caught:
            await conduct(bed.coordinator(experiment.spec), experiment)
    assert "Jane" not in str(caught.value)
