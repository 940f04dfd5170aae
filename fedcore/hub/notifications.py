"""Tells a hub's webhook when a run waits for approval, stalls, finds drift or ends.

A notification never holds a run up. A coordinator that takes a run over may repeat one, and one that dies may lose one.
"""

import asyncio
from typing import Any

from fedcore.analyses.drift.schedule import in_words
from fedcore.bus.events import DriftChecked, Event
from fedcore.bus.messages import Request, RunStatus
from fedcore.core.errors import listing
from fedcore.core.webhook import Notification, notify

_SENDING: set[asyncio.Task[None]] = set()  # the event loop keeps only weak references


class Notifier:
    """The notifications of one run."""

    def __init__(self, address: str | None, request: Request) -> None:
        self._address, self._request = address, request
        self._undecided: set[str] = set()  # the sites whose pending approval it has reported
        self._is_stalled = False

    def observe(self, status: RunStatus, is_stalled: bool) -> None:
        """Reports a new wait for approval, or a new stall. A wait for approval alone does not count as a stall."""
        awaited = status.awaited or []
        undecided = {one.site for one in awaited if one.cause == "approval"}
        if new := sorted(undecided - self._undecided):
            self._send("approval", f"waits for approval at {listing(new)}.", new)
        self._undecided |= undecided
        is_stalled &= not undecided or len(undecided) < len(awaited)
        if is_stalled and not self._is_stalled:
            self._send("stalled", f"has stalled. {status.waiting}", [one.site for one in awaited])
        self._is_stalled = is_stalled

    def published(self, event: Event) -> None:
        if isinstance(event, DriftChecked) and event.drifted:
            self._send("drift", f"has found drift. {in_words(event)}", event.drifted)

    def ended(self, status: RunStatus) -> None:
        if status.state == "Failed" and status.failure:
            self._send("failed", f"has failed. {status.failure.message}")
        elif status.state == "Succeeded":
            self._send("succeeded", "has succeeded.")
        elif status.state == "Cancelled":
            self._send("cancelled", "was cancelled.")

    def _send(self, event: Any, words: str, sites: list[str] | None = None) -> None:
        if self._address:
            name, run = self._request.name, self._request.id
            told = Notification(event=event, name=name, run=run, text=f'The run "{name}" {words}', sites=sites or [])
            _SENDING.add(sending := asyncio.create_task(notify(self._address, told)))
            sending.add_done_callback(_SENDING.discard)
