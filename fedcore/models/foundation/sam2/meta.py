"""Meta's own automatic mask generator, at the published settings: a back end, and the oracle for ours.

It reads the same safetensors file as our generator does, by renaming keys, so no pickled checkpoint is opened.
"""

import json
import re
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from fedcore.core.errors import InputError
from fedcore.models.foundation.catalogue import BOX_OVERLAP, QUALITIES, STABILITY, Quality

CONFIG_BY_BLOCKS = {12: "t", 16: "s", 24: "b+", 48: "l"}

# Applied in order, from transformers' names to Meta's.
RENAMES = [
    (r"^vision_encoder\.backbone", "image_encoder.trunk"),
    (r"^vision_encoder\.neck\.convs\.(\d)", r"image_encoder.neck.convs.\1.conv"),
    (r"patch_embed\.projection", "patch_embed.proj"),
    (r"^no_memory_embedding", "no_mem_embed"),
    (r"shared_embedding\.positional_embedding", "pe_layer.positional_encoding_gaussian_matrix"),
    (r"upscale_conv1", "output_upscaling.0"),
    (r"upscale_layer_norm", "output_upscaling.1"),
    (r"upscale_conv2", "output_upscaling.3"),
    (r"(_head|_mlps\.\d)\.layers\.0", r"\1.layers.1"),
    (r"(_head|_mlps\.\d)\.proj_out", r"\1.layers.2"),
    (r"proj_in", "layers.0"),
    (r"proj_out", "layers.1"),
    (r"layer_norm", "norm"),
    (r"\.o_proj", ".out_proj"),
    (r"^(prompt_encoder|mask_decoder)", r"sam_\1"),
]
# The rest of the model serves video and mask prompts, which the generator never uses.
NEEDED = re.compile(r"image_encoder|no_mem_embed|sam_mask_decoder|sam_prompt_encoder\.(?!mask_downscaling)")


class MetaSegmenter:
    def __init__(self, folder: Path, device: torch.device, quality: Quality = QUALITIES["exact"]) -> None:
        from sam2.automatic_mask_generator import SAM2AutomaticMaskGenerator
        from sam2.build_sam import build_sam2

        backbone = json.loads((folder / "config.json").read_text())["vision_config"]["backbone_config"]
        size = CONFIG_BY_BLOCKS[sum(backbone["blocks_per_stage"])]
        model = build_sam2(f"configs/sam2.1/sam2.1_hiera_{size}.yaml", device=str(device))
        absent = model.load_state_dict(meta_weights(folder), strict=False).missing_keys
        if needed := [key for key in absent if NEEDED.match(key)]:
            raise InputError(f"{folder} is not a SAM 2.1 model: it has no weight for {needed[0]}.")
        self._generator = SAM2AutomaticMaskGenerator(
            model,
            points_per_side=quality.points_per_side,
            pred_iou_thresh=quality.predicted_iou,
            stability_score_thresh=STABILITY,
            box_nms_thresh=BOX_OVERLAP,
        )

    def __call__(self, image: np.ndarray) -> np.ndarray:
        masks = [found["segmentation"] for found in self._generator.generate(image.copy())]
        return np.array(masks, dtype=bool).reshape(len(masks), *image.shape[:2])


def meta_weights(folder: Path) -> dict[str, torch.Tensor]:
    weights = {}
    for key, tensor in load_file(folder / "model.safetensors").items():
        for pattern, replacement in RENAMES:
            key = re.sub(pattern, replacement, key)
        weights[key] = tensor
    for kind, row in enumerate(weights.pop("sam_prompt_encoder.point_embed.weight")):
        weights[f"sam_prompt_encoder.point_embeddings.{kind}.weight"] = row[None]
    return weights
