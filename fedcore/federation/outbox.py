"""A site's latest reply in a run, on its disk, so that a task that comes again is not computed twice."""

import io
from pathlib import Path
from typing import NamedTuple

from fedcore.bus.codec import Buffer, Encoded, pack, unpack
from fedcore.bus.messages import Setbacks
from fedcore.files import read_checked, write_checked

HEAD = 4  # bytes that give the length of a file's index: all but the buffers, and the size of each buffer that follows


class Answer(NamedTuple):
    reply: Encoded
    setbacks: Setbacks | None = None


class Outbox:
    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder / "outbox"

    def has_one_after(self, order: int) -> bool:
        return any(int(kept.name.partition("-")[0]) > order for kept in self._files())

    def find(self, order: int, asked: str) -> Answer | None:
        """None also if it is damaged."""
        if (content := read_checked(self._folder / f"{order}-{asked}")) is None:
            return None
        stream = io.BytesIO(content)
        index = stream.read(int.from_bytes(stream.read(HEAD)))
        body, sizes, setbacks = unpack(tuple[bytes, dict[str, int], Setbacks | None], index)
        buffers: dict[str, Buffer] = {digest: stream.read(size) for digest, size in sizes.items()}
        return Answer(Encoded(body, buffers), setbacks)

    def replace(self, order: int, asked: str, answer: Answer, durable: bool = False) -> None:
        """A reply needs to be `durable` only if computing it again would give another, as one with noise would."""
        reply, kept = answer.reply, self._folder / f"{order}-{asked}"
        index = pack([reply.body, {digest: len(content) for digest, content in reply.buffers.items()}, answer.setbacks])
        write_checked(kept, len(index).to_bytes(HEAD), index, *reply.buffers.values(), durable=durable)
        for other in set(self._files()) - {kept}:
            other.unlink()

    def _files(self) -> list[Path]:
        return list(self._folder.glob("[0-9]*-*"))
