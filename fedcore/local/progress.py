"""Shows a run's stage and the time left on stderr: one live line on a terminal, and plain lines in a log."""

import sys
import time
from collections.abc import Callable
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from fedcore.core.errors import duration
from fedcore.core.text import plain

LOG_EVERY = 15.0  # seconds


class ProgressLine:
    def __init__(self, clock: Callable[[], float] = time.monotonic, is_quiet: bool = False) -> None:
        self._console, self._clock = Console(stderr=True, highlight=False, force_jupyter=False, quiet=is_quiet), clock
        self._live = Live(console=self._console, transient=True, refresh_per_second=5) if sys.stderr.isatty() else None
        self._spinner = Spinner("dots")
        self._stage, self._began, self._logged = "", 0.0, 0.0
        self._has_note, self._news = False, ""
        self._first_move: tuple[float, float] | None = None  # when, and how far

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def say(self, message: str) -> None:
        self._console.print(Text(plain(message)), soft_wrap=True)

    def tell(self, news: str | None) -> bool:
        """Prints a run's latest result unless it has just been printed, and returns whether it did."""
        if not news or news == self._news:
            return False
        self._news = news
        self.say(news)
        return True

    def show(self, stage: str, progress: float, note: str | None = None, news: str | None = None) -> None:
        """Shows how far a stage has come, from 0 to 1. `note` says what it waits for, and `news` is as in `tell`."""
        now = self._clock()
        if self.tell(news):
            self._logged = now
        if stage != self._stage:
            if self._live and self._stage and now - self._began >= 2:
                self.say(f"{self._stage}: {duration(now - self._began)}")
            self._stage, self._began, self._logged, self._first_move = stage, now, now, None
            if not self._live:
                self.say(stage)
        detail = self._estimate(progress, now) + (f". {note}" if note else "")
        if self._live:
            row = Table.grid(padding=(0, 1))
            row.add_row(self._spinner, Text(plain(stage)), ProgressBar(1, progress, width=24), Text(plain(detail)))
            self._live.update(row)
        elif now - self._logged >= LOG_EVERY or (note and not self._has_note):
            self._logged = now
            self.say(f"{stage}: {detail}")
        self._has_note = note is not None

    def progress_of(self, stage: str) -> Callable[[int, int], None]:
        """Returns a callback that takes (done, total), and shows them as this stage's progress."""
        return lambda done, total: self.show(stage, done / max(total, 1))

    def _estimate(self, progress: float, now: float) -> str:
        """The percentage and the time left. The rate is timed from the first progress, to leave out any loading."""
        if self._first_move is None and progress > 0:
            self._first_move = now, progress
        since, start = self._first_move or (now, progress)
        if progress <= start or now - since < 2:
            return f"{progress:.0%}"
        return f"{progress:.0%}, about {duration((1 - progress) * (now - since) / (progress - start))} left"
