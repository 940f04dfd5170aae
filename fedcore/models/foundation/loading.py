"""What the models that come through transformers share: quiet, strict loading, and normalised input in batches."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedcore.core.errors import InputError
from fedcore.models.devices import copied_to
from fedcore.models.foundation.attention import attend_in_transformers
from fedcore.models.foundation.catalogue import AT_ONCE


def load_transformer(class_name: str, folder: Path, device: torch.device) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model, report = getattr(transformers, class_name).from_pretrained(
            folder,
            use_safetensors=True,
            attn_implementation="sdpa",  # a config could otherwise name a kernel to download
            trust_remote_code=False,
            dtype=torch.float32,
            output_loading_info=True,
        )
    except Exception as error:  # a damaged or foreign file fails in many ways
        raise InputError(f"{folder} does not load as a {class_name}: {error}") from error
    if absent := sorted(report["missing_keys"]):  # transformers would fill them with random numbers
        raise InputError(f"{folder} does not load as a {class_name}: it has no weight for {absent[0]}.")
    return model.eval().requires_grad_(False).to(device)


def as_vision_tower(model: Any, dtype: torch.dtype) -> None:
    """Converts a model that masks no token to `dtype`, and gives it the quickest attention."""
    from transformers import AttentionInterface

    AttentionInterface.register("fedcore", attend_in_transformers)
    model.to(dtype).config._attn_implementation = "fedcore"


def normalised(pixels: np.ndarray, mean: Sequence[float], std: Sequence[float], device: torch.device) -> torch.Tensor:
    """(images, height, width, 3) bytes as (images, 3, height, width) floats, laid out channels-last."""
    shift, scale = copied_to(device, [mean, std], torch.float32)
    return ((copied_to(device, pixels).float() / 255 - shift) / scale).permute(0, 3, 1, 2)


def rows_of(
    model: Callable[[list[np.ndarray]], torch.Tensor], images: list[np.ndarray], size: int, device: torch.device
) -> torch.Tensor:
    """The model's rows for one image or more. They stay on the device, which is not waited for between batches.

    A GPU is given the segments of several images together. Another shape may choose other kernels, which round
    differently, so there a last batch is filled up. An image's result then does not depend on its company.
    """
    filler = images[-1:] * (-len(images) % size) if AT_ONCE[device.type] > 1 else []
    filled = images + filler
    return torch.cat([model(filled[start : start + size]) for start in range(0, len(filled), size)])[: len(images)]
