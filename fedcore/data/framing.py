"""How an image of any shape becomes a model's square input."""

from typing import Literal

import numpy as np
from PIL import Image

from fedcore.bus.values import Value

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Framing(Value):
    size: int
    crop: float | None = None  # the share of the shorter side that a centre crop keeps; None squeezes the whole image
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """(height, width, 3) to (size, size, 3). Rounds as torchvision's Resize and CenterCrop do."""
        image, resampling = Image.fromarray(pixels), Image.Resampling[self.interpolation.upper()]
        if self.crop is None:
            return np.asarray(image.resize((self.size, self.size), resampling))
        shorter = int(self.size / self.crop)
        width, height = (int(shorter * side / min(image.size)) for side in image.size)
        left, top = round((width - self.size) / 2), round((height - self.size) / 2)
        return np.asarray(
            image.resize((width, height), resampling).crop((left, top, left + self.size, top + self.size))
        )
