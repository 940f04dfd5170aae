"""One hub with two coordinators and two sites serves every test here, as it would serve a consortium."""

import json
import signal

import pytest

from fedcore.local.deployment import free_port
from tests.commands import fedcore, summary_of, wait_until, write_experiment
from tests.pictures import write_classes
from tests.standing import FULL_CONSENT, standing_hub

SHORT, LONG = {"rounds": 3}, {"rounds": 25, "localEpochs": 3}


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    return [
        ("oslo", write_classes(folder / "oslo/pets", {"cat": 20, "dog": 20})),
        ("tartu", write_classes(folder / "tartu/pets", {"cat": 20, "dog": 20}, seed=1)),
        ("tartu", write_classes(folder / "tartu/wild", {"fox": 20, "owl": 20})),
    ]


@pytest.fixture(scope="module")
def hub(nats_server, datasets, tmp_path_factory):
    with standing_hub(tmp_path_factory.mktemp("standing") / "hub", datasets, *FULL_CONSENT) as running:
        yield running


@pytest.fixture(scope="module")
def undisturbed(hub):
    hub.submit("undisturbed", train=LONG)
    return unnamed(hub.pull("undisturbed"))


def unnamed(summary):
    """Without the run's name, and the digests of the two files that hold it."""
    return summary | {"name": None, "sha256": None, "digests": summary["digests"] | {"experiment.yaml": None}}


def under_way(hub, name):
    hub.submit(name, train=LONG)
    run = hub.status(name)["id"]
    wait_until(lambda: any(line["step"] == "train.2.fit" for line in hub.said("worker", "computed", run)))
    return run


def computed_once(hub, run):
    steps = [(line["site"], line["step"]) for line in hub.said("worker", "computed", run)]
    return len(steps) == len(set(steps)) > 4 * LONG["rounds"]


def test_a_pulled_run_is_undone_at_the_hubs_other_sites(hub, tmp_path):
    hub.submit("traced", train=SHORT, provenance={})
    hub.pull("traced")
    undo = ["undo", hub.folder.parent / "traced", "--site", "oslo", "--rounds", 1, "--out", tmp_path / "undone"]
    assert "Name their hub with --hub" in fedcore(*undo, status=2).stderr
    hub.command(*undo)
    summary = summary_of(tmp_path / "undone")
    assert (summary["undo"]["site"], list(summary["sites"])) == ("oslo", ["tartu"])
    assert {site for step in summary["steps"] for site in step["sites"]} == {"tartu"}
    hub.command("delete", summary["name"])
    hub.command("delete", "traced")


def test_experiments_run_side_by_side_and_give_what_fedcore_run_gives(hub, datasets, tmp_path):
    assert hub.submit("pets", train=SHORT, privacy={"secureAggregation": False}).stdout == "pets\n"
    hub.submit("wild", dataset="wild", participation={}, train=SHORT)
    pets, wild = hub.pull("pets"), hub.pull("wild")
    assert (list(wild["sites"]), wild["classes"]) == (["tartu"], ["fox", "owl"])
    assert "pets  Succeeded" in hub.command("status").stdout

    experiment = write_experiment(tmp_path, model={"name": "small_cnn"}, train=SHORT)
    fedcore("run", experiment, *(f"--site={site}={path}" for site, path in datasets[:2]), "--out", tmp_path / "run")
    local = summary_of(tmp_path / "run")
    assert local["reproduction"]["command"].startswith("fedcore run")
    assert unnamed(local) | {"reproduction": local["reproduction"] | {"command": None}} == unnamed(pets)
    assert "cat" in fedcore("predict", hub.folder.parent / "pets", datasets[0][1] / "cat/0-0.png").stdout
    assert "holds a different run" in hub.command("pull", "pets", "--out", tmp_path / "run", status=2).stderr


def test_a_suspended_run_takes_no_step_until_it_is_resumed(hub, undisturbed):
    run = under_way(hub, "paused")
    assert hub.command("suspend", "paused").stdout.startswith("paused: Suspended, Training")
    commits = len(hub.said("coordinator", "committed", run))
    assert "has no results: it is Suspended" in hub.command("pull", "paused", "--out", "x", status=1).stderr
    assert len(hub.said("coordinator", "committed", run)) == commits
    hub.command("resume", "paused")
    assert unnamed(hub.pull("paused")) == undisturbed
    assert computed_once(hub, run)


@pytest.mark.parametrize("how", [signal.SIGSTOP, signal.SIGTERM], ids=["frozen", "stopped"])
def test_a_replica_takes_over_and_a_frozen_coordinator_that_wakes_changes_nothing(hub, undisturbed, how):
    run = under_way(hub, name := f"handed-{how.value}")
    first = next(name for name in ("coordinator-1", "coordinator-2") if hub.said(name, "took the lease", run))
    (victim := hub.program(first)).send_signal(how)
    assert unnamed(hub.pull(name)) == undisturbed
    if how == signal.SIGSTOP:
        before = hub.store()
        victim.resume()
        wait_until(lambda: hub.said(first, "another coordinator has the lease", run))
        assert hub.store() == before
        assert hub.status(name)["state"] == "Succeeded"
    assert len(hub.said("coordinator", "took the lease", run)) == 2
    assert computed_once(hub, run)


def test_a_cancelled_run_leaves_nothing_in_the_store_and_gives_up_its_name(hub):
    before = hub.store()
    first = under_way(hub, "dropped")
    assert "already has" in hub.submit("dropped", train=LONG).stderr
    assert "Cancel it first" in hub.command("delete", "dropped", status=2).stderr
    assert hub.command("cancel", "dropped").stdout == "dropped: Cancelled\n"
    assert "was cancelled" in hub.command("watch", "dropped", status=1).stderr
    assert "has ended" in hub.command("resume", "dropped", status=2).stderr
    bulky = [stream for stream in before if stream in ("KEPT", "BROADCAST", "TASKS") or stream.startswith("UP_")]
    wait_until(lambda: all(hub.store()[stream][0] <= before[stream][0] for stream in bulky))

    hub.submit("dropped", train=SHORT)
    hub.pull("dropped")
    assert hub.status("dropped")["id"] != first
    assert hub.store()["KEPT"][0] > before["KEPT"][0]
    hub.command("delete", "dropped")
    assert hub.store()["KEPT"][0] == before["KEPT"][0]
    assert "no run called" in hub.command("status", "dropped", status=2).stderr


def test_a_run_that_fails_says_why_and_keeps_its_name_from_another(hub):
    hub.submit("doomed", classes=["cat", "yak"], train=SHORT)
    assert 'No site has images of "yak"' in hub.command("watch", "doomed", status=2).stderr
    assert 'a different Experiment called "doomed"' in hub.submit("doomed", status=2, train=SHORT).stderr
    assert 'Did you mean "doomed"?' in hub.command("status", "domed", status=2).stderr


def test_a_hub_is_reached_by_url_or_environment_and_a_wrong_address_is_explained(hub, monkeypatch):
    login = json.loads((hub.folder / "coordinator.json").read_text())["login"]
    address = login["url"].removeprefix("nats://")
    for given, status, words in [
        (f"nats://hub:secret@{address}", 2, "refused the user name or password"),
        (f"nats://{address}", 2, "not a URL with a user and a password"),
        ("nats://hub:secret@127.0.0.1:port", 2, "not a URL"),
        (f"nats://hub:secret@127.0.0.1:{free_port()}", 1, "No hub answers at nats://127.0.0.1:"),
        (str(hub.folder / "logs"), 2, "is not a hub"),
    ]:
        message = fedcore("status", "--hub", given, status=status).stderr
        assert words in message
        assert "secret" not in message
    assert "Say which hub" in fedcore("status", status=2).stderr
    monkeypatch.setenv("FEDCORE_HUB", f"nats://hub:{login['password']}@{address}")
    assert isinstance(json.loads(fedcore("status", "--json").stdout), list)
