"""The runs on this machine, for `fedcore console`: finished ones from their folders, and others from their brokers."""

import asyncio
import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from fedcore.bus.messages import DesiredState
from fedcore.console.gate import Visitor
from fedcore.console.history import RunHistory
from fedcore.console.runs import NO_SUCH_RUN, HubRuns, Outcome, RunCard
from fedcore.console.server import NotAllowedError, NotFoundError
from fedcore.core.errors import FedcoreError
from fedcore.core.files import is_held
from fedcore.hub.config import access_to
from fedcore.local.workspace import Workspace
from fedcore.runs import layout
from fedcore.runs.events import events_of
from fedcore.runs.folder import read_experiment, read_summary
from fedcore.runs.report import Pictures

DEPTHS = ("", "*/", "*/*/")  # at which runs are sought below a folder. A sweep's runs lie two levels down.
STOPPED = "The command that began it resumes it."


class CachedRun(NamedTuple):
    stamp: int  # the modification time of the summary that it was read from
    card: RunCard
    history: RunHistory


class FolderRuns:
    """The runs in some folders. Every visitor may read and steer all of them."""

    def __init__(self, roots: list[Path]) -> None:
        self._roots = roots
        self._folders: dict[str, Path] = {}  # by key
        self._cached: dict[str, CachedRun] = {}
        self._hubs: dict[str, HubRuns] = {}  # of the runs under way

    async def cards(self, visitor: Visitor) -> list[RunCard]:
        self._folders = await asyncio.to_thread(self._find)
        return [await self._card(key) for key in self._folders]

    async def card(self, visitor: Visitor, key: str) -> RunCard:
        if key not in self._folders:
            self._folders = await asyncio.to_thread(self._find)
        if key not in self._folders or not self._folders[key].is_dir():
            raise NotFoundError(NO_SUCH_RUN)
        return await self._card(key)

    async def history(self, card: RunCard) -> RunHistory:
        try:
            if live := await self._live(card.key):
                return await live[0].history(live[1])
        except FedcoreError:  # it has just ended
            pass
        return self._cached[card.key].history if card.key in self._cached else RunHistory()

    async def outcome(self, card: RunCard) -> Outcome:
        summary = await asyncio.to_thread(read_summary, folder := self._folders[card.key], so_far=True)
        return Outcome(summary, Pictures(folder, summary, embed=True))

    async def steer(self, card: RunCard, desired: DesiredState) -> None:
        if not (live := await self._live(card.key)):
            raise NotAllowedError(f"{card.name} is not under way.")
        await live[0].steer(live[1], desired)

    def _find(self) -> dict[str, Path]:
        patterns = (f"{depth}{file}" for depth in DEPTHS for file in (layout.IDENTITY, layout.SUMMARY))
        folders = {file.parent for pattern in patterns for root in self._roots for file in root.glob(pattern)}
        runs = sorted(one for one in folders if not (one.name == layout.PRIVATE and one.parent in folders))
        return {hashlib.sha256(os.fsencode(folder)).hexdigest()[:12]: folder for folder in runs}

    async def _card(self, key: str) -> RunCard:
        folder = self._folders[key]
        name, is_finished = str(folder) if folder.name else folder.resolve().name, Workspace(folder).is_finished
        try:
            if live := await self._live(key):
                return live[1]._replace(key=key, name=name, has_report=False)
            if not (is_finished or (folder / layout.SUMMARY_SO_FAR).exists()):
                is_starting = is_held(folder)
                return RunCard(
                    key, name, "Pending" if is_starting else "Stopped", {}, message=None if is_starting else STOPPED
                )
            stamp = (folder / (layout.SUMMARY if is_finished else layout.SUMMARY_SO_FAR)).stat().st_mtime_ns
            if key not in self._cached or self._cached[key].stamp != stamp:
                self._cached[key] = CachedRun(stamp, *await asyncio.to_thread(_from_folder, key, name, folder))
        except (FedcoreError, OSError) as error:
            return RunCard(key, name, "Unreadable", {}, message=str(error))
        card = self._cached[key].card
        return card if is_finished else card._replace(state="Running" if is_held(folder) else "Stopped")

    async def _live(self, key: str) -> tuple[HubRuns, RunCard] | None:
        """The run's own hub, and the run there. None unless its broker answers."""
        workspace, known = Workspace(self._folders[key]), self._hubs.get(key)
        try:
            if not workspace.is_finished and workspace.work.exists() and is_held(workspace.folder):
                access = access_to(str(workspace.work))
                if not (known and known.link.login == access.login):  # each start has new passwords
                    self._hubs[key] = HubRuns(access)
                return self._hubs[key], await self._hubs[key].card(Visitor(), workspace.run_id or "")
        except FedcoreError:
            pass
        if hub := self._hubs.pop(key, None):
            await hub.link.close()
        return None


def _from_folder(key: str, name: str, folder: Path) -> tuple[RunCard, RunHistory]:
    summary, spec = read_summary(folder, so_far=True), read_experiment(folder).as_written()["spec"]
    return RunCard(key, name, "Succeeded", spec, has_report=True), RunHistory(events_of(summary))
