"""DICOM's display pipeline: from a frame's stored values to what a viewer shows.

Grey values pass the Modality LUT (PS3.3 C.11.1), the VOI LUT (C.11.2) and the choice of polarity, in that order.
pydicom's own functions are not used for this: they read no functional groups, their window's output depends on the
stored bits, and their tables of 8-bit entries wrap round after 256 entries.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from fedcore.data.intensity import DeepImage, IntensityScale
from fedcore.data.readers.decoding import UnreadableImageError

if TYPE_CHECKING:
    from pydicom import Dataset

FULL_RANGE = IntensityScale(low=0, high=1)
# ITU-R BT.601, as in C.7.6.3.1.2: the rows give Y, Cb and Cr from red, green and blue.
RGB_TO_YBR = np.array([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])
COLOURS = ("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_RCT", "YBR_ICT")  # JPEG 2000's decoder gives the last two as RGB
PADDING = [f"{kind}PixelPadding{end}" for kind in ("", "Float", "DoubleFloat") for end in ("Value", "RangeLimit")]


def displayed(stored: np.ndarray, file: "Dataset", index: int) -> np.ndarray | DeepImage:
    """A frame as RGB bytes, or as a deep image if the file does not say how to show it."""
    kind = file.get("PhotometricInterpretation")
    if stored.ndim == 3:
        return DeepImage(_colour(stored, file)).as_rgb(FULL_RANGE)
    padding = _padding(stored, file)
    if kind == "PALETTE COLOR":
        return DeepImage(_palette_colour(stored, file), padding=padding).as_rgb(FULL_RANGE)
    # INVERSE beside MONOCHROME1 restates it (C.7.6.1), and does not undo it.
    is_inverted = kind == "MONOCHROME1" or file.get("PresentationLUTShape") == "INVERSE"
    values = modality_values(stored, file, index)
    if (grey := _values_of_interest(values, file, index)) is not None:
        return DeepImage(1 - grey if is_inverted else grey, padding=padding).as_rgb(FULL_RANGE)
    full_scale = 2**file.BitsStored - 1 if values is stored and stored.dtype.kind == "u" else None
    image = DeepImage(values, is_inverted, padding, full_scale=full_scale)
    return image.as_rgb() if values.itemsize == 1 else image


def functional_group(file: "Dataset", index: int, name: str) -> "Dataset":
    """The dataset that holds a frame's attributes of one group: the frame's own, the shared one, or the file."""
    own = (file.get("PerFrameFunctionalGroupsSequence") or [])[index : index + 1]
    shared = file.get("SharedFunctionalGroupsSequence") or []
    return next((groups.get(name)[0] for groups in (*own, *shared) if groups.get(name)), file)


def modality_values(stored: np.ndarray, file: "Dataset", index: int) -> np.ndarray:
    """The values in the modality's units, such as Hounsfield units."""
    group = functional_group(file, index, "PixelValueTransformationSequence")
    if tables := group.get("ModalityLUTSequence"):
        descriptor = tables[0].LUTDescriptor
        return _looked_up(stored, descriptor, _entries(descriptor, tables[0].LUTData, file))
    slope, intercept = _first(group.get("RescaleSlope")) or 1, _first(group.get("RescaleIntercept")) or 0
    return stored if (slope, intercept) == (1, 0) else stored.astype(np.float64) * slope + intercept


def _values_of_interest(values: np.ndarray, file: "Dataset", index: int) -> np.ndarray | None:
    """Grey from 0 to 1, by the first window or else the first table. It is None if the frame has neither."""
    group = functional_group(file, index, "FrameVOILUTSequence")
    centre, width = _first(group.get("WindowCenter")), _first(group.get("WindowWidth"))
    if centre is not None and width is not None and width > 0:
        return _windowed(values.astype(np.float64), centre, width, group.get("VOILUTFunction"))
    if (tables := group.get("VOILUTSequence")) and tables[0].get("LUTData") is not None:
        descriptor = tables[0].LUTDescriptor
        return _shades(values, descriptor, _entries(descriptor, tables[0].LUTData, file))
    return None


def _windowed(values: np.ndarray, centre: float, width: float, function: str | None) -> np.ndarray:
    if function == "SIGMOID":  # C.11.2.1.3.1, in a form that cannot overflow
        return 0.5 + 0.5 * np.tanh(2 * (values - centre) / width)
    if function == "LINEAR_EXACT":  # C.11.2.1.3.2
        return ((values - centre) / width + 0.5).clip(0, 1)
    if width <= 1:  # C.11.2.1.2.1: a threshold
        return (values > centre - 0.5).astype(np.float64)
    return ((values - (centre - 0.5)) / (width - 1) + 0.5).clip(0, 1)


def _colour(stored: np.ndarray, file: "Dataset") -> np.ndarray:
    if (kind := file.get("PhotometricInterpretation")) not in COLOURS:
        raise UnreadableImageError(f"its colour space, {kind!s:.20}, cannot be read; export it as RGB")
    if kind.startswith("YBR_FULL") and file.BitsAllocated != 8:
        middle = 2.0 ** (file.BitsStored - 1)
        stored = (stored - np.array([0, middle, middle])) @ np.linalg.inv(RGB_TO_YBR).T
    return stored / (2**file.BitsStored - 1)


def _palette_colour(stored: np.ndarray, file: "Dataset") -> np.ndarray:
    from pydicom.pixels import apply_color_lut

    descriptor = file.RedPaletteColorLookupTableDescriptor
    if "RedPaletteColorLookupTableData" not in file:  # it is segmented (C.7.9.2)
        return apply_color_lut(stored, file)[..., :3] / (2 ** descriptor[2] - 1)
    tables = (file[f"{name}PaletteColorLookupTableData"].value for name in ("Red", "Green", "Blue"))
    return _shades(stored, descriptor, np.stack([_entries(descriptor, table, file) for table in tables], axis=1))


def _shades(values: np.ndarray, descriptor: list[int], entries: np.ndarray) -> np.ndarray:
    """A table's output from 0 to 1. Some files declare 8 bits for entries that use all of their 16."""
    bits = descriptor[2] if entries.max() < 2 ** descriptor[2] else 16
    return _looked_up(values, descriptor, entries) / (2**bits - 1)


def _looked_up(values: np.ndarray, descriptor: list[int], entries: np.ndarray) -> np.ndarray:
    """Each value's entry in a lookup table. A value beyond either end of the table gets the entry at that end."""
    first = descriptor[1]
    if first >= 2**15 and (values.min() < 0 or first + len(entries) > 2**16):  # negative, but read as unsigned
        first -= 2**16
    return entries[(np.rint(values.astype(np.float64)) - first).clip(0, len(entries) - 1).astype(np.intp)]


def _entries(descriptor: list[int], data: bytes | list[int], file: "Dataset") -> np.ndarray:
    """A table's entries. Those of 8 bits may come one or two to a 16-bit word, which only their number tells."""
    count = descriptor[0] % 2**16 or 2**16
    order = "<" if file.file_meta.TransferSyntaxUID.is_little_endian else ">"
    words = np.frombuffer(data, f"{order}u2") if isinstance(data, bytes) else np.ravel(data)
    words = words.astype("<u2")
    is_packed = len(words) < count and len(words) == (count + 1) // 2
    return (words.view(np.uint8) if is_packed else words)[:count]


def _padding(stored: np.ndarray, file: "Dataset") -> np.ndarray | None:
    """The pixels that only fill the rectangle (C.7.5.1.1.2). A value amid the image's own cannot be padding."""
    if not (given := [value for name in PADDING if (value := file.get(name)) is not None]):
        return None
    ends = np.array(given).astype(stored.dtype)  # which also mends -2000 that was written as unsigned
    padding = (ends.min() <= stored) & (stored <= ends.max())
    return None if (stored < ends.min()).any() and (stored > ends.max()).any() else padding


def _first(given: Any) -> float | None:
    return None if given in (None, "") else float(np.ravel(given)[0])
