"""A hub's folder and a site's state of 0.1.0, upgraded together: today's programs and broker are started on them."""

import json
import re
import shlex
import subprocess
import sys
from functools import partial

import pytest
import yaml

from fedcore.data.dataset import read_manifest
from fedcore.models.classifier import Classifier
from fedcore.models.tensor_files import weights_digest
from tests.commands import COMMAND, summary_of, wait_until
from tests.needs import REPOSITORY
from tests.release.stored import assert_answers, assert_holds, fedcore_in, files_in, recorded
from tests.standing import standing_hub

ADMINISTRATOR, SUBMITTER = "--hub hub", "--hub analysts.json"
OWN_SITES = ["hub/sites/oslo/site.yaml", "hub/sites/riga/site.yaml"]
UNFINISHED = ["unfinished", "unfinished-secure"]


@pytest.fixture(scope="module")
def typed(stored, nats_server):
    """Gives a command in the folder of the upgraded hub, while that hub and the registered site are running."""
    own_sites = [(site, stored / f"data/{site}/tiles") for site in ("oslo", "riga")]
    with standing_hub(stored / "hub", own_sites, "--coordinators", 1), (stored / "tartu.log").open("w") as log:
        site = subprocess.Popen([*COMMAND, *shlex.split("site run tartu/site.yaml")], cwd=stored, stderr=log)
        try:
            yield lambda command: fedcore_in(stored, command)
        finally:
            site.terminate()
            site.wait()
    for path in (stored / "tartu.log", *stored.glob("hub/logs/*.log")):
        assert "Traceback" not in path.read_text(), path


def approve(typed, name, files=("tartu/site.yaml", *OWN_SITES)):
    """The upgrade step: on a hub that has submitters, its own sites ask for approval too. `name` is a pattern."""

    def waiting(file):
        return re.findall(rf"(?m)^(\w+)  {name}: Waiting", typed(f"site approve {file}"))

    for file in files:
        wait_until(partial(waiting, file))
        typed(f"site approve {file} {waiting(file).pop()} --yes")


@pytest.mark.parametrize("login", [ADMINISTRATOR, SUBMITTER])
def test_every_run_is_listed(typed, login):
    def known(runs):
        return [(run["name"], run["id"], run["submitter"], run["state"] == "Succeeded", run["done"]) for run in runs]

    assert known(typed(f"status --json {login}")) == known(recorded("answers")["status --json --hub hub"])


def test_its_sites_and_submitters_are_still_registered_or_revoked(typed):
    def states():
        return {site["name"]: site["state"] for site in typed(f"site list --json {ADMINISTRATOR}")}

    wait_until(lambda: states() == {"gone": "Revoked", "oslo": "Connected", "riga": "Connected", "tartu": "Connected"})
    assert_holds(typed(command := f"submitter list --json {ADMINISTRATOR}"), recorded("answers")[command])


@pytest.mark.parametrize("login", [ADMINISTRATOR, SUBMITTER])
@pytest.mark.parametrize("name", ["finished", "finished-secure"])
def test_a_finished_run_is_pulled_whole(typed, stored, tmp_path, name, login):
    typed(f"pull {name} --out {tmp_path} {login}")
    assert_holds(typed(f"predict {tmp_path} new --json"), recorded("answers")[f"predict runs/{name} new --json"])

    old, new = files_in(stored / "runs" / name), files_in(tmp_path)
    now = {file.removeprefix("private/"): content for file, content in new.items()}
    assert old.keys() <= now.keys()
    assert all(now[file] == old[file] for file in old if file.endswith(".jpg"))
    then = json.loads(re.sub(r'"(galleries|heatmaps)/', r'"private/\1/', old["summary.json"].decode()))
    assert json.loads(new["private/fingerprints.json"])["data"] == then["reproduction"].pop("data")
    for disclosure in then["privacy"].get("outsideBudget", []):
        del disclosure["what"]  # a sentence, whose wording may change
    assert_holds(summary_of(tmp_path), then)


def test_a_pulled_run_traces_and_explains_as_it_did(typed, tmp_path):
    typed(f"pull finished --out {tmp_path} {SUBMITTER}")
    for command in ("trace runs/finished new --json", "explain runs/finished new --json --out heatmaps"):
        assert_answers(typed(command.replace("runs/finished", str(tmp_path))), command)


def test_a_run_can_be_pulled_again_into_its_old_folder(typed):
    typed(f"pull finished --out runs/finished {SUBMITTER}")
    assert_holds(typed(command := "trace runs/finished new --json"), recorded("answers")[command])


@pytest.mark.parametrize("name", UNFINISHED)
def test_an_unfinished_run_names_the_version_that_finishes_it_and_gives_up_its_model(typed, stored, tmp_path, name):
    if name == "unfinished-secure":  # which its submitter had suspended
        typed(f"resume {name} {SUBMITTER}")
    wait_until(lambda: typed(f"status {name} --json {SUBMITTER}")["state"] in ("Suspended", "Succeeded", "Failed"))
    message = typed(f"status {name} --json {SUBMITTER}")["message"]
    assert all(words in message for words in ("fedcore 0.1.0", "backup", f"fedcore pull {name} --out RUN --so-far"))

    for login in (ADMINISTRATOR, SUBMITTER):
        typed(f"pull {name} --out {tmp_path} --so-far {login}")
    assert_holds(typed(f"predict {tmp_path} new --json"), recorded("answers")[f"predict checkpoints/{name} new --json"])
    for file in ("model.safetensors", "final.safetensors"):
        now, then = (Classifier.load(folder / file).weights for folder in (tmp_path, stored / "checkpoints" / name))
        assert weights_digest(now) == weights_digest(then)
    assert not (tmp_path / "summary.json").exists()


def test_the_same_experiment_is_still_known_as_the_run_that_it_began(typed, stored):
    """The upgrade step: a file that leaves secureAggregation out now asks for masks, which its old run lacked."""
    experiment = yaml.safe_load((stored / "experiments/finished.yaml").read_text())
    experiment["spec"]["privacy"] = {"secureAggregation": False}
    (stored / "unmasked.yaml").write_text(yaml.safe_dump(experiment))
    before = typed(f"status --json {SUBMITTER}")
    for file in ("unmasked.yaml", "experiments/finished-secure.yaml"):
        typed(f"submit {file} {SUBMITTER}")
    assert [run["id"] for run in typed(f"status --json {SUBMITTER}")] == [run["id"] for run in before]


def test_the_sites_answer_a_trace_from_the_accounts_that_they_kept(typed, stored):
    command = f"trace runs/finished-secure new --json {SUBMITTER}"
    script = "import json, sys, tests.release.stored as s; print(json.dumps(s.fedcore_in(*sys.argv[1:])))"
    with subprocess.Popen(
        [sys.executable, "-c", script, stored, command], cwd=REPOSITORY, stdout=subprocess.PIPE
    ) as tracing:
        try:
            approve(typed, r"finished-secure-trace-\w+", OWN_SITES)  # tartu's old approval covers the query
            traces = json.loads(tracing.communicate(timeout=300)[0])
        finally:
            tracing.kill()

    for now, then in zip(traces, recorded("answers")[command], strict=True):
        scores = {one["site"]: one["score"] for one in now["sites"]}
        # tartu had not approved the recorded query, so its score was that trace's remainder.
        expected = {one["site"]: one["score"] for one in then["sites"]} | {"tartu": then["remainder"]}
        assert scores == pytest.approx(expected, abs=0.01 * abs(now["change"]))


def test_the_site_takes_a_new_run_and_adds_it_to_its_old_records(typed, stored):
    def spent():
        return float(re.search(r"ε = ([\d.]+)", typed("site audit tartu/site.yaml"))[1])

    before, earlier = spent(), typed("site audit tartu/site.yaml --all --json")
    experiment = yaml.safe_load((stored / "experiments/finished-secure.yaml").read_text())
    (stored / "next.yaml").write_text(yaml.safe_dump(experiment | {"metadata": {"name": "next"}}))
    typed(f"submit next.yaml {SUBMITTER}")
    approve(typed, "next")
    typed(f"watch next {SUBMITTER}")
    typed(f"pull next --out runs/next {SUBMITTER}")

    assert list(summary_of(stored / "runs/next")["sites"]) == ["oslo", "riga", "tartu"]
    assert typed("site audit tartu/site.yaml --all --json")[: len(earlier)] == earlier
    assert before < spent() < 2 * before  # Rényi composition of two equal runs


def test_a_new_run_gives_up_its_best_model_so_far(typed, stored, tmp_path):
    """Under the default masks. Its predictions on the validation images must give the best round's accuracy."""
    experiment = yaml.safe_load((stored / "experiments/unfinished.yaml").read_text())
    experiment["spec"]["train"]["rounds"] = 1000
    (stored / "long.yaml").write_text(yaml.safe_dump(experiment | {"metadata": {"name": "long"}}))
    typed(f"submit long.yaml {SUBMITTER}")
    approve(typed, "long")
    wait_until(lambda: (now := typed(f"status long --json {SUBMITTER}"))["stage"] == "Training" and now["done"] > 1)
    typed(f"pull long --out {tmp_path} --so-far {SUBMITTER}")
    typed(f"cancel long {SUBMITTER}")

    run = typed(f"status long --json {SUBMITTER}")["id"]
    states = {"oslo": "hub/work/sites/oslo", "riga": "hub/work/sites/riga", "tartu": "tartu/state"}
    labels = {
        f"data/{site}/tiles/{example.file}": example.label
        for site, state in states.items()
        for example in read_manifest(stored / state / run).examples
        if example.split == "val"
    }
    hits = [one["label"] == labels[one["input"]] for one in typed(f"predict {tmp_path} {' '.join(labels)} --json")]
    train = json.loads((tmp_path / "summary-so-far.json").read_text())["train"]
    assert sum(hits) / len(hits) == pytest.approx(train["rounds"][train["bestRound"] - 1]["val"]["accuracy"])
