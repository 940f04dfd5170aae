"""A hub that its administrator uses alone, and then opens to submitters while it runs, by the commands."""

import asyncio
import json
import subprocess

import pytest
import yaml

from fedcore.bus.connection import Login
from tests.commands import fedcore, wait_until
from tests.hub.test_doorkeeper import may_enter
from tests.pictures import write_classes
from tests.standing import standing_hub

RUN = {"train": {"rounds": 1, "localEpochs": 1}, "monitor": {"probeImages": 4}, "provenance": {}}
SITES = ("oslo", "tartu")


def sent(place, experiment):
    lines = json.loads(fedcore("site", "audit", place, "--json").stdout)
    return {line["kind"] for line in lines if line["experiment"] == experiment}


def approve(hub, name):
    for site in SITES:
        file = hub.folder / "sites" / site / "site.yaml"
        wait_until(lambda: f"{name}: Waiting" in fedcore("site", "approve", file).stdout)  # noqa: B023
        fedcore("site", "approve", file, name, "--yes", stdin=subprocess.DEVNULL)


@pytest.fixture(scope="module")
def hub(nats_server, tmp_path_factory):
    here = tmp_path_factory.mktemp("owners")
    data = [(site, write_classes(here / site / "pets", {"cat": 30, "dog": 30}, seed=n)) for n, site in enumerate(SITES)]
    with standing_hub(here / "hub", data, "--coordinators", 1) as running:
        running.submit("keepers", **RUN)
        running.command("watch", "keepers")
        running.trusting = json.loads((here / "hub/sites/oslo.json").read_text())["sites"][0]
        for name, *options in (["alice"], ["eve"], ["reader", "--read-only"]):
            running.command("submitter", "add", name, *options, "--out", here / f"{name}.json")
        yield running


def as_(hub, name):
    return hub.used_by(hub.folder.parent / f"{name}.json")


@pytest.fixture(scope="module")
def alice(hub):
    (alice := as_(hub, "alice")).submit("hers", **RUN)
    approve(hub, "hers")
    alice.pull("hers")
    return alice


def test_the_hubs_own_sites_take_the_deployed_policy_once_a_submitter_is_added(hub, alice):
    file = hub.folder / "sites/oslo/site.yaml"
    assert "thumbnails" in sent(file, "keepers")
    assert "train" in (released := sent(file, "hers"))
    assert "thumbnails" not in released
    policy = yaml.safe_load(file.read_text())["policy"]
    assert [policy[field] for field in ("approval", "leastGroup", "thumbnails", "consent")] == [True, 3, False, []]
    # A worker that somebody started with the earlier settings is locked out.
    assert not asyncio.run(may_enter(Login(**hub.trusting["login"])))
    assert asyncio.run(may_enter(Login.model_validate_json(file.with_name("login.json").read_text())))


def test_a_second_submitter_can_neither_read_nor_steer_nor_delete_a_run(hub, alice, tmp_path):
    eve, hers = as_(hub, "eve"), hub.folder.parent / "hers"
    assert json.loads(eve.command("status", "--json").stdout) == []
    assert [row["name"] for row in json.loads(alice.command("status", "--json").stdout)] == ["hers"]
    for command, *rest in (["pull", "--out", tmp_path], ["watch"], ["cancel"], ["delete"], ["share", "eve"]):
        assert 'The hub has no run called "hers"' in eve.command(command, "hers", *rest, status=2).stderr
    assert "Someone else's run" in eve.submit("hers", status=2, **RUN).stderr
    assert "may steer" in eve.command("trace", hers, hub.folder.parent / "oslo/pets/cat/0-0.png", status=2).stderr
    assert "no say" in eve.command("submitter", "list", status=2).stderr
    assert hub.status("hers")["state"] == "Succeeded"


def test_a_run_is_shared_by_its_submitter_or_the_keeper_and_taken_back(hub, alice, tmp_path):
    reader = as_(hub, "reader")
    assert "no submitter" in alice.command("share", "hers", "nobody", status=2).stderr
    listed = alice.command("share", "hers", "reader").stdout.splitlines()
    assert [(line.split()[0], line.split(None, 2)[2]) for line in listed[1:]] == [
        ("alice", "Submitted it"),
        ("reader", "Reads"),
    ]
    reader.command("pull", "hers", "--out", tmp_path / "copy")
    assert (tmp_path / "copy/model.safetensors").read_bytes() == (
        hub.folder.parent / "hers/model.safetensors"
    ).read_bytes()
    assert "read-only" in reader.command("delete", "hers", status=2).stderr
    alice.command("unshare", "hers", "reader")
    assert "no run called" in reader.command("status", "hers", status=2).stderr

    hub.command("share", "keepers", "alice")
    alice.command("delete", "keepers")
    assert "no run called" in hub.command("status", "keepers", status=2).stderr
