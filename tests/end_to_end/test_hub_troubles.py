"""Each test has a hub of its own, and starts the workers itself."""

import pytest

from fedcore.pipeline.conduct import WORKFLOW
from tests.commands import wait_until
from tests.pictures import write_classes
from tests.standing import FULL_CONSENT, standing_hub

CRASH_IN_TRAINING = """
import os, signal, fedcore.analyses.training.tasks as tasks
def run(self, site) -> tasks.Update: os.kill(os.getpid(), signal.SIGKILL)
tasks.Train.run = run
"""
OTHER_VERSIONS = {
    "another workflow": ("import fedcore.pipeline.conduct as c; c.WORKFLOW += 1", "other steps"),
    "another task": (
        "import fedcore.analyses.training.workflow as w; T = w.Train\n"
        "w.Train = lambda spec, **rest: T(spec=spec.model_copy(update={'batch_size': 3}), **rest)",
        "step train.1.fit began with another task",
    ),
}


@pytest.fixture
def datasets(nats_server, tmp_path):
    return [
        ("oslo", write_classes(tmp_path / "oslo/pets", {"cat": 20, "dog": 20})),
        ("tartu", write_classes(tmp_path / "tartu/pets", {"cat": 20, "dog": 20, "fox": 20}, seed=1)),
    ]


def message_of(hub, name):
    return hub.status(name)["message"] or ""


def test_a_site_joins_late_leaves_and_returns_and_the_hub_is_restarted_meanwhile(datasets, tmp_path):
    concepts = {"segmenter": "slic", "imagesPerClass": 1, "perClass": 2, "embedSize": 28, "named": 0}
    with standing_hub(tmp_path / "hub", datasets, *FULL_CONSENT, "--no-workers") as hub:
        hub.submit("pets", participation={"sites": 1}, train={"rounds": 30}, concepts=concepts)
        wait_until(lambda: "0 of 1 needed sites are here" in message_of(hub, "pets"))
        oslo, run = hub.start("worker", "sites/oslo.json"), hub.status("pets")["id"]
        wait_until(lambda: len(hub.said("worker", "computed", run)) > 2)
        oslo.suspend()
        tartu = hub.start("worker", "sites/tartu.json")
        wait_until(lambda: "needed sites replied. oslo: It was last seen" in message_of(hub, "pets"))
        oslo.resume()
        wait_until(lambda: [line["site"] for line in hub.said("worker", "computed", run)].count("tartu") > 2)
        tartu.kill()
        wait_until(
            lambda: "is waiting: 1 of 2 needed sites replied. tartu: It was last seen" in message_of(hub, "pets")
        )
    with standing_hub(tmp_path / "hub", datasets, *FULL_CONSENT) as hub:
        summary = hub.pull("pets")
    sites = [record["sites"] for record in summary["train"]["rounds"]]
    assert (sites[0], sites[-1], summary["classes"]) == (["oslo"], ["oslo", "tartu"], ["cat", "dog"])
    assert sum(summary["sites"]["tartu"].values()) == 40
    assert "its images of fox were not used" in summary["warnings"][0]
    assert any(concept["support"]["tartu"] for concept in summary["concepts"])


def test_a_task_that_keeps_crashing_a_worker_is_given_up_and_reported(datasets, tmp_path):
    with standing_hub(tmp_path / "hub", datasets, *FULL_CONSENT, "--no-workers") as hub:
        hub.submit("pets", participation={"sites": 1}, train={"rounds": 1})
        for _ in range(3):
            hub.start("worker", "sites/oslo.json", CRASH_IN_TRAINING).wait(120)
        hub.start("worker", "sites/oslo.json")
        assert "oslo: This task crashed its worker 3 times" in hub.command("watch", "pets", status=1).stderr
        hub.command("resume", "pets")
        assert hub.pull("pets")["state"] == "Succeeded"


def test_a_changed_coordinator_suspends_an_old_run_and_the_old_version_finishes_it(datasets, tmp_path):
    with standing_hub(tmp_path / "hub", datasets, *FULL_CONSENT, "--no-workers", "--coordinators", "1") as hub:
        hub.submit("pets", participation={"sites": 1}, train={"rounds": 2})
        hub.start("worker", "sites/oslo.json", CRASH_IN_TRAINING).wait(120)
        (old := hub.program("coordinator-1")).suspend()
        for prelude, words in OTHER_VERSIONS.values():
            hub.start("coordinator", "coordinator.json", prelude)
            wait_until(lambda: words in message_of(hub, "pets"))  # noqa: B023
            assert hub.status("pets")["state"] == "Suspended"
            assert f"with workflow {WORKFLOW} can finish it" in message_of(hub, "pets")
        hub.start("worker", "sites/oslo.json")
        old.kill()  # and the hub starts that version again
        assert len(hub.pull("pets")["train"]["rounds"]) == 2
