import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedcore.core.errors import FedcoreError
from fedcore.local.cores import gpus_of_each, thread_limits, usable_cores, workers_and_threads
from fedcore.local.processes import Processes, Program
from tests.harness import experiment_of

LIGHT, HEAVY = (
    experiment_of(model={"name": name, "imageSize": 64}, train={}).spec for name in ("small_cnn", "resnet18")
)


def test_only_light_work_gets_a_worker_for_each_core():
    assert [workers_and_threads(100, 2, spec) for spec in (LIGHT, HEAVY)] == [(2, 1), (1, 2)]


@given(st.integers(1, 2000), st.integers(1, 256), st.sampled_from([LIGHT, HEAVY, None]))
def test_there_are_never_more_compute_threads_than_cores(sites, cores, spec):
    workers, threads = workers_and_threads(sites, cores, spec)
    assert 1 <= workers <= sites
    assert cores / 2 < workers * threads <= cores


def test_simulated_sites_are_spread_over_the_gpus():
    assert workers_and_threads(10, 8, HEAVY, gpus=4) == (4, 2)
    assert gpus_of_each(4, [0, 2]) == [[0], [2], [0], [2]]
    assert gpus_of_each(2, [0, 1, 2]) == [[0, 2], [1]]
    assert gpus_of_each(2, []) == [[], []]


@pytest.mark.parametrize(("quota", "cores"), [("max 100000", 16), ("250000 100000", 2), ("50000 100000", 1)])
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, quota, cores):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    (tmp_path / "cpu.max").write_text(quota)
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize("own", ["GOMP_SPINCOUNT", "OMP_WAIT_POLICY"])
def test_idle_threads_soon_sleep_unless_the_user_says_how_they_wait(monkeypatch, own):
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    assert int(thread_limits(2)["GOMP_SPINCOUNT"]) < 10_000
    monkeypatch.setenv(own, "their own")
    assert "GOMP_SPINCOUNT" not in thread_limits(2)


def test_a_program_that_keeps_dying_is_given_up_with_its_log(tmp_path):
    with Processes(tmp_path) as processes:
        processes.start(Program("worker-1", ["/bin/sh", "-c", "echo started; exit 3"]))
        for _ in range(4):
            processes.running["worker-1"].wait()
            processes.revive(print)
        processes.running["worker-1"].wait()
        message = r"worker-1 ended with status 3, 5 times in a row\. It said: started\nSee .*worker-1\.log"
        with pytest.raises(FedcoreError, match=message):
            processes.revive(print)
    assert (tmp_path / "worker-1.log").read_text() == "started\n" * 5
