import asyncio
import time

import pytest

from fedcore.core.aio import stop
from fedcore.core.errors import FedcoreError
from fedcore.site.worker import ComputeSlot
from tests.harness import asynchronous, eventually, federation
from tests.toys import SITES, THIRD, Scale, ailing, computed, finished, full_disk, held_up


@asynchronous
async def test_sampling_is_seeded_and_differs_between_rounds(nats_server, tmp_path):
    async with federation(nats_server, tmp_path, list("abcdefghij"), started=[]) as bed:
        first, second = (
            [bed.coordinator(fraction=0.3).within(f"r{n}").sampled().sites for n in range(30)] for _ in "12"
        )
        assert first == second
        assert {len(sites) for sites in first} == {3}
        assert set().union(*first) == set("abcdefghij")


@asynchronous
async def test_a_round_with_quorum_closes_on_its_deadline_and_the_dead_site_rejoins(each_server, tmp_path):
    async with federation(each_server, tmp_path, list(SITES), started=["a", "b"]) as bed:
        fed, began = bed.coordinator(quorum=2, deadline="1.5s"), time.time()
        assert (await fed.sum("one", Scale())).values[0] == 11
        assert time.time() - began >= 1.5
        assert (await fed.participation("one")).missing == {THIRD: "It has not been seen."}
        await bed.start(THIRD)
        assert (await bed.coordinator().sum("two", Scale())).values[0] == 111
        assert computed[THIRD] == 1


@asynchronous
async def test_a_site_that_missed_a_round_and_is_still_away_costs_no_second_deadline(
    nats_server, tmp_path, monkeypatch
):
    monkeypatch.setattr("fedcore.federation.presence.AWAY_AFTER", 1.5)
    async with federation(nats_server, tmp_path, list(SITES), started=["a", "b"]) as bed:
        await bed.coordinator(quorum=2, deadline="1s").sum("one", Scale())
        fed = bed.coordinator(quorum=2, deadline="1d")
        await fed.sum("one", Scale())
        assert (await fed.sum("two", Scale())).values[0] == 11
        await bed.start(THIRD)
        await eventually(lambda: not bed.presence.is_away(THIRD))
        assert (await fed.sum("three", Scale())).values[0] == 111


@asynchronous
async def test_a_site_that_missed_only_a_round_that_did_not_wait_is_waited_for(nats_server, tmp_path, monkeypatch):
    monkeypatch.setattr("fedcore.federation.presence.AWAY_AFTER", 1.5)
    async with federation(nats_server, tmp_path, list(SITES), started=["a", "b"]) as bed:
        fed = bed.coordinator(deadline="1d")
        await fed.sum("one", Scale(), "those present")
        assert THIRD in (await fed.participation("one")).missing
        waiting = asyncio.create_task(fed.sum("two", Scale(), "deadline"))
        await asyncio.wait([waiting], timeout=2)
        await bed.start(THIRD)
        assert (await waiting).values[0] == 111


@asynchronous
async def test_a_site_in_a_crowded_process_speaks_rarely_but_is_not_taken_for_away(nats_server, tmp_path, monkeypatch):
    monkeypatch.setattr("fedcore.federation.presence.AWAY_AFTER", 1.0)
    async with federation(nats_server, tmp_path, ["a", "b"], started=[]) as bed:
        await bed.start("a")
        await bed.start("b", slot=ComputeSlot(sites=10_000))
        assert (await bed.coordinator().sum("one", Scale())).values[0] == 11
        await bed.stop("a")
        await eventually(lambda: bed.presence.is_away("a"))
        await asyncio.sleep(0.5)
        assert not bed.presence.is_away("b")


@asynchronous
async def test_a_straggler_drops_its_task_when_the_round_closes_and_counts_in_the_next(nats_server, tmp_path):
    async with federation(nats_server, tmp_path, ["a", "b"], started=["a"]) as bed:
        await bed.start("b", slot=ComputeSlot())
        held_up.add("b")
        fed = bed.coordinator(quorum=1, deadline="2s")
        assert (await fed.sum("one", Scale())).values[0] == 1
        assert (await fed.participation("one")).missing == {"b": "It was 50% through its task."}
        await eventually(lambda: bed.presence.idle_for("b") > 0)
        held_up.clear()
        assert (await bed.coordinator().sum("two", Scale())).values[0] == 11
        assert (computed["b"], finished["b"]) == (2, 1)


@asynchronous
async def test_below_quorum_a_round_says_for_whom_it_waits_and_why_and_goes_on_by_itself(nats_server, tmp_path):
    async with federation(nats_server, tmp_path, list(SITES), started=["a", "b"]) as bed:
        ailing["b"] = MemoryError()
        fed = bed.coordinator(quorum=2, deadline="0.1s")
        fed.announce("Training", 6, 20, "Round 7")
        pending = asyncio.create_task(fed.sum("s", Scale()))
        message = (
            f"Round 7 is waiting: 1 of 2 needed sites replied. {THIRD}: It has not been seen. "
            "b: It ran out of memory. Lower train.batchSize or model.imageSize."
        )
        await eventually(lambda: bed.run.status(1).waiting == message)
        ailing.clear()
        assert (await pending).values[0] == 11
        assert (computed, bed.run.status(1).waiting) == ({"a": 1, "b": 2}, None)


@asynchronous
async def test_a_full_disk_stays_in_the_status_while_the_others_carry_the_run(nats_server, tmp_path):
    async with federation(nats_server, tmp_path, list(SITES)) as bed:
        ailing["b"], fed = full_disk(), bed.coordinator(quorum=2)
        assert (await fed.sum("one", Scale())).values[0] == 101
        assert bed.run.status(1).troubles == ["b: Its disk is full. Free some space."]
        ailing.clear()
        await fed.sum("two", Scale())
        assert bed.run.status(1).troubles == []


@asynchronous
async def test_a_fault_that_will_not_pass_fails_the_run_and_resuming_asks_only_that_site(nats_server, tmp_path):
    async with federation(nats_server, tmp_path, ["a", "b"]) as bed:
        ailing["b"] = FedcoreError("Its training diverged.")
        with pytest.raises(FedcoreError, match=r"needs 2 of 2 sites.*\nb: Its training diverged"):
            await bed.coordinator().sum("s", Scale())
        ailing.clear()
        assert (await bed.coordinator().sum("s", Scale())).values[0] == 11
        assert computed == {"a": 1, "b": 2}


@asynchronous
async def test_a_run_that_limits_its_asks_gives_up_a_fault_that_might_pass(nats_server, tmp_path):
    async with federation(nats_server, tmp_path, ["a"]) as bed:
        ailing["a"], fed = MemoryError(), bed.coordinator()
        bed.run.most_asks = 2
        with pytest.raises(FedcoreError, match="a: It ran out of memory"):
            await fed.sum("s", Scale())
        assert computed["a"] == 2


@asynchronous
async def test_a_deadline_that_passed_while_everything_was_down_shuts_nobody_out(nats_server, tmp_path):
    async with federation(nats_server, tmp_path, ["a", "b"], started=["a"]) as bed:
        first = asyncio.create_task(bed.coordinator(quorum=1, deadline="2s").sum("s", Scale()))
        await eventually(lambda: finished["a"])
        await stop(first)
        await asyncio.sleep(2)
        pending = asyncio.create_task(bed.coordinator(quorum=1, deadline="1d").sum("s", Scale()))
        await asyncio.sleep(0.5)
        await bed.start("b")
        assert (await pending).values[0] == 11


@asynchronous
async def test_a_task_that_the_broker_lost_is_sent_again(each_server, tmp_path, monkeypatch):
    monkeypatch.setattr("fedcore.bus.streams.ACK_WAIT", 1)
    async with federation(each_server, tmp_path, ["a", "b"], started=["a"]) as bed:
        pending = asyncio.create_task(bed.coordinator().sum("s", Scale()))
        await eventually(lambda: bed.run.stage.current >= 0.5)
        await bed.hub.js.purge("TASKS", "fc.task.>")
        await bed.start("b")
        assert (await pending).values[0] == 11


@asynchronous
async def test_a_run_starts_with_the_sites_that_have_its_dataset_or_after_its_deadline_a_quorum(
    nats_server, tmp_path, monkeypatch
):
    monkeypatch.setattr("fedcore.federation.run.PATIENCE", 0)
    async with federation(nats_server, tmp_path, list(SITES), started=["a"]) as bed:
        await bed.start("b", dataset="other")
        pending = asyncio.create_task(bed.coordinator(sites=3, quorum=2, deadline="1s").gathered())
        message = 'The run is waiting: 1 of 2 needed sites are here. b: It has no dataset called "data".'
        await eventually(lambda: bed.run.stage.waiting == message)
        await bed.start(THIRD)
        assert (await pending).sites == [THIRD, "a"]
