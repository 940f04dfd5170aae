"""The job queue between a site's worker and its pool of GPU replicas, kept as files on a volume that they all mount.

A job is a folder of numbered shards. A replica claims one by creating a file exclusively, and the claim holds while the
replica's heartbeat file keeps changing. No clocks are compared. Claims only save work: results go to the cache, and the
worker computes whatever it does not find there.
"""

import hashlib
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from fedcore.bus.subjects import token
from fedcore.core.files import write_whole

FORMAT = 1
SILENT_FOR = 10.0  # seconds, after which a replica is taken for lost
MAX_CLAIMS = 3  # of one shard. After that it is left to the worker, as it may be what kills the replicas.


class Shard(NamedTuple):
    job: Path
    number: int

    def claim(self, attempt: int) -> Path:
        return self.job / f"{self.number}.claim-{attempt}"

    def attempts(self) -> int:
        return next((attempt for attempt in range(MAX_CLAIMS) if not self.claim(attempt).exists()), MAX_CLAIMS)

    def settle(self) -> None:
        """Marks the shard as needing no replica any more."""
        with suppress(FileNotFoundError):  # the job was withdrawn
            (self.job / f"{self.number}.settled").touch()


class GpuQueue:
    def __init__(self, cache: Path) -> None:
        self._jobs, self._heartbeats = (cache / "pool" / f"v{FORMAT}" / name for name in ("jobs", "pulses"))
        self._seen: dict[Path, tuple[str, float]] = {}  # each file's content, and since when

    @contextmanager
    def posted(self, site: str, key: str, shards: int, describe: Callable[[Path], None]) -> Iterator[Path]:
        """Opens a job for the length of the block. A site has one at a time, which a restart finds again by `key`."""
        job = self._jobs / f"{token(site)}.{hashlib.sha256(key.encode()).hexdigest()[:32]}"
        for other in set(self._jobs.glob(f"{token(site)}.*")) - {job}:
            _withdraw(other)
        try:
            describe(job)
            write_whole(job / "shards", str(shards))  # last, as it opens the job
            yield job
        finally:
            _withdraw(job)

    def unsettled(self, job: Path) -> list[Shard]:
        """The shards that are left.

        It lists the markers before it checks that the job is open, so a withdrawal cannot have removed any of them.
        """
        try:
            settled, count = {path.stem for path in job.glob("*.settled")}, int((job / "shards").read_text())
        except (OSError, ValueError):  # not open yet, or withdrawn
            return []
        return [Shard(job, number) for number in range(count) if str(number) not in settled]

    def claim(self, replica: str) -> Shard | None:
        """Claims the first shard that no live replica has claimed, if there is one."""
        for shard in (shard for job in sorted(self._jobs.glob("*.*")) for shard in self.unsettled(job)):
            with suppress(FileExistsError, FileNotFoundError):  # another was quicker, or the job was withdrawn
                if (attempt := shard.attempts()) and not self._is_lost(shard.claim(attempt - 1)):
                    continue
                if attempt == MAX_CLAIMS:
                    shard.settle()
                    continue
                with shard.claim(attempt).open("x") as claim:
                    claim.write(replica)
                return shard
        return None

    def beat(self, replica: str) -> None:
        write_whole(self._heartbeats / replica, uuid.uuid4().hex)

    def leave(self, replica: str) -> None:
        (self._heartbeats / replica).unlink(missing_ok=True)

    def has_replicas(self) -> bool:
        # Not `any`: every file must be looked at, as that is what times a replica's silence.
        return sum(not self._is_gone(heartbeat.name) for heartbeat in self._heartbeats.glob("[!.]*")) > 0

    def _is_lost(self, claim: Path) -> bool:
        return self._is_gone(replica) if (replica := claim.read_text()) else self._is_stale(claim)

    def _is_gone(self, replica: str) -> bool:
        with suppress(FileNotFoundError):
            if not self._is_stale(self._heartbeats / replica):
                return False
            self.leave(replica)
        return True

    def _is_stale(self, file: Path) -> bool:
        """Whether a file has stopped changing. It compares content, as a network volume may cache a file's times."""
        content, now = file.read_text(), time.monotonic()
        if file not in self._seen or self._seen[file][0] != content:
            self._seen[file] = content, now
        return now - self._seen[file][1] > SILENT_FOR


def _withdraw(job: Path) -> None:
    """Closes a job and then deletes it. Otherwise a shard whose markers had gone would look unclaimed."""
    with suppress(OSError):
        (job / "shards").unlink()
    shutil.rmtree(job, ignore_errors=True)
