"""A site's latest reply in a run, on its disk, so that a task that comes again is not computed twice."""

from pathlib import Path

from fedcore.bus.codec import Buffer, Encoded, MalformedError, digest_of, pack, unpack
from fedcore.files import replacing

HEAD = 4  # bytes that give the length of a file's index: its body, and the size of each buffer that follows


class Outbox:
    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder / "outbox"

    def has_one_after(self, order: int) -> bool:
        return any(int(kept.name.partition("-")[0]) > order for kept in self._files())

    def find(self, order: int, asked: str) -> Encoded | None:
        """None also if a power failure has cut it short."""
        try:
            with (self._folder / f"{order}-{asked}").open("rb") as stream:
                index = stream.read(int.from_bytes(stream.read(HEAD)))
                body, sizes = unpack(tuple[bytes, dict[str, int]], index)
                buffers: dict[str, Buffer] = {digest: stream.read(size) for digest, size in sizes.items()}
        except (OSError, MalformedError):
            return None
        return Encoded(body, buffers) if all(digest_of(one) == name for name, one in buffers.items()) else None

    def replace(self, order: int, asked: str, reply: Encoded) -> None:
        index = pack([reply.body, {digest: len(content) for digest, content in reply.buffers.items()}])
        with replacing(kept := self._folder / f"{order}-{asked}") as draft, draft.open("wb") as stream:
            stream.writelines([len(index).to_bytes(HEAD), index, *reply.buffers.values()])
        for other in set(self._files()) - {kept}:
            other.unlink()

    def _files(self) -> list[Path]:
        return list(self._folder.glob("[0-9]*-*"))
