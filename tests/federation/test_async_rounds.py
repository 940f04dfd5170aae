import math

import pytest

from fedcore.core.errors import InputError
from fedcore.federation.presence import Presence
from fedcore.protocol.federation import Pending
from fedcore.site.worker import ComputeSlot
from tests.harness import RUN, asynchronous, eventually, federation
from tests.toys import Scale, computed, finished, held_up


def by_staleness(reply, staleness):
    return 1 / math.sqrt(1 + staleness)


async def flush(bed, pending, size=1, cap=5, **task):
    """Flushes once, with a new coordinator. Version v asks for (v + 1) times each site's own number."""
    fed = bed.coordinator().within(str(pending.version))
    flushed = await fed.flush("f", Scale(by=pending.version + 1, **task), pending, by_staleness, size, cap)
    return flushed.total.values[0], await fed.participation("f"), flushed.pending


def has_replied(presence: Presence, site, version):
    return lambda: presence.progress(site, RUN, f"{version}.f.sent") == 1


@asynchronous
async def test_a_slow_sites_update_counts_later_with_its_staleness_weight(each_server, tmp_path):
    async with federation(each_server, tmp_path, ["a", "b"], started=["a"]) as bed:
        await bed.start("b", slot=ComputeSlot())
        held_up.add("b")
        pending = Pending()
        for version in range(3):
            total, attendance, pending = await flush(bed, before := pending)
            assert (total, attendance.staleness, attendance.missing) == (version + 1, {"a": 0}, {})
        assert (await flush(bed, before))[0] == 3  # a replay

        held_up.clear()
        await eventually(has_replied(bed.presence, "b", 0))
        total, attendance, pending = await flush(bed, pending, size=2)
        assert (total, attendance.staleness) == (pytest.approx(4 + 10 / math.sqrt(4)), {"a": 0, "b": 3})
        assert (computed, pending.waves) == ({"a": 4, "b": 1}, [])
        assert [await bed.messages_in(stream) for stream in ("TASKS", "BROADCAST", "UP_a", "UP_b")] == [0] * 4


@asynchronous
async def test_a_task_past_the_staleness_cap_is_withdrawn_and_its_site_starts_afresh(nats_server, tmp_path):
    async with federation(nats_server, tmp_path, ["a", "b"], started=["a"]) as bed:
        await bed.start("b", slot=ComputeSlot())
        held_up.add("b")
        _, first, pending = await flush(bed, Pending(), cap=1)
        await eventually(lambda: computed["b"])
        _, second, pending = await flush(bed, pending, cap=1)
        assert (first.missing, pending.waves) == ({}, [])
        assert "more than 1 versions stale" in second.missing["b"]
        await eventually(lambda: bed.presence.idle_for("b") > 0)
        held_up.clear()
        assert (await flush(bed, pending, size=2))[0] == 33
        assert finished["b"] == 1


@asynchronous
async def test_a_reply_that_does_not_fit_into_a_flush_waits_for_the_next_and_goes_first(nats_server, tmp_path):
    async with federation(nats_server, tmp_path, ["a", "b"], started=["a"]) as bed:
        _, _, pending = await flush(bed, Pending())
        await bed.start("b")
        await eventually(has_replied(bed.presence, "b", 0))
        total, attendance, pending = await flush(bed, pending)
        assert (total, attendance.counted) == (pytest.approx(10 / math.sqrt(2)), ["b"])
        assert [(wave.version, wave.sites) for wave in pending.waves] == [(1, ["a"])]
        await bed.coordinator().withdraw(pending)
        assert [await bed.messages_in(stream) for stream in ("TASKS", "BROADCAST")] == [0, 0]


@asynchronous
async def test_a_bad_reply_takes_no_place_in_the_buffer(nats_server, tmp_path):
    async with federation(nats_server, tmp_path, ["a", "b"], started=["a"]) as bed:
        await bed.start("b", slot=ComputeSlot())
        held_up.add("b")
        fed = bed.coordinator()
        async with bed.meanwhile(fed.flush("f", Scale(faults={"a": "nan"}), Pending(), by_staleness, 1, 5)) as flushing:
            await eventually(lambda: "a" in bed.run.faults)
            held_up.clear()
            assert (await flushing).total.values[0] == 10
        assert "NaN" in (await fed.participation("f")).rejected["a"]


@asynchronous
async def test_a_flush_is_refused_where_secure_aggregation_hides_single_replies(nats_server, tmp_path):
    async with federation(nats_server, tmp_path, ["a", "b"]) as bed:
        fed = bed.coordinator(privacy={"secureAggregation": True})
        with pytest.raises(InputError, match="needs each site's reply"):
            await fed.flush("f", Scale(), Pending(), by_staleness, 1, 5, keeps_replies=True)
        assert not computed
