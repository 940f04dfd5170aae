"""Follows a run on this machine: shows its progress, plots its rounds, and saves its model once that is tested."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from fedcore.bus.connection import Login
from fedcore.bus.jetstream import connect
from fedcore.bus.messages import Request
from fedcore.hub.client import HubClient, RunView
from fedcore.hub.partial_results import HasEndedError, results_so_far
from fedcore.local.processes import Processes
from fedcore.local.results import results_of
from fedcore.models.classifier import Upload
from fedcore.pipeline.results import Results
from fedcore.runs.folder import plot_round, write_results_so_far
from fedcore.runs.summary import Local


class Watcher(Protocol):
    def say(self, message: str) -> None: ...

    def show(self, stage: str, progress: float, note: str | None = None, news: str | None = None) -> None: ...


async def follow(
    login: Login,
    request: Request,
    upload: Upload | None,
    processes: Processes,
    watcher: Watcher,
    out: Path,
    local: Local,
) -> Results | RunView:
    """Submits the run and follows it. Returns its results, or its `RunView` if it cannot go on."""
    watcher.show("Starting", 0)
    async with connect(login) as js:
        client, furthest, plotted = HubClient(js), dict[str, float](), None
        tried_in, has_saved_model = None, False
        request = await client.with_upload(request, upload)
        await client.runs.ask(request, after=await client.runs.request(request.name))
        async for view in client.follow(request.name):
            status = view.status
            if status.results or (view.is_answered and status.failure):
                break
            is_due = view.is_answered and not has_saved_model and status.stage != tried_in
            if is_due and await client.hub.journal(request.id).read("tested"):
                tried_in, has_saved_model = status.stage, await _save_tested_model(client, view, out, local)
            if status.progress > furthest.get(status.stage, -1):
                furthest[status.stage] = status.progress
                processes.note_progress()
            if status.plotted and status.plotted != plotted:
                with suppress(OSError):  # a full disk pauses the run, and its end writes every round again
                    plot_round(plotted := status.plotted, out)
            if view.is_answered:
                watcher.show(status.stage, status.progress, view.message, status.news)
        return await results_of(client, view) if status.results else view


async def _save_tested_model(client: HubClient, view: RunView, out: Path, local: Local) -> bool:
    """Writes the model and its metrics once they exist, as the explanations that follow may take hours."""
    request, status = view.requested.request, view.status
    so_far = {"state": "Running", "soFar": {"stage": status.stage, "progress": status.progress, "message": None}}
    with suppress(HasEndedError, OSError):  # a full disk pauses the run, and the next stage tries again
        if results := await results_so_far(client.hub, request):
            await asyncio.to_thread(write_results_so_far, results, so_far, out, local)
            return True
    return False
