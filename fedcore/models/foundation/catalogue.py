"""The foundation models' files and SAM2's quality presets. It imports no torch, so a run can check them early."""

import json
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, Self

from fedcore.core.errors import InputError
from fedcore.core.files import json_digest
from fedcore.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from fedcore.models.download import CONFIG_AND_WEIGHTS, PINNED, PROCESSOR, file_digest, json_in, model_folder, own_copy
from fedcore.models.foundation.plugins import is_plugin, release_of
from fedcore.models.image_processors import normalisation_of
from fedcore.spec.concepts import ConceptSpec

SIGLIP_FILES = (*CONFIG_AND_WEIGHTS, "spiece.model", "tokenizer_config.json")
OPEN_CLIP_FILES = ("open_clip_config.json", "open_clip_model.safetensors")
EMBEDDERS = {"dinov2": "Dinov2Model", "dinov2_with_registers": "Dinov2WithRegistersModel"}

STABILITY = 0.8  # the share of a mask that must survive moving its threshold by one logit each way
BOX_OVERLAP = 0.7  # of two masks whose boxes overlap more than this, the less confident one goes
AT_ONCE = {"cpu": 1, "cuda": 8}  # images that are segmented and embedded together


@dataclass(frozen=True)
class Quality:
    input_size: int
    points_per_side: int
    predicted_iou: float
    approximate: bool  # lower precision, and only the prompts that pass a screening are decoded in full
    prompts: int | None = None  # how many of the grid's points are chosen for each image. By default, all.


QUALITIES = {
    "exact": Quality(input_size=1024, points_per_side=32, predicted_iou=0.88, approximate=False),
    "fine": Quality(input_size=1024, points_per_side=32, predicted_iou=0.86, approximate=True),
    "fast": Quality(input_size=672, points_per_side=32, predicted_iou=0.8, approximate=True, prompts=384),
}


class EmbedderConfig(NamedTuple):
    """What decides an embedder's vectors, besides its weights. The defaults are those of Meta's plain DINOv2."""

    class_name: str = EMBEDDERS["dinov2"]
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD

    @classmethod
    def of(cls, folder: Path) -> Self:
        if (kind := str(json_in(folder / "config.json").get("model_type"))) not in EMBEDDERS:
            raise InputError(
                f'The embedder in {folder} is of the kind "{kind:.40}", and fedcore builds {", ".join(EMBEDDERS)}. '
                "Offer any other as a plugin."
            )
        if not (folder / PROCESSOR).is_file():
            return cls(EMBEDDERS[kind])
        try:
            return cls(EMBEDDERS[kind], *normalisation_of(json_in(folder / PROCESSOR)))
        except (ValueError, TypeError):
            raise InputError(f"{folder / PROCESSOR} has no mean and std for three channels. Replace it.") from None


def weight_files(spec: ConceptSpec) -> dict[str, Path]:
    """The weights of each model that `spec` requires, by name. Missing ones are downloaded."""
    if spec.segmenter == "sam2-meta" and find_spec("sam2") is None:
        raise InputError('The segmenter "sam2-meta" needs the sam2 package. Install it with: pip install sam2==1.1.0')
    embedder, segmenter = spec.models.embedder, spec.models.segmenter
    folders = {} if is_plugin(embedder) else {embedder: model_folder(embedder, _embedder_files(embedder))}
    folders |= {segmenter: model_folder(segmenter)} if spec.segmenter.startswith("sam2") else {}
    files = {model: folder / CONFIG_AND_WEIGHTS[1] for model, folder in folders.items()}
    return files | ({spec.models.image_text: image_text_file(spec)} if spec.reads_every_segment else {})


def image_text_file(spec: ConceptSpec) -> Path:
    model = spec.models.image_text
    folder = model_folder(model, files := _image_text_files(model))
    if files == OPEN_CLIP_FILES and not own_copy(model):
        _check_self_contained(model, folder / OPEN_CLIP_FILES[0])
    return folder / files[1]


def digests_of(spec: ConceptSpec) -> dict[str, str]:
    """What the sites must agree on: each model's digest and each plug-in's release."""
    parts = {"segmenter": spec.segmenter, "filter": spec.filter, "embedder": spec.models.embedder}
    releases = {f"{part} {name}": release_of(part, name) for part, name in parts.items() if is_plugin(name)}
    files, embedder = weight_files(spec), spec.models.embedder
    digests = {model: file_digest(path) for model, path in files.items()}
    if embedder in files and (config := EmbedderConfig.of(files[embedder].parent)) != EmbedderConfig():
        digests[embedder] = json_digest([digests[embedder], *config])
    return digests | releases


def embedder_among(digests: dict[str, str], spec: ConceptSpec) -> str | None:
    return digests.get(spec.models.embedder) or digests.get(f"embedder {spec.models.embedder}")


def _check_self_contained(model: str, config: Path) -> None:
    """open_clip hands parts of its config to other libraries, which could then fetch and run a stranger's code."""
    settings = json.dumps(json.loads(config.read_text()))  # with any escapes undone
    if re.search(r'"(hf_\w+|timm_model_name|tokenizer_kwargs)": (?!null)', settings):
        raise InputError(
            f"{model} loads parts of itself from elsewhere, so it is not taken from the hub. "
            f"If you trust it, put all its files into FOLDER/{model}/ and set FEDCORE_MODELS=FOLDER."
        )


def _embedder_files(model: str) -> tuple[str, ...]:
    """The default embedder, and a user's copy that has no processor, normalise as for ImageNet."""
    has_processor = (folder / PROCESSOR).is_file() if (folder := own_copy(model)) else model not in PINNED
    return (*CONFIG_AND_WEIGHTS, PROCESSOR) if has_processor else CONFIG_AND_WEIGHTS


def _image_text_files(model: str) -> tuple[str, ...]:
    if folder := own_copy(model):
        return OPEN_CLIP_FILES if (folder / OPEN_CLIP_FILES[0]).exists() else SIGLIP_FILES
    return SIGLIP_FILES if "siglip" in model.lower() and not model.startswith("timm/") else OPEN_CLIP_FILES
