"""The broker's own rules: reservations in the store, the number of consumers, and the subjects of acks."""

import asyncio
import json
import signal

import pytest

from fedcore.bus import subjects
from fedcore.bus.jetstream import StoreFullError
from fedcore.bus.streams import Storage
from fedcore.hub.coordinator import Coordinator
from fedcore.hub.membership import Membership
from fedcore.local.deployment import BROKER
from tests.harness import RUN, asynchronous, eventually, federation
from tests.hub.guarded import guarded_hub

MIB = 2**20


@asynchronous
async def test_a_revoked_site_gives_up_its_reservation_and_keeps_what_it_released(each_server, tmp_path):
    async def has_cap(site, check):
        return check((await link.api(f"STREAM.INFO.UP_{site}", {}))["config"]["max_bytes"])

    async with guarded_hub(each_server, tmp_path, ["a"], store=32 * MIB, upload_cap=20 * MIB) as bed:
        link, members = bed.hub.js, Membership(bed.hub.js)
        await link.put(subjects.released("a", RUN), b"names")
        with pytest.raises(StoreFullError):
            await bed.streams.admit("b")
        async with bed.meanwhile(Coordinator(link, "one", Storage(upload_cap=10 * MIB)).serve()):
            await members.cut_off("a")
            await eventually(lambda: has_cap("a", lambda cap: cap < MIB))
            await bed.streams.admit("b")
            await members.admit("a", *await members.credentials_for("a"))
            await eventually(lambda: has_cap("a", lambda cap: cap == 10 * MIB))
        assert (await link.last("UP_a", subjects.released("a", RUN))).content == b"names"


@asynchronous
async def test_a_store_from_an_older_version_takes_more_than_a_thousand_queues(nats_server, tmp_path):
    async def add_queue(number):
        queue = {"durable_name": f"s{number}", "filter_subject": f"fc.task.s{number}.>", "ack_policy": "explicit"}
        await link.api(f"CONSUMER.DURABLE.CREATE.TASKS.s{number}", {"stream_name": "TASKS", "config": queue})

    async with federation(nats_server, tmp_path, []) as bed:
        link, config = bed.hub.js, (await bed.hub.js.api("STREAM.INFO.TASKS", {}))["config"]
        await link.api("STREAM.DELETE.TASKS", None)
        await link.api("STREAM.CREATE.TASKS", config | {"max_consumers": -1})
        await bed.streams.prepare()
        for start in range(0, 1000, 50):
            await asyncio.gather(*map(add_queue, range(start, start + 50)))
        await bed.streams.admit("last")
        assert (await link.streams())["TASKS"]["consumer_count"] == 1001


@asynchronous
async def test_a_site_can_acknowledge_a_task_on_the_new_ack_subjects(nats_server, tmp_path):
    async with federation(nats_server, tmp_path, ["a"], started=[]) as bed:
        config = json.loads((path := tmp_path / "work/nats.conf").read_text())
        path.write_text(json.dumps(config | {"feature_flags": {"js_ack_fc_v2": True}}))
        bed.processes.running[BROKER].send_signal(signal.SIGTERM)
        await asyncio.to_thread(bed.processes.running[BROKER].wait)
        bed.processes.start(bed.processes.programs[BROKER])
        await bed.hub.js.put(subjects.task("a", RUN, "s"), b"task", after=0)

        client = (await bed.link_of("a")).connection.client
        inbox = await client.subscribe(client.new_inbox())
        await client.publish("$JS.API.CONSUMER.MSG.NEXT.TASKS.a", b"1", reply=inbox.subject)
        receipt = (await inbox.next_msg(30)).reply
        assert receipt.startswith("$JS.ACK._.")
        await client.publish(receipt, b"+ACK")

        async def is_acknowledged():
            return not await bed.messages_in("TASKS")

        await eventually(is_acknowledged)
