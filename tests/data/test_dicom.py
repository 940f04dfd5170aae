import io

import numpy as np
import pydicom
import pytest

from fedcore.data.intensity import IntensityScale
from fedcore.data.readers.images import UnreadableImageError, decode, read_image
from tests.pictures import dicom

STORED = np.random.default_rng(0).integers(0, 2000, (9, 7), np.uint16)
CT = {"RescaleSlope": 1, "RescaleIntercept": -1024, "WindowCenter": [40, 500], "WindowWidth": [400, 2000]}


def item(**tags):
    (found := pydicom.Dataset()).update(tags)
    return found


def table(entries, first, bits, encoding="US"):
    """A lookup table. `encoding` is US, or the type of the numbers in its bytes."""
    found = pydicom.Dataset()
    found.add_new("LUTDescriptor", "SS" if first < 0 else "US", [len(entries), first, bits])
    found.add_new("LUTData", *(("US", entries) if encoding == "US" else ("OW", np.array(entries, encoding).tobytes())))
    return found


def greys(values, dtype=np.int16, kind="MONOCHROME2", scale=None, **tags):
    return decode(dicom(np.array([values], dtype), kind, **tags), scale=scale)[0, :, 0].tolist()


def padded(values, padding, representation="SS", **more):
    file = pydicom.dcmread(io.BytesIO(dicom(np.array([values], np.int16), **more)))
    for name, value in zip(("PixelPaddingValue", "PixelPaddingRangeLimit"), padding, strict=False):
        file.add_new(name, representation, value)
    file.save_as(content := io.BytesIO())
    return decode(content.getvalue())[0, :, 0].tolist()


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
@pytest.mark.parametrize("preamble", [True, False])
def test_the_first_window_is_applied_as_pydicom_applies_it(function, preamble):
    file = pydicom.dcmread(io.BytesIO(dicom(STORED, **CT, VOILUTFunction=function)))
    windowed = pydicom.pixels.apply_windowing(pydicom.pixels.apply_modality_lut(STORED, file), file)
    expected = (windowed + 1024) / 65535 * 255  # its range is that of the stored bits, rescaled
    ours = decode(dicom(STORED, preamble=preamble, **CT, VOILUTFunction=function))
    assert np.abs(ours - expected[..., None]).max() <= 0.501
    assert len(np.unique(ours)) > 10


@pytest.mark.parametrize("tags", [{}, CT])
def test_monochrome1_is_the_negative(tags):
    total = decode(dicom(STORED, "MONOCHROME1", **tags)).astype(int) + decode(dicom(STORED, **tags))
    assert np.abs(total - 255).max() <= 1


@pytest.mark.parametrize(
    ("function", "centre", "width", "values", "expected"),
    [
        ("LINEAR", 0, 100, [-50, -49, 49, 50], [0, 3, 255, 255]),  # the examples of PS3.3 C.11.2.1.2.1
        ("LINEAR", 0, 1, [-1, 0], [0, 255]),
        ("LINEAR", 2, 4, [0, 1, 2, 3], [0, 85, 170, 255]),
        ("LINEAR_EXACT", 2.5, 5, [0, 1, 4, 5], [0, 51, 204, 255]),
    ],
)
def test_a_narrow_window_follows_the_standards_formula(function, centre, width, values, expected):
    assert greys(values, WindowCenter=centre, WindowWidth=width, VOILUTFunction=function) == expected


@pytest.mark.parametrize("kind", ["MONOCHROME1", "MONOCHROME2"])
def test_inverse_makes_a_negative_once(kind):
    assert greys([0, 20, 100], kind=kind, PresentationLUTShape="INVERSE") == [255, 204, 0]
    assert greys([0, 1, 3], kind=kind, PresentationLUTShape="INVERSE", WindowCenter=2, WindowWidth=4) == [255, 170, 0]


def test_a_frames_own_groups_come_before_the_shared_ones():
    def window(centre):
        return item(FrameVOILUTSequence=[item(WindowCenter=centre, WindowWidth=256)])

    shared = window(128)
    shared.PixelValueTransformationSequence = [item(RescaleSlope=2, RescaleIntercept=-100)]
    groups = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": [item(), window(138)]}
    content = dicom(np.array([[[60, 100]], [[70, 110]]], np.uint16), **groups)
    assert decode(content, "first")[0, :, 0].tolist() == [20, 100]
    assert decode(content, "middle")[0, :, 0].tolist() == [30, 110]


def test_a_table_of_shades_is_followed():
    assert greys([0, 10, 11, 12, 900], VOILUTSequence=[table([0, 13107, 65535], 10, 16)]) == [0, 0, 51, 255, 255]


@pytest.mark.parametrize("encoding", ["US", "<u2", "u1"])
def test_a_long_table_of_8_bit_entries_is_followed_however_it_is_packed(encoding):
    quarters = table([number // 4 for number in range(1024)], -100, 8, encoding)
    assert greys([-500, -96, 300, 700, 2000], VOILUTSequence=[quarters]) == [0, 1, 100, 200, 255]


def test_a_modality_table_comes_before_the_window():
    tables = [table([1000, 1100, 1255], 5, 16)]
    assert greys([0, 6, 7], ModalityLUTSequence=tables, WindowCenter=1128, WindowWidth=256) == [0, 100, 255]


@pytest.mark.parametrize(
    ("fill", "padding", "more"),
    [
        ([-2000, -2000], [-2000], {}),
        ([-2000, -2000], [2**16 - 2000], {"representation": "US"}),
        ([-3000, -2500], [-3000, -2000], {}),
        ([9000, 8000], [9000, 8000], {}),
        ([-2000, -2000], [-2000], {"RescaleSlope": 2, "RescaleIntercept": -1024}),
        ([9000, 9000], [9000], {"WindowCenter": 50, "WindowWidth": 100, "VOILUTFunction": "LINEAR_EXACT"}),
    ],
    ids=["value", "as unsigned", "range", "above", "before the rescale", "with a window"],
)
def test_padding_is_black_and_takes_no_part_in_the_stretch(fill, padding, more):
    assert padded([*fill, 0, 20, 100], padding, **more) == [0, 0, 0, 51, 255]


def test_padding_is_black_in_a_negative_too():
    assert padded([-2000, 0, 20, 100], [-2000], kind="MONOCHROME1") == [0, 255, 204, 0]


def test_a_padding_value_amid_the_images_own_is_ignored():
    assert padded([-20, 0, 80], [0]) == [0, 51, 255]


def test_a_flat_image_keeps_its_grey():
    assert greys([819, 819], np.uint16, BitsStored=12, HighBit=11) == [51, 51]


def test_all_32_bits_count():
    halves = np.array([[0, 800_000_000, 4_000_000_000]], "<u4").view("<u2")  # pydicom writes at most 16 bits
    assert decode(dicom(halves, Columns=3, BitsAllocated=32, BitsStored=32))[0, :, 0].tolist() == [0, 51, 255]


def test_a_scale_is_in_the_modalitys_units_and_yields_to_the_files_own_window():
    scale, rescale = IntensityScale(low=-1000, high=1550), {"RescaleSlope": 1, "RescaleIntercept": -1024}
    assert greys([24, 524, 1024, 30_000], scale=scale, **rescale) == [0, 50, 100, 255]
    assert greys([1024, 1025], scale=scale, **rescale, WindowCenter=2, WindowWidth=4) == [0, 85]


@pytest.mark.parametrize(("bits", "dtype", "factor"), [(8, "u1", 1), (8, "<u2", 1), (8, "<u2", 257), (16, "<u2", 257)])
def test_a_palette_gives_its_colours_however_it_is_packed(bits, dtype, factor):
    colours = np.random.default_rng(0).integers(0, 256, (600, 3))
    file = pydicom.dcmread(io.BytesIO(dicom(indices := STORED % 600 + 7, "PALETTE COLOR")))
    for name, entries in zip(("Red", "Green", "Blue"), colours.T, strict=True):
        file.add_new(f"{name}PaletteColorLookupTableDescriptor", "US", [600, 7, bits])
        file.add_new(f"{name}PaletteColorLookupTableData", "OW", (factor * entries).astype(dtype).tobytes())
    file.save_as(content := io.BytesIO())
    assert np.array_equal(decode(content.getvalue()), colours[indices - 7])


@pytest.mark.parametrize("bits", [8, 12])
@pytest.mark.parametrize("kind", ["RGB", "YBR_FULL"])
def test_colour_is_kept_in_each_space_and_depth(kind, bits):
    colours = np.random.default_rng(0).integers(0, 256, (5, 6, 3), np.uint8)
    stored = colours if kind == "RGB" else pydicom.pixels.convert_color_space(colours, "RGB", kind)
    stored = stored if bits == 8 else 16 * stored.astype(np.uint16)
    found = decode(dicom(stored, kind, BitsStored=bits, HighBit=bits - 1))
    assert np.abs(found.astype(int) - colours).max() <= (kind != "RGB") + (bits != 8)


def test_frames_that_differ_are_a_question():
    frames = np.random.default_rng(0).integers(0, 256, (5, 5, 6, 3), np.uint8)
    frames[1] = frames[0]
    with pytest.raises(UnreadableImageError, match=r'frames that differ.*"frames: middle"'):
        decode(dicom(frames, "RGB"))
    assert np.array_equal(decode(dicom(frames[:2], "RGB")), frames[0])
    assert np.array_equal(decode(dicom(frames, "RGB"), "first"), frames[0])
    assert np.array_equal(decode(dicom(frames, "RGB"), "middle"), frames[2])


POSITION = {"ImagePositionPatient": [0, 0, 0]}


@pytest.mark.parametrize(
    ("tags", "series", "is_deep"),
    [
        ({}, None, True),
        (POSITION | CT, "1.2.3", False),
        ({"PerFrameFunctionalGroupsSequence": [item(PlanePositionSequence=[item(**POSITION)])]}, "1.2.3", True),
    ],
)
def test_a_slice_names_its_series_and_says_if_it_needs_a_scale(tmp_path, tags, series, is_deep):
    (tmp_path / "slice").write_bytes(dicom(STORED, SeriesInstanceUID="1.2.3", PatientID="P1", **tags))
    assert read_image(tmp_path / "slice")[2:5] == ("P1", series, is_deep)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (dicom(STORED, Rows=20_000, Columns=20_000), "over 100 million pixels"),
        (dicom(STORED, Rows=0), "with no image"),
        (dicom(STORED)[:-20], "damaged"),
    ],
    ids=["huge", "report", "cut"],
)
def test_a_file_that_cannot_be_shown_gives_its_reason(content, reason):
    with pytest.raises(UnreadableImageError, match=reason):
        decode(content)
