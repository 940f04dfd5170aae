"""Reads the formats in which weights are saved: safetensors, numpy's .npz and torch's. Nothing in a file is ever run.

A training script saves much beside the weights, such as its arguments and a numpy score. torch's `weights_only` reader
refuses those, so each class or function that it does not know is replaced by an inert placeholder, and never imported.
"""

import re
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, BinaryIO

import numpy as np
from safetensors import SafetensorError, safe_open

from fedcore.core.errors import InputError, listing

HOW = "Save the weights with torch.save(model.state_dict(), FILE), or as safetensors."
BY_SIGNATURE = {
    b"version https://git-lfs": 'a Git LFS pointer, and not the weights. Fetch them with "git lfs pull".',
    b"\x89HDF": f"an HDF5 file, as Keras writes, and fedcore runs torch models. {HOW}",
    b"{": f"JSON, such as a config or the index of a model in several files. {HOW}",
}
BY_SUFFIX = {".onnx": "an ONNX graph", ".keras": "a Keras model", ".pt2": "a torch.export program"}


class Skipped:
    """The placeholder for a pickled object. It discards whatever the file gives it."""

    original: str  # the name of the class or function that it stands for

    def __init__(self, *_arguments: object) -> None: ...

    def __setstate__(self, _state: object) -> None: ...


def read_content(path: Path) -> object:
    """What the file holds: tensors, perhaps within dicts and lists, among plain values and placeholders."""
    from safetensors.torch import load_file

    if safetensors_metadata(path) is not None:
        return load_file(path)
    try:
        with path.open("rb") as stream:
            _refuse_other_formats(path, stream.read(32))
            members = zipfile.ZipFile(stream).namelist() if zipfile.is_zipfile(stream) else []
            stream.seek(0)
            if members and all(name.endswith(".npy") for name in members):
                return _from_numpy(path, stream)
            if any(name.endswith("/constants.pkl") for name in members):
                raise InputError(f"Cannot read {path}: it is TorchScript, whose code is never run. {HOW}")
            return _from_torch(path, stream, is_zip=bool(members))
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or 'it is damaged'}. {HOW}") from None
    except Exception as error:  # an unpickler fails in many ways
        if found := re.search(r"GLOBAL ([\w.]{1,200})", str(error)):
            raise pickled_object_error(path, found[1]) from None
        if "Unsupported operand 149" in str(error):  # FRAME, with which protocol 4 begins
            raise InputError(f"Cannot read {path}: it is a Python pickle, which is never unpickled. {HOW}") from None
        raise InputError(f"Cannot read {path}: it is damaged, or of another kind. {HOW}") from None


def pickled_object_error(path: Path, name: str) -> InputError:
    return InputError(
        f"Cannot read {path}: it holds Python objects ({name:.200}), which are never unpickled. {HOW} "
        "If you trust this file, torch.load(FILE, weights_only=False) opens it, so that you can save them."
    )


def safetensors_metadata(path: Path) -> dict[str, str] | None:
    try:
        with safe_open(path, "np") as stored:
            return stored.metadata() or {}
    except (SafetensorError, OSError):
        return None


def _refuse_other_formats(path: Path, start: bytes) -> None:
    if path.suffix in BY_SUFFIX:
        raise InputError(f"Cannot read {path}: it is {BY_SUFFIX[path.suffix]}, and not a torch model's weights. {HOW}")
    for signature, what in BY_SIGNATURE.items():
        if start.startswith(signature):
            raise InputError(f"Cannot read {path}: it is {what}")


def _from_numpy(path: Path, stream: BinaryIO) -> object:
    import torch

    with np.load(stream, allow_pickle=False) as arrays:
        try:
            return {name: torch.from_numpy(array) for name, array in arrays.items()}
        except (ValueError, TypeError):
            raise InputError(
                f"Cannot read {path}: it is an .npz of text, or of Python objects, which are never unpickled. Save "
                "plain arrays with numpy.savez(FILE, *arrays). In Flower, parameters_to_ndarrays gives them."
            ) from None


def _from_torch(path: Path, stream: BinaryIO, is_zip: bool) -> object:
    import torch
    from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

    unknown = get_unsafe_globals_in_checkpoint(path) if is_zip else []  # torch cannot list them in its older format
    with warnings.catch_warnings(action="ignore"), safe_globals([(_placeholder(name), name) for name in unknown]):
        try:
            return torch.load(stream, map_location="cpu", weights_only=True)
        except UnpicklingError:
            if unknown:  # one that no placeholder can stand for
                raise pickled_object_error(path, listing(sorted(unknown))) from None
            raise


def _placeholder(name: str) -> Any:
    if name.lower().endswith("dict"):  # such as a defaultdict. The reader sets items only in a plain mapping.
        return type("SkippedDict", (), {"__new__": lambda *_arguments: OrderedDict()})
    return type("Skipped", (Skipped,), {"original": name})
