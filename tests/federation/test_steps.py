import asyncio
import errno
import time
from collections import Counter
from typing import Annotated, ClassVar

import numpy as np
import pytest

from fedcore.bus.mailbox import Delivery
from fedcore.bus.values import Array, Value
from fedcore.errors import DataError, FedcoreError
from fedcore.federation.sums import Bounds
from fedcore.federation.tasks import Task, task
from tests.harness import RUN, asynchronous, eventually, federation

SITES = {"a": 1.0, "b": 10.0, "Tartu Ülikool.*>": 100.0}
THIRD = "Tartu Ülikool.*>"
WIDE = 40_000  # wide enough to travel as a blob
computed, broken = Counter(), set()


class Share(Value):
    values: Array
    examples: Annotated[int, Bounds(low=1)] = 1


@task
class Scale(Task[Share]):
    by: float = 1
    faults: dict[str, str] = {}  # noqa: RUF012

    def run(self, site) -> Share:
        computed[site.name] += 1
        if site.name in broken:
            raise OSError(errno.ENOSPC, "No space left on device")
        fault = self.faults.get(site.name)
        if fault in ("crash", "file"):
            raise (ValueError if fault == "crash" else DataError)("patient-17.png")
        value = np.nan if fault == "nan" else self.by * SITES[site.name]
        return Share(values=np.full(3 if fault == "shape" else WIDE, value), examples=int(fault != "empty"))

    def zero(self):
        return Share(values=np.zeros(WIDE), examples=0)


@task
class Peek(Scale):
    sends_pixels: ClassVar[bool] = True


@pytest.fixture(autouse=True)
def _count_afresh():
    computed.clear()
    broken.clear()


async def double_until(fed, limit, before_pass=lambda state: None):
    async def step(fed, state):
        before_pass(state)
        total = await fed.sum("scale", Scale(by=state.examples))
        return Share(values=state.values + total.values, examples=2 * state.examples)

    return await fed.loop("double", Share(values=np.zeros(WIDE)), step, until=lambda state: state.examples >= limit)


@asynchronous
async def test_sum_adds_and_collect_keeps_apart_and_neither_leaves_anything_behind(each_server, tmp_path):
    async with federation(each_server, tmp_path, list(SITES)) as bed:
        fed = bed.coordinator()
        total, each = await fed.sum("sum", Scale(by=2)), await fed.collect("each", Scale())
        assert (total.values[0], total.examples) == (222, 3)
        assert {site: share.values[0] for site, share in each.items()} == SITES
        assert [await bed.messages_in(stream) for stream in ("TASKS", "BROADCAST", "UP_a")] == [0, 0, 0]


@pytest.mark.parametrize(
    ("fault", "reason"), [("nan", "NaN"), ("empty", "examples"), ("shape", "(3,)"), ("crash", "ValueError")]
)
@asynchronous
async def test_a_bad_reply_is_rejected_by_name_and_poisons_nothing(nats_server, tmp_path, fault, reason):
    async with federation(nats_server, tmp_path, list(SITES)) as bed:
        fed = bed.coordinator(quorum=2)
        assert (await fed.sum("s", Scale(faults={"b": fault}))).values[0] == 101
        attendance = await fed.attendance("s")
        assert attendance.counted == [THIRD, "a"]
        assert reason in attendance.rejected["b"]


@asynchronous
async def test_a_round_that_cannot_reach_quorum_says_why_and_asks_only_the_failed_sites_again(nats_server, tmp_path):
    async with federation(nats_server, tmp_path, list(SITES), started=["a", "b"]) as bed:
        broken.update(["b", THIRD])
        with pytest.raises(FedcoreError, match=r"needs 3 of 3 sites.*\nb: Its disk is full"):
            await bed.coordinator().sum("s", Scale())
        await bed.start(THIRD)  # its failure arrives after the round has been given up
        await eventually(lambda: all(bed.presence.progress(site, RUN, "s") == 1 for site in SITES))
        broken.clear()
        assert (await bed.coordinator().sum("s", Scale())).values[0] == 111
        assert computed == {"a": 1, "b": 2, THIRD: 2}


@asynchronous
async def test_a_round_with_quorum_closes_on_its_deadline_and_the_dead_site_rejoins(each_server, tmp_path):
    async with federation(each_server, tmp_path, list(SITES), started=["a", "b"]) as bed:
        fed, began = bed.coordinator(quorum=2, deadline="1.5s"), time.time()
        assert (await fed.sum("one", Scale())).values[0] == 11
        assert time.time() - began >= 1.5
        assert (await fed.attendance("one")).missing == [THIRD]
        await bed.start(THIRD)
        assert (await bed.coordinator().sum("two", Scale())).values[0] == 111
        assert computed[THIRD] == 1


@asynchronous
async def test_below_quorum_a_round_waits_past_its_deadline_and_says_for_whom(nats_server, tmp_path):
    async with federation(nats_server, tmp_path, list(SITES), started=["a", THIRD]) as bed:
        pending = asyncio.create_task(bed.coordinator(deadline="0.1s").sum("s", Scale()))
        await eventually(lambda: "2 of 3 needed sites replied. b has not been seen" in (bed.run.stage.waiting or ""))
        await bed.start("b")
        assert (await pending).values[0] == 111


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
async def test_a_finished_step_replays_without_the_sites_unless_its_task_has_changed(nats_server, tmp_path):
    async with federation(nats_server, tmp_path, ["a"]) as bed:
        await bed.coordinator().sum("s", Scale(by=5))
        await bed.stop("a")
        assert (await bed.coordinator().sum("s", Scale(by=5))).values[0] == 5
        with pytest.raises(FedcoreError, match="version of fedcore that began it"):
            await bed.coordinator().sum("s", Scale(by=6))


@asynchronous
async def test_a_task_that_comes_again_is_not_computed_twice(nats_server, tmp_path, monkeypatch):
    finished = []

    async def lose_the_acknowledgement(delivery):
        finished.append(delivery.assignment.step)

    monkeypatch.setattr(Delivery, "finish", lose_the_acknowledgement)
    async with federation(nats_server, tmp_path, ["a", "b"], started=["a"]) as bed:
        pending = asyncio.create_task(bed.coordinator().sum("s", Scale()))
        await eventually(lambda: len(finished) == 2)
        await bed.start("b")
        assert (await pending).values[0] == 11
        assert computed["a"] == 1


@asynchronous
async def test_sites_outlast_a_broker_that_is_down_for_more_than_the_default_retries(each_server, tmp_path):
    async with federation(each_server, tmp_path, ["a"]) as bed:
        await bed.coordinator().sum("one", Scale())
        failures = []

        async def count(error):
            failures.append(error)

        client = (await bed.link_of("a")).client  # configured as the worker's is, but quick to retry
        client.options["reconnect_time_wait"], client._error_cb = 0.01, count
        bed.processes.running["nats-server"].kill()
        await eventually(lambda: len(failures) > 100)
        bed.processes.revive(print)
        await eventually(lambda: client.is_connected)
        assert (await bed.coordinator().sum("two", Scale(by=2))).values[0] == 2


@pytest.mark.parametrize("secret", [Peek(), Scale(faults={"a": "crash"}), Scale(faults={"a": "file"})])
@asynchronous
async def test_no_pixel_or_file_name_leaves_a_site_that_forbids_thumbnails(nats_server, tmp_path, secret):
    async with federation(nats_server, tmp_path, ["a"], started=[]) as bed:
        await bed.start("a", thumbnails=False)
        fed = bed.coordinator()
        assert await fed.collect("s", secret, optional=True) == {}
        assert "patient" not in (await fed.attendance("s")).rejected["a"]


@asynchronous
async def test_sampling_is_seeded_and_differs_between_rounds(nats_server, tmp_path):
    async with federation(nats_server, tmp_path, list("abcdefghij"), started=[]) as bed:
        first, second = (
            [bed.coordinator(fraction=0.3).within(f"r{n}").sampled().sites for n in range(30)] for _ in "12"
        )
        assert first == second
        assert {len(sites) for sites in first} == {3}
        assert set().union(*first) == set("abcdefghij")
