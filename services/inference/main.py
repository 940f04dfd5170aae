"""One replica of a site's GPU pool: it segments and embeds the worker's images. It may be killed at any moment."""

import asyncio
import socket
import time
import uuid

import structlog

from fedcore.analyses.concepts.segmentation.jobs import TICK, work_on
from fedcore.core import prometheus
from fedcore.core.aio import alongside
from fedcore.core.errors import FedcoreError, InputError
from fedcore.data.cache import Cache
from fedcore.models.gpus import find_gpus
from fedcore.protocol.gpu_queue import SILENT_FOR, GpuQueue, Shard
from fedcore.site.config import InferenceSettings

from ..program import Health, run_program

STUCK_AFTER = 1800.0  # seconds on one image, the models' download included

log = structlog.get_logger()


class Replica:
    def __init__(self, settings: InferenceSettings) -> None:
        self._queue, self._cache = GpuQueue(settings.cache), Cache(settings.cache)
        self._name, self._progressed_at = f"{socket.gethostname()}-{uuid.uuid4().hex[:8]}", time.monotonic()

    async def serve(self) -> None:
        self._queue.beat(self._name)
        log.info("joined the pool", replica=self._name, on=find_gpus().in_words())
        try:
            async with alongside(self._beat()):
                while True:
                    self._note_progress()
                    if shard := await asyncio.to_thread(self._queue.claim, self._name):
                        await asyncio.to_thread(self._process, shard)
                    else:
                        await asyncio.sleep(TICK)
        finally:
            self._queue.leave(self._name)  # so that its shard is free at once

    def unready_reason(self) -> str | None:
        return "It is stuck on an image. Restart it." if time.monotonic() - self._progressed_at > STUCK_AFTER else None

    def _note_progress(self) -> None:
        self._progressed_at = time.monotonic()

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(SILENT_FOR / 10)
            if not self.unready_reason():
                self._queue.beat(self._name)

    def _process(self, shard: Shard) -> None:
        """Processes a shard. One that fails is left to the worker, which can tell the hub why."""
        began, outcome = time.monotonic(), "done"
        log.info("claimed a shard", shard=shard.number)
        try:
            work_on(shard, self._cache, self._note_progress)
        except Exception as error:
            outcome = "failed"
            log.error("left a shard to the worker", reason=str(error), exc_info=not isinstance(error, FedcoreError))
        shard.settle()
        log.info("settled a shard", shard=shard.number, seconds=round(seconds := time.monotonic() - began, 3))
        prometheus.SHARD_SECONDS.labels(outcome).observe(seconds)


async def serve(settings: InferenceSettings, health: Health) -> None:
    health.unready_reason = (replica := Replica(settings)).unready_reason
    try:
        await replica.serve()
    except OSError as error:
        raise InputError(f"Cannot write to {settings.cache} ({error.strerror}). Give the worker's cache.") from None


def main() -> None:
    run_program(__doc__, InferenceSettings.read, serve)


if __name__ == "__main__":
    main()
