"""A site's record of everything that it has sent. Each line is written before what it describes leaves."""

from datetime import datetime
from pathlib import Path
from typing import Literal

from fedcore.federation.logbook import Logbook
from fedcore.spec.privacy import Level
from fedcore.spec.sections import Section

FILE = "audit.jsonl"


class Release(Section):
    format: Literal[1] = 1
    time: datetime
    experiment: str  # as the hub names it
    run: str
    step: str
    dataset: str
    kind: str  # of work, or "error"
    task: str
    bytes: int
    digest: str  # SHA-256
    masked: bool = False
    noise: Level | None = None
    message: str | None = None  # of an error


def audit_log(records: Path) -> Logbook[Release]:
    return Logbook(Release, records / FILE)
