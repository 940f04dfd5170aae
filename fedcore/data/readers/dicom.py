"""Decodes one frame of a DICOM file, whatever its compression. `dicom_display` turns it into what a viewer shows."""

import io
from typing import TYPE_CHECKING

import numpy as np

from fedcore.data.raster import Raster
from fedcore.data.readers.decoding import Decoded, Frames, UnreadableImageError, check_size, frame_index
from fedcore.data.readers.dicom_display import displayed, functional_group, modality_values

if TYPE_CHECKING:
    from pydicom import Dataset

FIRST_GROUPS = (b"\x02\x00", b"\x08\x00")  # of a file that was saved without its preamble
PIXEL_DATA = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
TO_RAS = np.diag([-1.0, -1, 1, 1])  # DICOM's first two axes run left and back


def is_dicom(content: bytes) -> bool:
    return content[128:132] == b"DICM" or (content[:2] in FIRST_GROUPS and content[3:4] == b"\x00")


def decode_dicom(content: bytes, frames: Frames | None) -> Decoded:
    file = _parsed(content)
    index, stored = _frame(file, frames)
    is_slice = bool(functional_group(file, index, "PlanePositionSequence").get("ImagePositionPatient"))
    series = _text(file, "SeriesInstanceUID") if is_slice else None
    return Decoded(displayed(stored, file, index), _text(file, "PatientID"), series)


def decode_slice(content: bytes) -> Decoded:
    """A volume of one slice, in the modality's own units. Its third axis is a unit normal (PS3.3 C.7.6.2.1.1)."""
    file = _parsed(content)
    place, cosines, spacing = map(file.get, ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"))
    if not (place and cosines and spacing) or int(file.get("NumberOfFrames") or 1) > 1 or file.SamplesPerPixel > 1:
        raise UnreadableImageError("it is not one grey slice with a position; convert the series to NIfTI")
    (across, down), affine = np.array(cosines, float).reshape(2, 3), np.eye(4)
    affine[:3] = np.transpose([across * spacing[1], down * spacing[0], np.cross(across, down), np.array(place, float)])
    values = modality_values(_frame(file, None)[1], file, 0).astype(np.float32).T[..., None, None]
    return Decoded(Raster(values, TO_RAS @ affine), _text(file, "PatientID"), _text(file, "SeriesInstanceUID"))


def _frame(file: "Dataset", frames: Frames | None) -> tuple[int, np.ndarray]:
    """A frame's index, and its stored values."""
    from pydicom import pixels

    check_size(*(size := (int(file.get("Columns") or 0), int(file.get("Rows") or 0))))
    if not (all(size) and any(name in file for name in PIXEL_DATA)):
        raise UnreadableImageError("it is a DICOM file with no image")
    plugin, is_raw = _choose_decoder(file), file.get("BitsAllocated") != 8  # pydicom turns only 8-bit YBR into RGB
    each = pixels.iter_pixels(file, raw=True, decoding_plugin=plugin)
    index = frame_index(int(file.get("NumberOfFrames") or 1), frames, each)
    return index, pixels.pixel_array(file, index=index, raw=is_raw, decoding_plugin=plugin)


def _parsed(content: bytes) -> "Dataset":
    from pydicom import dcmread, uid

    file = dcmread(io.BytesIO(content), force=True)
    if not file.file_meta.get("TransferSyntaxUID"):
        is_implicit, _ = file.original_encoding
        file.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
    return file


def _choose_decoder(file: "Dataset") -> str:
    """pydicom's plug-in for the file's compression. It is named, so that other installed packages change no pixel."""
    from pydicom import uid

    syntax = file.file_meta.TransferSyntaxUID
    if syntax == uid.JPEGExtended12Bit and file.get("BitsStored") != 8:
        # GDCM decodes these, as it goes by the stream's own header, but pydicom will not hand them to it by this name.
        syntax = file.file_meta.TransferSyntaxUID = uid.JPEGLossless
    plugins = {
        **dict.fromkeys(uid.UncompressedTransferSyntaxes, ""),
        **dict.fromkeys((uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit), "pillow"),
        **dict.fromkeys((uid.JPEGLossless, uid.JPEGLosslessSV1, *uid.JPEGLSTransferSyntaxes), "gdcm"),
        **dict.fromkeys((uid.JPEG2000Lossless, uid.JPEG2000), "pylibjpeg"),
        **dict.fromkeys((uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K), "pylibjpeg"),
        uid.RLELossless: "pydicom",
    }
    if syntax not in plugins:
        raise UnreadableImageError(f"its compression, {syntax.name:.100}, cannot be read; export it uncompressed")
    return plugins[syntax]


def _text(file: "Dataset", name: str) -> str | None:
    return str(file.get(name) or "") or None
