"""What a site remembers from one task to a later one.

A task stages a value under its step's key. The site cannot know whether that reply will count, so a later task recalls
it only if the hub names the step. What is no longer named stays for as long as there is room, in case
the hub is restored from a backup and names it again.
"""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import structlog

from fedcore.bus.codec import digest_of, pack, unpack
from fedcore.files import read_checked, write_checked
from fedcore.values import Value

V = TypeVar("V", bound=Value)

log = structlog.get_logger()
_STAGED_NAMES: dict[type[Value], str] = {}


def staged(name: str) -> Callable[[type[V]], type[V]]:
    """Names a kind of value that tasks stage. Sites' folders and the journal hold the name, so it never changes."""

    def register(kind: type[V]) -> type[V]:
        _STAGED_NAMES[kind] = name
        return kind

    return register


def staged_name(kind: type[Value]) -> str:
    return _STAGED_NAMES[kind]


class State:
    def __init__(self, folder: Path, step: str, counted: Sequence[str], history_bytes: int = 0) -> None:
        """Of the `counted` steps, the first is the one to recall, and the others are kept for later.

        Each kind of value may keep `history_bytes` of other steps'.
        """
        self._folder, self._step, self._counted, self._history_bytes = folder, step, counted, history_bytes
        self.lost: set[str] = set()  # the kinds that a task has had to do without. The hub is told.

    def recall(self, kind: type[V]) -> V | None:
        if not self._counted:
            return None
        if (content := read_checked(self._path(kind, self._counted[0]))) is None:
            log.warning(
                "has lost what it staged, and starts afresh", kind=staged_name(kind), staged_in=self._counted[0]
            )
            self.lost.add(staged_name(kind))
            return None
        return unpack(kind, content)

    def stage(self, value: Value) -> None:
        write_checked(path := self._path(type(value), self._step), pack(value))
        named = {path, *(self._path(type(value), step) for step in self._counted)}
        room = min(self._history_bytes, shutil.disk_usage(path).free // 10)
        for other in sorted(set(path.parent.iterdir()) - named, key=lambda file: -file.stat().st_mtime_ns):
            if (room := room - other.stat().st_size) < 0:
                other.unlink()

    def _path(self, kind: type[Value], step: str) -> Path:
        return self._folder / staged_name(kind) / digest_of(step.encode())[:32]
