"""Atomic and durable writes, checksummed files, folder locks, and the cache's location.

A crash or a power cut leaves either the old file or the new one. A write is durable unless its caller says otherwise:
when it returns, the content and every name that leads to it are on the disk. Only a file that its reader can check and
rebuild should be written with `durable=False`. A digest lies inside the file that it covers, so that one atomic write
changes both.
"""

import fcntl
import hashlib
import json
import os
import struct
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fedcore.core.errors import DamagedFileError, InputError

CHECKED = b"fedcore checked file, format 1\n"  # then the SHA-256 of the rest
FS_IOC_GETFLAGS, FS_IOC_SETFLAGS, FS_SYNC_FL = 0x80086601, 0x40086602, 0x8  # from linux/fs.h
DIGEST = "sha256"


def cache_folder() -> Path:
    if chosen := os.environ.get("FEDCORE_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedcore"


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yields a temporary path to write, which replaces `path` atomically if the block succeeds."""
    make_folder(path.parent)
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        yield draft
        if durable:
            sync(draft)
        draft.replace(path)
        if durable:
            sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes | str, durable: bool = True) -> None:
    with replacing(path, durable) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def write_private(path: Path, content: bytes | str) -> None:
    """Writes a file that only its owner can read."""
    with replacing(path) as draft:
        draft.touch(mode=0o600)
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def write_checked(path: Path, content: bytes, durable: bool = True) -> None:
    """Writes a file that only its owner can read, with a digest by which `read_checked` notices any damage."""
    with replacing(path, durable) as draft:
        draft.touch(mode=0o600)
        with draft.open("wb") as stream:
            stream.writelines([CHECKED, hashlib.sha256(content).digest(), content])


def read_checked(path: Path) -> bytes | None:
    """Returns what `write_checked` wrote, or None if the file is absent or damaged."""
    try:
        with path.open("rb") as stream:
            header, content = stream.read(len(CHECKED) + 32), stream.read()
    except FileNotFoundError:
        return None
    return content if header == CHECKED + hashlib.sha256(content).digest() else None


def make_folder(path: Path, mode: int = 0o777) -> None:
    """Makes a folder and its missing parents, durably. `mode` applies to the folder itself, if it is new."""
    if not path.is_dir():
        if not path.parent.exists():
            make_folder(path.parent)
        path.mkdir(mode, exist_ok=True)
        sync(path.parent)


def sync(path: Path) -> None:
    """Returns once a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_synchronous(folder: Path) -> None:
    """Has Linux sync every write below a folder, to later files too, as `chattr -R +S` does."""
    make_folder(folder)
    for path in [folder, *folder.rglob("*")]:
        with suppress(FileNotFoundError):  # its writer may be running
            descriptor = os.open(path, os.O_RDONLY)
            try:
                flags, _ = struct.unpack("ii", fcntl.ioctl(descriptor, FS_IOC_GETFLAGS, bytes(8)))
                fcntl.ioctl(descriptor, FS_IOC_SETFLAGS, struct.pack("ii", flags | FS_SYNC_FL, 0))
            finally:
                os.close(descriptor)


def file_digest(path: Path) -> str:
    """Returns a file's SHA-256, in hexadecimal."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def json_digest(content: object) -> str:
    """Returns the SHA-256 of a JSON value. It does not depend on the indentation or on the order of keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def json_with_digest(content: dict[str, Any]) -> str:
    """Returns `content` as JSON text, with its own digest as one more field."""
    plain = {key: value for key, value in json.loads(json.dumps(content)).items() if key != DIGEST}
    text = json.dumps(plain | {DIGEST: json_digest(plain)}, indent=1, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()  # a lone surrogate becomes JSON's escape for it


def read_checked_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object and checks its digest. Files of fedcore 0.1.0 have none."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise DamagedFileError(path, "it is not a JSON object")
    if DIGEST in content and content[DIGEST] != json_digest({k: v for k, v in content.items() if k != DIGEST}):
        raise DamagedFileError(path)
    return content


@contextmanager
def held(folder: Path) -> Iterator[int]:
    """Locks a folder and yields the lock's descriptor. The short wait lets a killed command's processes exit."""
    try:
        make_folder(folder)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"Cannot make {folder}: {error.strerror}. Give another folder.") from None
    try:
        deadline = time.monotonic() + 3
        while not _lock(descriptor):
            if time.monotonic() > deadline:
                raise InputError(f"Another fedcore is running in {folder}. Wait for it, or stop it.")
            time.sleep(0.05)
        yield descriptor
    finally:
        os.close(descriptor)


def is_held(folder: Path) -> bool:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        return not _lock(descriptor)
    finally:
        os.close(descriptor)


def _lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
