"""A run's history, built from its events: its curves, who took part in each round, its findings and drift checks."""

import re
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from fedcore.bus.events import DriftChecked, Event, Found, RoundClosed

Curve = dict[int, float]  # by round


class Part(IntEnum):
    """Whether a site was asked in a round, and whether its reply counted."""

    NOT_ASKED = 0
    COUNTED = 1
    MISSING = 2
    REJECTED = 3


class SiteParticipation(NamedTuple):
    """One site's row of the timeline."""

    site: str
    parts: bytes  # a `Part` for each round
    reason: str | None  # why it did not count, the last time that it did not

    @property
    def counted(self) -> int:
        return self.parts.count(Part.COUNTED)

    @property
    def lapses(self) -> int:
        return self.parts.count(Part.MISSING) + self.parts.count(Part.REJECTED)

    def spans(self, part: Part, each_apart: bool) -> list[tuple[int, int]]:
        """Where each stretch of rounds with this part begins, from 0, and how long it is."""
        pattern = bytes([part]) + (b"" if each_apart else b"+")
        return [(found.start(), len(found[0])) for found in re.finditer(pattern, self.parts)]


class RunHistory:
    """A run's events so far. Participation takes a byte for each site and round, so a long run stays small."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.rounds, self.task = 0, "multiclass"
        self.curves: dict[str, Curve] = {}  # by tag
        self.site_curves: dict[str, dict[str, Curve]] = {}  # by tag and site
        self.turnout: dict[int, tuple[int, int]] = {}  # by round: how many sites counted, and how many were asked
        self.found = Found(findings=[], test={})
        self.checks: list[DriftChecked] = []
        self._parts: dict[str, bytearray] = {}
        self._reasons: dict[str, str] = {}
        for event in events:
            self.add(event)

    def add(self, event: Event) -> None:
        match event:
            case RoundClosed():
                self._add_round(event)
            case Found():
                self.found = event
            case DriftChecked():
                self.checks.append(event)

    def participation(self) -> list[SiteParticipation]:
        """Each site's row. Those that failed to count most often come first."""
        sites = (SiteParticipation(site, bytes(parts), self._reasons.get(site)) for site, parts in self._parts.items())
        return sorted(sites, key=lambda one: (-one.lapses, one.site))

    def _add_round(self, closed: RoundClosed) -> None:
        number, lapses = closed.round, closed.missing | closed.rejected
        self.rounds, self.task = max(self.rounds, number), closed.task
        self.turnout[number] = len(closed.counted), len(closed.counted) + len(lapses)
        for tag, value in closed.scalars.items():
            self.curves.setdefault(tag, {})[number] = value
        for site, scalars in closed.by_site.items():
            for tag, value in scalars.items():
                self.site_curves.setdefault(tag, {}).setdefault(site, {})[number] = value
        by_part = {
            Part.COUNTED: closed.counted,
            Part.MISSING: list(closed.missing),
            Part.REJECTED: list(closed.rejected),
        }
        for part, sites in by_part.items():
            for site in sites:
                parts = self._parts.setdefault(site, bytearray())
                parts.extend(bytes(max(0, number - len(parts))))
                parts[number - 1] = part
        self._reasons |= {site: f"Round {number}: {why or 'It did not count.'}" for site, why in lapses.items()}
