"""Preprocessing: resizes and crops an image to a model's square input, or tokenises a text to a fixed length."""

from functools import lru_cache
from operator import not_
from typing import Annotated, Literal

import numpy as np
from PIL import Image
from pydantic import Field
from tokenizers import Tokenizer

from fedcore.core.values import IfSet, Value
from fedcore.data.intensity import IntensityScale

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
NO_TOKEN = -1


class ResizeCrop(Value):
    """The preprocessing of square images: a resize, and then a centre crop."""

    size: int
    resize: tuple[int, ...] = ()  # before a centre crop: the shorter side, or height and width. () squeezes all of it.
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    is_grey: bool = False
    # These two are stored only if they are set, so that other models keep their digests.
    floors_crop: Annotated[bool, IfSet] = Field(False, exclude_if=not_)  # whether its offset is rounded down
    scale: Annotated[IntensityScale | None, IfSet] = Field(None, exclude_if=not_)  # for deep images

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size, self.size

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """(height, width, 3) to (size, size, 3). Rounds as torchvision's Resize and CenterCrop do."""
        image = Image.fromarray(pixels).convert("L" if self.is_grey else "RGB")
        height, width = self._resized(*pixels.shape[:2])
        rounded = int if self.floors_crop else round
        top, left = rounded((height - self.size) / 2), rounded((width - self.size) / 2)
        image = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        return np.asarray(image.crop((left, top, left + self.size, top + self.size)).convert("RGB"))

    def window(self, height: int, width: int) -> tuple[int, int, int, int]:
        """The part of such an image that the model sees: left, top, right and bottom."""
        resized_height, resized_width = self._resized(height, width)
        left, top = int(width * (1 - self.size / resized_width) / 2), int(height * (1 - self.size / resized_height) / 2)
        return left, top, width - left, height - top

    def seen(self, pixels: np.ndarray) -> np.ndarray:
        """That part of an image, at its own resolution."""
        left, top, right, bottom = self.window(*pixels.shape[:2])
        return pixels[top:bottom, left:right]

    def uncropped(self) -> "ResizeCrop":
        """The largest square at the same scale, for augmentation to crop."""
        return self.model_copy(update={"size": min(self.resize, default=self.size)})

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        if len(self.resize) == 1:
            return int(self.resize[0] * height / min(height, width)), int(self.resize[0] * width / min(height, width))
        return (self.resize[0], self.resize[1]) if self.resize else (self.size, self.size)


class Tokenize(Value):
    """The preprocessing of texts."""

    tokenizer: str  # the model's tokenizer.json, so that neither a site nor a run folder needs a download
    most_tokens: int = Field(ge=1, le=2**16)

    def __call__(self, text: str) -> np.ndarray:
        """(most_tokens,): the start of the text, and NO_TOKEN after its end."""
        tokens = _tokenizer(self.tokenizer, self.most_tokens).encode(text).ids
        return np.pad(np.array(tokens, np.int32), (0, self.most_tokens - len(tokens)), constant_values=NO_TOKEN)


@lru_cache(maxsize=2)
def _tokenizer(definition: str, most_tokens: int) -> Tokenizer:
    tokenizer = Tokenizer.from_str(definition)
    tokenizer.no_padding()
    tokenizer.enable_truncation(most_tokens)
    return tokenizer
