"""The broker's streams and the sites' queues. The hub creates them all, as a site's account may create neither."""

from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from pydantic import Field

from fedcore.bus import subjects
from fedcore.bus.jetstream import NO_CONSUMER, NO_STREAM, STREAM_EXISTS, JetStream
from fedcore.core.errors import FedcoreError
from fedcore.core.values import Json, Value

ACK_WAIT = 6.0  # seconds of silence after which a task is redelivered
MAX_QUEUES = 10**6  # one for each site. Unless a stream says so, nats-server 2.15 refuses its 1,001st.
REVOKED = "Its site is revoked."  # describes an upload stream that has given up its reservation
LATEST_ONLY = {"max_msgs_per_subject": 1}


class Storage(Value):
    """The settings of new streams. Existing streams are left as they are."""

    replicas: int = Field(1, ge=1, le=5)
    upload_cap: int = Field(4 * 2**30, ge=2**20)  # bytes for each site, so that one cannot fill the store


class StoredStep(NamedTuple):
    """What one stream holds for one step."""

    stream: str
    run: str
    scope: str
    subjects: str  # a filter
    site: str | None = None  # whose uploads they are


class Streams:
    def __init__(self, js: JetStream, storage: Storage) -> None:
        self._js, self._storage = js, storage

    async def prepare(self) -> None:
        """Creates the hub's streams, unless they exist."""
        special: dict[str, dict[str, Any]] = {
            subjects.TASKS: {"retention": "workqueue", "max_consumers": MAX_QUEUES},
            subjects.JOURNAL: {"deny_purge": True, "deny_delete": True},
            subjects.REQUESTS: LATEST_ONLY,
            subjects.STATUSES: LATEST_ONLY,
            subjects.NOTICES: LATEST_ONLY,
            subjects.SITES: LATEST_ONLY,
        }
        for name, subject in subjects.HUB_STREAMS.items():
            await self._add(self._js, name, subject, **special.get(name, {}))
        if (await self._info(self._js, subjects.TASKS))["config"]["max_consumers"] < 0:
            with suppress(FedcoreError):  # an old server refuses the update, but has no limit of its own to lift
                await self._update(self._js, subjects.TASKS, max_consumers=MAX_QUEUES)

    async def admit(self, site: str) -> None:
        """Creates a site's upload stream and queue. It raises and does not wait, so that it blocks no other site."""
        js, limits = self._js.with_retry_forever(False), {"max_bytes": self._storage.upload_cap, "discard": "new"}
        await self._add(js, subjects.upload_stream(site), f"{subjects.uploads(site)}.>", **limits)
        queue = {
            "durable_name": subjects.token(site),
            "filter_subject": subjects.every_task(site),
            "deliver_policy": "all",
            "ack_policy": "explicit",
            "ack_wait": int(ACK_WAIT * 1e9),
        }
        consumer = f"{subjects.TASKS}.{subjects.token(site)}"
        request = {"stream_name": subjects.TASKS, "config": queue}
        create = partial(js.api, f"CONSUMER.DURABLE.CREATE.{consumer}", request)
        delivered = (await create())["delivered"]["stream_seq"]
        if delivered and delivered > (await js.api(f"STREAM.INFO.{subjects.TASKS}", {}))["state"]["last_seq"]:
            # The stream has lost its last tasks, and the queue would skip as many new ones.
            await js.api(f"CONSUMER.DELETE.{consumer}", None, absent=NO_CONSUMER)
            await create()

    async def reserve(self, site: str, is_revoked: bool) -> None:
        """Frees a revoked site's share of the store, or reserves it again once the site has been added anew.

        The stream stays, with what the site has released about finished runs.
        """
        js, stream = self._js.with_retry_forever(False), subjects.upload_stream(site)
        if not (info := await self._info(js, stream)):
            return
        config, held = info["config"], max(1, info["state"]["bytes"])  # 0 would mean no limit
        if is_revoked and config["max_bytes"] > held:
            await self._update(js, stream, max_bytes=held, description=REVOKED)
        elif not is_revoked and config.get("description") == REVOKED:
            await self._update(js, stream, max_bytes=max(held, self._storage.upload_cap), description="")

    async def _info(self, js: JetStream, name: str) -> Json:
        return await js.api(f"STREAM.INFO.{name}", {}, absent=None if name in subjects.HUB_STREAMS else NO_STREAM)

    async def _update(self, js: JetStream, name: str, **settings: Any) -> None:
        config = (await self._info(js, name))["config"] | settings
        await js.with_retry_forever(False).api(f"STREAM.UPDATE.{name}", config)

    async def _add(self, js: JetStream, name: str, subject: str, **settings: Any) -> None:
        config = {"name": name, "subjects": [subject], "allow_direct": True, "num_replicas": self._storage.replicas}
        await js.api(f"STREAM.CREATE.{name}", config | settings, absent=STREAM_EXISTS)


async def stored_steps(js: JetStream) -> AsyncIterator[StoredStep]:
    """Yields every step that has tasks or blobs in the store."""
    for stream, state in (await js.streams()).items():
        site = subjects.uploader(stream)
        if state["messages"] and (site or stream in (subjects.TASKS, subjects.BROADCAST, subjects.KEPT)):
            for run, scope, every in sorted(set(filter(None, map(subjects.owner, await js.subjects(stream))))):
                yield StoredStep(stream, run, scope, every, site)
