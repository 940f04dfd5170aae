"""Site b answers wrongly, through its own account. The sum of the other two, 101, must come out whole."""

import asyncio

import msgpack
import numpy as np
import pytest
from structlog.testing import capture_logs

from fedcore.bus import subjects
from fedcore.bus.codec import encode, pack
from fedcore.bus.messages import VERSION_HEADER, Reply, own_version
from fedcore.bus.site_side import SiteSide
from fedcore.hub.cleanup import sweep
from tests.harness import RUN, asynchronous, eventually, federation
from tests.toys import SITES, THIRD, WIDE, Scale, Share

SLOT = subjects.reply("b", RUN, "s")


async def upload(link, value=10.0, width=WIDE, scope="s"):
    return await SiteSide(link, "b").uploads(RUN).put(scope, encode(Share(values=np.full(width, value))))


async def truncated(link):
    ref = await upload(link)
    (digest, size), *_ = ref.sizes.items()
    await link.put(f"{subjects.uploads('b')}.{RUN}.{digest}.0.s", bytes(size // 2))
    return pack(Reply(outcome=ref))


async def oversized(link):
    return pack(Reply(outcome=(await upload(link)).model_copy(update={"sizes": {"0" * 64: 2**50}})))


async def of_another_step(link):
    return pack(Reply(outcome=await upload(link, scope="other")))


async def of_another_format(link):
    return msgpack.packb([2, {}])


async def garbled(link):
    return pack(Reply(outcome=await upload(link)))[:-9]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("nan", "NaN"), ("empty", "examples"), ("shape", "(3,)"), ("huge", "its task allows"), ("crash", "ValueError")],
)
@asynchronous
async def test_a_wrong_value_is_rejected_by_name_and_poisons_nothing(nats_server, tmp_path, fault, reason):
    async with federation(nats_server, tmp_path, list(SITES)) as bed:
        fed = bed.coordinator(quorum=2)
        assert (await fed.sum("s", Scale(faults={"b": fault}))).values[0] == 101
        attendance = await fed.participation("s")
        assert attendance.counted == [THIRD, "a"]
        assert reason in attendance.rejected["b"]


@pytest.mark.parametrize(
    ("forge", "reason"),
    [
        (truncated, "is missing"),
        (oversized, "its task allows"),
        (of_another_step, "another step"),
        (of_another_format, "format 2, not 1"),
        (garbled, "malformed"),
    ],
)
@asynchronous
async def test_a_wrong_message_is_rejected_by_name_and_poisons_nothing(nats_server, tmp_path, forge, reason):
    async with federation(nats_server, tmp_path, list(SITES), started=["a", THIRD]) as bed:
        link, fed = await bed.link_of("b"), bed.coordinator(quorum=2)
        await link.put(SLOT, await forge(link))
        assert (await fed.sum("s", Scale())).values[0] == 101
        assert reason in (await fed.participation("s")).rejected["b"]


@asynchronous
async def test_a_truncated_reply_that_the_round_needs_is_asked_for_again(each_server, tmp_path):
    async with federation(each_server, tmp_path, ["a", "b"]) as bed:
        link = await bed.link_of("b")
        await link.put(SLOT, await truncated(link))
        assert (await bed.coordinator().sum("s", Scale())).values[0] == 11


@asynchronous
async def test_of_two_replies_the_first_stands_even_if_the_second_forces_its_way_in(each_server, tmp_path):
    async with federation(each_server, tmp_path, ["a", "b"], started=["a"]) as bed:
        link = await bed.link_of("b")
        for value in (10.0, 5000.0):
            await link.put(SLOT, pack(Reply(outcome=await upload(link, value))))
        assert (await bed.coordinator().sum("s", Scale())).values[0] == 11
        assert await bed.messages_in("UP_b") == 0


@asynchronous
async def test_a_late_reply_is_rejected_with_its_reason_and_removed(each_server, tmp_path):
    async with federation(each_server, tmp_path, list(SITES), started=["a", THIRD]) as bed:
        await bed.coordinator(quorum=2, deadline="0.1s").sum("s", Scale())
        link = await bed.link_of("b")
        await link.put(SLOT, pack(Reply(outcome=await upload(link))))
        await upload(link, scope="open")
        with capture_logs() as logged:
            await sweep(bed.hub)
        assert [(line["site"], line["reason"]) for line in logged] == [("b", "It came after its step had closed.")]
        assert [subject.rpartition(".")[2] for subject in await bed.hub.js.subjects("UP_b")] == ["open"]
        assert (await bed.coordinator().sum("s", Scale())).values[0] == 101


@pytest.mark.parametrize(("version", "older"), [("0.1.0, protocol 1.1", "site"), ("9.0.0, protocol 30", "hub")])
@asynchronous
async def test_a_site_of_another_protocol_is_told_which_side_to_upgrade(nats_server, tmp_path, version, older):
    async with federation(nats_server, tmp_path, ["a", THIRD], started=["a"]) as bed:
        pending = asyncio.create_task(bed.coordinator().sum("s", Scale()))
        connection = (await bed.link_of(THIRD)).connection
        await connection.send(subjects.site_status(THIRD), msgpack.packb([2, {}]), headers={VERSION_HEADER: version})
        words = (
            f"{THIRD}: The site has fedcore {version}, and the hub has fedcore {own_version()}. Upgrade the {older}."
        )
        await eventually(lambda: words in (bed.run.stage.waiting or ""))
        await bed.start(THIRD)
        assert (await pending).values[0] == 101
