"""Finds the weights in a checkpoint and makes plain arrays of them, on the user's machine."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedcore.core.errors import InputError, listing, suggestion
from fedcore.models.classifier import Classifier, Upload, Weights
from fedcore.models.tensor_names import usual_name
from fedcore.models.weight_formats import HOW, Skipped, pickled_object_error, read_content, safetensors_metadata
from fedcore.spec.experiment import Experiment
from fedcore.spec.model import ModelSpec, Preprocessing, architecture_of

if TYPE_CHECKING:
    from torch import Tensor

Tensors = dict[str, "Tensor"]
AVERAGES = ("ema", "ema_model", "ema_state_dict", "model_ema", "state_dict_ema")  # where training scripts keep one
MAX_DEPTH = 4  # of dicts within dicts


def upload_for(experiment: Experiment, folder: Path, say: Callable[[str], object]) -> Upload | None:
    """Reads the checkpoint that `spec.model.weights` names. `folder` holds the Experiment's file."""
    if (given := (model := experiment.spec.model).weights) is None:
        return None
    if not (path := folder / Path(given).expanduser()).is_file():
        raise InputError(f"spec.model.weights: {path} is not a file. Give its path from the Experiment's folder.")
    if "fedcore" in (safetensors_metadata(path) or {}):
        ours = Classifier.load(path)
        return Upload(card=ours.card, weights=ours.weights)
    content = read_content(path)
    weights = _as_arrays(tensors_in(content, path, model.weights_key), path)
    _check_recorded_architecture(content, model)
    _check_transform_input(model)
    is_unsaid = model.preprocessing == Preprocessing(transform_input=model.preprocessing.transform_input)
    if is_unsaid and not model.name.startswith("hf:"):
        say(
            f"{given} is taken to expect whole images, squeezed to {model.image_size} px and normalised as for "
            "ImageNet. If it was trained otherwise, say how in spec.model.preprocessing."
        )
    return Upload(weights=weights)


def tensors_in(content: object, path: Path, key: str | None = None) -> Tensors:
    """The state dict in a file's content. A `key` is a path through its dicts, or a prefix of the tensors' names."""
    groups = dict(_state_dicts(content))
    if key and (chosen := _under(key, groups)):
        return chosen
    sizes = {at: sum(tensor.numel() for tensor in tensors.values()) for at, tensors in groups.items()}
    candidates = [at for at in groups if 2 * sizes[at] >= max(sizes.values())]
    if not candidates:
        raise _no_weights_error(content, path)
    if key:
        unwrapped = {usual_name(name): tensor for name, tensor in groups[candidates[0]].items()}
        if len(candidates) == 1 and (chosen := _under(key, {"": unwrapped})):
            return chosen
        prefixes = {name.partition(".")[0] for at in candidates for name in groups[at]}
        known = sorted({at.removesuffix(".") for at in candidates if at} | prefixes)
        raise InputError(f'spec.model.weightsKey: {path} has no weights under "{key}". {suggestion(key, known)}')
    if len(keys := [at.removesuffix(".") for at in candidates if at]) > 1:
        raise InputError(
            f"{path} holds several sets of weights, such as a model's and their moving average (EMA): {listing(keys)}. "
            f'Name the one to use in spec.model, as in "weightsKey: {keys[-1]}".'
        )
    if keys and (average := _unreadable_average(content, groups)):
        raise InputError(
            f'{path} also holds a moving average of its weights (EMA), in "{average}", which is not a state dict. '
            f'To use that, save it as one. To use the plain weights, write "weightsKey: {keys[0]}" in spec.model.'
        )
    return groups[candidates[0]]


def _state_dicts(content: object, at: str = "", depth: int = 0) -> Iterator[tuple[str, Tensors]]:
    """Each dict of tensors, by its dotted path. A file that is one list of tensors gets the names of numpy.savez."""
    from torch import Tensor

    if isinstance(content, list | tuple) and not at:
        content = {f"arr_{index}": item for index, item in enumerate(content)}
    if not isinstance(content, Mapping) or depth > MAX_DEPTH:
        return
    named = {name: value for name, value in content.items() if isinstance(name, str)}
    if tensors := {name: value for name, value in named.items() if isinstance(value, Tensor)}:
        yield at, tensors
    for name, value in named.items():
        if not name.startswith(("optim", "rng", "random")):
            yield from _state_dicts(value, f"{at}{name}.", depth + 1)


def _under(key: str, groups: dict[str, Tensors]) -> Tensors:
    flat = {at + name: tensor for at, tensors in groups.items() for name, tensor in tensors.items()}
    return {name.removeprefix(f"{key}."): tensor for name, tensor in flat.items() if name.startswith(f"{key}.")}


def _unreadable_average(content: Any, groups: dict[str, Tensors]) -> str | None:
    """The key of an EMA that was saved as an object or a list of parameters."""
    kept = [key for key in AVERAGES if isinstance(content.get(key), Skipped | Mapping | list) and content[key]]
    return next((key for key in kept if not any(at.startswith(f"{key}.") for at in groups)), None)


def _no_weights_error(content: object, path: Path) -> InputError:
    entries = {"": content} if not isinstance(content, Mapping) else content
    pickled = {str(name): entry for name, entry in entries.items() if isinstance(entry, Skipped)}
    if not pickled:
        return InputError(f"{path} holds no named tensors. {HOW}")
    return pickled_object_error(path, pickled.get("model", next(iter(pickled.values()))).original)


def _as_arrays(tensors: Tensors, path: Path) -> Weights:
    import torch

    for name, tensor in tensors.items():
        if tensor.is_quantized or (tensor.dtype == torch.int8 and name.endswith("weight")):
            raise InputError(f"{path} is quantised: its {name} is {tensor.dtype}. Give the floating-point weights.")
        if tensor.is_meta:
            raise InputError(f"{path} has no values for {name}, which was saved from torch's meta device. {HOW}")
    return {
        name: (t.float() if t.is_floating_point() else t).detach().to_dense().numpy() for name, t in tensors.items()
    }


def _check_recorded_architecture(content: object, model: ModelSpec) -> None:
    """timm's training script records the network's name. Many of its networks have the same tensors and yet differ."""
    library, _, name = architecture_of(model.name).backbone.partition(":")
    recorded = content.get("arch") if isinstance(content, Mapping) else None
    if library != "timm" or not isinstance(recorded, str) or recorded.partition(".")[0] == name.partition(".")[0]:
        return
    import timm

    if timm.is_model(recorded):
        raise InputError(
            f"{model.weights} says that it is {recorded}, and {model.name} is another network. "
            f'Write "name: timm:{recorded}" in spec.model.'
        )


def _check_transform_input(model: ModelSpec) -> None:
    if architecture_of(model.name).may_transform_input and model.preprocessing.transform_input is None:
        raise InputError(
            f"{model.weights} cannot show whether {model.name} rescaled its input, as torchvision's does with "
            'transform_input. If torchvision built it from pretrained weights, write "transformInput: true" in '
            'spec.model.preprocessing. If it was trained from scratch, or built by timm, write "transformInput: false".'
        )
