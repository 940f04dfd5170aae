"""A short run of the chaos suite, and a proof that it can fail. `make chaos` is the long one."""

from fedcore.bus.journal import Attendance, Committed, Entry
from tests.chaos import checks
from tests.chaos.cluster import COORDINATORS, cluster
from tests.chaos.faults import stall_commit
from tests.chaos.trial import plan, trial, write_datasets
from tests.harness import asynchronous

STALL = [(stall_commit, COORDINATORS)]


@asynchronous(seconds=900)
async def test_faults_in_every_phase_change_nothing(second_server, tmp_path):
    async with cluster(second_server, tmp_path, write_datasets(tmp_path / "data")) as hub:
        undisturbed = await trial(hub, "undisturbed", "full quorum")
        assert not undisturbed.complaints
        for name, faults in [("any", plan(0, 8, undisturbed)), ("stalled", [(12, 0, STALL, 0, 0)])]:
            outcome = await trial(hub, name, "full quorum", faults, undisturbed)
            assert not outcome.complaints
            assert len(outcome.faults) >= max(1, len(faults) // 2)


@asynchronous(seconds=600)
async def test_without_compare_and_set_a_stalled_commit_is_applied_twice(second_server, tmp_path):
    async with cluster(second_server, tmp_path, write_datasets(tmp_path / "data"), break_cas=True) as hub:
        outcome = await trial(hub, "stalled", "full quorum", [(12, 0, STALL, 0, 0)])
        assert any(complaint.startswith("applied twice") for complaint in outcome.complaints), outcome.complaints


class Said:
    def __init__(self, *records):
        self.said = lambda event: records


def test_the_other_checks_can_fail_too():
    def flush(staleness):
        attendance = Attendance(counted=["a"], missing={}, rejected={}, staleness={"a": staleness})
        return Committed(1, Entry(result={"scope": "s", "body": b"", "sizes": {}}, attendance=attendance))

    assert list(checks.nothing_lost([], Said({"sequence": 1, "step": "s", "digest": "0"})))
    assert list(checks.nothing_twice([("train.1.fit", flush(0)), ("train.2.fit", flush(1))]))
    assert not list(checks.nothing_twice([("train.1.fit", flush(0)), ("train.2.fit", flush(0))]))
    assert list(checks.no_work_repeated(Said(*[{"site": "a", "step": "s"}] * 2)))
    assert list(checks.same_results({"model": 1}, {"model": 2}))
