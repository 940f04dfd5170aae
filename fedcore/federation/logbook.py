"""A file of JSON lines that only grows. A line is on the disk before `append` returns."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import BaseModel, ValidationError

from fedcore.errors import DataError

Line = TypeVar("Line", bound=BaseModel)
TORN = b" <cut short>\n"  # ends a line that a crash left unfinished. What it was about never happened.


class Logbook(Generic[Line]):
    def __init__(self, kind: type[Line], path: Path) -> None:
        self._kind, self._path = kind, path

    def append(self, line: Line) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a+b") as file:
            file.seek(max(0, file.tell() - 1))
            is_torn = file.read(1) not in (b"", b"\n")
            file.write(TORN * is_torn + line.model_dump_json(by_alias=True, exclude_none=True).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def __iter__(self) -> Iterator[Line]:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            for number, text in enumerate(file, 1):
                if text.endswith(TORN) or not text.endswith(b"\n") or text.isspace():
                    continue
                try:
                    yield self._kind.model_validate_json(text)
                except ValidationError:
                    why = "is damaged, or from a newer fedcore. Restore the file, or upgrade fedcore."
                    raise DataError(f"{self._path}, line {number}, {why}") from None
