"""Property tests of the round on a real broker: any order of messages, any duplicates, and a crash at any write."""

import asyncio
import itertools
import random

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fedcore.bus import subjects
from fedcore.bus.codec import encode, pack
from fedcore.bus.hub_side import HubSide
from fedcore.bus.jetstream import JetStream
from fedcore.bus.messages import Reply
from fedcore.bus.site_side import SiteSide
from fedcore.bus.streams import stored_steps
from fedcore.core.values import Value
from fedcore.federation.federation import JournalledFederation
from fedcore.federation.run import Run
from fedcore.hub.cleanup import sweep
from fedcore.hub.run_controller import replaying
from fedcore.protocol.federation import Pending
from tests.harness import asynchronous, experiment_of, federation
from tests.toys import SITES, Scale, Share, computed, double_until

RUNS = (f"{number:x}" for number in itertools.count(1))


class CrashError(Exception):
    pass


class Unreliable:
    """A connection that delays each request, loses some answers, and dies after so many requests."""

    def __init__(self, connection, seed, lifetime=None, loss=0.0):
        self._connection, self._draw, self._loss = connection, random.Random(seed), loss
        self._lifetime, self.requests = lifetime, 0

    def __getattr__(self, name):
        return getattr(self._connection, name)

    async def request(self, *arguments):
        self.requests += 1
        if self._lifetime is not None and self.requests > self._lifetime:
            raise CrashError
        await asyncio.sleep(self._draw.choice([0, 0, 0, 0, 0.002, 0.01]) if self._loss else 0)
        answer = await self._connection.request(*arguments)
        if self._draw.random() < self._loss:
            raise ConnectionError("the answer was lost")
        return answer


def coordinator(bed, run, connection):
    return JournalledFederation(Run(run, experiment_of().spec, HubSide(JetStream(connection)), bed.presence), bed.data)


async def leftovers(bed, run):
    await sweep(bed.hub, only=run)
    return {(step.stream, step.scope) async for step in stored_steps(bed.hub.js) if step.run == run}


class Buffered(Value):
    pending: Pending = Pending()
    total: float = 0


async def flush_twice(fed):
    async def step(fed, state):
        flushed = await fed.flush("f", Scale(by=state.pending.version + 1), state.pending, lambda *_: 1.0, 3, 5)
        return Buffered(pending=flushed.pending, total=state.total + flushed.total.values[0])

    return (await fed.loop("buffer", Buffered(), step, until=lambda state: state.pending.version == 2)).total


async def double_twice(fed):
    return (await double_until(fed, 4)).values[0]


@pytest.fixture(scope="module")
def shared(nats_server, tmp_path_factory):
    """One broker and event loop for all of hypothesis's examples, each of which is a run of its own."""
    with asyncio.Runner() as runner:
        over, ready = asyncio.Event(), runner.get_loop().create_future()

        async def serve():
            async with federation(nats_server, tmp_path_factory.mktemp("orders"), list(SITES), started=[]) as bed:
                ready.set_result((bed, {site: await bed.link_of(site) for site in SITES}))
                await over.wait()

        serving = runner.get_loop().create_task(serve())
        yield runner, *runner.run(asyncio.wait_for(ready, 60))
        over.set()
        runner.run(asyncio.wait_for(serving, 60))


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.permutations(list(SITES)), st.lists(st.sampled_from(list(SITES)), max_size=3), st.integers(0, 3))
def test_a_sum_is_the_same_to_the_bit_for_any_order_and_duplicates(shared, order, repeats, before_the_round):
    (runner, bed, links), run = shared, next(RUNS)
    values = dict(zip(sorted(SITES), [1e16, 1.0, -1e16], strict=True))  # their sum depends on the order

    async def send(site, value):
        ref = await SiteSide(links[site], site).uploads(run).put("s", encode(Share(values=np.full(40_000, value))))
        await links[site].put(subjects.reply(site, run, "s"), pack(Reply(outcome=ref)))

    async def check():
        messages = [(site, values[site]) for site in order]
        for site in repeats:
            messages.insert(messages.index((site, values[site])) + 1, (site, 777.0))
        for message in messages[:before_the_round]:
            await send(*message)
        summing = asyncio.create_task(coordinator(bed, run, bed.hub.js.connection).sum("s", Scale()))
        for message in messages[before_the_round:]:
            await send(*message)
        total = await summing
        assert (total.values[0], total.examples) == ((1e16 + 1.0) - 1e16, 3)
        assert await leftovers(bed, run) == {("KEPT", "s")}

    runner.run(check())


@pytest.mark.parametrize("workflow", [double_twice, flush_twice])
@asynchronous
async def test_a_crash_after_any_request_loses_nothing_and_repeats_no_work(nats_server, tmp_path, workflow):
    async with federation(nats_server, tmp_path, list(SITES)) as bed:
        for lifetime in itertools.count():
            computed.clear()
            run, first = next(RUNS), Unreliable(bed.hub.js.connection, 0, lifetime)
            try:
                await workflow(coordinator(bed, run, first))
                break
            except CrashError:
                assert await workflow(coordinator(bed, run, bed.hub.js.connection)) == 333
                assert computed == dict.fromkeys(SITES, 2)
                assert {stream for stream, _ in await leftovers(bed, run)} <= {"KEPT"}
        assert lifetime > 50


@pytest.mark.parametrize("workflow", [double_twice, flush_twice])
@asynchronous
async def test_rival_coordinators_with_no_lease_and_lost_answers_agree(each_server, tmp_path, workflow):
    async with federation(each_server, tmp_path, list(SITES)) as bed:
        for seed in range(8):
            computed.clear()
            run, lines = next(RUNS), [Unreliable(bed.hub.js.connection, f"{seed}{n}", loss=0.05) for n in range(3)]
            rivals = (replaying(lambda line=line, run=run: workflow(coordinator(bed, run, line))) for line in lines)
            assert await asyncio.gather(*rivals) == [333] * 3
            assert computed == dict.fromkeys(SITES, 2)
            steps = [(key, committed.entry.passes) async for key, committed in bed.hub.journal(run).entries()]
            assert len(steps) == len(set(steps))
