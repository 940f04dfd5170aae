import io

import numpy as np
import pydicom
import pytest

from fedcore.data.readers.images import UnreadableImageError, decode
from tests.pictures import dicom

STORED = np.random.default_rng(0).integers(0, 2000, (9, 7), np.uint16)
CT = {"RescaleSlope": 1, "RescaleIntercept": -1024, "WindowCenter": [40, 500], "WindowWidth": [400, 2000]}


@pytest.mark.parametrize("function", ["LINEAR", "SIGMOID"])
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


def test_a_table_of_shades_is_followed():
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [3, 10, 16])
    table.add_new("LUTData", "US", [0, 13107, 65535])
    pixels = np.array([[0, 10, 11, 12, 900]], np.uint16)
    assert decode(dicom(pixels, VOILUTSequence=[table]))[0, :, 0].tolist() == [0, 0, 51, 255, 255]


def test_colour_is_kept_and_a_film_gives_its_first_frame():
    frames = np.random.default_rng(0).integers(0, 256, (2, 5, 6, 3), np.uint8)
    assert np.array_equal(decode(dicom(frames, "RGB")), frames[0])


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
