"""What the models that come through transformers share: quiet, strict loading, and normalised input."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedcore.core.errors import InputError
from fedcore.models.foundation.attention import attend_in_transformers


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
    batch = torch.tensor(pixels, device=device).float() / 255
    return ((batch - batch.new_tensor(mean)) / batch.new_tensor(std)).permute(0, 3, 1, 2)
