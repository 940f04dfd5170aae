"""A Grad-CAM map, drawn over its image."""

import numpy as np
from PIL import Image

COLOURS = "inferno"  # it grows lighter all the way, so it reads the same in grey and with any colour vision


def overlaid(pixels: np.ndarray, saliency: np.ndarray, window: tuple[int, int, int, int] | None = None) -> Image.Image:
    """The image turns grey, so that all colour is the map's. What lies outside the model's `window` is darkened."""
    from matplotlib import colormaps

    left, top, right, bottom = window or (0, 0, pixels.shape[1], pixels.shape[0])
    heat = np.maximum(saliency, 0) / (saliency.max() if saliency.max() > 0 else 1)
    heat = np.asarray(
        Image.fromarray(heat.astype(np.float32)).resize((right - left, bottom - top), Image.Resampling.BICUBIC)
    )
    heat, grey = heat.clip(0, 1), Image.fromarray(pixels).convert("L").convert("RGB")
    colours = Image.fromarray(colormaps[COLOURS](0.15 + 0.8 * heat, bytes=True)[..., :3])
    seen = Image.composite(
        colours, grey.crop((left, top, right, bottom)), Image.fromarray((150 * heat**0.5).astype(np.uint8))
    )
    shown = grey.point(lambda value: value // 3)
    shown.paste(seen, (left, top))
    return shown
