import asyncio

import psutil
import pytest

from fedcore.bus import subjects
from tests.harness import RUN, asynchronous, federation


@asynchronous
async def test_a_site_reaches_only_its_own_subjects(each_server, tmp_path):
    async with federation(each_server, tmp_path, ["a", "b"], started=[]) as bed:
        await bed.hub.js.put(f"{subjects.kept(RUN)}.secret", b"results")
        await bed.hub.js.put(subjects.task("b", RUN, "s"), b"task")
        client = (await bed.link_of("a")).connection.client
        forbidden = [
            subjects.reply("b", RUN, "s"),
            subjects.journal(RUN, "s"),
            f"{subjects.broadcast(RUN)}.x",
            f"$JS.API.DIRECT.GET.KEPT.{subjects.kept(RUN)}.secret",
            "$JS.API.CONSUMER.MSG.NEXT.TASKS.b",
            "$JS.API.STREAM.PURGE.KEPT",
            f"$JS.API.DIRECT.GET.UP_b.{subjects.reply('b', RUN, 's')}",
            "$JS.API.STREAM.MSG.GET.UP_b",
            "$JS.API.STREAM.MSG.GET.TASKS",
            subjects.member("c"),
        ]
        answers = await asyncio.gather(*(client.request(s, b"", timeout=1) for s in forbidden), return_exceptions=True)
        assert all(isinstance(answer, TimeoutError) for answer in answers)
        assert b'"UP_a"' in (await client.request(subjects.reply("a", RUN, "s"), b"mine")).data
        assert [await bed.messages_in(s) for s in ("UP_b", "JOURNAL", "BROADCAST", "KEPT")] == [0, 0, 0, 1]


@asynchronous
async def test_a_site_overhears_nothing_of_another(each_server, tmp_path):
    async with federation(each_server, tmp_path, ["a", "b"], started=[]) as bed:
        a, b = [(await bed.link_of(site)).connection.client for site in "ab"]
        ears = [await a.subscribe(subject) for subject in (">", "fc.>", f"{subjects.inbox('b')}.>", "_INBOX.>")]
        await a.flush()
        await bed.hub.js.put(subjects.task("b", RUN, "s"), b"task")
        own = await b.subscribe(b.new_inbox())
        await b.publish("$JS.API.CONSUMER.MSG.NEXT.TASKS.b", b"1", reply=own.subject)
        assert (await own.next_msg(10)).data == b"task"
        await b.request(subjects.reply("b", RUN, "s"), b"result")
        await a.flush()
        assert [ear.pending_msgs for ear in ears] == [0] * 4


@pytest.mark.parametrize(
    "target",
    [subjects.reply("b", RUN, "s"), subjects.journal(RUN, "s"), subjects.member("c"), "$JS.API.STREAM.PURGE.KEPT"],
)
@asynchronous
async def test_a_reply_subject_cannot_make_the_server_write_for_a_site(each_server, tmp_path, target):
    async with federation(each_server, tmp_path, ["a", "b"], started=[]) as bed:
        client = (await bed.link_of("a")).connection.client
        await bed.hub.js.put(f"{subjects.kept(RUN)}.secret", b"results")
        await client.publish(subjects.reply("a", RUN, "one"), b"", reply=target)
        await client.publish("$JS.API.DIRECT.GET.NOTICES.fc.notice.none", b"", reply=target)  # an empty answer
        await client.request(subjects.reply("a", RUN, "two"), b"")
        await asyncio.sleep(0.2)
        assert [await bed.messages_in(s) for s in ("UP_a", "UP_b", "JOURNAL", "SITES", "KEPT")] == [2, 0, 0, 0, 1]


@asynchronous
async def test_the_broker_listens_on_loopback_alone_and_hides_its_passwords(nats_server, tmp_path):
    async with federation(nats_server, tmp_path, ["a"]) as bed:
        sockets = psutil.Process(bed.processes.running["nats-server"].pid).net_connections()
        assert [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN] == ["127.0.0.1"]
        assert (tmp_path / "work/nats.conf").stat().st_mode & 0o077 == 0
