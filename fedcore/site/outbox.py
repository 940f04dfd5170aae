"""A site's latest reply in a run, kept on disk so that a redelivered task is not computed twice.

The reply's large arrays lie in a file of their own. They are named by their digests, so they need no other checksum.
"""

from pathlib import Path
from typing import NamedTuple

from fedcore.bus.codec import Encoded, digest_of, pack, unpack
from fedcore.bus.messages import Setbacks
from fedcore.core.files import read_checked, replacing, write_checked


class Answer(NamedTuple):
    reply: Encoded
    setbacks: Setbacks | None = None


class Outbox:
    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder / "outbox"

    def has_one_after(self, order: int) -> bool:
        return any(int(kept.name.partition("-")[0]) > order for kept in self._files())

    def find(self, order: int, digest: str) -> Answer | None:
        """The stored reply to the assignment with this order and digest, or None if it is absent or damaged."""
        index, arrays = self._paths(order, digest)
        if (content := read_checked(index)) is None or not arrays.exists():
            return None
        body, sizes, setbacks = unpack(tuple[bytes, dict[str, int], Setbacks | None], content)
        with arrays.open("rb") as stream:
            buffers = {name: stream.read(size) for name, size in sizes.items()}
        is_whole = all(digest_of(buffer) == name for name, buffer in buffers.items())
        return Answer(Encoded(body, buffers), setbacks) if is_whole else None

    def replace(self, order: int, digest: str, answer: Answer, durable: bool = False) -> None:
        """Stores a reply. It needs to be `durable` only if recomputing it would give another, as with noise."""
        reply, (index, arrays) = answer.reply, self._paths(order, digest)
        with replacing(arrays, durable) as draft:
            draft.touch(mode=0o600)
            with draft.open("wb") as stream:
                stream.writelines(reply.buffers.values())
        sizes = {name: len(content) for name, content in reply.buffers.items()}
        write_checked(index, pack([reply.body, sizes, answer.setbacks]), durable=durable)
        for other in set(self._files()) - {index, arrays}:
            other.unlink()

    def _paths(self, order: int, digest: str) -> tuple[Path, Path]:
        return self._folder / f"{order}-{digest}.index", self._folder / f"{order}-{digest}.arrays"

    def _files(self) -> list[Path]:
        return list(self._folder.glob("[0-9]*-*"))
