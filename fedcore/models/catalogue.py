"""Which files an experiment's foundation models consist of. No torch, so a run can check them before it starts."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

from fedcore.errors import InputError
from fedcore.models.weights import CONFIG_AND_WEIGHTS, model_folder, own_copy
from fedcore.spec.experiment import ConceptSpec

SIGLIP_FILES = (*CONFIG_AND_WEIGHTS, "spiece.model", "tokenizer_config.json")
OPEN_CLIP_FILES = ("open_clip_config.json", "open_clip_model.safetensors")


def weight_files(spec: ConceptSpec) -> dict[str, Path]:
    """The weights of each model that `spec` uses, by its name. Downloads what is not here yet."""
    if spec.segmenter == "sam2-meta" and find_spec("sam2") is None:
        raise InputError('The segmenter "sam2-meta" needs the sam2 package. Install it with: pip install sam2==1.1.0')
    needed: dict[str, tuple[str, ...]] = {spec.models.embedder: CONFIG_AND_WEIGHTS}
    if spec.segmenter != "slic":
        needed[spec.models.segmenter] = CONFIG_AND_WEIGHTS
    if spec.filter == "class":
        needed[spec.models.image_text] = _image_text_files(spec.models.image_text)
    folders = {model: model_folder(model, files) for model, files in needed.items()}
    for model, folder in folders.items():
        if needed[model] == OPEN_CLIP_FILES and not own_copy(model):
            _check_self_contained(model, folder / OPEN_CLIP_FILES[0])
    return {model: folder / needed[model][1] for model, folder in folders.items()}


def _check_self_contained(model: str, config: Path) -> None:
    """open_clip hands parts of its config to other libraries, which could then fetch and run a stranger's code."""
    settings = json.dumps(json.loads(config.read_text()))  # with any escapes undone
    if re.search(r'"(hf_\w+|timm_model_name|tokenizer_kwargs)": (?!null)', settings):
        raise InputError(
            f"{model} loads parts of itself from elsewhere, so it is not taken from the hub. "
            f"If you trust it, put all its files into FOLDER/{model}/ and set FEDCORE_MODELS=FOLDER."
        )


def _image_text_files(model: str) -> tuple[str, ...]:
    if folder := own_copy(model):
        return OPEN_CLIP_FILES if (folder / OPEN_CLIP_FILES[0]).exists() else SIGLIP_FILES
    return SIGLIP_FILES if "siglip" in model.lower() and not model.startswith("timm/") else OPEN_CLIP_FILES
