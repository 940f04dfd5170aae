"""A site's disk cache of arrays that are expensive to compute, keyed by content hash and settings across runs."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fedcore.core.files import make_folder, replacing

FORMAT = 1


class Cache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / f"v{FORMAT}"

    def array(self, kind: str, key: object, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """The cached array, computed if it is absent. `key` is JSON that holds everything on which it depends."""
        if (stored := _read(path := self._path(kind, key))) is not None:
            return stored
        array = compute()
        # Another worker may have stored it meanwhile. Its array may differ a little, and others may have built on it.
        if (stored := _read(path)) is not None:
            return stored
        make_folder(self._folder, 0o700)
        with replacing(path, durable=False) as draft, draft.open("wb") as sink:
            np.savez_compressed(sink, array=array)
        return array

    def has(self, kind: str, key: object) -> bool:
        return _read(self._path(kind, key)) is not None

    def _path(self, kind: str, key: object) -> Path:
        digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
        return self._folder / kind / digest[:2] / f"{digest}.npz"


def _read(path: Path) -> np.ndarray | None:
    try:
        with path.open("rb") as stream, np.load(stream, allow_pickle=False) as stored:
            return stored["array"]
    except Exception:  # It is absent, or damaged: zip has a checksum, but its readers raise errors of many kinds.
        return None
