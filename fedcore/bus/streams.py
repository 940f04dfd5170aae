"""The broker's streams and the sites' queues. The hub makes them all, as a site's account may make neither."""

from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from pydantic import Field

from fedcore.bus import subjects
from fedcore.bus.jetstream import NO_CONSUMER, NO_STREAM, STREAM_EXISTS, JetStream
from fedcore.core.errors import FedcoreError
from fedcore.core.values import Json, Value

ACK_WAIT = 6.0  # seconds of silence after which a task is given out again
MAX_QUEUES = 10**6  # one for each site. Unless a stream says so, nats-server 2.15 refuses its 1,001st.
REVOKED = "Its site is revoked."  # describes an upload stream that has given up its reservation
LATEST_ONLY = {"max_msgs_per_subject": 1}


class Storage(Value):
    """For streams that do not exist yet. Those that do are left as they are."""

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
    def __init__(self, link: JetStream, storage: Storage) -> None:
        self._link, self._storage = link, storage

    async def prepare(self) -> None:
        special: dict[str, dict[str, Any]] = {
            subjects.TASKS: {"retention": "workqueue", "max_consumers": MAX_QUEUES},
            subjects.JOURNAL: {"deny_purge": True, "deny_delete": True},
            subjects.REQUESTS: LATEST_ONLY,
            subjects.STATUSES: LATEST_ONLY,
            subjects.NOTICES: LATEST_ONLY,
            subjects.SITES: LATEST_ONLY,
        }
        for name, subject in subjects.HUB_STREAMS.items():
            await self._add(self._link, name, subject, **special.get(name, {}))
        if (await self._info(self._link, subjects.TASKS))["config"]["max_consumers"] < 0:
            with suppress(FedcoreError):  # by an old server, which has no limit of its own to lift
                await self._update(self._link, subjects.TASKS, max_consumers=MAX_QUEUES)

    async def admit(self, site: str) -> None:
        """Raises if it cannot, so that one site's trouble keeps no other out."""
        link, limits = self._link.with_patience(False), {"max_bytes": self._storage.upload_cap, "discard": "new"}
        await self._add(link, subjects.upload_stream(site), f"{subjects.uploads(site)}.>", **limits)
        queue = {
            "durable_name": subjects.token(site),
            "filter_subject": subjects.every_task(site),
            "deliver_policy": "all",
            "ack_policy": "explicit",
            "ack_wait": int(ACK_WAIT * 1e9),
        }
        consumer = f"{subjects.TASKS}.{subjects.token(site)}"
        create = partial(
            link.api, f"CONSUMER.DURABLE.CREATE.{consumer}", {"stream_name": subjects.TASKS, "config": queue}
        )
        delivered = (await create())["delivered"]["stream_seq"]
        if delivered and delivered > (await link.api(f"STREAM.INFO.{subjects.TASKS}", {}))["state"]["last_seq"]:
            # The stream has lost its last tasks, and the queue would pass over as many new ones.
            await link.api(f"CONSUMER.DELETE.{consumer}", None, absent=NO_CONSUMER)
            await create()

    async def reserve(self, site: str, is_revoked: bool) -> None:
        """Gives up a revoked site's share of the store, and takes it again once the site has been added anew.

        The stream stays, with what the site has released about finished runs.
        """
        link, stream = self._link.with_patience(False), subjects.upload_stream(site)
        if not (info := await self._info(link, stream)):
            return
        config, held = info["config"], max(1, info["state"]["bytes"])  # 0 would mean no limit
        if is_revoked and config["max_bytes"] > held:
            await self._update(link, stream, max_bytes=held, description=REVOKED)
        elif not is_revoked and config.get("description") == REVOKED:
            await self._update(link, stream, max_bytes=max(held, self._storage.upload_cap), description="")

    async def _info(self, link: JetStream, name: str) -> Json:
        return await link.api(f"STREAM.INFO.{name}", {}, absent=None if name in subjects.HUB_STREAMS else NO_STREAM)

    async def _update(self, link: JetStream, name: str, **settings: Any) -> None:
        await link.with_patience(False).api(
            f"STREAM.UPDATE.{name}", (await self._info(link, name))["config"] | settings
        )

    async def _add(self, link: JetStream, name: str, subject: str, **settings: Any) -> None:
        config = {"name": name, "subjects": [subject], "allow_direct": True, "num_replicas": self._storage.replicas}
        await link.api(f"STREAM.CREATE.{name}", config | settings, absent=STREAM_EXISTS)


async def stored_steps(link: JetStream) -> AsyncIterator[StoredStep]:
    """Every task and blob in the store."""
    for stream, state in (await link.streams()).items():
        site = subjects.uploader(stream)
        if state["messages"] and (site or stream in (subjects.TASKS, subjects.BROADCAST, subjects.KEPT)):
            for run, scope, every in sorted(set(filter(None, map(subjects.owner, await link.subjects(stream))))):
                yield StoredStep(stream, run, scope, every, site)
