"""What a site remembers from one task to a later one.

A task stages a value under its step's key. The site cannot know whether that reply will count, so a later task recalls
it only if the hub names the step. What is staged and no longer named is removed.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import structlog

from fedcore.bus.codec import MalformedError, digest_of, pack, unpack
from fedcore.files import write_whole
from fedcore.values import Value

V = TypeVar("V", bound=Value)

log = structlog.get_logger()


class State:
    def __init__(self, folder: Path, step: str, counted: Sequence[str]) -> None:
        """Of the `counted` steps, the first is the one to recall, and the others are kept for later."""
        self._folder, self._step, self._counted = folder, step, counted

    def recall(self, kind: type[V]) -> V | None:
        if not self._counted:
            return None
        try:
            return unpack(kind, self._path(kind, self._counted[0]).read_bytes())
        except (FileNotFoundError, MalformedError):  # a site that has lost its disk must still be able to go on
            log.warning("has lost what it staged, and starts afresh", kind=kind.__name__, staged_in=self._counted[0])
            return None

    def stage(self, value: Value) -> None:
        write_whole(path := self._path(type(value), self._step), pack(value))
        for other in set(path.parent.iterdir()) - {path, *(self._path(type(value), step) for step in self._counted)}:
            other.unlink()

    def _path(self, kind: type[Value], step: str) -> Path:
        return self._folder / kind.__name__ / digest_of(step.encode())[:32]
