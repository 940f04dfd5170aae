"""Finds a pretrained model's files: in the folder that FEDCORE_MODELS names, else on the Hugging Face hub.

Only JSON, tokenizer files and safetensors are fetched, one by one, so nothing that is downloaded can run as code.
"""

import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from fedcore.core.errors import InputError

CONFIG_AND_WEIGHTS = ("config.json", "model.safetensors")
_RECORDERS: list[dict[str, Path]] = []


def model_folder(model: str, files: Sequence[str] = CONFIG_AND_WEIGHTS, or_else: str = "") -> Path:
    """The folder that holds `files` for a model such as "facebook/dinov2-small"."""
    if (folder := own_copy(model)) is None:
        folder = [_download(model, name, files, or_else) for name in files][-1].parent
    elif absent := [name for name in files if not (folder / name).is_file()]:
        raise InputError(f"{folder} has no {absent[0]}. The model {model} needs {', '.join(files)} there.")
    for name in files:
        note(model, folder / name)
    return folder


@contextmanager
def noting() -> Iterator[dict[str, Path]]:
    """Records the files that are requested within the block, by their paths in a folder of models."""
    _RECORDERS.append({})
    try:
        yield _RECORDERS[-1]
    finally:
        _RECORDERS.pop()


def note(model: str, file: Path) -> Path:
    for recorder in _RECORDERS:
        recorder[f"{model}/{file.name}"] = file
    return file


def own_copy(model: str) -> Path | None:
    root = os.environ.get("FEDCORE_MODELS")
    return Path(root, model) if root and Path(root, model).is_dir() else None


def file_digest(path: Path) -> str:
    about = path.stat()
    return _digest(path, about.st_size, about.st_ctime_ns)


@cache
def _digest(path: Path, _size: int, _changed: int) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _download(model: str, name: str, files: Sequence[str], or_else: str) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    if isinstance(cached := try_to_load_from_cache(model, name), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(model, name))
    except Exception as error:  # the client raises its own errors, its HTTP library's and the system's
        raise InputError(
            f"The model {model} is not available: {_cause(error, name)}. To use a copy of your own, put "
            f"{', '.join(files)} into FOLDER/{model}/ and set FEDCORE_MODELS=FOLDER. {or_else}".strip()
        ) from error


def _cause(error: BaseException, name: str) -> str:
    """The hub's client blames the connection for a 404, so look for an HTTP status further down."""
    link: BaseException | None = error
    while link is not None:
        if status := getattr(getattr(link, "response", None), "status_code", None):
            if status in (401, 403):
                return f"the Hugging Face hub refused it (HTTP {status}), so check its name, or set HF_TOKEN"
            if status == 404:
                return f"the Hugging Face hub has no {name} under that name (HTTP 404)"
            return f"the Hugging Face hub answered HTTP {status}"
        error, link = link, link.__cause__
    if os.environ.get("HF_HUB_OFFLINE", "0").lower() in ("1", "on", "yes", "true"):
        return 'it is not here, and HF_HUB_OFFLINE or a site\'s "models" is set. "fedcore models fetch" gathers it'
    return f"it could not be downloaded from the Hugging Face hub ({error})"
