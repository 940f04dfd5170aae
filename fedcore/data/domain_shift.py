"""Simulated domain shift: each simulated site gets a camera of its own, so that its images look different."""

from typing import Self

import numpy as np
from PIL import Image, ImageFilter

from fedcore.core.values import Value


class Camera(Value):
    gains: tuple[float, float, float]  # of red, green and blue
    gamma: float
    blur: float  # the radius, as a share of the longer side

    @classmethod
    def drawn(cls, strength: float, random: np.random.Generator) -> Self:
        red, green, blue, gamma = (2 ** (strength * random.uniform(-1, 1, 4))).tolist()
        return cls(gains=(red, green, blue), gamma=gamma, blur=strength * random.uniform(0, 0.01))

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        response = np.outer(self.gains, np.linspace(0, 1, 256) ** self.gamma).clip(0, 1)
        image = Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(self.blur * max(pixels.shape[:2])))
        return np.asarray(image.point(np.rint(255 * response).astype(int).ravel().tolist()))
