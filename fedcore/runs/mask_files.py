"""Writes a predicted mask: as PNG for an image, and as NIfTI for a volume."""

import gzip
import io
from pathlib import Path

import numpy as np
from PIL import Image

from fedcore.core.files import write_private
from fedcore.data.raster import Raster


def write_mask(mask: np.ndarray, content: object, structures: int, stem: Path) -> Path:
    """Writes the mask at `stem`, with its format's suffix, and returns that path.

    A volume's mask gets the volume's affine. In a PNG, a single structure is white, so that an image viewer shows it.
    """
    if isinstance(content, Raster) and content.affine is not None:
        import nibabel

        image = nibabel.Nifti1Image(mask, content.affine)
        image.header.set_xyzt_units("mm")
        write_private(path := stem.with_name(f"{stem.name}.nii.gz"), gzip.compress(image.to_bytes(), 1, mtime=0))
    else:
        Image.fromarray(mask * np.uint8(255 if structures == 1 else 1)).save(stream := io.BytesIO(), "PNG")
        write_private(path := stem.with_name(f"{stem.name}.png"), stream.getvalue())
    return path
