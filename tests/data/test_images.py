import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from torchvision import transforms

from fedcore.data.preprocessing import ResizeCrop
from fedcore.data.readers.images import UnreadableImageError, decode


def encoded(pixels, kind="PNG"):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, kind)
    return stream.getvalue()


def test_every_valid_encoding_becomes_rgb_bytes(real_data):
    files = [p for p in (real_data / "image-variants").glob("*/*") if p.suffix != ".txt"]
    assert len(files) == 88
    for path in files:
        pixels = decode(path.read_bytes())
        assert (pixels.dtype, pixels.ndim, pixels.shape[-1]) == (np.uint8, 3, 3), path.name


def test_photos_stand_upright_whatever_their_exif_orientation(real_data):
    first, *others = (decode(p.read_bytes()) for p in (real_data / "image-variants/exif-orientation").glob("*.jpg"))
    assert len(others) == 7
    assert all(np.abs(first.astype(int) - other).mean() < 3 for other in others)


def test_a_12_bit_scan_keeps_its_contrast():
    assert decode(encoded(np.array([[0, 819, 4095]], np.uint16)))[0, :, 0].tolist() == [0, 51, 255]


def test_transparent_pixels_are_white():
    assert decode(encoded(np.array([[[9, 9, 9, 0], [9, 9, 9, 255]]], np.uint8))).tolist() == [[[255] * 3, [9] * 3]]


PHOTO = np.random.default_rng(0).integers(0, 256, (90, 131, 3), np.uint8)


@pytest.mark.parametrize(
    ("content", "reason"),
    [(b"", "empty"), (b"<html>", "not a JPEG"), (encoded(PHOTO, "JPEG")[:2000], "damaged")],
    ids=["empty", "text", "cut"],
)
def test_a_broken_file_gives_its_reason(content, reason):
    with pytest.raises(UnreadableImageError, match=reason):
        decode(content)


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_a_dim_picture_saved_in_16_bits_comes_back_as_it_was(kind):
    grey = PHOTO[..., 0] // 2 + 20
    assert np.array_equal(decode(encoded(grey.astype(np.uint16) * 257, kind)), decode(encoded(grey)))


@pytest.mark.parametrize("side", [10_001, 60_000])
def test_an_image_past_the_limit_is_refused_by_its_header_alone(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    small = encoded(PHOTO)
    with pytest.raises(UnreadableImageError, match="over 100 million pixels"):
        decode(small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:])


@pytest.mark.parametrize("pixels", [PHOTO, PHOTO.transpose(1, 0, 2)])
def test_a_centre_crop_equals_torchvisions(pixels):
    resize = transforms.Resize(int(64 / 0.95), transforms.InterpolationMode.BICUBIC)
    expected = transforms.CenterCrop(64)(resize(Image.fromarray(pixels)))
    assert np.array_equal(ResizeCrop(size=64, resize=[67], interpolation="bicubic")(pixels), expected)
