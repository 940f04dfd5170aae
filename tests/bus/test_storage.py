import asyncio

import numpy as np
import pytest

from fedcore.bus import subjects
from fedcore.bus.blobs import CHUNK, BlobMissingError, BlobRef
from fedcore.bus.codec import MalformedError, decode, encode
from fedcore.bus.journal import Entry
from fedcore.bus.site_side import SiteSide
from fedcore.core.errors import FedcoreError
from fedcore.core.values import Array, Value
from tests.harness import RUN, asynchronous, federation


class Tensor(Value):
    array: Array


def noise(size):
    return Tensor(array=np.frombuffer(np.random.default_rng(size).bytes(size), np.uint8))


def entry(passes):
    return Entry(result=BlobRef(scope="s", body=b"", sizes={}), passes=passes)


@asynchronous
async def test_values_around_the_chunk_size_travel_both_ways(each_server, tmp_path):
    async with federation(each_server, tmp_path, ["a"], started=[]) as bed:
        site = SiteSide(await bed.link_of("a"), "a")
        for size in (0, 5000, CHUNK - 1, CHUNK, CHUNK + 1, 3 * CHUNK):
            down = await site.broadcast(RUN).get(await bed.hub.broadcast(RUN).put("s", encode(noise(size))))
            up = await bed.hub.uploads("a", RUN).get(await site.uploads(RUN).put("s", down))
            assert np.array_equal(decode(Tensor, up).array, noise(size).array)


@asynchronous
async def test_a_550_mb_model_passes_a_broker_with_default_limits(nats_server, tmp_path):
    model = noise(550 * 10**6)
    async with federation(nats_server, tmp_path, ["a"], started=[]) as bed:
        ref = await SiteSide(await bed.link_of("a"), "a").uploads(RUN).put("s", encode(model))
        assert np.array_equal(decode(Tensor, await bed.hub.uploads("a", RUN).get(ref)).array, model.array)
        await bed.hub.uploads("a", RUN).drop("s")
        assert await bed.messages_in("UP_a") == 0


@asynchronous
async def test_a_partial_or_altered_blob_is_never_used(each_server, tmp_path):
    async with federation(each_server, tmp_path, []) as bed:
        ref = await bed.hub.kept(RUN).put("s", encode(noise(3 * CHUNK)))
        middle = f"{subjects.kept(RUN)}.{next(iter(ref.sizes))}.1.s"
        await bed.hub.js.purge(subjects.KEPT, middle)
        with pytest.raises(BlobMissingError):
            await bed.hub.kept(RUN).get(ref)
        await bed.hub.js.put(middle, bytes(CHUNK))
        with pytest.raises(MalformedError, match="does not match its digest"):
            await bed.hub.kept(RUN).get(ref)


@asynchronous
async def test_racing_writers_all_adopt_one_entry(each_server, tmp_path):
    async with federation(each_server, tmp_path, []) as bed:
        journal = bed.hub.journal(RUN)
        first = await asyncio.gather(*(journal.commit("k", entry(n)) for n in range(20)))
        assert all(committed == first[0] for committed in first)
        second = await journal.commit("k", entry(100), after=first[0])
        assert await journal.commit("k", entry(200), after=first[0]) == second
        assert (await journal.read("k")).entry.passes == 100
        assert await bed.messages_in(subjects.JOURNAL) == 2
        with pytest.raises(FedcoreError, match="purge not permitted"):
            await bed.hub.js.purge(subjects.JOURNAL, subjects.journal(RUN, "k"))
