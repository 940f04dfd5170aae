"""Small datasets whose answer is known: each class is a colour, under noise."""

import io
import zlib

import numpy as np
import pydicom
from PIL import Image

COLOURS = {"cat": (200, 60, 60), "dog": (60, 200, 60), "fox": (60, 60, 200)}


def write_classes(folder, counts, size=32, seed=0):
    for name, count in counts.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        random = np.random.default_rng([seed, zlib.crc32(name.encode())])
        colour = COLOURS.get(name) or random.integers(40, 216, 3)
        for number in range(count):
            pixels = np.clip(random.normal(colour, 30, (size, size, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{seed}-{number}.png")
    return folder


def write_noise(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)).save(path)


def dicom(pixels, kind="MONOCHROME2", preamble=True, **tags):
    """The bytes of a DICOM file."""
    file = pydicom.Dataset()
    file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    file.set_pixel_data(pixels, kind, 8 * pixels.itemsize)
    file.update(tags)
    if not preamble:
        del file.file_meta
    file.save_as(stream := io.BytesIO(), enforce_file_format=preamble, implicit_vr=not preamble)
    return stream.getvalue()
