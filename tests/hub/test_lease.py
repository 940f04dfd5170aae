import asyncio

import pytest

from fedcore.bus.lease import Lease, LeaseLostError
from fedcore.bus.messages import Holder, RunStatus
from fedcore.bus.runs import Runs
from tests.harness import RUN, asynchronous, eventually, federation

RUNNING = RunStatus(request=1, state="Running")


@pytest.fixture(autouse=True)
def _short_term(monkeypatch):
    monkeypatch.setattr("fedcore.bus.lease.TERM", 1.0)
    monkeypatch.setattr("fedcore.bus.lease.RENEW_EVERY", 0.1)


async def lease_of(bed, name, token="first"):
    lease = Lease(Runs(bed.hub.js), RUN, Holder(name=name, token=token))
    await lease.look()
    return lease


async def is_free(lease):
    await lease.look()
    return lease.is_free()


@asynchronous
async def test_of_many_that_claim_a_run_one_gets_it(each_server, tmp_path):
    async with federation(each_server, tmp_path, []) as bed:
        leases = [await lease_of(bed, f"c{number}") for number in range(10)]
        outcomes = await asyncio.gather(*(lease.hold(RUNNING) for lease in leases), return_exceptions=True)
        assert sorted(type(outcome).__name__ for outcome in outcomes) == ["LeaseLostError"] * 9 + ["NoneType"]


@asynchronous
async def test_a_lease_lasts_while_it_is_renewed_and_its_loser_writes_nothing_more(each_server, tmp_path):
    async with federation(each_server, tmp_path, []) as bed:
        first, second = await lease_of(bed, "one"), await lease_of(bed, "two")
        for _ in range(15):
            await first.hold(RUNNING)
            assert not await is_free(second)
            await asyncio.sleep(0.11)
        await eventually(lambda: is_free(second))
        await second.hold(RUNNING)
        async with bed.meanwhile(bed.hub.js.guarded(first.until_held).put("fc.journal.x", b"")) as writing:
            with pytest.raises(LeaseLostError):
                await first.hold(RUNNING)
            await asyncio.sleep(0.2)
            assert not writing.done()
        assert await bed.messages_in("JOURNAL") == 0


@asynchronous
async def test_a_restarted_coordinator_takes_its_lease_back_at_once_but_a_twin_does_not_keep_stealing_it(
    nats_server, tmp_path
):
    async with federation(nats_server, tmp_path, []) as bed:
        await (first := await lease_of(bed, "one")).hold(RUNNING)
        again = await lease_of(bed, "one", token="second")
        assert again.is_free()
        await again.hold(RUNNING)
        assert not await is_free(first)
