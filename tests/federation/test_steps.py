import asyncio

import pytest

from fedcore.bus.site_side import Delivery
from fedcore.core.errors import OtherVersionError
from tests.harness import asynchronous, eventually, federation
from tests.toys import SITES, Peek, Scale, computed, double_until


@asynchronous
async def test_sum_adds_and_collect_keeps_apart_and_neither_leaves_anything_behind(each_server, tmp_path):
    async with federation(each_server, tmp_path, list(SITES)) as bed:
        fed = bed.coordinator()
        total, each = await fed.sum("sum", Scale(by=2)), await fed.collect("each", Scale())
        assert (total.values[0], total.examples) == (222, 3)
        assert {site: share.values[0] for site, share in each.items()} == SITES
        assert [await bed.messages_in(stream) for stream in ("TASKS", "BROADCAST", "UP_a")] == [0, 0, 0]
        assert list(await fed.participation_by_step()) == ["sum", "each"]


@asynchronous
async def test_a_new_coordinator_keeps_the_replies_and_the_deadline_of_an_open_round(nats_server, tmp_path):
    async with federation(nats_server, tmp_path, list(SITES), started=["a", "b"]) as bed:
        first = asyncio.create_task(bed.coordinator(quorum=2, deadline="3s").sum("s", Scale()))
        await eventually(lambda: bed.run.stage.current > 0.6)
        assert first.cancel()
        assert (await bed.coordinator(quorum=2, deadline="1d").sum("s", Scale())).values[0] == 11
        assert computed == {"a": 1, "b": 1}


@asynchronous
async def test_a_loop_resumes_at_its_last_pass_and_keeps_one_state(each_server, tmp_path):
    def die_in_the_fourth_pass(state):
        if state.examples == 8:
            raise ConnectionAbortedError

    async with federation(each_server, tmp_path, list(SITES)) as bed:
        with pytest.raises(ConnectionAbortedError):
            await double_until(bed.coordinator(), 64, die_in_the_fourth_pass)
        passes = []
        end = await double_until(bed.coordinator(), 64, lambda state: passes.append(state.examples))
        assert (passes, end.values[0]) == ([8, 16, 32], 111 * 63)
        assert computed == dict.fromkeys(SITES, 6)
        assert await bed.messages_in("KEPT") == 1


@asynchronous
async def test_resuming_after_many_passes_takes_as_many_requests_as_after_few(nats_server, tmp_path):
    async with federation(nats_server, tmp_path, ["a"]) as bed:
        requests = []
        for passes in (4, 60):
            await double_until(bed.coordinator(), 2**passes)
            before = bed.hub.js.connection.client.stats["out_msgs"]
            await double_until(bed.coordinator(), 2**passes)
            requests.append(bed.hub.js.connection.client.stats["out_msgs"] - before)
        assert 0 < requests[0] == requests[1]


@asynchronous
async def test_a_finished_step_replays_without_the_sites_unless_its_task_has_changed(nats_server, tmp_path):
    async with federation(nats_server, tmp_path, ["a"]) as bed:
        await bed.coordinator().sum("s", Scale(by=5))
        await bed.stop("a")
        assert (await bed.coordinator().sum("s", Scale(by=5))).values[0] == 5
        with pytest.raises(OtherVersionError, match="step s began with another task"):
            await bed.coordinator().sum("s", Scale(by=6))


@asynchronous
async def test_a_task_that_comes_again_is_not_computed_twice(nats_server, tmp_path, monkeypatch):
    acknowledged = []

    async def lose_the_acknowledgement(delivery):
        acknowledged.append(delivery.assignment.step)

    monkeypatch.setattr("fedcore.bus.streams.ACK_WAIT", 1)
    monkeypatch.setattr(Delivery, "finish", lose_the_acknowledgement)
    async with federation(nats_server, tmp_path, ["a", "b"], started=["a"]) as bed:
        pending = asyncio.create_task(bed.coordinator().sum("s", Scale()))
        await eventually(lambda: len(acknowledged) == 2)
        await bed.start("b")
        assert (await pending).values[0] == 11
        assert computed["a"] == 1


@pytest.mark.parametrize("secret", [Peek(), Scale(faults={"a": "crash"}), Scale(faults={"a": "file"})])
@asynchronous
async def test_no_pixel_or_file_name_leaves_a_site_that_forbids_thumbnails(nats_server, tmp_path, secret):
    async with federation(nats_server, tmp_path, ["a"], started=[]) as bed:
        await bed.start("a", thumbnails=False)
        fed = bed.coordinator()
        assert await fed.collect("s", secret, wait_for="deadline") == {}
        assert "patient" not in (await fed.participation("s")).rejected["a"]
