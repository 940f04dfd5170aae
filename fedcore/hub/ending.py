"""A run's last step. Success and cancellation write the same key, so exactly one of them happens."""

from fedcore.bus.blobs import Parcel
from fedcore.bus.codec import decode, encode
from fedcore.bus.hub import Hub
from fedcore.bus.journal import Committed, Entry
from fedcore.bus.messages import ENDED, Notice
from fedcore.bus.streams import stashes
from fedcore.values import Value

END, RESULTS = "end", "results"  # the scopes that outlast the run


class Ending(Value):
    results: Parcel | None  # None if the run was cancelled


async def end(hub: Hub, run: str, results: Parcel | None) -> Ending:
    entry = Entry(result=await hub.kept(run).put(END, encode(Ending(results=results))))
    return await _announced(hub, run, await hub.journal(run).commit(END, entry))


async def ending_of(hub: Hub, run: str) -> Ending | None:
    committed = await hub.journal(run).read(END)
    return await _announced(hub, run, committed) if committed else None


async def _announced(hub: Hub, run: str, committed: Committed) -> Ending:
    await hub.post(run, Notice(closed_through=ENDED))
    return decode(Ending, await hub.kept(run).get(committed.entry.result))


async def drop_blobs(hub: Hub, run: str, but: tuple[str, ...] = ()) -> bool:
    """Whether there were any."""
    found = [stash async for stash in stashes(hub.link) if stash.run == run and stash.scope not in but]
    for stash in found:
        await hub.link.purge(stash.stream, stash.subjects)
    return bool(found)
