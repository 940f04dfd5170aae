"""The user's own transform and loss, as torchvision, MONAI or plain torch have them. This module imports torch."""

import inspect
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedcore.analyses.loader import Transform
from fedcore.core.errors import InputError
from fedcore.core.own_code import own_callable
from fedcore.models.classifier import ModelConfig


def seed_everything(seed: int) -> None:
    """Seeds the generators that foreign code draws from, so that a round that is repeated gives the same update."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def own_transform(text: str, generator: np.random.Generator) -> Transform:
    """It is given one image at a time or, with a mask, a dict of "image" and "label" as in MONAI."""
    transform = own_callable(text, "transform")
    if seed := getattr(inspect.unwrap(transform), "set_random_state", None):  # MONAI's have generators of their own
        seed(int(generator.integers(2**32)))

    def like(found: Any, given: Tensor) -> Tensor:
        if getattr(found, "shape", None) != given.shape:
            what = f"the shape {tuple(found.shape)}" if hasattr(found, "shape") else f"a {type(found).__name__}"
            raise InputError(f"Its transform gave {what}. It must keep the shape {tuple(given.shape)}.")
        return torch.as_tensor(found).as_subclass(Tensor).to(given.device)

    def of_batch(pixels: Tensor, masks: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if masks is None:
            return torch.stack([like(transform(image), image) for image in pixels]).float(), None
        given = [{"image": image, "label": mask[None].float()} for image, mask in zip(pixels, masks, strict=True)]
        found = [transform(dict(one)) for one in given]
        if not all(isinstance(one, dict) for one in found):
            raise InputError('Its transform must give back a dict of "image" and "label", so that the mask moves too.')
        images, labels = (
            torch.stack([like(new.get(key), old[key]) for new, old in zip(found, given, strict=True)])
            for key in ("image", "label")
        )
        if (labels != labels.round()).any():
            raise InputError('Its transform blends the classes of a mask. Give it mode="nearest" for "label".')
        return images.float(), labels[:, 0].long()

    return of_batch


def own_criterion(text: str, card: ModelConfig) -> Callable[[Tensor, Tensor], Tensor]:
    criterion = own_callable(text, "loss")
    return lambda outputs, targets: criterion(outputs, as_expected(targets, card)).mean()


def as_expected(targets: Tensor, card: ModelConfig) -> Tensor:
    """A batch's targets as foreign code takes them: a mask has an axis of channels, and a number the outputs' shape."""
    return targets[:, None] if card.segments or card.task == "regression" else targets
