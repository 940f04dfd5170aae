"""Short runs of the chaos suite, and proofs that it can fail. `make chaos` is the long one."""

import json
import os
import subprocess
import sys

import pytest

from fedcore.bus.journal import Committed, Entry, Participation
from fedcore.local.nats_server import server_version
from tests.chaos import checks
from tests.needs import REPOSITORY, lacking


@pytest.fixture
def root():
    if os.geteuid():
        lacking("the chaos suite mounts disks of its own, and so needs root")


@pytest.fixture
def chaos(root, nats_server, tmp_path):
    def run(part, *options):
        command = [sys.executable, "-m", "tests.chaos", "--part", part, "--runs", "1", "--out", tmp_path, *options]
        done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=2400, check=False)
        assert "Traceback" not in done.stderr, done.stderr
        outcome = json.loads((tmp_path / f"{part}-0/results.jsonl").read_text())
        assert done.returncode == bool(outcome["complaints"])
        return outcome

    return run


def test_faults_in_every_phase_change_nothing_on_a_cluster(chaos):
    outcome = chaos("cluster", "--faults", "8")
    assert not outcome["complaints"]
    assert len(outcome["faults"]) >= 4


def test_a_stalled_commit_is_applied_twice_only_without_compare_and_set(chaos):
    stalled = ["--only", "stall_commit", "--scenario", "training"]
    assert not chaos("cluster", *stalled)["complaints"]
    assert any(line.startswith("applied twice") for line in chaos("cluster", *stalled, "--break-cas")["complaints"])


def test_power_cuts_lose_a_finished_run_only_without_the_syncs(chaos, second_server):
    outcome = chaos("launcher", "--scenario", "training", "--faults", "2", "--only", "cut_power")
    assert not outcome["complaints"]
    assert [fault["fault"] for fault in outcome["faults"]] == ["cut_power"] * 2
    (complaint,) = chaos("launcher", "--scenario", "training", "--faults", "1", "--without-sync")["complaints"]
    assert complaint.startswith("lost after it had succeeded")
    assert "model.safetensors" in complaint


def test_three_nodes_come_back_from_a_power_cut_after_a_purge(root, nats_server, tmp_path):
    def after_the_cut(folder, *options):
        command = ["unshare", "--mount", sys.executable, "-m", "tests.chaos.purged_stream", nats_server]
        return subprocess.check_output([*command, tmp_path / folder, *options], cwd=REPOSITORY, text=True, timeout=300)

    assert after_the_cut("protected", "--protect") == "acknowledged\n"
    if server_version(nats_server) == (2, 15, 1):  # a later one may not need the protection
        # The deadlock is a race among the nodes as they start, which they now and then survive.
        assert any(after_the_cut(f"bare-{cut}") == "every node waits for a leader\n" for cut in range(6))


class Said:
    def __init__(self, *records):
        self.said = lambda event: records


def test_the_other_checks_can_fail_too():
    def flush(staleness):
        attendance = Participation(counted=["a"], missing={}, rejected={}, staleness={"a": staleness})
        return Committed(1, Entry(result={"scope": "s", "body": b"", "sizes": {}}, attendance=attendance))

    assert list(checks.nothing_lost([], Said({"sequence": 1, "step": "s", "digest": "0"})))
    assert list(checks.nothing_twice([("train.1.fit", flush(0)), ("train.2.fit", flush(1))]))
    assert not list(checks.nothing_twice([("train.1.fit", flush(0)), ("train.2.fit", flush(0))]))
    assert list(checks.no_work_repeated(Said(*[{"site": "a", "step": "s"}] * 2)))
    assert list(checks.same_results({"model": 1}, {"model": 2}))
    assert list(checks.losses_are_told({"steps": [{"step": "s", "lost": {"a": ["Running"]}}], "warnings": []}))
