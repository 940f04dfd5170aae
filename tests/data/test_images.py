import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from torchvision import transforms

from fedcore.data.intensity import IntensityScale
from fedcore.data.preprocessing import ResizeCrop
from fedcore.data.readers.images import UnreadableImageError, decode, decoded


def encoded(pixels, kind="PNG"):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, kind)
    return stream.getvalue()


def tiff(*pages, **options):
    with tifffile.TiffWriter(stream := io.BytesIO(), byteorder=options.pop("byteorder", None)) as file:
        for page in pages:
            file.write(page, **{"photometric": "rgb" if page.ndim == 3 else "minisblack"} | options)
    return stream.getvalue()


def deep_png(samples):
    """A 16-bit PNG, as Pillow writes only grey ones."""

    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    height, width, channels = samples.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (b"IHDR" + header, b"IDAT" + rows, b"IEND")))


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


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
@pytest.mark.parametrize(
    "write",
    [
        deep_png,
        tiff,
        lambda samples: tiff(samples, byteorder=">", compression="zlib"),
        lambda samples: tiff(samples.transpose(2, 0, 1), planarconfig="separate"),
    ],
    ids=["PNG", "TIFF", "deflated TIFF", "TIFF in planes"],
)
def test_deep_colour_keeps_the_top_8_of_the_bits_that_it_uses(write, bits):
    samples = PHOTO.astype(np.uint16) << (bits - 8) | 3
    assert np.array_equal(decode(write(samples)), PHOTO)
    assert np.array_equal(decode(write(samples), scale=IntensityScale(low=3, high=3 + 255 * 2 ** (bits - 8))), PHOTO)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_deep_pictures_transparent_pixels_are_white(channels):
    samples = np.array([[[4000] * channels + [0], [1600] * channels + [65535]]], np.uint16)
    assert decode(deep_png(samples)).tolist() == [[[255] * 3, [100] * 3]]


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (np.uint32, [0, 800_000_000, 4_000_000_000]),
        (np.int16, [-1000, -600, 1000]),
        (np.float16, [0.5, 1.5, 5.5]),
        (np.float64, [0, 2e-5, 1e-4]),
    ],
)
def test_a_tiff_of_any_type_is_stretched(dtype, values):
    assert decode(tiff(np.array([values], dtype)))[0, :, 0].tolist() == [0, 51, 255]
    assert decode(tiff(np.array([values], dtype), photometric="miniswhite"))[0, :, 0].tolist() == [255, 204, 0]


def test_values_that_are_not_finite_take_no_part_in_the_stretch():
    values = np.array([[np.nan, np.inf, 100, 120, 200]], np.float32)
    assert decode(tiff(values))[0, :, 0].tolist() == [0, 255, 0, 51, 255]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_tiff_stands_upright(orientation):
    image = Image.fromarray(PHOTO)
    image.getexif()[274] = orientation
    content = tiff(PHOTO.astype(np.uint16) * 16, extratags=[(274, "H", 1, orientation)])
    assert np.array_equal(decode(content), ImageOps.exif_transpose(image))


@pytest.mark.parametrize("kind", ["TIFF", "PNG", "GIF", "WEBP"])
def test_a_stack_or_a_film_is_a_question(kind):
    first, *others = (Image.new("L", (6, 5), grey) for grey in (10, 90, 200))
    first.save(stream := io.BytesIO(), kind, save_all=True, append_images=others, lossless=True)
    with pytest.raises(UnreadableImageError, match=r'frames that differ.*"frames: middle"'):
        decode(stream.getvalue())
    assert [np.unique(decode(stream.getvalue(), frames)).tolist() for frames in ("first", "middle")] == [[10], [90]]


def test_previews_are_no_frames():
    assert np.array_equal(decode(tiff(PHOTO, PHOTO[::2, ::2], PHOTO[::4, ::4]), "middle"), PHOTO)
    with pytest.raises(UnreadableImageError, match="frames that differ"):
        decode(tiff(PHOTO, 255 - PHOTO, PHOTO[::2, ::2]))
    Image.fromarray(PHOTO).save(stream := io.BytesIO(), "MPO", save_all=True, append_images=[Image.new("RGB", (9, 9))])
    assert np.array_equal(decode(stream.getvalue()), decode(encoded(PHOTO, "JPEG")))


def test_a_tiff_of_many_bands_keeps_them_all():
    bands = np.arange(6 * 7 * 5, dtype=np.uint16).reshape(6, 7, 5)
    np.testing.assert_equal(decoded(tiff(bands, photometric="minisblack", planarconfig="contig")).image.values, bands)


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
