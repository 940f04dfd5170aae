"""Reads a volume from a NIfTI file, or from a folder that holds one DICOM series."""

import hashlib
import math
import os
from collections.abc import Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from fedcore.core.errors import InputError
from fedcore.core.files import file_digest
from fedcore.data.raster import MAX_VOXELS, Raster
from fedcore.data.readers.decoder_process import DECODER_PROCESS
from fedcore.data.readers.decoding import Decoded, UnreadableImageError, damaged, failing_with_a_reason
from fedcore.data.readers.dicom import decode_slice, is_dicom
from fedcore.data.readers.folders import visible

NIFTI = (".nii", ".nii.gz")
TOO_LARGE = f"it has over {MAX_VOXELS // 10**6} million voxels; crop it or scale it down"
MILLIMETRES = {"meter": 1000, "micron": 0.001}
STEP_TOLERANCE = 0.05  # the share by which a step between slices may differ from the usual one


def is_volume(path: Path) -> bool:
    return path.name.lower().endswith(NIFTI) or path.is_dir()


def holds_a_series(folder: Path) -> bool:
    return any(map(_is_dicom_file, map(Path, visible(folder))))


def check_extra() -> None:
    if not (find_spec("nibabel") and find_spec("monai")):
        raise InputError('Volumes and sliding windows need two more packages. Run pip install "fedcore-xai[volumes]".')


def read_volume(path: Path) -> tuple[str, Decoded]:
    """The digest of its files, and the volume. A series' digest does not depend on the names of its files."""
    if path.is_dir():
        return _read_series(path)
    check_extra()
    return file_digest(path), Decoded(_read_nifti(path))


def with_series_as_folders(files: Iterable[Path]) -> Iterator[Path]:
    """The same files, with the DICOM files of each folder replaced by that folder."""
    seen = set[Path]()
    for file in files:
        if not _is_dicom_file(file):
            yield file
        elif file.parent not in seen:
            seen.add(file.parent)
            yield file.parent


def _read_nifti(path: Path) -> Raster:
    import nibabel

    with failing_with_a_reason():
        image: Any = nibabel.load(path, mmap=False)
        if math.prod(image.shape) > MAX_VOXELS:
            raise UnreadableImageError(TOO_LARGE)
        values = image.get_fdata(dtype=np.float32).reshape(*(*image.shape, 1, 1)[:3], -1)
        unit = MILLIMETRES.get(image.header.get_xyzt_units()[0], 1)
        if not (np.isfinite(image.affine).all() and np.linalg.matrix_rank(image.affine[:3, :3]) == 3):
            raise damaged("its header gives it no orientation and spacing")
    return Raster(values, np.diag([unit, unit, unit, 1]) @ image.affine)


def _read_series(folder: Path) -> tuple[str, Decoded]:
    digests, slices, voxels = [], list[Decoded](), 0
    for file in sorted(filter(_is_dicom_file, map(Path, visible(folder)))):
        content = file.read_bytes()
        try:
            slices.append(DECODER_PROCESS.run(partial(decode_slice, content)))
        except UnreadableImageError as error:
            raise UnreadableImageError(f"its file {file.name} cannot be used: {error}") from None
        digests.append(hashlib.sha256(content).hexdigest())
        if (voxels := voxels + _raster(slices[-1]).values.size) > MAX_VOXELS:
            raise UnreadableImageError(TOO_LARGE)
    if len(slices) < 2:
        raise UnreadableImageError("it is a folder, and does not hold the slices of a DICOM series")
    if (count := len({one.series for one in slices})) > 1:
        raise UnreadableImageError(f"it holds {count} DICOM series; give each a folder of its own")
    check_extra()
    volume = _stacked(list(map(_raster, slices)))
    return hashlib.sha256("".join(sorted(digests)).encode()).hexdigest(), Decoded(volume, slices[0].patient)


def _stacked(slices: list[Raster]) -> Raster:
    """Orders the slices by their position along the normal, as their names and numbers may be in any order."""
    affines = np.array([one.affine for one in slices])
    if len({one.values.shape for one in slices}) > 1 or np.ptp(affines[:, :3, :2], axis=0).max() > 1e-3:
        raise UnreadableImageError("its slices differ in size or direction; take out any localiser")
    order = (heights := affines[:, :3, 3] @ affines[0, :3, 2]).argsort()
    _check_steps(heights[order])
    affine = affines[order[0]]
    affine[:, 2] = (affines[order[-1], :, 3] - affine[:, 3]) / (len(slices) - 1)  # not the normal, if the gantry tilts
    return Raster(np.concatenate([slices[at].values for at in order], axis=2), affine)


def _check_steps(heights: np.ndarray) -> None:
    """Raises unless the slices at these ascending positions are evenly spaced."""
    steps = np.diff(heights)
    if steps.min() < 1e-3:
        raise UnreadableImageError(f"several of its slices lie at {heights[steps.argmin()]:g} mm; keep one of each")
    usual = float(np.quantile(steps, 0.5, method="lower"))
    if np.abs(steps / usual - 1).max() <= STEP_TOLERANCE:
        return
    below, above = heights[(worst := np.abs(steps - usual).argmax()) :][:2]
    where = f"they are {usual:.4g} mm apart, but {steps[worst]:.4g} mm from {below:g} to {above:g} mm"
    multiples = (steps / usual).round()
    if multiples.min() < 1 or np.abs(steps / usual - multiples).max() > STEP_TOLERANCE:
        raise UnreadableImageError(f"its slices are not evenly spaced: {where}; resample it, and save it as NIfTI")
    missing = int((multiples - 1).sum())
    raise UnreadableImageError(
        f"{missing} of its slices {'is' if missing == 1 else 'are'} missing: {where}; export the whole series again"
    )


def _raster(decoded: Decoded) -> Raster:
    assert isinstance(decoded.image, Raster)
    return decoded.image


def _is_dicom_file(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as stream:
        return is_dicom(stream.read(132))
