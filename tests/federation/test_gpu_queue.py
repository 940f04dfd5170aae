from concurrent.futures import ThreadPoolExecutor

import pytest

from fedcore.protocol import gpu_queue
from fedcore.protocol.gpu_queue import MAX_CLAIMS, GpuQueue


def posted(folder, shards, key="key"):
    return GpuQueue(folder).posted("Tartu/1", key, shards, lambda job: None)


def test_racing_replicas_claim_each_shard_once(tmp_path):
    def claims(replica):
        (own := GpuQueue(tmp_path)).beat(replica)
        return [shard.number for shard in iter(lambda: own.claim(replica), None)]

    with posted(tmp_path, 60), ThreadPoolExecutor(4) as threads:
        assert sorted(number for own in threads.map(claims, "abcd") for number in own) == list(range(60))


def test_a_claim_holds_while_its_pulse_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_queue, "SILENT_FOR", 0)
    first, second = GpuQueue(tmp_path), GpuQueue(tmp_path)
    with posted(tmp_path, 1):
        shard = first.claim("a")
        for _ in range(3):
            first.beat("a")
            assert second.claim("b") is None
        assert second.claim("b") == shard
        assert not first.has_replicas()


def test_a_shard_that_kills_its_replicas_is_left_to_the_worker(tmp_path):
    with posted(tmp_path, 1) as job:
        assert all(GpuQueue(tmp_path).claim(f"gone-{number}") for number in range(MAX_CLAIMS))
        assert (GpuQueue(tmp_path).claim("next"), GpuQueue(tmp_path).unsettled(job)) == (None, [])


@pytest.mark.parametrize(("key", "left"), [("key", [1]), ("another", [0, 1])])
def test_a_restarted_worker_takes_up_its_job_or_replaces_it(tmp_path, key, left):
    with posted(tmp_path, 2):
        GpuQueue(tmp_path).claim("a").settle()
        with posted(tmp_path, 2, key) as job:
            assert [shard.number for shard in GpuQueue(tmp_path).unsettled(job)] == left
            assert list(job.parent.iterdir()) == [job]


def test_a_job_that_is_half_removed_offers_no_shard(tmp_path, monkeypatch):
    def remove_only_the_marks(job, **_):
        for mark in job.glob("0.*"):
            mark.unlink()

    monkeypatch.setattr(gpu_queue.shutil, "rmtree", remove_only_the_marks)
    with posted(tmp_path, 1):
        GpuQueue(tmp_path).claim("a").settle()
    assert GpuQueue(tmp_path).claim("b") is None
