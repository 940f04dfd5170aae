"""A site at the far end of a link that is slow, or silent, or gone."""

import asyncio
from contextlib import asynccontextmanager

import numpy as np

from fedcore.bus.codec import encode
from fedcore.bus.connection import Connection
from fedcore.bus.jetstream import connect
from fedcore.bus.site_side import SiteSide
from tests.harness import RUN, asynchronous, eventually, federation
from tests.links import Proxy
from tests.toys import Scale, Share, computed, held_up


@asynccontextmanager
async def behind_a_proxy(server, folder):
    async with federation(server, folder, ["a"], started=[]) as bed, Proxy(bed.deployment.logins.port) as proxy:
        logins = bed.deployment.logins.sites
        logins["a"] = logins["a"].model_copy(update={"url": f"nats://127.0.0.1:{proxy.port}"})
        yield bed, proxy


@asynchronous
async def test_a_task_of_many_times_the_ack_and_ping_limits_keeps_its_connection_and_its_claim(
    each_server, tmp_path, monkeypatch
):
    monkeypatch.setattr("fedcore.bus.streams.ACK_WAIT", 0.6)
    monkeypatch.setattr("fedcore.site.worker.HEARTBEAT", 0.05)
    monkeypatch.setattr("fedcore.bus.connection.REMOTE_PING", 0.2)
    async with behind_a_proxy(each_server, tmp_path) as (bed, proxy):
        held_up.add("a")
        await bed.start("a")
        pending = asyncio.create_task(bed.coordinator().sum("s", Scale()))
        await eventually(lambda: computed["a"])
        rival = SiteSide(await bed.link_of("a"), "a").deliveries()
        async with bed.meanwhile(anext(rival)) as stolen:
            await asyncio.sleep(6)
            assert not stolen.done()
        held_up.clear()
        assert (await pending).values[0] == 1
        assert (computed["a"], proxy.connections) == (1, 2)


@asynchronous
async def test_a_silent_link_is_noticed_and_made_anew(nats_server, tmp_path, monkeypatch):
    monkeypatch.setattr("fedcore.bus.connection.REMOTE_PING", 0.2)
    async with behind_a_proxy(nats_server, tmp_path) as (bed, proxy):
        await bed.start("a")
        proxy.flowing.clear()
        await eventually(lambda: proxy.connections > 1)
        proxy.heal()
        assert (await bed.coordinator().sum("s", Scale())).values[0] == 1


@asynchronous
async def test_a_link_that_breaks_with_a_message_unsent_leaves_no_task_behind(nats_server, tmp_path):
    async with behind_a_proxy(nats_server, tmp_path) as (bed, _):
        connection, before = Connection(bed.deployment.logins.hub, None, is_remote=False), asyncio.all_tasks()
        await connection.open(retry_forever=False)
        await connection.listen("anything", asyncio.Queue().put)
        its_tasks = asyncio.all_tasks() - before
        connection.client._flusher_task.cancel()  # as if it were still busy with an earlier message
        await connection.send("anywhere", b"unsent")
        connection.client._transport._io_writer.transport.abort()
        await connection.close()
        await asyncio.sleep(0.05)
        assert its_tasks
        assert all(task.done() for task in its_tasks)


@asynchronous
async def test_a_site_outlasts_a_broker_that_is_gone_for_more_than_the_default_retries(
    each_server, tmp_path, monkeypatch
):
    monkeypatch.setattr("fedcore.bus.connection.PAUSE", 0.001)
    async with behind_a_proxy(each_server, tmp_path) as (bed, proxy):
        await bed.start("a")
        await bed.coordinator().sum("one", Scale())
        bed.processes.kill("nats-server")
        await eventually(lambda: proxy.connections > 130)
        bed.processes.start(bed.processes.programs["nats-server"])
        assert (await bed.coordinator().sum("two", Scale(by=2))).values[0] == 2


@asynchronous
async def test_a_blob_crosses_a_link_on_which_each_chunk_outlasts_the_first_timeout(nats_server, tmp_path, monkeypatch):
    monkeypatch.setattr("fedcore.bus.connection.AdaptiveTimeout.MIN_TIMEOUT", 0.3)
    value = Share(values=np.random.default_rng(0).random(400_000))
    async with (
        behind_a_proxy(nats_server, tmp_path) as (bed, proxy),
        connect(bed.deployment.logins.sites["a"], "a") as link,
    ):
        proxy.bytes_per_second = 2**20
        ref = await SiteSide(link, "a").uploads(RUN).put("s", encode(value))
        assert (await bed.hub.uploads("a", RUN).get(ref)).buffers == encode(value).buffers
        assert link.connection.bulky.timeout > 1
