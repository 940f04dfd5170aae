"""Finds a pretrained model's files: in the folder that FEDCORE_MODELS names, else on the Hugging Face hub.

Only JSON, tokenizer files and safetensors are fetched, one by one, so nothing that is downloaded can run as code.
"""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from fedcore.core.errors import InputError
from fedcore.core.files import file_digest as sha256_of

CONFIG_AND_WEIGHTS = ("config.json", "model.safetensors")
PROCESSOR = "preprocessor_config.json"
PINNED = {  # the commits of the models that fedcore names itself, so that a later upload changes no result
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/densenet121.tv_in1k": "f0d0f2698a02cb133b09d48396db6e1e46fe9f3b",
    "timm/efficientnet_b3.ra2_in1k": "0366a75518620e0f2077789202073759f2d61393",
    "timm/mobilenetv3_large_100.ra_in1k": "96f46a1c52932f27492dff66c72378eb99b443a7",
    "timm/inception_v3.tv_in1k": "393d84cc85c467d8fbc0dc81a65c04e87a32572c",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/sam2.1-hiera-tiny": "de431c4043854a71d8101e17995dfe596bf101a5",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
}
_RECORDERS: list[dict[str, Path]] = []


def model_folder(
    model: str, files: Sequence[str] = CONFIG_AND_WEIGHTS, or_else: str = "", revision: str | None = None
) -> Path:
    """The folder that holds `files` for a model such as "facebook/dinov2-small". They all come from one commit."""
    if (folder := own_copy(model)) is None:
        folder = _download(model, files[0], revision or PINNED.get(model), files, or_else).parent
        for name in files[1:]:
            _download(model, name, folder.name, files, or_else)  # the cache names a folder after its commit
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


def json_in(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise InputError(f"{path} is not a JSON object. Replace the file.") from None


def file_digest(path: Path) -> str:
    """The SHA-256 of a model's file, which is read again only if it has changed."""
    about = path.stat()
    return _digest(path, about.st_size, about.st_ctime_ns)


@cache
def _digest(path: Path, _size: int, _changed: int) -> str:
    return sha256_of(path)


def _download(model: str, name: str, revision: str | None, files: Sequence[str], or_else: str) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    if isinstance(cached := try_to_load_from_cache(model, name, revision=revision), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(model, name, revision=revision))
    except Exception as error:  # the client raises its own errors, its HTTP library's and the system's
        raise InputError(
            f"The model {model} is not available: {_cause(error, name, revision)}. To use a copy of your own, put "
            f"{', '.join(files)} into FOLDER/{model}/ and set FEDCORE_MODELS=FOLDER. {or_else}".strip()
        ) from error


def _cause(error: BaseException, name: str, revision: str | None) -> str:
    """The hub's client blames the connection for a 404, so look for an HTTP status further down."""
    link: BaseException | None = error
    while link is not None:
        if status := getattr(getattr(link, "response", None), "status_code", None):
            if status in (401, 403):
                return f"the Hugging Face hub refused it (HTTP {status}), so check its name, or set HF_TOKEN"
            if status == 404:
                at = f" at the revision {revision}" if revision else ""
                return f"the Hugging Face hub has no {name} under that name{at} (HTTP 404)"
            return f"the Hugging Face hub answered HTTP {status}"
        error, link = link, link.__cause__
    if os.environ.get("HF_HUB_OFFLINE", "0").lower() in ("1", "on", "yes", "true"):
        return 'it is not here, and HF_HUB_OFFLINE or a site\'s "models" is set. "fedcore models fetch" gathers it'
    return f"it could not be downloaded from the Hugging Face hub ({error})"
