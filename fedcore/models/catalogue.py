"""Which files an experiment's foundation models consist of. No torch, so a run can check them before it starts."""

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
    return {model: model_folder(model, files) / files[1] for model, files in needed.items()}


def _image_text_files(model: str) -> tuple[str, ...]:
    if folder := own_copy(model):
        return OPEN_CLIP_FILES if (folder / OPEN_CLIP_FILES[0]).exists() else SIGLIP_FILES
    return SIGLIP_FILES if "siglip" in model.lower() and not model.startswith("timm/") else OPEN_CLIP_FILES
