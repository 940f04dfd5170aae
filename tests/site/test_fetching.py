import numpy as np

from fedcore.bus.jetstream import JetStream
from fedcore.core.values import Array
from fedcore.protocol.tasks import task
from tests.harness import asynchronous, federation
from tests.toys import Scale


@task
class Carry(Scale):
    weights: Array


@asynchronous
async def test_a_site_fetches_weights_once_although_small_tasks_come_between(nats_server, tmp_path, monkeypatch):
    peek, chunks = JetStream.peek, []

    async def counted(js, stream, subject, is_bulky=False):
        chunks.extend([subject] * (stream == "BROADCAST"))
        return await peek(js, stream, subject, is_bulky)

    monkeypatch.setattr(JetStream, "peek", counted)
    weights = np.arange(100_000.0)  # one chunk
    async with federation(nats_server, tmp_path, ["a"]) as bed:
        fed = bed.coordinator()
        for key, asked in enumerate([Carry(weights=weights), Scale(), Carry(weights=weights, by=2)]):
            await fed.sum(f"s{key}", asked)
        assert len(chunks) == 1
        await fed.sum("other", Carry(weights=-weights))
        assert len(chunks) == 2
