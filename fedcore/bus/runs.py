"""How a run is asked for, and how it reports back. Asking again for a run that failed takes it up where it stopped."""

from fedcore.bus import subjects
from fedcore.bus.codec import pack, unpack
from fedcore.bus.link import Link, Stored, patiently
from fedcore.bus.messages import RunStatus


class Runs:
    def __init__(self, link: Link) -> None:
        self._link = link

    async def submit(self, run: str, request: bytes) -> int:
        sequence = await self._link.put(subjects.run_request(run), request)
        assert sequence is not None
        return sequence

    async def unfinished(self) -> dict[str, Stored]:
        """The latest request of each run that has not been answered with an end."""
        requests = {}
        for run in await self._every_run():
            request, status = await self._link.last(subjects.RUNS, subjects.run_request(run)), await self.status(run)
            if request and not (status and status.request == request.sequence and status.state != "Running"):
                requests[run] = request
        return requests

    async def status(self, run: str) -> RunStatus | None:
        stored = await self._link.last(subjects.RUNS, subjects.run_status(run))
        return unpack(RunStatus, stored.content) if stored else None

    async def report(self, run: str, status: RunStatus) -> None:
        await self._link.put(subjects.run_status(run), pack(status))

    @patiently
    async def _every_run(self) -> list[str]:
        info = await self._link.jetstream.stream_info(subjects.RUNS, subjects_filter=subjects.EVERY_REQUEST)
        return [subject.split(".")[2] for subject in info.state.subjects or {}]
