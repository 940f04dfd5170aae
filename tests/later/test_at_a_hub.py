"""A submitter's Python at a hub whose sites approve each run: a sweep, going on, a comparison and checks for drift."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from fedcore import api
from fedcore.site.approval import Approvals
from fedcore.site.audit_log import audit_log
from fedcore.site.config import SiteFile
from tests.commands import fedcore, wait_until
from tests.pictures import write_classes
from tests.standing import standing_hub
from tests.web import receiving

SITES = ("oslo", "tartu")
SPEC = {"dataset": "pets", "model": {"name": "small_cnn"}, "participation": {"sites": 2}, "provenance": {}}


def experiment(name, **spec):
    return {"metadata": {"name": name}, "spec": spec}


@pytest.fixture(scope="module")
def world(nats_server, tmp_path_factory):
    folder, datasets = tmp_path_factory.mktemp("later"), []
    for seed, site in enumerate(SITES):
        datasets.append((site, write_classes(folder / site / "pets", {"cat": 40, "dog": 40}, seed=seed)))
        datasets.append((site, write_classes(folder / site / "recent", {"cat": 15, "dog": 15}, seed=seed + 9)))
    with (
        receiving() as (webhook, told),
        standing_hub(folder / "hub", datasets, "--address", "localhost", "--webhook", webhook) as hub,
    ):
        for person in ("ada", "bob"):
            hub.command("submitter", "add", person, "--out", folder / f"{person}.json")
        files, ada = [hub.folder / "sites" / site / "site.yaml" for site in SITES], api.Hub(folder / "ada.json")
        records = [SiteFile.load(file).state for file in files]

        def approve(name):
            for file, own in zip(files, records, strict=True):
                wait_until(lambda own=own: name in [one.name for one in Approvals(own).proposals()])
                shown = fedcore("site", "approve", file, name, "--yes").stdout
            return shown

        def finished(name):
            ada.wait(name, timeout=600)
            return ada.pull(name, out=folder / "runs" / name)

        names = ada.submit(experiment("sweep", **SPEC, train={"rounds": [2, 4]}))
        shown = approve("sweep-2")
        half, whole = map(finished, names)
        yield SimpleNamespace(**locals())


def test_a_site_approves_a_sweep_once(world):
    assert "sweep-1: train.rounds 2" in world.shown
    assert [len(run.summary["train"]["rounds"]) for run in (world.half, world.whole)] == [2, 4]
    assert len((world.records[0] / "decisions.jsonl").read_text().splitlines()) == 1
    assert {one["name"]: one["state"] for one in world.ada.runs()} == dict.fromkeys(world.names, "Succeeded")


def test_going_on_at_a_hub_gives_the_longer_runs_model_and_provenance(world):
    longer = experiment("longer", **SPEC, train={"rounds": 4})
    bob = api.Hub(world.folder / "bob.json")
    bob.submit(longer | {"metadata": {"name": "stolen"}}, go_on_from=world.half.folder)
    with pytest.raises(api.InputError, match="only about a run that you may steer"):
        bob.wait("stolen", timeout=120)
    with pytest.raises(api.InputError, match="no run called"):
        bob.events("sweep-1")

    world.ada.submit(longer, go_on_from=world.half.folder)
    with pytest.raises(TimeoutError):
        world.ada.wait("longer", timeout=0.5)
    assert "In each of 2 rounds" in world.approve("longer")
    on = world.finished("longer")
    assert (on.summary["model"], on.summary["warnings"]) == (
        world.whole.summary["model"],
        world.whole.summary["warnings"],
    )
    kept = [
        (world.records[0] / f"account.{world.ada.status(name)['id']}").read_bytes() for name in ("longer", "sweep-2")
    ]
    assert kept[0] == kept[1]
    assert [one["round"] for one in world.ada.events("longer") if one["kind"] == "round"] == [1, 2, 3, 4]


def test_the_sites_compare_two_runs_in_a_secure_sum(world):
    folders, name = (
        (world.half.folder, world.whole.folder),
        "-".join(["compare", *(world.ada.status(n)["id"] for n in world.names)]),
    )
    assert "--hub" in api.compare(*folders)["whyNotPaired"]
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(fedcore, "compare", *folders, "--json", "--hub", world.folder / "ada.json")
        assert "Only a paired test" in world.approve(name)
        paired = json.loads(asking.result().stdout)["paired"]
    accuracy, tests = paired["figures"]["accuracy"], [run.summary["test"] for run in (world.half, world.whole)]
    assert [accuracy["first"], accuracy["second"]] == pytest.approx([test["accuracy"] for test in tests])
    assert paired["patients"] == tests[0]["patients"]
    assert [one.masked for one in audit_log(world.records[0]) if one.task == "CompareRuns"] == [True]
    assert name not in [one["name"] for one in world.ada.runs()]


def test_a_schedule_reads_the_data_afresh_and_outlasts_its_coordinators(world):
    def checks():
        return [one for one in world.ada.events("watch") if one["kind"] == "drift"]

    def drifted_in(check):
        return {site: own["drifted"] for site, own in check["sites"].items()}

    model = {"weights": str(world.whole.folder / "model.safetensors")}
    world.ada.submit(
        experiment("watch", dataset="recent", model=model, drift={"every": "2s"}, participation={"sites": 2})
    )
    assert "A check for drift every 2s" in world.approve("watch")
    wait_until(checks)
    assert drifted_in(checks()[0]) == {"oslo": False, "tartu": False}

    for coordinator in [world.hub.program(f"coordinator-{number}") for number in (1, 2)]:
        coordinator.kill()
    shutil.rmtree(recent := world.folder / "tartu/recent")
    wait_until(lambda: "tartu" in checks()[-1]["unchecked"])
    write_classes(world.folder / "foxes", {"fox": 30}).joinpath("fox").rename(recent)  # with no class folders
    wait_until(lambda: drifted_in(checks()[-1]) == {"oslo": False, "tartu": True})
    wait_until(lambda: any((one["event"], one["sites"]) == ("drift", ["tartu"]) for one in world.told))

    world.ada.cancel("watch")
    wait_until(lambda: world.ada.status("watch")["state"] == "Cancelled")
    fedcore("pull", "watch", "--out", world.folder / "watch", "--hub", world.folder / "ada.json")
    written = json.loads((world.folder / "watch/drift.json").read_text())["checks"]
    assert [one["number"] for one in written] == list(range(1, len(checks()) + 1))
    assert {one.kind for one in audit_log(world.records[0]) if one.experiment == "watch"} == {"drift"}
    before = world.hub.store()["EVENTS"][0]
    world.ada.delete("watch")
    assert world.hub.store()["EVENTS"][0] == before - len(written)
