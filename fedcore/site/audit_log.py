"""A site's audit log of the replies, failures and releases that it sends. Each line is written before they leave."""

import json
import os
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Annotated, Generic, Literal, NamedTuple, TypeVar

from pydantic import BaseModel

from fedcore.core.errors import DataError
from fedcore.core.files import json_digest, make_folder, sync
from fedcore.core.values import IfSet, Json
from fedcore.protocol.tasks import Cost
from fedcore.spec.privacy import Level
from fedcore.spec.sections import Section

Line = TypeVar("Line", bound=BaseModel)
TORN = b" <cut short>\n"  # ends a line that a crash left unfinished. What it describes never happened.
CHECKSUM = "checksum"  # the lines of fedcore 0.1.0 have none
FILE = "audit.jsonl"


class AppendOnlyLog(Generic[Line]):
    """A file of JSON lines, each with its own checksum. A line is synced to disk before `append` returns."""

    def __init__(self, kind: type[Line], path: Path) -> None:
        self._kind, self._path = kind, path

    def append(self, line: Line) -> None:
        fields = line.model_dump(mode="json", by_alias=True, exclude_none=True)
        text = json.dumps(fields | {CHECKSUM: _checksum(fields)}, ensure_ascii=False, separators=(",", ":"))
        make_folder(self._path.parent, 0o700)
        with self._path.open("a+b") as file:
            file.seek(max(0, file.tell() - 1))
            last = file.read(1)
            file.write(TORN * (last not in (b"", b"\n")) + text.encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        if not last:  # the file is new, and its name must last too
            sync(self._path.parent)

    def __iter__(self) -> Iterator[Line]:
        return self.lines(skip_damaged=False)

    def lines(self, skip_damaged: bool) -> Iterator[Line]:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            for number, text in enumerate(file, 1):
                is_torn = text.endswith(TORN) or not text.endswith(b"\n")
                if text.isspace() or (is_torn and b"\0" not in text):  # zeros may have overwritten whole lines
                    continue
                try:
                    yield self._parsed(text)
                except (ValueError, TypeError, AttributeError):
                    if skip_damaged:
                        continue
                    why = "is damaged, or from a newer fedcore. Restore the file, or upgrade fedcore."
                    raise DataError(f"{self._path}, line {number}, {why}") from None

    def _parsed(self, text: bytes) -> Line:
        fields = json.loads(text)
        if fields.pop(CHECKSUM, None) not in (None, _checksum(fields)):
            raise ValueError("its checksum is wrong")
        return self._kind.model_validate_json(json.dumps(fields))


class Release(Section):
    """One line of the audit log."""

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
    cost: Annotated[Cost | None, IfSet] = None  # what the budget was charged. The lines of fedcore 0.1.0 have none.

    @property
    def protection(self) -> str:
        return ", ".join(["masked"] * self.masked + [f"{self.noise} noise"] * bool(self.noise))


class Total(NamedTuple):
    """The audit log's lines of one experiment, kind and protection, added up."""

    experiment: str
    kind: str
    protection: str
    replies: int
    bytes: int
    last: datetime


def totals_of(releases: Iterable[Release]) -> list[Total]:
    groups: dict[tuple[str, str, str], list[Release]] = {}
    for one in releases:
        groups.setdefault((one.experiment or one.run, one.kind, one.protection), []).append(one)
    return [Total(*key, len(own), sum(one.bytes for one in own), own[-1].time) for key, own in groups.items()]


def audit_log(records: Path) -> AppendOnlyLog[Release]:
    return AppendOnlyLog(Release, records / FILE)


def _checksum(fields: Json) -> str:
    return json_digest(fields)[:12]
