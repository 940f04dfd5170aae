"""Decodes one page of a TIFF file, and tells a stack of slices from an image with previews.

tifffile reads the file's structure and deep samples of any type. Pillow reads 8-bit pages, and the compressions that
tifffile lacks, such as LZW.
"""

import io
from typing import TYPE_CHECKING

import numpy as np

from fedcore.data.intensity import DeepImage
from fedcore.data.raster import Raster
from fedcore.data.readers.bitmaps import from_samples, read_frame
from fedcore.data.readers.decoding import Decoded, Frames, UnreadableImageError, check_size, frame_index

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # the last two are BigTIFF's
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = 0, 1, 2  # photometric interpretations
SEPARATE_PLANES = 2
# For each orientation: whether to swap rows with columns, and then the steps down and across.
ORIENTATIONS = {2: (False, 1, -1), 3: (False, -1, -1), 4: (False, -1, 1), 5: (True, 1, 1), 6: (True, 1, -1)}
ORIENTATIONS |= {7: (True, -1, -1), 8: (True, -1, 1)}


def is_tiff(content: bytes) -> bool:
    return content.startswith(SIGNATURES)


def decode_tiff(content: bytes, frames: Frames | None, is_mask: bool = False) -> Decoded:
    from tifffile import TiffFile

    with TiffFile(io.BytesIO(content)) as file:
        stack = _stack(file)
        if frames is None and (channels := _channels(file, stack[0])) is not None:
            return Decoded(Raster(_upright(channels, stack[0])))
        each = (_values(_read_page(content, page)) for page in stack)
        return Decoded(_read_page(content, stack[frame_index(len(stack), frames, each)], is_mask))


def _stack(file: "TiffFile") -> list["TiffPage"]:
    """The pages that are frames of one image: those that are no previews or masks, if they are all of one size."""
    pages = [page.aspage() for page in file.pages]
    if not pages:
        raise UnreadableImageError("it is a TIFF file with no image")
    first, *others = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages[:1]
    check_size(first.imagewidth, first.imagelength)
    if first.imagedepth > 1 or (not others and file.is_imagej and (file.imagej_metadata or {}).get("images", 1) > 1):
        raise UnreadableImageError("it is a volume in a single TIFF page; save it with a page for each slice")
    others = [page for page in others if page.size >= first.size]  # not every writer marks its previews
    return [first, *others] if all(page.shape == first.shape for page in others) else [first]


def _channels(file: "TiffFile", page: "TiffPage") -> np.ndarray | None:
    """(height, width, channels) of an image whose channels are no colours, as from a microscope or a satellite."""
    series, has_alpha = file.series[0], _has_alpha(page)
    has_bands = page.photometric == BLACK_IS_ZERO and page.samplesperpixel > 1 + has_alpha
    if not (series.axes in ("CYX", "YXC") or (has_bands and series.axes in ("SYX", "YXS"))):
        return None
    check_size(series.size, 1)
    return np.moveaxis(series.asarray(), 2 if series.axes[0] == "Y" else 0, 2).astype(np.float32)


def _read_page(content: bytes, page: "TiffPage", is_mask: bool = False) -> np.ndarray | DeepImage:
    from tifffile import TIFF

    is_deep = page.bitspersample in (16, 32, 64) and page.photometric in (WHITE_IS_ZERO, BLACK_IS_ZERO, RGB)
    if is_deep and page.compression in TIFF.DECOMPRESSORS and page.predictor in TIFF.UNPREDICTORS:
        return from_samples(
            _upright(_samples(page), page), is_inverted=page.photometric == WHITE_IS_ZERO, is_mask=is_mask
        )
    is_grey_or_interleaved = page.samplesperpixel == 1 or (page.bitspersample == 16 and page.planarconfig == 1)
    if is_deep and not is_grey_or_interleaved:
        raise UnreadableImageError("its deep colour cannot be read in this compression; save it with Deflate or none")
    return read_frame(content, page.index, is_mask)


def _samples(page: "TiffPage") -> np.ndarray:
    """(height, width, channels): grey or RGB, and then any alpha."""
    colours = 3 if page.photometric == RGB else 1
    channels = colours + _has_alpha(page)
    if page.samplesperpixel > channels and page.photometric != RGB:
        raise UnreadableImageError(f"it has {page.samplesperpixel} channels; save it as grey or as RGB")
    samples = np.atleast_3d(page.asarray())
    if page.planarconfig == SEPARATE_PLANES and page.samplesperpixel > 1:
        samples = np.moveaxis(samples, 0, 2)
    return samples[..., :channels]


def _has_alpha(page: "TiffPage") -> bool:
    return page.extrasamples[:1] in ((1,), (2,))  # associated or unassociated alpha


def _upright(samples: np.ndarray, page: "TiffPage") -> np.ndarray:
    swaps, down, across = ORIENTATIONS.get(page.tags.valueof("Orientation"), (False, 1, 1))
    return (samples.swapaxes(0, 1) if swaps else samples)[::down, ::across]


def _values(image: np.ndarray | DeepImage) -> np.ndarray:
    return image.values if isinstance(image, DeepImage) else image
