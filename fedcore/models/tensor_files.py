"""Reads and writes fedcore's safetensors files, whose metadata is versioned JSON under the key `fedcore`.

A model or a concept dictionary also holds a digest of that JSON and its tensors, so that it can be checked when it is
used outside its run folder.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load, save, save_file

from fedcore.core.errors import DamagedFileError, InputError
from fedcore.core.files import DIGEST, json_digest, replacing
from fedcore.core.values import Array, Json

KEY = "fedcore"


def weights_digest(weights: Mapping[str, Array]) -> str:
    """SHA-256 of the tensors' names, types, shapes and values."""
    digest = hashlib.sha256()
    for name, array in sorted(weights.items()):
        digest.update(f"{name}:{array.dtype.str}:{array.shape}:".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def write_tensor_file(
    path: Path, arrays: dict[str, Array], metadata: Json, *, with_digest: bool = True, is_large: bool = False
) -> None:
    """Writes the file atomically. A large one is streamed, which saves a copy in memory."""
    digest = {DIGEST: json_digest([metadata, weights_digest(arrays)])} if with_digest else {}
    header = {KEY: json.dumps(metadata | digest)}
    with replacing(path) as draft:
        if is_large:
            save_file(arrays, draft, header)
        else:
            draft.write_bytes(save(arrays, header))


def read_tensor_file(source: Path | bytes, name: object, version: int | None) -> tuple[dict[str, Array], Json]:
    """A file's tensors and metadata, checked against its digest if it has one. Files of fedcore 0.1.0 have none.

    With a `version`, the metadata's `format` must equal it, and is removed. The errors of a malformed file pass to the
    caller, which knows what the file should be.
    """
    if isinstance(source, bytes):
        arrays, length = load(source), int.from_bytes(source[:8], "little")
        header = json.loads(source[8 : 8 + length])["__metadata__"]
    else:
        with safe_open(source, "np") as stored:
            arrays, header = {key: stored.get_tensor(key) for key in stored.keys()}, stored.metadata() or {}  # noqa: SIM118
    metadata = dict(json.loads(header[KEY]))
    if (digest := metadata.pop(DIGEST, None)) is not None and digest != json_digest([metadata, weights_digest(arrays)]):
        raise DamagedFileError(name)
    if version is not None and metadata.pop("format") != version:
        raise newer_format_error(name)
    return arrays, metadata


def newer_format_error(name: object, alternative: str = "") -> InputError:
    return InputError(f"{name} was written by a newer fedcore{alternative}. Upgrade fedcore.")
