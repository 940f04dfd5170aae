"""Small scans whose masks are known: a bright ball amid noise."""

import json

import nibabel
import numpy as np
from PIL import Image


def ball(random, shape, grown=0):
    """An image from 0 to 255, and its mask. The mask's radius is `grown` too long."""
    centre, radius = random.uniform(0.35, 0.65, len(shape)) * shape, random.uniform(0.15, 0.25) * min(shape)
    distances = np.linalg.norm(np.moveaxis(np.indices(shape), 0, -1) - centre, axis=-1)
    image = random.normal(70, 15, shape) + 110 * (distances < radius)
    return image.clip(0, 255).astype(np.uint8), (distances < radius + grown).astype(np.uint8)


def save(path, values, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".png":
        Image.fromarray(values).save(path)
    else:
        nibabel.save(nibabel.Nifti1Image(values, np.eye(4) if affine is None else affine), path)
    return path


def write_balls(folder, count, shape, seed=0, grown=0, affine=None):
    """Gives the dataset file."""
    random, suffix, rows = np.random.default_rng(seed), ".png" if len(shape) == 2 else ".nii.gz", ["file,mask"]
    for number in range(count):
        files = [f"{kind}/{number}{suffix}" for kind in ("images", "masks")]
        for file, values in zip(files, ball(random, shape, grown), strict=True):
            save(folder / file, values, affine)
        rows.append(",".join(files))
    (folder / "labels.csv").write_text("\n".join(rows))
    (folder / "data.yaml").write_text(json.dumps({"path": "labels.csv", "columns": {"file": "file", "mask": "mask"}}))
    return folder / "data.yaml"
