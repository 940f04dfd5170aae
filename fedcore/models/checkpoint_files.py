"""Reads a file of weights into plain arrays, on the user's machine. Nothing in the file is ever run."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from fedcore.core.errors import InputError
from fedcore.models.classifier import Classifier, Upload
from fedcore.spec.experiment import Experiment
from fedcore.spec.model import Preprocessing

if TYPE_CHECKING:
    from torch import Tensor

NESTS = ("state_dict", "model_state_dict", "model_state", "model", "net")  # where checkpoints keep the weights
HOW = "Save the weights with torch.save(model.state_dict(), FILE), or as safetensors."


def upload_for(experiment: Experiment, folder: Path, say: Callable[[str], object]) -> Upload | None:
    """Reads the checkpoint that `spec.model.weights` names. `folder` holds the Experiment's file."""
    if (given := experiment.spec.model.weights) is None:
        return None
    if not (path := folder / Path(given).expanduser()).is_file():
        raise InputError(f"spec.model.weights: {path} is not a file. Give its path from the Experiment's folder.")
    if "fedcore" in (_safetensors_metadata(path) or {}):
        ours = Classifier.load(path)
        return Upload(card=ours.card, weights=ours.weights)
    tensors = {name: t.float() if t.is_floating_point() else t for name, t in read_tensors(path).items()}
    if (model := experiment.spec.model).preprocessing == Preprocessing() and not model.name.startswith("hf:"):
        say(
            f"{given} is taken to expect whole images, squeezed to {model.image_size} px and normalised as for "
            "ImageNet. If it was trained otherwise, say how in spec.model.preprocessing."
        )
    return Upload(weights={name: tensor.detach().numpy() for name, tensor in tensors.items()})


def read_tensors(path: Path) -> dict[str, "Tensor"]:
    import torch
    from safetensors.torch import load_file

    if _safetensors_metadata(path) is not None:
        return load_file(path)
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as stream:
            content = torch.load(stream, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or 'it is damaged'}. {HOW}") from None
    except Exception as error:  # an unpickler fails in many ways
        if "GLOBAL" in str(error) or "TorchScript" in str(error):
            raise InputError(f"Cannot read {path}: it holds Python objects, which are never unpickled. {HOW}") from None
        raise InputError(f"Cannot read {path}: it is damaged, or of another kind. {HOW}") from None
    if isinstance(content, Mapping):
        content = next((content[key] for key in NESTS if isinstance(content.get(key), Mapping)), content)
        if tensors := {str(name): value for name, value in content.items() if isinstance(value, torch.Tensor)}:
            return tensors
    raise InputError(f"{path} holds no named tensors. {HOW}")


def _safetensors_metadata(path: Path) -> dict[str, str] | None:
    try:
        with safe_open(path, "np") as stored:
            return stored.metadata() or {}
    except (SafetensorError, OSError):
        return None
