"""Sites that differ, at one hub: one asks for approval, and one declines some work."""

import json
import os
import subprocess

import psutil
import pytest
import yaml

from tests.commands import COMMAND, fedcore, wait_until
from tests.pictures import write_classes
from tests.standing import standing_hub

TRAIN = {"rounds": 2, "localEpochs": 1}
POLICIES = {
    "open": {"approval": False, "consent": ["updates"]},
    "choosy": {"approval": False, "tasks": ["train", "evaluate", "provenance"]},
    "guarded": {},
}


@pytest.fixture(scope="module")
def hub(nats_server, tmp_path_factory):
    here = tmp_path_factory.mktemp("consortium")
    with standing_hub(here / "hub", [], "--coordinators", 1) as running, (here / "sites.log").open("ab") as log:
        for seed, (name, policy) in enumerate(POLICIES.items()):
            running.command("site", "add", name, "--out", folder := here / name)
            write_classes(folder / "photos", {"cat": 30, "dog": 30}, seed=seed)
            datasets = {"pets": "photos"}
            (folder / "site.yaml").write_text(yaml.safe_dump({"name": name, "datasets": datasets, "policy": policy}))
            running.own.append(psutil.Popen([*COMMAND, "site", "run", folder / "site.yaml"], stderr=log))
        yield running


def at(hub, site, *arguments, **options):
    return fedcore(*arguments, cwd=hub.folder.parent / site, stdin=subprocess.DEVNULL, **options)


def sent(hub, site, experiment):
    lines = json.loads(at(hub, site, "site", "audit", "site.yaml", "--json").stdout)
    return [line["kind"] for line in lines if line["experiment"] == experiment]


def test_a_quorum_goes_on_without_a_site_that_waits_and_the_sites_can_trace_at_home(hub):
    participation = {"sites": 3, "quorum": 2, "deadline": "2s"}
    hub.submit("secure", train=TRAIN, provenance={}, participation=participation, privacy={"secureAggregation": True})
    assert (list(hub.pull("secure")["sites"]), sent(hub, "guarded", "secure")) == (["choosy", "open"], [])

    (kept,), before = (hub.folder.parent / "open/state/results.d").iterdir(), sent(hub, "choosy", "secure")
    asking = "explain", kept, "photos/cat/0-0.png", "--json"
    by_default = os.environ | {"FEDCORE_HUB": str(hub.folder)}
    assert "sites" not in json.loads(at(hub, "open", *asking, env=by_default).stdout)[0]
    assert sent(hub, "choosy", "secure") == before
    (found,) = json.loads(at(hub, "open", *asking, "--hub", hub.folder).stdout)
    assert sorted(row["site"] for row in found["sites"]) == ["choosy", "open"]


def test_a_run_waits_for_approval_shows_itself_so_far_and_fails_when_refused(hub):
    hub.submit("waiting", train=TRAIN, participation={"sites": 3})
    wait_until(lambda: "approved" in (hub.status("waiting")["message"] or ""))
    out = hub.folder.parent / "so-far"
    assert "nothing to report yet" in hub.command("pull", "waiting", "--so-far", "--out", out, status=1).stderr
    assert "waiting: Waiting. From nobody" in at(hub, "guarded", "site", "approve", "site.yaml").stdout
    at(hub, "guarded", "site", "approve", "site.yaml", "waiting", "--refuse", "--yes")
    assert "Its owner has refused this run" in hub.command("watch", "waiting", status=1).stderr
    assert sent(hub, "guarded", "waiting") == ["error"]
    hub.command("cancel", "waiting")


@pytest.mark.parametrize("quorum", [None, 2])
def test_what_a_site_will_decline_later_stops_the_run_before_it_trains(hub, quorum):
    participation = {"sites": 2, "exclude": ["guarded"]} | ({"quorum": quorum} if quorum else {})
    hub.submit(name := f"declined-{quorum or 0}", train=TRAIN, monitor={}, participation=participation)
    assert 'does not allow "monitor" tasks' in hub.command("watch", name, status=2 if quorum else 1).stderr
    assert sent(hub, "open", name) == ["census"]
    hub.command("cancel", name)


def test_a_run_in_mid_training_can_be_pulled_so_far(hub):
    hub.submit("long", train={"rounds": 1000, "localEpochs": 1}, participation={"sites": 2, "exclude": ["guarded"]})
    wait_until(lambda: hub.status("long")["done"] > 1)
    hub.command("pull", "long", "--so-far", "--out", out := hub.folder.parent / "long")
    hub.command("cancel", "long")
    assert all(words in (out / "report.html").read_text() for words in ("has not finished", "rounds so far"))
    assert not (out / "summary.json").exists()


def test_a_site_reviews_its_labels_and_its_next_run_uses_the_decisions(hub):
    home, participation = hub.folder.parent / "open", {"sites": 1, "exclude": ["guarded", "choosy"]}
    spec = {"train": TRAIN, "labelErrors": {}, "participation": participation}
    for number in range(7):
        (home / f"photos/dog/0-{number}.png").rename(home / f"photos/cat/dog{number}.png")

    def counts_after(name):
        hub.submit(name, **spec)
        summary = hub.pull(name)
        return summary["labelErrors"]["examples"], summary["labelErrors"]["listed"]

    def review(*arguments, **options):
        return at(hub, "open", "site", "review", "site.yaml", "labels", *arguments, **options)

    examples, listed = counts_after("labels")
    assert examples == 60
    assert 6 <= listed <= 7
    assert review().stdout.count("cat/dog") == (home / "site-review.html").read_text().count("<img") == listed
    review("--influence", "photos/dog/0-9.png", "--out", "why.html")
    assert "cat/dog" in (home / "why.html").read_text()
    assert 'Did you mean "dog"?' in review("--accept", 1, "--correct", "2=dogg", status=2).stderr
    assert "none has the number 9" in review("--keep", 9, status=2).stderr
    review("--accept", 1, "--correct", "2=Dog")
    review("--keep", 3, "--leave-out", 4)
    examples, listed = counts_after("labels-again")
    assert examples == 59
    assert listed <= 3
